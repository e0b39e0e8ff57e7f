"""Search a data set for the rows that make the largest batch under any collator."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from knaplab.peak.arrays import Ints
from knaplab.pytorch.checkpoints.signatures import shapes_in
from knaplab.pytorch.private.tensors import tensors_in
from knaplab.pytorch.trainers import tokens

# Rows that must be read one by one. Images and sound are slow to decode.
_MOST_ROWS, _MOST_HEAVY_ROWS, _HEAVY_BYTES = 200_000, 256, 2**16
_ROWS_AT_ONCE = 10_000


class Rows:
    """The sizes of a data set's rows.

    Attributes
    ----------
    kind
        The class of the collator's batches.
    are_all_seen
        False if only an evenly spread sample was read.
    """

    def __init__(self, dataset: Any, collate: Callable[[list[Any]], Any]) -> None:
        self._dataset, self._collate = dataset, collate
        self._numbers = np.arange(len(dataset))
        self.kind = type(collate([dataset[0]]))
        sizes = _stored_lengths(dataset)
        if sizes is None:
            first = tensors_in(self.batch([0]))
            is_heavy = sum(t.nbytes for t in first if t.is_floating_point()) > _HEAVY_BYTES
            self._numbers = _spread(len(dataset), _MOST_HEAVY_ROWS if is_heavy else _MOST_ROWS)
            sizes = _table(shapes_in((), self.batch([number])) for number in self._numbers)
        self.are_all_seen = len(self._numbers) == len(dataset)
        self._sizes = np.unique(sizes[:, np.ptp(sizes, axis=0) > 0], axis=1)

    def batch(self, numbers: Iterable[Any]) -> tokens.Inputs:
        return tokens.as_inputs(self._collate([self._dataset[int(number)] for number in numbers]))

    def largest(self, size: int, *, has_decoder_side: bool) -> tokens.Inputs:
        """A collator may pad each field, join two, or join all rows, so each order is tried."""
        columns, total = list(self._sizes.T), self._sizes.sum(axis=1)
        scores = [total, *columns, *(a + b for a, b in itertools.combinations(columns, 2))]
        picks = [np.argsort(-score, kind="stable")[:size].tolist() for score in scores]
        picks.append(list(dict.fromkeys([*(own[0] for own in picks[1:]), *picks[0]]))[:size])
        batches = [
            self.batch(np.resize(self._numbers[list(own)], size))
            for own in dict.fromkeys(map(tuple, picks))
        ]
        if not has_decoder_side:
            return max(batches, key=_elements)
        # The longest source and the longest target may be in different rows.
        sides = [[_side(each, is_decoder) for each in batches] for is_decoder in (False, True)]
        return max(sides[0], key=_elements) | max(sides[1], key=_elements)

    def need_mask(self, size: int) -> bool:
        """Whether any batch is likely to be padded or packed."""
        if self._sizes.size and (size > 1 or "position_ids" in self.batch([0])):
            return True
        sample = self._numbers[_spread(len(self._numbers), _MOST_HEAVY_ROWS)]
        batches = np.array_split(sample, -(-len(sample) // size))
        return any(tokens.needs_mask(self.batch(numbers)) for numbers in batches)


def _stored_lengths(dataset: Any) -> Ints | None:
    """A `datasets.Dataset` of tokens knows its lists' lengths without reading them."""
    if not hasattr(dataset, "with_transform") or dataset.format["type"] == "custom":
        return None
    import pyarrow as pa

    types = {field.name: field.type for field in dataset.data.schema}
    lists = [name for name, kind in types.items() if pa.types.is_nested(kind)]
    is_flat = all(pa.types.is_primitive(getattr(types[n], "value_type", types[n])) for n in lists)
    if not (is_flat and any(name.endswith("_ids") for name in lists)):
        return None
    tables = dataset.with_format("arrow", columns=lists).iter(_ROWS_AT_ONCE)
    lengths = ([pa.compute.list_value_length(table[name]) for name in lists] for table in tables)
    return np.concatenate([np.stack([each.fill_null(0) for each in own], 1) for own in lengths])


def _table(rows: Iterable[dict[str, tuple[int, ...]]]) -> Ints:
    """A column for each dimension of each tensor."""
    flat = [{(k, n): side for k, own in row.items() for n, side in enumerate(own)} for row in rows]
    names = list(dict.fromkeys(name for row in flat for name in row))
    return np.array([[row.get(name, 0) for name in names] for row in flat], np.int64)


def _spread(count: int, most: int) -> Ints:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _side(batch: tokens.Inputs, is_decoder: bool) -> tokens.Inputs:
    return {k: v for k, v in batch.items() if k.startswith(("labels", "decoder_")) == is_decoder}


def _elements(batch: tokens.Inputs) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch) if tensor.ndim > 1)

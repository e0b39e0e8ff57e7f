"""Find the largest batch that a trainer's data and its length limit can give."""

import itertools
from collections.abc import Callable, Iterable, Sized
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import IterableDataset

from knaplab.errors import InvalidProblem
from knaplab.pytorch.private.eager import tensors_in
from knaplab.pytorch.trace.signing import shapes_in
from knaplab.pytorch.trainers import tokens
from knaplab.units import Integers

# Limits on the rows that are read one by one. Images and sound are slow to decode.
_MOST_ROWS, _MOST_HEAVY_ROWS, _HEAVY_BYTES = 200_000, 256, 2**16
_ROWS_AT_ONCE, _PROMPTS_AT_ONCE = 10_000, 1000


class DatasetRows:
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
        """The largest batch. A collator may pad each field, or join two or all: try each."""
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


def _stored_lengths(dataset: Any) -> Integers | None:
    """The lengths that a `datasets.Dataset` of tokens knows without reading its rows, or None."""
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


def _table(rows: Iterable[dict[str, tuple[int, ...]]]) -> Integers:
    """A column for each dimension of each tensor."""
    flat = [{(k, n): side for k, own in row.items() for n, side in enumerate(own)} for row in rows]
    names = list(dict.fromkeys(name for row in flat for name in row))
    return np.array([[row.get(name, 0) for name in names] for row in flat], np.int64)


def _spread(count: int, most: int) -> Integers:
    return np.linspace(0, count - 1, min(count, most)).round().astype(np.int64)


def _side(batch: tokens.Inputs, is_decoder: bool) -> tokens.Inputs:
    return {k: v for k, v in batch.items() if k.startswith(("labels", "decoder_")) == is_decoder}


def _elements(batch: tokens.Inputs) -> int:
    return sum(tensor.numel() for tensor in tensors_in(batch) if tensor.ndim > 1)


class LargestBatch(NamedTuple):
    """The largest batch of a trainer.

    Attributes
    ----------
    of, size
        A function from a batch size to the inputs, and the trainer's own batch size.
    kind
        The class of mapping that the trainer's inputs come in.
    source
        Where the batch comes from, in words.
    is_sure
        Whether no batch can be larger.
    with_mask
        Whether batches may be padded or packed.
    """

    of: Callable[[int], tokens.Inputs]
    size: int
    kind: type
    source: str
    is_sure: bool = False
    with_mask: bool = True


def generates(trainer: Any) -> bool:
    return hasattr(trainer, "max_completion_length")


def why_unknown(trainer: Any) -> str:
    """Why the batches are known only once training starts, or ""."""
    if generates(trainer):
        return "the trainer generates its data"
    dataset = trainer.train_dataset
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return "the data is streamed"
    if not len(dataset):
        raise InvalidProblem("The trainer's train_dataset has no rows.")
    is_even = trainer.args.train_sampling_strategy != "batch_rebalance"
    has_size = is_even and _batch_size(trainer, trainer.get_train_dataloader())
    return "" if has_size else "the batches differ in size"


def from_rows(trainer: Any) -> LargestBatch:
    loader = trainer.get_train_dataloader()
    rows, size = DatasetRows(loader.dataset, loader.collate_fn), _batch_size(trainer, loader)
    if trainer.accelerator.num_processes == 1:  # Several ranks fill a batch up by repeating rows.
        size = min(size, len(loader.dataset))
    config = getattr(trainer.model, "config", None)
    of = partial(rows.largest, has_decoder_side=getattr(config, "is_encoder_decoder", False))
    found = LargestBatch(of, size, rows.kind, "the largest batch of a sample of its data")
    if not rows.are_all_seen:
        return _to_the_limit(trainer, found)
    source = "the largest batch of its data"
    return found._replace(source=source, is_sure=True, with_mask=rows.need_mask(size))


def given(trainer: Any, batch: Any) -> LargestBatch:
    size = trainer.args.train_batch_size
    of = partial(tokens.with_fewer_rows, tokens.as_inputs(batch), size)
    return LargestBatch(of, size, type(batch), "your batch", is_sure=True)


def from_first(trainer: Any, batch: Any) -> LargestBatch:
    first = given(trainer, batch)._replace(source="its first batch", is_sure=False)
    if "completion_ids" not in batch:
        return _to_the_limit(trainer, first)
    prompt = _padded(trainer, _longest_prompt(trainer))
    completion = _padded(trainer, getattr(trainer, "max_completion_length", None) or 0)
    parts = {"the longest prompt": prompt, "the longest completion": completion}
    return first._replace(
        of=lambda size: tokens.with_generated(first.of(size), prompt, completion),
        source=" and ".join(words for words, length in parts.items() if length) or first.source,
        is_sure=all(parts.values()),
    )


def _to_the_limit(trainer: Any, found: LargestBatch) -> LargestBatch:
    limit, whole = getattr(trainer.args, "max_length", None), found.of(found.size)
    if not limit or "input_ids" not in whole:
        return found
    positions = getattr(getattr(trainer.model, "config", None), "max_position_embeddings", 0)
    limit = min(limit, positions) if positions > 0 else limit

    def longest(size: int) -> tokens.Inputs:
        if getattr(trainer, "padding_free", False):  # All the examples are in one row.
            return tokens.with_length(whole, _padded(trainer, size * limit))
        return tokens.with_length(found.of(size), _padded(trainer, limit))

    has_only_tokens = not any("pixel" in name for name in whole)
    return found._replace(of=longest, source="its length limit", is_sure=has_only_tokens)


def _batch_size(trainer: Any, loader: Any) -> int:
    """The batch size of one rank, or 0 if a custom sampler decides it."""
    with suppress(AttributeError, TypeError):
        return int(loader.total_batch_size // trainer.accelerator.num_processes)
    return int(getattr(loader, "batch_size", None) or 0)


def _padded(trainer: Any, length: int) -> int:
    multiple: int = getattr(trainer.args, "pad_to_multiple_of", None) or 1
    return -(-length // multiple) * multiple


def _longest_prompt(trainer: Any) -> int:
    """The longest prompt in tokens, or 0 if unknown, as for streams, images and environments."""
    dataset = trainer.train_dataset
    if not isinstance(dataset, Sized) or {"image", "images"} & set(trainer.train_dataset[0]):
        return 0
    try:
        prompts = list(trainer.train_dataset["prompt"])
        groups = (
            prompts[n : n + _PROMPTS_AT_ONCE] for n in range(0, len(prompts), _PROMPTS_AT_ONCE)
        )
        return max(len(ids) for group in groups for ids in trainer._tokenize_prompts(group)[0])
    except Exception:
        return 0

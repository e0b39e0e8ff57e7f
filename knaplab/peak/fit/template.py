"""A step in parts, which join into the record of a model of any depth.

The parts nest, as the two passes do. The *root* is all that comes before the first layer and after
its backward pass, each layer has a stretch of both passes, and the *head* lies between the passes.

Sizes as sums of products, such as "2*batch*tokens*hidden + 4*hidden".

One variant of a step, from which the record of any shape, depth, chunks and tiles follows.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from knaplab.peak.checkpoints.choices import CannotSplit, Splits, Splittable
from knaplab.peak.checkpoints.trace import (
    OUTSIDE,
    Block,
    Call,
    Sizes,
    Structure,
    Trace,
    digest_from,
)
from knaplab.units import Integers

Values = Mapping[str, float]


def value_of(formula: str, values: Values) -> float:
    return sum(
        coefficient * math.prod(values[name] for name in names)
        for coefficient, names in _terms(formula)
    )


@cache
def _terms(formula: str) -> list[tuple[float, list[str]]]:
    products = (term.split("*") for term in formula.split(" + "))
    return [(float(coefficient), names) for coefficient, *names in products]


# Whose a tensor is: this part's, the root's, the head's, or that of a neighbour.
OWN, ROOT, HEAD, OUTER, INNER = "own", "root", "head", "outer", "inner"
LAYER = "#"  # In a path, in place of the layer's number.
NEVER = -1
_OF_OPERATIONS = ("flops", "moved", "drawn", "workspace")

Reference = tuple[str, int]


@dataclass(frozen=True, eq=False)
class Part:
    """The columns of a `Structure` for some of its moments, numbered from 0.

    A part lists what happens during its moments, also to tensors of other parts. So it stays right
    beside any neighbour. Whatever ends is given the last moment in which it is alive.

    Attributes
    ----------
    turn
        How many of its moments come before those of the parts inside it.
    backward_start
        Its moment at which the backward pass begins, or `NEVER`.
    shared
        Its tensors that another part refers to, by what this part is to that one.
    classes
        The path and the class of each of its modules.
    sizes
        The formulas for each column of `Sizes`.
    """

    turn: int
    backward_start: int
    modules: list[str]
    ops: list[str]
    dispatches: list[int]
    is_savable: list[bool]
    born: list[int]
    deaths: list[tuple[Reference, int]]
    saves: list[tuple[Reference, int, int]]
    gradients: list[tuple[Reference, int]]
    shared: dict[str, list[int]]
    calls: list[tuple[int, int, int, int, int, list[Reference]]]
    blocks: list[Block]
    residents: list[tuple[int, int, bool]]
    classes: list[str]
    sizes: dict[str, list[str]]


class Joined(NamedTuple):
    """A structure, and for each of its sizes a place in ``formulas``."""

    structure: Structure
    formulas: list[str]
    places: Sizes

    def sizes(self, values: Values) -> Sizes:
        exact = np.ceil([value_of(formula, values) for formula in self.formulas])
        columns = [exact[places] for places in self.places]
        # No sum may overflow. A column that is cut down still far exceeds any device.
        ceilings = [2.0**60 / (len(each) if each.sum() > 2.0**60 else 1) for each in columns]
        return Sizes(*(each.astype(np.int64) for each in map(np.minimum, columns, ceilings)))


def named(path: str, position: int) -> str:
    """A path in the part at some position. The root is at 0, and the first layer at 1."""
    return path.replace(LAYER, str(position - 1))


def joined(parts: Sequence[Part], device: str, autocast: str, digest: str) -> Joined:
    """``parts`` go from the root to the head."""
    operations = _nested([(part.turn, len(part.ops)) for part in parts])
    tensors = _nested([(sum(n < part.turn for n in part.born), len(part.born)) for part in parts])
    end = sum(map(len, operations))
    dies = np.full(sum(map(len, tensors)), end)
    blocks: list[Block] = []
    calls: list[Call] = []
    saves, gradients, residents = (list[tuple[int, ...]]() for _ in range(3))

    def tensor(position: int, whose: str, number: int) -> int:
        owner = {OWN: position, ROOT: 0, HEAD: -1, OUTER: position - 1, INNER: position + 1}[whose]
        own = number if whose in (OWN, ROOT) else parts[owner].shared[whose][number]
        return int(tensors[owner][own])

    for n, part in enumerate(parts):
        at = operations[n].tolist()
        after = [operation + 1 for operation in at] + [end]  # `NEVER` picks the last.
        for reference, last in part.deaths:
            dies[tensor(n, *reference)] = after[last]
        saves += [(tensor(n, *r), _moved(c, len(calls)), after[last]) for r, c, last in part.saves]
        gradients += [(tensor(n, *reference), after[last]) for reference, last in part.gradients]
        residents += [(_moved(block, len(blocks)), *rest) for block, *rest in part.residents]
        for block, start, stop, finish, replay, inputs in part.calls:
            span = at[start], at[start] + stop - start, at[start] + finish - start
            given = tuple(sorted(tensor(n, *reference) for reference in inputs))
            again = NEVER if replay == NEVER else at[replay]
            calls.append(Call(len(blocks) + block, *span, again, given))
        blocks += [
            Block(named(path, n), can, tuple(buffers), tuple(map(tuple, arguments)))  # type: ignore[arg-type]
            for path, can, buffers, arguments in part.blocks
        ]

    by_operation, by_tensor = (np.concatenate(each).argsort() for each in (operations, tensors))

    def of_operations(name: str) -> Any:
        return np.concatenate([getattr(part, name) for part in parts])[by_operation]

    modules = [named(module, n) for n, part in enumerate(parts) for module in part.modules]
    resident_block, resident_width, trains = _columns(residents, 3)
    saved, saver, released = _columns(saves, 3)
    gradient, accumulated = _columns(gradients, 2)
    born = np.concatenate([at[part.born] for at, part in zip(operations, parts, strict=True)])
    structure = Structure(
        device=device,
        autocast=autocast,
        digest=digest,
        blocks=tuple(blocks),
        calls=tuple(calls),
        modules=tuple(modules[operation] for operation in by_operation),
        ops=tuple(of_operations("ops").tolist()),
        dispatches=of_operations("dispatches"),
        is_savable=of_operations("is_savable"),
        backward_start=int(operations[-1][parts[-1].backward_start]),
        born=born[by_tensor],
        dies=dies,
        saved=saved,
        saver=saver,
        released=released,
        gradients=gradient,
        accumulated=accumulated,
        resident_block=resident_block,
        resident_width=resident_width,
        resident_trains=trains > 0,
    )
    known: dict[str, int] = {}
    orders = {"tensor": by_tensor} | dict.fromkeys(_OF_OPERATIONS, by_operation)
    places = [
        np.array(
            [known.setdefault(each, len(known)) for part in parts for each in part.sizes[name]], int
        )[orders.get(name, slice(None))]
        for name in Sizes._fields
    ]
    return Joined(structure, list(known), Sizes(*places))


def _nested(counts: Sequence[tuple[int, int]]) -> list[Integers]:
    """Number each part's things, given how many precede the inner parts, and how many in all."""
    low, high, numbers = 0, sum(total for _, total in counts), []
    for early, total in counts:
        late = total - early
        numbers.append(np.r_[low : low + early, high - late : high])
        low, high = low + early, high - late
    return numbers


def _moved(number: int, offset: int) -> int:
    return OUTSIDE if number == OUTSIDE else number + offset


def _columns(rows: Sequence[tuple[int, ...]], width: int) -> Integers:
    return np.array(rows, np.int64).reshape(-1, width).T.copy()


MORE_CHUNKS, MORE_TILES = "(chunks-1)", "(tiles-1)"
CHUNK, TILE = "chunk", "tile"
ROUTING = (
    "Each token goes to its full number of experts, in grouped products, so it does not matter "
    "which experts it chooses."
)


def shape_values(batch: int, tokens: int, rank: int) -> dict[str, float]:
    """The symbols that every model has. A loss shifts its labels by one token."""
    shifted = {"(tokens+1)": tokens + 1, "(tokens-1)": tokens - 1}
    return {"batch": batch, "tokens": tokens, "rank": rank, **shifted}


@dataclass(frozen=True, eq=False)
class Template:
    """Two traces of a model with its first layer and one layer of each kind.

    Attributes
    ----------
    whole, split
        The parts from the root to the head: as they are, and with all chunks and tiles. A model
        whose layers do not repeat is all root.
    head, obstacle
        The module whose logits ``split`` has in chunks, or why there is none.
    tiled
        For each part, the modules that ``split`` has in tiles.
    head_rows, tiled_rows
        Formulas for the rows that those are given.
    """

    whole: list[Part]
    split: list[Part]
    head: str
    obstacle: str
    head_rows: str
    tiled: list[list[str]]
    tiled_rows: str
    device: str
    autocast: str
    attention: str
    notes: list[str]


class SizedTemplate(NamedTuple):
    """A template at some sizes. ``layers`` has the position in it of each layer's part."""

    template: Template
    layers: tuple[int, ...]
    values: Values
    title: str

    def survey(self) -> Splittable:
        template = self.template
        parts = {
            self._path(position): tuple(template.tiled[kind])
            for position, kind in enumerate(self.layers, start=1)
            if template.tiled[kind]
        }
        rows = self._rows(template.head_rows), self._rows(template.tiled_rows)
        return Splittable(template.head, rows[0], template.obstacle, parts, rows[1])

    def trace(self, splits: Splits) -> Trace:
        template, chunks = self.template, splits.chunks
        if chunks and not template.head:
            raise CannotSplit(template.obstacle)
        paths = {each.block for each in splits.tiles}
        tiled = tuple(self._path(n + 1) in paths for n in range(len(self.layers)))
        whole = _joined(template, self.layers, chunks is not None, tiled)
        tiles = max((each.pieces for each in splits.tiles), default=1)
        pieces = {TILE: -(-self._rows(template.tiled_rows) // tiles), MORE_TILES: tiles - 1}
        if chunks:
            pieces |= {CHUNK: chunks.rows, MORE_CHUNKS: chunks.pieces - 1}
        sizes = whole.sizes({**self.values, **pieces})
        return Trace(whole.structure, sizes, self.title, tuple(template.notes))

    def _path(self, position: int) -> str:
        return named(self.template.whole[1].blocks[0][0], position)

    def _rows(self, formula: str) -> int:
        return int(value_of(formula, self.values))


@lru_cache(maxsize=32)
def _joined(
    template: Template, layers: tuple[int, ...], has_chunks: bool, tiled: tuple[bool, ...]
) -> Joined:
    frame = template.split if has_chunks else template.whole
    inner = [
        (template.split if has_tiles else template.whole)[kind]
        for kind, has_tiles in zip(layers, tiled, strict=True)
    ]
    parts = [frame[0], *inner, frame[-1]] if layers else frame
    classes = [named(line, n) for n, part in enumerate(parts) for line in part.classes]
    digest = digest_from(classes, template.attention)
    return joined(parts, template.device, template.autocast, digest)

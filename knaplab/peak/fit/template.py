"""A template: one traced step, from which the trace of any shape, depth, chunks and tiles follows.

Its sizes are formulas: sums of products, such as "2*batch*tokens*hidden + 4*hidden".

It is cut into parts that nest, as the forward and backward passes do. The *root* is all that comes
before the first layer and after that layer's backward pass. Each layer has a stretch of both
passes, and the *head* lies between them. A deeper model repeats the layers' parts.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from knaplab.peak.checkpoints.choices import CannotSplit, Splits, Splittable
from knaplab.peak.checkpoints.prices import Prices
from knaplab.peak.checkpoints.signature import USUAL, StepSignature, gathered_in, operator_settings
from knaplab.peak.checkpoints.simulation import Loop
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

MORE_CHUNKS, MORE_TILES = "(chunks-1)", "(tiles-1)"
CHUNK, TILE = "chunk", "tile"
ROUTING = (
    "Each token goes to its full number of experts, in grouped products, so it does not matter "
    "which experts it chooses."
)

# The owner of a tensor that a part refers to: that part, the root, the head or a neighbour.
OWN, ROOT, HEAD, OUTER, INNER = "own", "root", "head", "outer", "inner"
LAYER = "#"  # In a path, in place of the layer's number.
NEVER = -1
_OF_OPERATIONS = ("flops", "moved", "drawn", "workspace")

Reference = tuple[str, int]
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


@dataclass(frozen=True, eq=False)
class Part:
    """The columns of a `Structure` for some of its operations, numbered from 0.

    A part lists what happens during its operations, also to tensors of other parts. So it stays
    right beside any neighbour. Whatever ends is given the last operation at which it is alive.

    Attributes
    ----------
    turn
        How many of its operations come before those of the parts inside it.
    backward_start
        Its operation at which the backward pass begins, or `NEVER`.
    shared
        Its tensors that another part refers to, by what this part is to that one.
    classes
        The path and the class of each of its modules.
    dropouts
        As in a signature, with its modules numbered from 0.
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
    dropouts: list[tuple[int, str]]
    sizes: dict[str, list[str]]


class Joined(NamedTuple):
    """The structure of some joined parts, with an index into ``formulas`` for each size."""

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
    """Fill in a path's layer number. The root is at position 0, and the first layer at 1."""
    return path.replace(LAYER, str(position - 1))


def joined(parts: Sequence[Part], device: str, autocast: str, digest: str) -> Joined:
    """Join parts, from the root to the head, into one step."""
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
        is_savable=np.concatenate(list(map(_savable, parts)))[by_operation],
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


def _savable(part: Part) -> list[bool]:
    """Two tiles stand for all, so saving their results would hold more than a template shows."""
    flags = zip(part.is_savable, part.sizes["flops"], strict=True)
    return [is_savable and MORE_TILES not in flops for is_savable, flops in flags]


def _nested(counts: Sequence[tuple[int, int]]) -> list[Integers]:
    """Number the items of nested parts. Each count is (those before the inner parts, all)."""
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
    arguments, shapes
        As in a signature, with a formula for each dimension.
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
    arguments: dict[str, str]
    shapes: dict[str, list[str]]
    notes: list[str]


class SizedTemplate(NamedTuple):
    """A template with values for its symbols. ``layers`` has each layer's position in it."""

    template: Template
    layers: tuple[int, ...]
    values: Values
    title: str
    prices: Prices

    def survey(self, with_tiles: bool = True) -> Splittable:
        template = self.template
        parts = {
            self._path(position): tuple(template.tiled[kind])
            for position, kind in enumerate(self.layers, start=1)
            if with_tiles and template.tiled[kind]
        }
        rows = self._value(template.head_rows), self._value(template.tiled_rows)
        return Splittable(template.head, rows[0], template.obstacle, parts, rows[1])

    def trace(self, splits: Splits) -> Trace:
        template, chunks = self.template, splits.chunks
        if chunks and not template.head:
            raise CannotSplit(template.obstacle)
        paths = {each.block for each in splits.tiles}
        tiled = tuple(self._path(n + 1) in paths for n in range(len(self.layers)))
        whole = _joined(template, self.layers, chunks is not None, tiled)
        tiles = max((each.pieces for each in splits.tiles), default=1)
        pieces = {TILE: -(-self._value(template.tiled_rows) // tiles), MORE_TILES: tiles - 1}
        if chunks:
            pieces |= {CHUNK: chunks.rows, MORE_CHUNKS: chunks.pieces - 1}
        sizes = whole.sizes({**self.values, **pieces})
        counts = [(name, pieces[name]) for name in (MORE_TILES, MORE_CHUNKS) if name in pieces]
        repeats = np.array(
            [math.prod(n for name, n in counts if name in f) for f in whole.formulas]
        )
        return Trace(
            whole.structure,
            sizes,
            self.title,
            tuple(template.notes),
            prices=self.prices,
            repeats=repeats[whole.places.moved],
        )

    def signature(self, loop: Loop) -> StepSignature:
        """The step's signature, without the weights, which a model adds."""
        template, dropouts, modules = self.template, [], 0
        for position in (0, *self.layers, -1) if self.layers else (0,):
            part = template.whole[position]
            dropouts += [(modules + number, name) for number, name in part.dropouts]
            modules += len(part.classes)
        settings = USUAL | operator_settings(template.device, template.attention, dropouts)
        if loop.shards == 1:  # Otherwise the first step is traced, under its own policy.
            settings |= gathered_in("")
        shapes = {name: tuple(map(self._value, own)) for name, own in template.shapes.items()}
        return StepSignature(shapes, template.arguments, {}, settings, loop).under(
            template.autocast
        )

    def _path(self, position: int) -> str:
        return named(self.template.whole[1].blocks[0][0], position)

    def _value(self, formula: str) -> int:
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

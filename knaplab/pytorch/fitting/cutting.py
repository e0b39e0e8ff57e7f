"""Cut a trace into its root, its layers and its head, with a formula for each size."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from knaplab.peak.checkpoints.record import OUTSIDE, Record, Sizes
from knaplab.peak.fit.parts import HEAD, INNER, LAYER, NEVER, OUTER, OWN, ROOT, Part, Reference
from knaplab.pytorch.checkpoints.blocks import class_lines
from knaplab.pytorch.checkpoints.recorder import Moment
from knaplab.pytorch.checkpoints.watching import WatchedPass
from knaplab.pytorch.fitting.primes import NoFormula, Primes
from knaplab.pytorch.private.hollow import Layout

Pieces = Mapping[str, tuple[int, int]]  # By the name for all but one piece: the two traced sizes.
_UNLIKE = "its layers do not repeat"


def parts_of(
    done: WatchedPass, layers: Sequence[str], primes: Primes, pieces: Pieces
) -> list[Part]:
    """``layers`` are the paths of the blocks that repeat. With none, the one part is the root."""
    record = done.record([])
    cut = _Cut(done, record, layers)
    formulas = _formulas(done.recorder.moments, record, primes, pieces)
    return [cut.part(position, formulas) for position in range(cut.head + 1)]


def _formulas(
    moments: list[Moment], record: Record, primes: Primes, pieces: Pieces
) -> dict[str, list[str]]:
    made = defaultdict(list)
    for born, size in zip(record.structure.born, record.sizes.tensor.tolist(), strict=True):
        made[born].append(size)
    touched = [(*made[n], *_bytes_in(each.key)) for n, each in enumerate(moments)]
    repeats = _repeats(touched, pieces)
    formula = cache(primes.formula)
    formulas = {
        name: [formula((size,)) for size in column.tolist()]
        for name, column in record.sizes._asdict().items()
    }
    for n, (moment, sizes) in enumerate(zip(moments, touched, strict=True)):
        formulas["flops"][n] = formula((moment.flops,), *repeats[n])
        formulas["moved"][n] = formula(sizes if moment.moved else (), *repeats[n])
        if moment.workspace == moment.moved > 0:
            formulas["workspace"][n] = formula(sizes)
    return formulas


def _bytes_in(key: Any) -> Iterator[int]:
    """What an operator reads of each argument."""
    if isinstance(key, Layout):
        sides = (side for side, stride in zip(key.shape, key.stride, strict=True) if stride)
        yield math.prod(sides) * key.dtype.itemsize
    elif type(key) is tuple:
        yield from (size for each in key for size in _bytes_in(each))


def _repeats(touched: list[tuple[int, ...]], pieces: Pieces) -> list[list[str]]:
    """The second of two pieces takes the memory of any later one, and stands for all their work."""
    repeats: list[list[str]] = [[] for _ in touched]
    for name, (first, second) in pieces.items():
        marked = [
            (n, any(size % second == 0 for size in sizes if size))
            for n, sizes in enumerate(touched)
            if any(size % first == 0 or size % second == 0 for size in sizes if size)
        ]
        for is_second, run in itertools.groupby(marked, lambda each: each[1]):
            numbers = [n for n, _ in run]
            for n in range(numbers[0], numbers[-1] + 1) if is_second else ():
                repeats[n].append(name)
    return repeats


class _Cut:
    """Which part each moment, tensor, block and module belongs to, by its position."""

    def __init__(self, done: WatchedPass, record: Record, layers: Sequence[str]) -> None:
        structure = self._structure = record.structure
        self._layers, self.head = layers, len(layers) + bool(layers)
        self._edges = self._stretches(done)
        positions = [*range(self.head + 1), *range(self.head - 1, -1, -1)]
        self._of_moment = np.repeat(positions, np.diff(self._edges))
        self._of_tensor = self._of_moment[structure.born]
        self._classes = class_lines(done.model)
        self._of_class = self._by_path([line.partition(" ")[0] for line in self._classes])
        self._of_block = self._by_path([block.path for block in structure.blocks])
        self._of_call = self._of_block[[call.block for call in structure.calls]]
        owned = np.append(self._of_block, 0)[structure.resident_block]
        is_late = (structure.resident_block == OUTSIDE) & (np.maximum.accumulate(owned) > 0)
        self._of_resident = np.where(is_late, self.head, owned)

        end = len(structure.ops)
        # The loss's own gradient lives until the backward pass returns, whichever part runs last.
        is_seed = (structure.born == structure.backward_start + 1) & (structure.dies == end - 1)
        mortal = np.flatnonzero((structure.dies < end) & ~is_seed)
        self._deaths = list(zip(mortal.tolist(), structure.dies[mortal] - 1, strict=True))
        self._saves = [
            (self._of_moment[until - 1] if call == OUTSIDE else self._of_call[call], t, call, until)
            for t, call, until in zip(
                structure.saved, structure.saver, structure.released, strict=True
            )
        ]
        self._gradients = list(zip(structure.gradients, structure.accumulated - 1, strict=True))
        uses = [(self._of_moment[m], t) for t, m in (*self._deaths, *self._gradients)]
        uses += [(position, t) for position, t, _, _ in self._saves]
        uses += [(self._of_call[n], t) for n, c in enumerate(structure.calls) for t in c.inputs]
        self._shared: defaultdict[tuple[int, str], list[int]] = defaultdict(list)
        for user, tensor in sorted(set(uses)):
            self._shared[self._of_tensor[tensor], self._whose(user, tensor)].append(tensor)

    def _stretches(self, done: WatchedPass) -> list[int]:
        """The first moment of each stretch, and the end."""
        end = len(self._structure.ops)
        calls = [call for call in done.recorder.calls if done.paths[call.block] in self._layers]
        if not self._layers:
            return [0, end]
        if [done.paths[call.block] for call in calls] != list(self._layers):
            raise NoFormula(_UNLIKE)
        left = end - 1 if calls[0].left == NEVER else calls[0].left
        edges = [0, *(call.start for call in calls), calls[-1].end]
        edges += [*(call.returned for call in reversed(calls)), left, end]
        if edges != sorted(edges):
            raise NoFormula(_UNLIKE)
        return edges

    def _by_path(self, paths: list[str]) -> Any:
        """Whatever is in no layer is the root's if it comes before them, and else the head's."""
        inside = [
            next((n + 1 for n, own in enumerate(self._layers) if f"{p}.".startswith(f"{own}.")), 0)
            for p in paths
        ]
        return np.where(
            inside, inside, self.head * np.maximum.accumulate([0, *inside])[1:].clip(0, 1)
        )

    def _whose(self, user: int, tensor: int) -> str:
        owner = self._of_tensor[tensor]
        relations = {user - 1: OUTER, user + 1: INNER, 0: ROOT, user: OWN}
        if owner not in relations and (user, owner) != (0, self.head):
            raise NoFormula(_UNLIKE)
        return relations.get(owner, HEAD)

    def part(self, position: int, formulas: dict[str, list[str]]) -> Part:
        structure = self._structure
        moments, tensors, blocks, calls, residents, classes = (
            np.flatnonzero(owners == position).tolist()
            for owners in (
                self._of_moment,
                self._of_tensor,
                self._of_block,
                self._of_call,
                self._of_resident,
                self._of_class,
            )
        )
        moment, block, call = map(_Numbers, (moments, blocks, calls))
        own_tensor = {tensor: n for n, tensor in enumerate(tensors)}

        def reference(tensor: int) -> Reference:
            whose = self._whose(position, tensor)
            if whose in (OWN, ROOT):  # The root's first tensors are the first of all.
                return whose, own_tensor.get(tensor, int(tensor))
            return whose, self._shared[self._of_tensor[tensor], whose].index(tensor)

        def general(text: str) -> str:
            path = self._layers[position - 1] if 0 < position < self.head else ""
            return text.replace(path, f"{path.rpartition('.')[0]}.{LAYER}", 1) if path else text

        sides = np.repeat(
            self._of_block, [sum(n for _, n in b.arguments) for b in structure.blocks]
        )
        rows = {"tensor": tensors, "resident": residents, "overhead": blocks}
        rows["dimensions"] = np.flatnonzero(sides == position).tolist()
        end = len(structure.ops)
        return Part(
            turn=self._edges[position + 1] - self._edges[position],
            backward_start=moment.get(structure.backward_start, NEVER),
            modules=[general(structure.modules[m]) for m in moments],
            ops=[structure.ops[m] for m in moments],
            dispatches=structure.dispatches[moments].tolist(),
            is_savable=structure.is_savable[moments].tolist(),
            born=[moment[m] for m in structure.born[tensors]],
            deaths=[(reference(t), moment[m]) for t, m in self._deaths if m in moment],
            saves=[
                (reference(t), call[saver], moment[NEVER if until >= end else until - 1])
                for user, t, saver, until in self._saves
                if user == position
            ],
            gradients=[(reference(t), moment[m]) for t, m in self._gradients if m in moment],
            shared={
                whose: [own_tensor[t] for t in self._shared[position, whose]]
                for whose in (HEAD, OUTER, INNER)
            },
            calls=[
                (
                    block[c.block],
                    moment[c.start],
                    moment[c.start] + c.stop - c.start,
                    moment[c.start] + c.end - c.start,
                    moment[c.replay],
                    list(map(reference, c.inputs)),
                )
                for c in (structure.calls[n] for n in calls)
            ],
            blocks=[
                b._replace(path=general(b.path)) for b in (structure.blocks[n] for n in blocks)
            ],
            residents=[
                (
                    block[structure.resident_block[n]],
                    int(structure.resident_width[n]),
                    bool(structure.resident_trains[n]),
                )
                for n in residents
            ],
            classes=[general(self._classes[n]) for n in classes],
            sizes={
                name: [formulas[name][n] for n in rows.get(name, moments)] for name in Sizes._fields
            },
        )


class _Numbers(dict[int, int]):
    """A part's own numbers for some of a trace's. -1, which means none, stays as it is."""

    def __init__(self, own: list[int]) -> None:
        super().__init__({number: n for n, number in enumerate(own)} | {NEVER: NEVER})

    def __missing__(self, _: int) -> int:
        raise NoFormula(_UNLIKE)

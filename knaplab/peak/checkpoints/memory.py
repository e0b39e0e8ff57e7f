"""The memory in use at each point of a step, given a choice for each block.

The step's moments are spread out to leave a *slot* for each operation that a block could repeat.
Every use of memory is then an interval of points, whose ends do not depend on any size.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from knaplab.peak.arrays import Ints, Mask
from knaplab.peak.checkpoints.record import OUTSIDE, Record, Structure

# None leaves a block alone. Otherwise it is checkpointed, and these items are saved.
Choice = tuple[str, ...] | None


class Loop(NamedTuple):
    """The loop around a step: whether gradients accumulate, and FSDP2's number of devices."""

    accumulate: bool = True
    shards: int = 1


class Span(NamedTuple):
    """A call on the spread-out points.

    Attributes
    ----------
    first, slots, done
        Its first point, its slots, and the point at which autograd has let go of all its saves.
    tensors, twin_born, twin_dies
        The tensors that recomputing it makes again, and when those twins live.
    items
        For each name that a policy can give, the moments and the tensors that it covers.
    """

    first: int
    slots: range
    done: int
    tensors: Ints
    twin_born: Ints
    twin_dies: Ints
    items: dict[str, tuple[list[int], list[int]]]


class Points:
    """A structure's intervals."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        widths = np.ones(len(structure.ops), np.int64)
        for call in structure.calls:
            if call.replay >= 0:
                widths[call.replay] += call.stop - call.start
        self.of_moment: Ints = np.concatenate(([0], widths.cumsum()))
        self.count, self.turn = int(self.of_moment[-1]), int(self.of_moment[structure.turn])
        self.born, self.dies = self.of_moment[structure.born], self.of_moment[structure.dies]
        self.released = self.of_moment[structure.released]
        self.spans = [self._span(number) for number in range(len(structure.calls))]
        # A checkpoint drops only what its own call made.
        starts = np.array([call.start for call in structure.calls] + [len(structure.ops)])
        self.is_droppable: Mask = structure.born[structure.saved] >= starts[structure.saver]

    def _span(self, number: int) -> Span:
        structure, call = self.structure, self.structure.calls[number]
        first, mine = int(self.of_moment[call.start]), structure.saver == number
        done = int(self.released[mine].max(initial=first))
        if call.replay < 0:
            none = np.zeros(0, np.int64)
            return Span(first, range(0), done, none, none, none, {})
        slot = int(self.of_moment[call.replay])
        begin, middle, end = np.searchsorted(structure.born, (call.start, call.stop, call.end))
        tensors = np.arange(begin, middle)
        twin_born = slot + structure.born[tensors] - call.start
        twin_dies = slot + np.minimum(structure.dies[tensors], call.stop) - call.start
        needed = mine & (structure.saved >= begin) & (structure.released > call.replay)
        np.maximum.at(twin_dies, structure.saved[needed] - begin, self.released[needed])

        path = structure.blocks[call.block].path
        moments, made, barred = defaultdict(list), defaultdict(list), set()
        for moment in range(call.start, call.end):
            module = structure.modules[moment].removeprefix(path).lstrip(".")
            moments[name := f"{module}:{structure.ops[moment]}"].append(moment)
            if not structure.is_savable[moment]:
                barred.add(name)
        named = {moment: name for name, own in moments.items() for moment in own}
        for tensor in range(begin, end):
            made[named[int(structure.born[tensor])]].append(tensor)
        items = {
            name: ([moment for moment in own if moment < call.stop], made[name])
            for name, own in moments.items()
            if name not in barred and own[0] < call.stop
        }
        slots = range(slot, slot + call.stop - call.start)
        return Span(first, slots, done, tensors, twin_born, twin_dies, items)

    def deaths(self, checkpointed: Sequence[bool]) -> Ints:
        """When each tensor is freed, if these calls are checkpointed and save nothing."""
        structure, dies = self.structure, self.dies.copy()
        kept = ~(np.array([*checkpointed, False])[structure.saver] & self.is_droppable)
        np.maximum.at(dies, structure.saved[kept], self.released[kept])
        for call, span, is_on in zip(structure.calls, self.spans, checkpointed, strict=True):
            for tensor in call.inputs if is_on else ():
                dies[tensor] = max(dies[tensor], span.done)
        return dies


@lru_cache(maxsize=32)
def points_of(structure: Structure) -> Points:
    return Points(structure)


class Usage(NamedTuple):
    """The bytes of each kind at each point, and when each tensor is freed."""

    points: Points
    kinds: dict[str, Ints]
    dies: Ints

    @property
    def total(self) -> Ints:
        total: Ints = np.sum(list(self.kinds.values()), axis=0)
        return total

    @property
    def peak(self) -> int:
        return int(self.total.max())


def simulate(record: Record, choices: Sequence[Choice], loop: Loop) -> Usage:
    """Follow a step under a choice for each block."""
    structure, sizes, points = record.structure, record.sizes, points_of(record.structure)
    chosen = [choices[call.block] for call in structure.calls]
    dies = points.deaths([choice is not None for choice in chosen])
    twins, scratch = _Steps(points.count), np.zeros(points.count, np.int64)
    scratch[points.of_moment[:-1]] = sizes.workspace
    for call, span, choice in zip(structure.calls, points.spans, chosen, strict=True):
        if choice is None:
            continue
        remade = sizes.tensor[span.tensors]
        scratch[span.slots.start : span.slots.stop] = sizes.workspace[call.start : call.stop][
            : len(span.slots)
        ]
        for moments, tensors in (span.items[name] for name in choice if name in span.items):
            scratch[[span.slots[moment - call.start] for moment in moments]] = 0
            for tensor in tensors:
                # A saved result takes its twin's place. One that has no twin stays to the end.
                twin = tensor - int(span.tensors[0])
                has_twin = twin < len(remade)
                dies[tensor] = max(dies[tensor], span.twin_dies[twin] if has_twin else span.done)
                if has_twin:
                    remade[twin] = 0
        twins.add(span.twin_born, span.twin_dies, remade)
        overhead = sizes.overhead[call.block]
        twins.add([span.first, span.slots.start], [span.done, span.slots.stop], overhead)

    is_gradient = np.zeros(len(dies), np.bool_)
    is_gradient[structure.gradients] = True
    gradients, exchange = _gradients(record, points, loop, dies)
    is_saved = (points.born < points.turn) & (dies > points.turn)
    kinds = {"gradient": gradients}
    for kind, mask in (("saved", is_saved), ("temporary", ~is_saved & ~is_gradient)):
        kinds[kind] = _Steps(points.count).add(points.born, dies, sizes.tensor * mask).levels()
    kinds = {**kinds, "recomputed": twins.levels(), "temporary": kinds.pop("temporary") + scratch}
    if loop.accumulate:  # `out = model(batch)` keeps the last outputs until the new ones are made.
        kinds["temporary"][: points.turn] += sizes.tensor[structure.outputs].sum()
    return Usage(points, kinds | exchange, dies)


def _gradients(
    record: Record, points: Points, loop: Loop, dies: Ints
) -> tuple[Ints, dict[str, Ints]]:
    """The gradients, and under FSDP2 the gathered weights and the buffers of its collectives."""
    structure, size = record.structure, record.sizes.tensor[record.structure.gradients]
    born, merged = points.born[structure.gradients], points.of_moment[structure.accumulated]
    steps, exchange = _Steps(points.count), {}
    if loop.shards > 1:
        # A whole gradient waits for the end of its block's backward pass, or of the root's.
        owner = _call_at(points, born)
        merged = np.array([span.done for span in points.spans] + [points.count])[owner]
        merged = np.maximum(merged, born + 1)
        exchange = {"exchanged": _exchanged(record, points, loop.shards)}
    if loop.accumulate:
        steps.add(0, points.count, record.gradient_bytes // loop.shards)
    else:
        steps.add(np.minimum(merged, points.count), points.count, size // loop.shards)
    dies[structure.gradients] = merged
    return steps.add(born, merged, size).levels(), exchange


def _call_at(points: Points, at: Ints) -> Ints:
    """The call whose backward pass each point lies in."""
    owner = np.full(len(at), OUTSIDE)
    for number, span in enumerate(points.spans):
        if span.slots:
            owner[(span.slots.start <= at) & (at <= span.done)] = number
    return owner


def _exchanged(record: Record, points: Points, shards: int) -> Ints:
    """FSDP2 with a group for each block and one for the rest, which stays gathered throughout."""
    structure, resident = record.structure, record.sizes.resident
    groups = len(structure.blocks) + 1  # The last is the root's, at index OUTSIDE.
    weights, gradients = np.zeros((2, groups), np.int64)
    np.add.at(weights, structure.resident_block, resident * (structure.resident_width > 0))
    np.add.at(gradients, structure.resident_block, resident * structure.resident_trains)
    steps, end = _Steps(points.count), points.count
    steps.add(0, end - 1, weights[OUTSIDE])
    blocks = [call.block for call in structure.calls]
    firsts = [span.first for span in points.spans] + [points.turn]
    dones = [end, *(span.done for span in points.spans)]
    # A collective's buffer is kept until the next one has been filled, to overlap the two.
    steps.add(0, firsts[0] + 1, weights[OUTSIDE])
    for number, (block, span) in enumerate(zip(blocks, points.spans, strict=True)):
        own, last = weights[block], int(points.of_moment[structure.calls[number].end])
        steps.add(span.first, [last, min(firsts[number + 1] + 1, points.turn)], own)
        if not span.slots:
            continue
        begins = min([span.slots.start, *dones[number + 2 : number + 3]])
        prefetched = (
            points.turn if number + 1 == len(blocks) else points.spans[number + 1].slots.start
        )
        steps.add([min(prefetched or begins, begins), begins], [begins + 1, span.done], own)
        steps.add(span.done, max(span.done, dones[number]), gradients[block])
        steps.add(span.done - 1, span.done, gradients[block] // shards)
    outputs = 2 if structure.device == "cpu" else 1  # gloo reduces into a copy.
    steps.add(end - 1, end, gradients[OUTSIDE] + outputs * gradients[OUTSIDE] // shards)
    return steps.levels()


class _Steps:
    """A sum of intervals."""

    def __init__(self, count: int) -> None:
        self._changes = np.zeros(count + 1, np.int64)

    def add(self, start: object, stop: object, size: object) -> "_Steps":
        starts, stops, sizes = np.broadcast_arrays(start, stop, size)  # type: ignore[arg-type]
        np.add.at(self._changes, starts, sizes)
        np.subtract.at(self._changes, stops, sizes)
        return self

    def levels(self) -> Ints:
        return self._changes[:-1].cumsum()

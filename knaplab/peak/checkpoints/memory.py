"""The memory in use at each point of a step, given a choice for each block."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from knaplab.peak.arrays import Ints
from knaplab.peak.checkpoints.choices import Choice
from knaplab.peak.checkpoints.points import Points, amounts_of, points_of
from knaplab.peak.checkpoints.record import OUTSIDE, Record


class Loop(NamedTuple):
    """The loop around a step.

    Attributes
    ----------
    accumulate
        Whether gradients accumulate over several steps.
    passes
        The forward passes before each backward pass. A record holds them all.
    shards, is_unsynced, stays_gathered
        FSDP2's number of devices, and whether it keeps whole gradients, and whole weights.
    """

    accumulate: bool = True
    shards: int = 1
    passes: int = 1
    is_unsynced: bool = False
    stays_gathered: bool = False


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
    dies, extras = deaths_and_extras(points, choices)
    starts, stops, places = extras.T
    amounts = amounts_of(record)[places]
    is_scratch = (points.workspaces <= places) & (places < points.overheads)
    recomputed = _Steps(points.count).add(starts, stops, amounts * ~is_scratch).levels()
    scratch = _Steps(points.count).add(starts, stops, amounts * is_scratch).levels()
    scratch[points.of_moment[:-1]] += sizes.workspace

    is_gradient = np.zeros(len(dies), np.bool_)
    is_gradient[structure.gradients] = True
    gradients, exchange = _gradients(record, points, loop, dies)
    is_saved = (points.born < points.backward_start) & (dies > points.backward_start)
    is_saved &= ~is_gradient  # A loss in chunks makes the head's gradient in the forward pass.
    kinds = {"gradient": gradients}
    for kind, mask in (("saved", is_saved), ("temporary", ~is_saved & ~is_gradient)):
        kinds[kind] = _Steps(points.count).add(points.born, dies, sizes.tensor * mask).levels()
    kinds = {**kinds, "recomputed": recomputed, "temporary": kinds.pop("temporary") + scratch}
    if loop.accumulate:
        # `out = model(batch)` keeps the last outputs until the new ones are made, and with them
        # all that was saved for a result that the loss does not use.
        outlives = is_saved & (dies >= points.count)
        kinds["temporary"][: points.backward_start] += sizes.tensor[outlives].sum()
    return Usage(points, kinds | exchange, dies)


def deaths_and_extras(points: Points, choices: Sequence[Choice]) -> tuple[Ints, Ints]:
    """When each tensor is freed under a choice for each block, and the intervals that they add."""
    structure, dies = points.structure, points.dies.copy()
    is_outside = structure.saver == OUTSIDE
    np.maximum.at(dies, structure.saved[is_outside], points.released[is_outside])
    extras = [np.zeros((0, 3), np.int64)]
    for number, call in enumerate(structure.calls):
        held, until, own = _footprint(points, number, choices[call.block])
        dies[held] = np.maximum(dies[held], until)
        extras.append(own)
    return dies, np.concatenate(extras)


@lru_cache(maxsize=4096)
def _footprint(points: Points, number: int, choice: Choice) -> tuple[Ints, Ints, Ints]:
    holds, extras = choice.footprint(points, number)
    held, until = np.array(list(holds.items()), np.int64).reshape(-1, 2).T
    return held, until, np.array(list(extras), np.int64).reshape(-1, 3)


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
        exchange = {"exchanged": _exchanged(record, points, loop)}
        steps.add(0, points.count, record.gradient_bytes * loop.is_unsynced)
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


def _exchanged(record: Record, points: Points, loop: Loop) -> Ints:
    """FSDP2 with a group for each block and one for the rest, which stays gathered throughout."""
    structure, resident, shards = record.structure, record.sizes.resident, loop.shards
    groups = len(structure.blocks) + 1  # The last is the root's, at index OUTSIDE.
    weights, gradients = np.zeros((2, groups), np.int64)
    np.add.at(weights, structure.resident_block, resident * (structure.resident_width > 0))
    np.add.at(gradients, structure.resident_block, resident * structure.resident_trains)
    steps, end = _Steps(points.count), points.count
    steps.add(0, end - 1, weights.sum() if loop.stays_gathered else weights[OUTSIDE])
    blocks = [call.block for call in structure.calls]
    firsts = [span.first for span in points.spans] + [points.backward_start]
    dones = [end, *(span.done for span in points.spans)]
    # A collective's buffer is kept until the next one has been filled, to overlap the two.
    steps.add(0, firsts[0] + 1, weights[OUTSIDE])
    for number, (block, span) in enumerate(zip(blocks, points.spans, strict=True)):
        own, last = weights[block], int(points.of_moment[structure.calls[number].end])
        steps.add(span.first, [last, min(firsts[number + 1] + 1, points.backward_start)], own)
        if not span.slots:
            continue
        begins = min([span.slots.start, *dones[number + 2 : number + 3]])
        prefetched = (
            points.backward_start
            if number + 1 == len(blocks)
            else points.spans[number + 1].slots.start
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

"""The memory in use at each position of a step's timeline, given a choice for each block."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from knaplab.peak.checkpoints.choices import Choice
from knaplab.peak.checkpoints.timeline import Timeline, amounts_of, timeline_of
from knaplab.peak.checkpoints.trace import OUTSIDE, Trace
from knaplab.units import Integers


class Loop(NamedTuple):
    """The training loop around a step.

    Attributes
    ----------
    accumulate
        Whether gradients accumulate over several steps.
    passes
        The forward passes before each backward pass. A trace holds them all.
    shards, is_unsynced, stays_gathered
        FSDP2's number of devices, and whether it keeps whole gradients, and whole weights.
    """

    accumulate: bool = True
    shards: int = 1
    passes: int = 1
    is_unsynced: bool = False
    stays_gathered: bool = False


class Usage(NamedTuple):
    """The bytes of each kind at each position, and when each tensor is freed."""

    timeline: Timeline
    kinds: dict[str, Integers]
    dies: Integers

    @property
    def total(self) -> Integers:
        total: Integers = np.sum(list(self.kinds.values()), axis=0)
        return total

    @property
    def peak(self) -> int:
        return int(self.total.max())

    @property
    def peak_between_blocks(self) -> int:
        """The highest level before a block begins, after it is done, or as the passes meet."""
        timeline = self.timeline
        edges = [at for span in timeline.spans for at in (span.first - 1, span.done)]
        return int(self.total.take([timeline.backward_start - 1, *edges], mode="clip").max())


def simulate(trace: Trace, choices: Sequence[Choice], loop: Loop) -> Usage:
    """Simulate a step's memory under a choice for each block."""
    structure, sizes, timeline = trace.structure, trace.sizes, timeline_of(trace.structure)
    dies, extras = deaths_and_extras(timeline, choices)
    starts, stops, places = extras.T
    amounts = amounts_of(trace)[places]
    is_scratch = (timeline.workspaces <= places) & (places < timeline.overheads)
    copies = _Intervals(timeline.count).add(starts, stops, amounts * ~is_scratch).levels()
    scratch = _Intervals(timeline.count).add(starts, stops, amounts * is_scratch).levels()
    scratch[timeline.of_operation[:-1]] += sizes.workspace

    is_gradient = np.zeros(len(dies), np.bool_)
    is_gradient[structure.gradients] = True
    gradients, exchange = _gradients(trace, timeline, loop, dies)
    is_saved = (timeline.born < timeline.backward_start) & (dies > timeline.backward_start)
    is_saved &= ~is_gradient  # A loss in chunks makes the head's gradient in the forward pass.
    saved, temporary = (
        _Intervals(timeline.count).add(timeline.born, dies, sizes.tensor * mask).levels()
        for mask in (is_saved, ~is_saved & ~is_gradient)
    )
    temporary += scratch
    if loop.accumulate:
        # `out = model(batch)` keeps the last outputs until the new ones are made, and with them
        # all that was saved for a result that the loss does not use.
        outlives = is_saved & (dies >= timeline.count)
        temporary[: timeline.backward_start] += sizes.tensor[outlives].sum()
    kinds = {"gradient": gradients, "saved": saved, "recomputed": copies, "temporary": temporary}
    return Usage(timeline, kinds | exchange, dies)


def deaths_and_extras(timeline: Timeline, choices: Sequence[Choice]) -> tuple[Integers, Integers]:
    """When each tensor is freed under a choice for each block, and the intervals that they add."""
    structure, dies = timeline.structure, timeline.dies.copy()
    is_outside = structure.saver == OUTSIDE
    np.maximum.at(dies, structure.saved[is_outside], timeline.released[is_outside])
    extras = [np.zeros((0, 3), np.int64)]
    for number, call in enumerate(structure.calls):
        held, until, own = _footprint(timeline, number, choices[call.block])
        dies[held] = np.maximum(dies[held], until)
        extras.append(own)
    return dies, np.concatenate(extras)


@lru_cache(maxsize=4096)
def _footprint(
    timeline: Timeline, number: int, choice: Choice
) -> tuple[Integers, Integers, Integers]:
    holds, extras = choice.footprint(timeline, number)
    held, until = np.array(list(holds.items()), np.int64).reshape(-1, 2).T
    return held, until, np.array(list(extras), np.int64).reshape(-1, 3)


def _gradients(
    trace: Trace, timeline: Timeline, loop: Loop, dies: Integers
) -> tuple[Integers, dict[str, Integers]]:
    """The gradients, and under FSDP2 the gathered weights and the buffers of its collectives."""
    structure, size = trace.structure, trace.sizes.tensor[trace.structure.gradients]
    born, merged = timeline.born[structure.gradients], timeline.of_operation[structure.accumulated]
    steps, exchange = _Intervals(timeline.count), {}
    if loop.shards > 1:
        # A whole gradient waits for the end of its block's backward pass, or of the root's.
        owner = _call_at(timeline, born)
        merged = np.array([span.done for span in timeline.spans] + [timeline.count])[owner]
        merged = np.maximum(merged, born + 1)
        exchange = {"exchanged": _exchanged(trace, timeline, loop)}
        steps.add(0, timeline.count, trace.gradient_bytes * loop.is_unsynced)
    if loop.accumulate:
        steps.add(0, timeline.count, trace.gradient_bytes // loop.shards)
    else:
        steps.add(np.minimum(merged, timeline.count), timeline.count, size // loop.shards)
    dies[structure.gradients] = merged
    return steps.add(born, merged, size).levels(), exchange


def _call_at(timeline: Timeline, at: Integers) -> Integers:
    """The call whose backward pass each position lies in."""
    owner = np.full(len(at), OUTSIDE)
    for number, span in enumerate(timeline.spans):
        if span.recomputation:
            owner[(span.recomputation.start <= at) & (at <= span.done)] = number
    return owner


def _exchanged(trace: Trace, timeline: Timeline, loop: Loop) -> Integers:
    """FSDP2's memory, with a group for each block and a root group that stays gathered."""
    structure, resident, shards = trace.structure, trace.sizes.resident, loop.shards
    groups = len(structure.blocks) + 1  # The last is the root's, at index OUTSIDE.
    weights, gradients = np.zeros((2, groups), np.int64)
    np.add.at(weights, structure.resident_block, resident * (structure.resident_width > 0))
    np.add.at(gradients, structure.resident_block, resident * structure.resident_trains)
    steps, end = _Intervals(timeline.count), timeline.count
    steps.add(0, end - 1, weights.sum() if loop.stays_gathered else weights[OUTSIDE])
    blocks = [call.block for call in structure.calls]
    firsts = [span.first for span in timeline.spans] + [timeline.backward_start]
    dones = [end, *(span.done for span in timeline.spans)]
    # A collective's buffer is kept until the next one has been filled, to overlap the two.
    steps.add(0, firsts[0] + 1, weights[OUTSIDE])
    for number, (block, span) in enumerate(zip(blocks, timeline.spans, strict=True)):
        own, last = weights[block], int(timeline.of_operation[structure.calls[number].end])
        steps.add(span.first, [last, min(firsts[number + 1] + 1, timeline.backward_start)], own)
        if not span.recomputation:
            continue
        begins = min([span.recomputation.start, *dones[number + 2 : number + 3]])
        prefetched = (
            timeline.backward_start
            if number + 1 == len(blocks)
            else timeline.spans[number + 1].recomputation.start
        )
        steps.add([min(prefetched or begins, begins), begins], [begins + 1, span.done], own)
        steps.add(span.done, max(span.done, dones[number]), gradients[block])
        steps.add(span.done - 1, span.done, gradients[block] // shards)
    outputs = 2 if structure.device == "cpu" else 1  # gloo reduces into a copy.
    steps.add(end - 1, end, gradients[OUTSIDE] + outputs * gradients[OUTSIDE] // shards)
    return steps.levels()


class _Intervals:
    """Adds up sizes that each last for an interval of positions."""

    def __init__(self, count: int) -> None:
        self._changes = np.zeros(count + 1, np.int64)

    def add(self, start: object, stop: object, size: object) -> "_Intervals":
        starts, stops, sizes = np.broadcast_arrays(start, stop, size)  # type: ignore[arg-type]
        np.add.at(self._changes, starts, sizes)
        np.subtract.at(self._changes, stops, sizes)
        return self

    def levels(self) -> Integers:
        return self._changes[:-1].cumsum()

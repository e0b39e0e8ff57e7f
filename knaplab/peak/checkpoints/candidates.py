"""The candidate choices for each call of a block, with the time and the memory of each.

Calls nest: the first to run forward is the last to run backward. So each call has a *window*, its
part of both passes, in which every earlier call adds only the bytes that it holds in between. A
plan fits if, for each call, those bytes and the peak of its own window are within the limit.
Memory is counted relative to the step with every block checkpointed.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from knaplab.peak.checkpoints.call_times import CallTimes, call_times_of
from knaplab.peak.checkpoints.choices import Choice, Keep, Recompute
from knaplab.peak.checkpoints.simulation import Loop, deaths_and_extras, simulate
from knaplab.peak.checkpoints.timeline import amounts_of, timeline_of
from knaplab.peak.checkpoints.trace import OUTSIDE, Structure, Trace
from knaplab.problem import Problem
from knaplab.solving import frontier
from knaplab.units import Integers

_MOST_SUBSETS = 200


class Candidates(NamedTuple):
    """One call's choices. The first is no checkpoint, and the second a full one.

    Attributes
    ----------
    time, held, window_peak
        For each choice: the nanoseconds that it adds, the bytes that it adds to later windows,
        and the most memory in its own window.
    items
        Each item's name, the bytes that saving it holds, and the nanoseconds that it spares.
    is_complete
        Whether, for any bytes held, a choice here is the quickest of all sets of items.
    """

    choices: list[Choice]
    time: Integers
    held: Integers
    window_peak: Integers
    items: list[tuple[str, int, int]]
    is_complete: bool = True


class _Window(NamedTuple):
    """How a call's choices change its window, as intervals that each add or take away a value.

    Row 0 is no checkpoint, and each further row an item. Column ``between`` stands for all the
    positions between the two passes. ``values`` are indices in `amounts_of`.
    """

    positions: Integers
    between: int
    rows: int
    starts: Integers
    stops: Integers
    values: Integers
    signs: Integers


def candidates_of(trace: Trace, loop: Loop) -> list[Candidates]:
    """Return the candidates of each call, in order."""
    structure = trace.structure
    base = simulate(trace, all_checkpointed(structure), loop).total
    values, candidates = amounts_of(trace), []
    used = {call.block for call in structure.calls if call.replay >= 0}
    calls = zip(structure.calls, call_times_of(trace), _windows(structure), strict=True)
    for call, times, window in calls:
        level = base[window.positions]
        level[window.between] = 0
        if not structure.blocks[call.block].can_checkpoint:
            nothing = np.zeros(1, np.int64)
            candidates.append(Candidates([Keep()], nothing, nothing, level.max(keepdims=True), []))
            continue
        steps = np.zeros(window.rows * (len(level) + 1), np.int64)
        amounts = window.signs * values[window.values]
        np.add.at(steps, window.starts, amounts)
        np.subtract.at(steps, window.stops, amounts)
        changes = steps.cumsum().reshape(window.rows, -1)[:, :-1]
        held = changes[1:, window.between].tolist()
        choices, time, subsets, is_complete = _worth_considering(times, tuple(held))
        # Floats multiply far faster, and hold these sums of bytes exactly.
        saving = (subsets @ changes[1:].astype(np.float64)).astype(np.int64)
        profiles = np.vstack([changes[:1], saving])
        items = list(zip((item[0] for item in times.items), held, times.gains()[0], strict=True))
        window_peak = (profiles + level).max(axis=1)
        if call.block not in used:
            # Its saves may outlive the step, which no window shows, and its checkpoint is free.
            window_peak[0] = simulate(trace, [Keep()] * len(structure.blocks), loop).peak
        candidates.append(
            Candidates(choices, time, profiles[:, window.between], window_peak, items, is_complete)
        )
    return candidates


def all_checkpointed(structure: Structure) -> list[Choice]:
    """A full checkpoint of each block that can have one."""
    return [Recompute() if block.can_checkpoint else Keep() for block in structure.blocks]


@lru_cache(maxsize=256)
def _worth_considering(
    times: CallTimes, held: tuple[int, ...]
) -> tuple[list[Choice], Integers, np.ndarray, bool]:
    """No checkpoint, a full one, and the knapsack's answer for every budget.

    Also return their prices, each checkpoint's items as 0 and 1, and whether the list is complete.
    """
    gains, is_exact = times.gains()
    curve = frontier(Problem(held, gains, 0), max_points=_MOST_SUBSETS)
    plans = [curve._points.plan(position) for position in range(len(curve))]
    rows = [np.zeros(len(held), np.bool_), *(plan for plan in plans if plan.any())]
    names = [name for name, _, _ in times.items]
    choices: list[Choice] = [Keep(), *(Recompute(tuple(compress(names, row))) for row in rows)]
    time = np.array([choice.price(times) for choice in choices], np.int64)
    return choices, time, np.array(rows, np.float64), is_exact and curve.tolerance == 0


@lru_cache(maxsize=32)
def _windows(structure: Structure) -> list[_Window]:
    timeline = timeline_of(structure)
    spans, (dies, _) = timeline.spans, deaths_and_extras(timeline, all_checkpointed(structure))
    forward = [0, *(span.first for span in spans[1:]), timeline.backward_start]
    backward = [timeline.backward_start]  # From the last call to the first.
    for span, later in zip(spans[-2::-1], spans[:0:-1], strict=True):
        begins = min(later.done, span.recomputation.start) if span.recomputation else later.done
        backward.append(max(begins, backward[-1]))
    backward = [timeline.count, *backward[::-1]]

    # For each tensor, the calls that could hold it, and until when.
    full = [Recompute().footprint(timeline, number) for number in range(len(spans))]
    holders: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for number in (OUTSIDE, *range(len(spans))):
        holds = timeline.saves(structure.saver == number)
        for tensor, until in (holds if number == OUTSIDE else holds | full[number].holds).items():
            holders[tensor][number] = until

    windows = []
    for number, (span, base) in enumerate(zip(spans, full, strict=True)):
        rows: list[Choice] = [Keep(), *(Recompute((name,)) for name in span.items)]
        intervals = []
        for row, choice in enumerate(rows):
            holds, extras = choice.footprint(timeline, number)
            intervals += [(row, *extra, 1) for extra in extras - base.extras]
            intervals += [(row, *extra, -1) for extra in base.extras - extras]
            intervals += [(row, dies[t], until, t, 1) for t, until in holds.items()]
            for tensor in (t for t, until in base.holds.items() if holds.get(t, 0) < until):
                others = [until for holder, until in holders[tensor].items() if holder != number]
                freed = max([timeline.dies[tensor], holds.get(tensor, 0), *others])
                intervals.append((row, freed, dies[tensor], tensor, -1))
        edges = *forward[number : number + 2], backward[number + 1], backward[number]
        windows.append(_folded(np.array(intervals), len(rows), *edges))
    return windows


def _folded(
    intervals: Integers, rows: int, first: int, leaves: int, returns: int, last: int
) -> _Window:
    """Fold the positions from ``leaves`` to ``returns`` into one, rounding memory up."""
    row, start, stop, values, signs = intervals[intervals[:, 1] < intervals[:, 2]].T
    between, width = leaves - first, leaves - first + 1 + last - returns

    def local(at: Integers, rounds_up: np.ndarray) -> Integers:
        inside = np.where(at >= returns, between + 1 + at - returns, between + rounds_up)
        return np.where(at <= leaves, at - first, inside).clip(0, width)

    starts, stops = local(start, signs < 0), local(stop, signs > 0)
    positions = np.concatenate([np.arange(first, leaves), [0], np.arange(returns, last)])
    offset = row * (width + 1)
    stops = np.maximum(starts, stops)
    return _Window(positions, between, rows, offset + starts, offset + stops, values, signs)

"""The choices worth considering for each call of a block, with what each costs and holds.

Calls nest: the first to run forward is the last to run backward. So each call has a *window*, its
part of both passes, in which every earlier call adds only the bytes that it holds in between. A
plan fits if, for each call, those bytes and the top of its own window are within the limit.
Memory is counted from the step with every block checkpointed.
"""

from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from knaplab.peak.arrays import Ints
from knaplab.peak.checkpoints.memory import Choice, Loop, points_of, simulate
from knaplab.peak.checkpoints.prices import PRICES, kernel_times
from knaplab.peak.checkpoints.record import Record, Structure
from knaplab.problem import Problem
from knaplab.solvers import frontier

_MOST_SUBSETS = 200


class Menu(NamedTuple):
    """One call's choices. The first is to leave it alone, and the second a plain checkpoint.

    Attributes
    ----------
    time, held, top
        For each choice: the nanoseconds that it adds, the bytes that it adds to later windows,
        and the most memory in its own window.
    items
        Each item's name, the bytes that saving it holds, and the nanoseconds that it spares.
    is_complete
        Whether, for any bytes held, a choice here is the quickest of all sets of items.
    """

    choices: list[Choice]
    time: Ints
    held: Ints
    top: Ints
    items: list[tuple[str, int, int]]
    is_complete: bool = True


class _Window(NamedTuple):
    """How a call's choices change its window, as intervals that each add or take away a value.

    Row 0 is leaving it alone, and each further row an item. Column ``between`` stands for all the
    points between the two passes. ``values`` index the tensors, workspaces and overheads in turn.
    """

    points: Ints
    between: int
    rows: int
    starts: Ints
    stops: Ints
    values: Ints
    signs: Ints


def menus_of(record: Record, loop: Loop) -> list[Menu]:
    structure, sizes, prices = record.structure, record.sizes, PRICES[record.structure.device]
    base = simulate(record, everything(structure), loop).total
    values = np.concatenate([sizes.tensor, sizes.workspace, sizes.overhead])
    times, menus = kernel_times(record), []
    spans = points_of(structure).spans
    for call, span, window in zip(structure.calls, spans, _windows(structure), strict=True):
        level = base[window.points]
        level[window.between] = 0
        if not structure.blocks[call.block].can_checkpoint:
            nothing = np.zeros(1, np.int64)
            menus.append(Menu([None], nothing, nothing, level.max(keepdims=True), []))
            continue
        steps = np.zeros(window.rows * (len(level) + 1), np.int64)
        amounts = window.signs * values[window.values]
        np.add.at(steps, window.starts, amounts)
        np.subtract.at(steps, window.stops, amounts)
        changes = steps.cumsum().reshape(window.rows, -1)[:, :-1]
        held = changes[1:, window.between].tolist()
        spared = [int(times[moments].sum()) for moments, _ in span.items.values()]
        subsets, is_complete = _best_subsets(tuple(held), tuple(spared))
        # Floats multiply far faster, and hold these sums of bytes exactly.
        saving = (subsets @ changes[1:].astype(np.float64)).astype(np.int64)
        profiles = np.vstack([changes[:1], saving])

        repeated = slice(call.start, call.start + len(span.slots))
        again = int(structure.dispatches[repeated].sum())
        plain = 1 + int(times[repeated].sum()) + prices.dispatch * again
        policy = prices.policy * (again + int(structure.dispatches[call.start : call.end].sum()))
        time = plain + policy - subsets.astype(np.int64) @ np.array(spared, np.int64)
        time[0] = plain
        menus.append(
            Menu(
                [None, *_named(tuple(span.items), tuple(held), tuple(spared))],
                np.concatenate(([0], time)),
                profiles[:, window.between],
                (profiles + level).max(axis=1),
                list(zip(span.items, held, spared, strict=True)),
                is_complete,
            )
        )
    return menus


def everything(structure: Structure) -> list[Choice]:
    """A plain checkpoint of each block that can have one."""
    return [() if block.can_checkpoint else None for block in structure.blocks]


@lru_cache(maxsize=256)
def _best_subsets(held: tuple[int, ...], spared: tuple[int, ...]) -> tuple[np.ndarray, bool]:
    """Saving nothing, then the knapsack's answer for every budget: a row of 0 and 1 for each."""
    curve = frontier(Problem(held, spared, 0), max_points=_MOST_SUBSETS)
    plans = [curve._points.plan(point) for point in range(len(curve))]
    rows = [np.zeros(len(held), np.bool_), *(plan for plan in plans if plan.any())]
    return np.array(rows, np.float64), curve.tolerance == 0


@lru_cache(maxsize=256)
def _named(names: tuple[str, ...], held: tuple[int, ...], spared: tuple[int, ...]) -> list[Choice]:
    subsets = _best_subsets(held, spared)[0].tolist()
    return [tuple(name for name, on in zip(names, row, strict=True) if on) for row in subsets]


@lru_cache(maxsize=32)
def _windows(structure: Structure) -> list[_Window]:
    points, calls = points_of(structure), structure.calls
    spans = points.spans
    dies = points.deaths([structure.blocks[call.block].can_checkpoint for call in calls])
    forward = [0, *(span.first for span in spans[1:]), points.turn]
    backward = [points.turn]  # From the last call to the first.
    for span, later in zip(spans[-2::-1], spans[:0:-1], strict=True):
        begins = min(later.done, span.slots.start) if span.slots else later.done
        backward.append(max(begins, backward[-1]))
    backward = [points.count, *backward[::-1]]

    # Until when anything could hold each tensor, by the call that would.
    holders: defaultdict[int, dict[int, int]] = defaultdict(dict)
    saves = structure.saved.tolist(), structure.saver.tolist(), points.released.tolist()
    saved_until: defaultdict[int, dict[int, int]] = defaultdict(dict)
    for tensor, saver, until in zip(*saves, strict=True):
        saved_until[saver][tensor] = max(until, saved_until[saver].get(tensor, 0))
        holders[tensor][saver] = saved_until[saver][tensor]
    for number, call in enumerate(calls):
        for tensor in call.inputs:
            holders[tensor][number] = spans[number].done

    windows = []
    workspace, overhead = len(structure.born), len(structure.born) + len(structure.ops)
    for number, (call, span) in enumerate(zip(calls, spans, strict=True)):
        mine = saved_until[number]
        twins = dict(zip(span.tensors.tolist(), span.twin_born.tolist(), strict=True))
        twin_dies = dict(zip(twins, span.twin_dies.tolist(), strict=True))
        intervals = [
            (0, span.first, span.done, overhead + call.block, -1),
            (0, span.slots.start, span.slots.stop, overhead + call.block, -1),
            *((0, dies[tensor], until, tensor, 1) for tensor, until in mine.items()),
            *((0, born, twin_dies[tensor], tensor, -1) for tensor, born in twins.items()),
            *((0, at, at + 1, workspace + call.start + k, -1) for k, at in enumerate(span.slots)),
        ]
        for tensor in call.inputs:
            others = [until for holder, until in holders[tensor].items() if holder != number]
            freed = max([points.dies[tensor], mine.get(tensor, 0), *others])
            intervals.append((0, freed, dies[tensor], tensor, -1))
        for row, (moments, tensors) in enumerate(span.items.values(), start=1):
            for moment in moments:
                at = span.slots[moment - call.start]
                intervals.append((row, at, at + 1, workspace + moment, -1))
            intervals += [(row, dies[t], twins.get(t, span.done), t, 1) for t in tensors]
        edges = *forward[number : number + 2], backward[number + 1], backward[number]
        windows.append(_folded(np.array(intervals), 1 + len(span.items), *edges))
    return windows


def _folded(
    intervals: Ints, rows: int, first: int, leaves: int, returns: int, last: int
) -> _Window:
    """Fold the points from ``leaves`` to ``returns`` into one, erring towards more memory."""
    row, start, stop, values, signs = intervals[intervals[:, 1] < intervals[:, 2]].T
    between, width = leaves - first, leaves - first + 1 + last - returns

    def local(at: Ints, rounds_up: np.ndarray) -> Ints:
        inside = np.where(at >= returns, between + 1 + at - returns, between + rounds_up)
        return np.where(at <= leaves, at - first, inside).clip(0, width)

    starts, stops = local(start, signs < 0), local(stop, signs > 0)
    points = np.concatenate([np.arange(first, leaves), [0], np.arange(returns, last)])
    offset = row * (width + 1)
    stops = np.maximum(starts, stops)
    return _Window(points, between, rows, offset + starts, offset + stops, values, signs)

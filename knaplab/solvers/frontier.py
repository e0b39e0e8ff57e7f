"""The Pareto frontier of memory and runtime: the best plan for every budget, from one pass."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import OutOfMemory
from knaplab.problem import Problem, Solution, Status, as_plotly, chart_of
from knaplab.solvers.support import integers
from knaplab.solvers.support.control import Control
from knaplab.units import INT64_MAX, Integers, Mask, format_runtime

if TYPE_CHECKING:
    import plotly.graph_objects

_WORK = 4 * 10**8  # Points times bundles: a few seconds, and 100 MB of decisions at most.
_MOST_RETRIES = 64
_RAM_CAP = 500 * 10**6  # Where `core` needs more, the curve's own plan is given.


class _Corners(NamedTuple):
    """A curve in int64 units, the most that it may be missing, and each point's plan."""

    memory: Integers
    runtime: Integers
    tolerance: int
    plan: Callable[[int], Mask]


@dataclass(frozen=True, eq=False, repr=False)
class Frontier:
    """The most runtime that each budget can save.

    Attributes
    ----------
    memory, runtime_saved
        The corners of the staircase, both rising.
    tolerance
        The most runtime by which the curve may fall short at any budget: 0 unless it was thinned.
    """

    problem: Problem
    memory: NDArray[Any]
    runtime_saved: NDArray[Any]
    tolerance: int | float
    _int64: integers.Int64Problem
    _points: _Corners
    _max_points: int

    def at(self, budget: float | str) -> Solution:
        """The plan for a budget: a number, "2 GiB" or "30%".

        Many plans may reach one point. Unless the curve was thinned, this is the one of `solve`.
        """
        from knaplab.solvers import dispatch  # It loads numba.

        problem, int64, points = self.problem.with_budget(budget), self._int64, self._points
        if not points.tolerance:
            with suppress(OutOfMemory):
                solved = dispatch.run(problem, "core", Control(ram_cap=_RAM_CAP))
                if solved.status is Status.OPTIMAL:
                    return replace(solved, solver="frontier")

        def point(room: int) -> int:
            return int(points.memory.searchsorted(min(room, INT64_MAX), side="right")) - 1

        room = integers.budget_digits(problem) // int64.memory_unit
        surely, perhaps = point(room), point(room + len(problem) * int64.memory_is_rounded)
        bound = min(int(points.runtime[perhaps]) + points.tolerance, int(points.runtime[-1]))
        # Where sizes had to be rounded up, a point just past the budget may fit after all.
        plans = map(points.plan, range(perhaps, surely, -1)[:_MOST_RETRIES])
        plan = next((plan for plan in plans if integers.fits(problem, plan)), None)
        plan = points.plan(surely) if plan is None else plan
        reason = "the curve was thinned" if points.tolerance else ""
        return integers.verified(problem, "frontier", plan, bound * int64.runtime_unit, reason)

    def plot(self) -> "plotly.graph_objects.Figure":
        """The Trade-off tab's chart: the share of the runtime that each budget recomputes."""
        return as_plotly(chart_of(self))

    def __reduce__(self) -> tuple[Any, ...]:
        return build_frontier, (self.problem, self._max_points)

    def __len__(self) -> int:
        return len(self.memory)

    def __repr__(self) -> str:
        missing = format_runtime(self.tolerance, self.problem.runtime_unit)
        accuracy = f"thinned to within {missing}" if self.tolerance else "exact"
        warning = self.problem.warning and f"; warning: {self.problem.warning}"
        return f"<Frontier of {len(self):,} points, {accuracy}{warning}>"


def build_frontier(problem: Problem, max_points: int) -> Frontier:
    sizes, costs = problem._exact_memory, problem._exact_runtime
    int64 = integers.to_int64(problem, sizes.total(), sizes_up=True)
    memory, runtime = int64.memory, int64.runtime
    free = (memory == 0) & (runtime > 0)
    order = np.flatnonzero((memory > 0) & (runtime > 0))
    order = order[np.lexsort((runtime[order], memory[order], -(runtime[order] / memory[order])))]
    points = _undominated(int64, order, free, max_points) or _prefixes(
        int64, order, free, max_points
    )
    return Frontier(
        problem,
        _in_own_units(points.memory, int64.memory_unit, sizes.scale),
        _in_own_units(points.runtime, int64.runtime_unit, costs.scale),
        costs.value(points.tolerance * int64.runtime_unit),
        int64,
        points,
        max_points,
    )


def _undominated(
    int64: integers.Int64Problem, order: Integers, free: Mask, max_points: int
) -> _Corners | None:
    """Merge in each bundle of identical items. Give up if greedy prefixes would be closer."""
    from knaplab.solvers.support import states  # It loads numba.

    memory, runtime = int64.memory[order], int64.runtime[order]
    copies = states.bundles(memory, runtime)
    limit = min(max_points, _WORK // max(1, len(copies)))
    if limit < min(max_points, 1000):
        return None
    current = np.array([(0, int64.runtime.dot(free), 0)], dtype=states.STATE)
    lists = [np.empty(0, dtype=states.STATE)] * 2
    cursor = np.zeros(1, dtype=states.CURSOR)[0]
    words, length, tolerance, start = [np.zeros(1, dtype=np.int64)], 1, 0, 0
    for step, count in enumerate(copies):
        if step and step % states.WORD_BITS == 0:
            words.append(current["history"].copy())
            current["history"] = (length + np.arange(len(current))) << states.WORD_BITS
            length += len(current)
        change = (count * int(memory[start]), count * int(runtime[start]))
        if len(lists[step % 2]) < 2 * len(current):  # Fresh pages would cost more than the merge.
            lists[step % 2] = np.empty(8 * len(current), dtype=states.STATE)
        merged, start = lists[step % 2], start + count
        while not states.merge(current, merged, cursor, change, step, INT64_MAX, 0, (1, 0), (0, 1)):
            pass
        current = merged[: cursor["written"]]
        if len(current) > limit:
            survivors, lost = _thin(current["runtime"], limit // 2)
            current, tolerance = current[survivors], tolerance + lost
            if tolerance > int(runtime.max()) + int(runtime.sum()) // max_points:
                return None
    trail, histories = np.concatenate(words), current["history"].copy()

    def plan(point: int) -> Mask:
        is_saved = free.copy()
        is_saved[order] = states.decisions(int(histories[point]), len(copies), trail).repeat(copies)
        return is_saved

    return _Corners(current["memory"].copy(), current["runtime"].copy(), tolerance, plan)


def _prefixes(
    int64: integers.Int64Problem, order: Integers, free: Mask, max_points: int
) -> _Corners:
    """Approximate the curve by greedy prefixes, each within one item's runtime of the best."""
    memory = np.concatenate(([0], int64.memory[order])).cumsum()
    runtime = np.concatenate(([int64.runtime.dot(free)], int64.runtime[order])).cumsum()
    counts, lost = np.arange(len(memory)), 0
    if len(memory) > max_points:
        counts, lost = _thin(runtime, max_points)
    misordered = math.ceil(1e-15 * int(runtime[-1]))  # The ratios were compared as floats.

    def plan(point: int) -> Mask:
        is_saved = free.copy()
        is_saved[order[: counts[point]]] = True
        return is_saved

    tolerance = int(int64.runtime[order].max()) + lost + misordered
    return _Corners(memory[counts], runtime[counts], tolerance, plan)


def _thin(runtime: Integers, points: int) -> tuple[Integers, int]:
    """Keep the first point of each band of runtime, and the last. Return them and the loss."""
    band = (runtime - runtime[0]) // (int(runtime[-1] - runtime[0]) // (points - 1) + 1)
    kept = np.union1d(np.flatnonzero(np.diff(band, prepend=-1)), [len(runtime) - 1])
    return kept, int((runtime[kept[1:] - 1] - runtime[kept[:-1]]).max())


def _in_own_units(values: Integers, unit: int, scale: int) -> NDArray[Any]:
    if scale == 1 and int(values[-1]) * unit <= INT64_MAX:
        own: NDArray[Any] = values * unit
    elif unit == 1 and max(scale, int(values[-1])) < 2**53:
        own = values / scale
    else:
        wide = values.astype(object) * unit
        own = wide if scale == 1 else (wide / scale).astype(np.float64)
    own.flags.writeable = False
    return own

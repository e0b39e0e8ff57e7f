"""PyTorch's four knapsack functions, under their own names and with no need of torch.

Each returns ``(runtime, saved, recomputed)``, with the indices in the order that PyTorch gives
them. None returns a plan over budget, and bad input raises `knaplab.InvalidProblem`.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from knaplab.problem import Problem
from knaplab.solvers.support.integers import budget_digits, totals
from knaplab.solvers.support.kernels import kernel
from knaplab.solvers.support.needs import TORCH_CELLS
from knaplab.solving import solve
from knaplab.units import Integers, Mask, as_fraction

__all__ = ["dp_knapsack", "dp_knapsack_sliding_hirschberg", "greedy_knapsack", "ilp_knapsack"]

Result = tuple[float, list[int], list[int]]

_ROWS = 4  # A part of this many items is solved with a table: no more rows than halving it takes.


def dp_knapsack(memory: Sequence[float], runtime: Sequence[float], max_memory: float) -> Result:
    """The best plan on a grid of 1e-4, by a table of items and cells.

    Sizes round up to the grid and the budget down. Between equal plans, earlier items win.
    """
    problem = Problem(memory, runtime, max_memory)
    return _result(problem, _by_table(*_on_grid(problem)), backwards=True)


def dp_knapsack_sliding_hirschberg(
    memory: Sequence[float], runtime: Sequence[float], max_memory: float
) -> Result:
    """The plan of `dp_knapsack`, in the memory of a few rows of its table."""
    problem = Problem(memory, runtime, max_memory)
    return _result(problem, _by_halves(*_on_grid(problem)), backwards=True)


def ilp_knapsack(memory: Sequence[float], runtimes: Sequence[float], max_memory: float) -> Result:
    """The best plan for the exact sizes, by SciPy's integer programming."""
    problem = Problem(memory, runtimes, max_memory)
    return _result(problem, solve(problem, "ilp").is_saved)


def greedy_knapsack(
    memory: Sequence[float], runtimes: Sequence[float], max_memory: float
) -> Result:
    """Save items in order of runtime for each byte, while they fit. This can miss the optimum."""
    problem = Problem(memory, runtimes, max_memory)
    with np.errstate(all="ignore"):
        ratios = np.where(problem.memory > 0, problem.runtime / problem.memory, math.inf)
    order = np.argsort(-ratios, kind="stable").tolist()
    sizes, is_useful = problem._exact_memory.digits.tolist(), (problem.runtime > 0).tolist()
    is_saved, room = np.zeros(len(sizes), dtype=bool), budget_digits(problem)
    for item in order:
        if is_useful[item] and sizes[item] <= room:
            is_saved[item], room = True, room - sizes[item]
    saved, recomputed = [i for i in order if is_saved[i]], [i for i in order if not is_saved[i]]
    return float(totals(problem, is_saved)[1]), saved, recomputed


def _result(problem: Problem, is_saved: Mask, *, backwards: bool = False) -> Result:
    saved, recomputed = np.flatnonzero(is_saved).tolist(), np.flatnonzero(~is_saved).tolist()
    return float(totals(problem, is_saved)[1]), saved, recomputed[::-1] if backwards else recomputed


def _on_grid(problem: Problem) -> tuple[Integers, Integers, int]:
    """Sizes and the budget in cells, and runtimes as integers. A useless item has 0 of both."""
    budget = math.floor(as_fraction(problem.budget) * TORCH_CELLS)
    sizes, scale = problem._exact_memory
    cells = -(-sizes.astype(object) * TORCH_CELLS // scale)
    costs = problem._exact_runtime.digits.astype(object)
    is_useful = (cells <= budget) & (costs > 0)
    cells, costs = cells * is_useful, costs * is_useful
    step = math.gcd(*cells) or 1
    # Only runtimes that differ in the 19th digit of their total are rounded.
    unit = max(1, math.ceil(Fraction(sum(costs), 2**62)))
    grid = Problem(
        (cells // step).tolist(), (-(-costs // unit)).tolist(), min(budget, sum(cells)) // step
    )
    return grid.memory.astype(np.int64), grid.runtime.astype(np.int64), int(grid.budget)


def _by_table(cells: Integers, costs: Integers, budget: int) -> Mask:
    return solve(Problem(cells, costs, budget), "dp").is_saved


def _by_halves(cells: Integers, costs: Integers, budget: int) -> Mask:
    """Hirschberg's recursion, split where the table's backtrack passes, so that ties agree."""
    if len(cells) <= _ROWS or cells.sum() <= budget:
        return _by_table(cells, costs, budget)
    middle = len(cells) // 2
    early = _crossing(cells, costs, budget, middle)
    first = _by_halves(cells[:middle], costs[:middle], early)
    return np.concatenate([first, _by_halves(cells[middle:], costs[middle:], budget - early)])


@kernel
def _crossing(cells: Integers, costs: Integers, budget: int, middle: int) -> int:
    """The cell at which the walk back through the table would cross row ``middle``.

    ``origin`` holds that cell for each cell of the current row. An item is taken only where it
    gains, which is what favours the earlier ones.
    """
    best, origin = np.zeros(budget + 1, np.int64), np.arange(budget + 1)
    next_best, next_origin = best.copy(), origin.copy()
    for item in range(len(cells)):
        size, cost = min(cells[item], budget + 1), costs[item]
        stay, move, out = best[size:], best[: budget + 1 - size], next_best[size:]
        if item >= middle:
            kept, moved, ends = origin[size:], origin[: len(move)], next_origin[size:]
            for cell in range(len(move)):
                here, there = kept[cell], moved[cell]
                ends[cell] = there if move[cell] + cost > stay[cell] else here
            for cell in range(size):
                next_origin[cell] = origin[cell]
            origin, next_origin = next_origin, origin
        for cell in range(len(move)):
            out[cell] = max(stay[cell], move[cell] + cost)
        for cell in range(size):
            next_best[cell] = best[cell]
        best, next_best = next_best, best
    return int(origin[budget])

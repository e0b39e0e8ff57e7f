"""The knapsack algorithms. Importing this package loads none of them, nor numba."""

import warnings
from collections.abc import Collection
from typing import TYPE_CHECKING

from knaplab.errors import InvalidProblem
from knaplab.problem import Problem, Solution
from knaplab.solvers.support.control import MACHINE_MEMORY, Progress, checked_control
from knaplab.solvers.table import SOLVERS
from knaplab.units import format_share
from knaplab.validation import whole_number

if TYPE_CHECKING:
    from knaplab.solvers.curve import Frontier

__all__ = ["SOLVERS", "frontier", "solve"]


def solve(
    problem: Problem,
    solver: str = "core",
    *,
    time_limit: float | None = None,
    ram_cap: float | str | None = None,
    cells: int | None = None,
    threads: int = 1,
    progress: Progress | None = None,
) -> Solution:
    """Choose the items to save. The plan never exceeds the budget.

    Parameters
    ----------
    solver
        "core", "dp", "hirschberg", "ilp" or "greedy".
    time_limit
        Seconds of solving, not counting compilation, after which the best plan so far is returned
        with a true bound. For `dp` and `hirschberg` that is the greedy plan.
    ram_cap
        Memory that the solver itself may use. `core` stops there with its best plan so far. With
        no cap it stops, with a warning, at half of the machine's free memory.
    cells
        The most cells in the grid of `dp` and `hirschberg`. The default is the exact grid.
    threads
        Threads for `hirschberg`. The plan does not depend on them.
    progress
        Called now and then with the share of the work done, or None where that is unknown.

    Raises
    ------
    OutOfMemory
        Before allocating, if the solver cannot fit in the cap, the machine or its container.
    """
    check_request(problem, solver, SOLVERS)
    control = checked_control(time_limit, ram_cap, cells, threads)
    control.progress = progress
    from knaplab.solvers.support.dispatch import run

    solution = run(problem, solver, control)
    if solution.reason == MACHINE_MEMORY:
        warnings.warn(
            f"This plan is not proved the best, because {solution.reason}. The gap is at most "
            f"{format_share(solution.gap)}. Pass ram_cap= to choose the limit yourself.",
            stacklevel=2,
        )
    return solution


def frontier(problem: Problem, *, max_points: int = 1_000_000) -> "Frontier":
    """Find the best plan for every budget at once. The problem's own budget plays no part.

    A curve of more than ``max_points``, or one that would take more than seconds, is thinned:
    its ``tolerance`` then says how much runtime a point may be missing.
    """
    check_request(problem, "core", SOLVERS)
    from knaplab.solvers.curve import trace

    return trace(problem, whole_number(max_points, "max_points", 4))


def check_request(problem: object, solver: object, known: Collection[str]) -> None:
    if not isinstance(problem, Problem):
        raise InvalidProblem(f"problem is a {type(problem).__name__}: give a knaplab.Problem.")
    if not isinstance(solver, str) or solver not in known:
        raise InvalidProblem(f"solver is {solver!r}: choose from {', '.join(known)}.")

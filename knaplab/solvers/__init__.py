"""The knapsack algorithms. Importing this package loads none of them, nor numba."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from knaplab.errors import InvalidProblem
from knaplab.problem import Problem, Solution
from knaplab.solvers.support.control import Progress, checked_control
from knaplab.validation import whole_number

if TYPE_CHECKING:
    from knaplab.solvers.curve import Frontier

SOLVERS = ("dp", "hirschberg", "ilp", "greedy", "core")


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
        Memory that the solver itself may use. `core` stops there with its best plan so far.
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

    return run(problem, solver, control)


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

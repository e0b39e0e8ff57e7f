"""`solve` and `frontier`: check the options, and hand the problem to a solver."""

import warnings

from knaplab.errors import PlanWarning
from knaplab.experiments.supervisor import solve_in_worker
from knaplab.problem import Problem, Solution, checked_problem, whole_number
from knaplab.solvers.frontier import Frontier, build_frontier
from knaplab.solvers.registry import Solver, solver_info
from knaplab.solvers.support.control import MACHINE_MEMORY, Progress, checked_control
from knaplab.units import format_share


def solve(
    problem: Problem,
    solver: Solver = "core",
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
        "core", "dp", "hirschberg", "ilp" or "greedy"; PyTorch's "torch-dp", "torch-hirschberg",
        "torch-ilp" or "torch-greedy"; or a function. A function takes a `Problem` or a textbook's
        ``(weights, values, capacity)``, and returns the items to save or ``(value, items)``. Or it
        takes PyTorch's ``(memory, runtime, max_memory)``, and returns ``(value, saved,
        recomputed)``. With a time limit or a cap, it runs in a worker process.
    time_limit
        Seconds of solving, not counting compilation, after which the best plan so far is returned
        with a true bound. For `dp` and `hirschberg` that is the greedy plan.
    ram_cap
        Memory that the solver itself may use. `core` stops there with its best plan so far. With
        no cap it stops, with a `PlanWarning`, at half of the machine's free memory.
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
    InvalidPlan
        If a function gives no plan, or one that is over budget.
    """
    problem, info = checked_problem(problem), solver_info(solver)
    control = checked_control(time_limit, ram_cap, cells, threads)
    control.progress = progress
    if info.function is not None and (control.time_limit, control.ram_cap) != (None, None):
        return solve_in_worker(problem, info, control)
    from knaplab.solvers import dispatch  # It loads numba.

    if info.function is not None:
        return dispatch.run_function(problem, info, control)
    solution = dispatch.run(problem, info.name, control)
    if solution.reason == MACHINE_MEMORY:
        warnings.warn(
            f"This plan is not proved the best, because {solution.reason}. The gap is at most "
            f"{format_share(solution.gap)}. Pass ram_cap= to choose the limit yourself.",
            PlanWarning,
            stacklevel=2,
        )
    return solution


def frontier(problem: Problem, *, max_points: int = 1_000_000) -> Frontier:
    """Find the best plan for every budget at once. The problem's own budget plays no part.

    A curve of more than ``max_points``, or one that would take more than seconds, is thinned:
    its ``tolerance`` then says how much runtime a point may be missing.
    """
    return build_frontier(checked_problem(problem), whole_number(max_points, "max_points", 4))

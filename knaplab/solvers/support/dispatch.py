"""The way from a problem to an algorithm and back."""

import importlib
from functools import cache
from types import ModuleType

from knaplab.problem import Problem, Solution
from knaplab.solvers import greedy
from knaplab.solvers.support import integers
from knaplab.solvers.support.control import Control, Expired
from knaplab.solvers.support.instance import Answer, Instance
from knaplab.solvers.support.presolve import solve_open_items

# One for each width of a grid's cells.
_WARM_UPS = [Problem([4, 2, 3], [runtime, 7, 8], 5) for runtime in (10, 10**12)]


def run(problem: Problem, solver: str, control: Control) -> Solution:
    """Solve under a control. The clock starts once the algorithm is compiled."""
    algorithm = ready(solver, control.supervised)
    control.start()
    return _run(problem, solver, algorithm, control)


@cache
def ready(solver: str, supervised: bool) -> ModuleType:
    """Import an algorithm's module and compile its kernels, or load them from the disk."""
    algorithm = importlib.import_module(f"knaplab.solvers.{solver}")
    for problem in _WARM_UPS:
        _run(problem, solver, algorithm, Control(supervised=supervised))
    if hasattr(algorithm, "warm_up"):
        algorithm.warm_up()
    if solver != "core":  # The others fall back on it.
        _run(_WARM_UPS[0], "greedy", greedy, Control())
    return algorithm


def _run(problem: Problem, solver: str, algorithm: ModuleType, control: Control) -> Solution:
    def answer(instance: Instance) -> Answer:
        try:
            return algorithm.solve(instance, control)  # type: ignore[no-any-return]
        except Expired:
            return greedy.answer(instance)

    budget = integers.budget_digits(problem)
    # Where sizes must be rounded, rounding down gives the bound, and nearly always the plan too.
    scaled = integers.to_int64(problem, budget, sizes_up=False)
    plan, bound = solve_open_items(scaled, answer)
    if scaled.memory_is_rounded and not integers.fits(problem, plan):
        plan, _ = solve_open_items(integers.to_int64(problem, budget, sizes_up=True), answer)
    return integers.verified(problem, solver, plan, bound)

"""Give a problem to an algorithm, and check the plan."""

import importlib
from functools import cache
from types import ModuleType

from knaplab.errors import InvalidPlan
from knaplab.problem import Problem, Solution
from knaplab.solvers import greedy
from knaplab.solvers.functions import calling
from knaplab.solvers.support import integers, needs, uncompiled
from knaplab.solvers.support.control import TIME_LIMIT, Control, Expired
from knaplab.solvers.support.first_use import POLICY
from knaplab.solvers.support.instance import Answer, Instance
from knaplab.solvers.support.presolve import solve_open_items
from knaplab.solvers.table import TABLE, SolverInfo

# One for each width of a grid's cells.
_WARM_UPS = [Problem([4, 2, 3], [runtime, 7, 8], 5) for runtime in (10, 10**12)]
_FEW_ITEMS, _FEW_CELLS = 10, 10_000  # Plain Python solves these within a fraction of a second.

_loaded: set[str] = set()


def run(problem: Problem, solver: str, control: Control) -> Solution:
    """Solve under a control. The clock starts once the algorithm is compiled."""
    if solver not in _loaded and _is_small(problem, solver, control) and _is_uncompiled(solver):
        with uncompiled.plain_python():
            return _run(problem, solver, _module(solver), control)
    algorithm = ready(solver, control.supervised)
    control.start()
    return _run(problem, solver, algorithm, control)


def _is_small(problem: Problem, solver: str, control: Control) -> bool:
    if len(problem) > _FEW_ITEMS or POLICY.plain_seconds <= 0:
        return False
    return not TABLE[solver].uses_grid or needs.shape(problem, control.cells).cells <= _FEW_CELLS


@cache
def _is_uncompiled(solver: str) -> bool:
    return uncompiled.needs_compiling(lambda: ready(solver, False))


def _module(solver: str) -> ModuleType:
    return importlib.import_module(f"knaplab.solvers.{solver}")


def run_function(problem: Problem, info: SolverInfo, control: Control) -> Solution:
    """Call a function here. Its plan is totalled by us, and proved only by our own bound."""
    if needed := info.bytes_for(needs.shape(problem, control.cells)):
        control.require(needed, info.name, "Pass fewer cells=, or use the solver 'core'.")
    call = calling.Call(calling.loaded(info.function), info.in_torch_form, problem, control.cells)
    returned = call()
    try:
        plan = call.plan_in(returned)
    except InvalidPlan as fault:
        raise InvalidPlan(f"{info.name} {fault}.") from None
    if not integers.fits(problem, plan):
        raise InvalidPlan(f"{info.name} {calling.overspending(problem, plan)}.")
    proof = run(problem, "core", calling.proof_control())
    return integers.tightened(integers.unproved(problem, info.name, plan), proof)


@cache
def ready(solver: str, supervised: bool) -> ModuleType:
    """Import an algorithm's module and compile its kernels, or load them from the disk.

    Kernels that few problems reach compile when first needed, with the clock stopped. A measured
    run cannot allow that, so ``supervised`` compiles those too.
    """
    algorithm = _module(solver)
    for problem in _WARM_UPS:
        _run(problem, solver, algorithm, Control(supervised=supervised))
    if hasattr(algorithm, "warm_up"):
        algorithm.warm_up(supervised)
    if supervised:
        _run(_WARM_UPS[0], "greedy", greedy, Control())  # Every solver falls back on it.
    _loaded.add(solver)
    return algorithm


def _run(problem: Problem, solver: str, algorithm: ModuleType, control: Control) -> Solution:
    def answer(instance: Instance) -> Answer:
        try:
            return algorithm.solve(instance, control)  # type: ignore[no-any-return]
        except Expired:
            return greedy.answer(instance)._replace(reason=TIME_LIMIT)

    budget = integers.budget_digits(problem)
    # Where sizes must be rounded, rounding down gives the bound, and nearly always the plan too.
    int64 = integers.to_int64(problem, budget, sizes_up=False)
    plan, bound, reason = solve_open_items(int64, answer)
    if int64.memory_is_rounded and not integers.fits(problem, plan):
        safe, _, _ = solve_open_items(integers.to_int64(problem, budget, sizes_up=True), answer)
        plans = [integers.repaired(problem, start) for start in (safe, plan)]
        plan = max(plans, key=problem._exact_runtime.total)
    return integers.verified(problem, solver, plan, bound, reason)

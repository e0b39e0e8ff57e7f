"""Run a solver: convert the problem to integers, presolve, call the algorithm, verify the plan."""

import importlib
import math
from collections.abc import Callable
from functools import cache
from types import ModuleType

import numpy as np

from knaplab.errors import InvalidPlan
from knaplab.problem import Problem, Solution
from knaplab.solvers import functions, greedy
from knaplab.solvers.registry import TABLE, SolverInfo
from knaplab.solvers.support import integers, kernels, needs
from knaplab.solvers.support.control import POLICY, TIME_LIMIT, Control, Expired
from knaplab.solvers.support.integers import Incumbent, Instance, Int64Problem
from knaplab.solvers.support.kernels import kernel
from knaplab.units import Integers, Mask

# Warm-up problems: one for 32-bit grid cells, and one for 64-bit.
_WARM_UPS = [Problem([4, 2, 3], [runtime, 7, 8], 5) for runtime in (10, 10**12)]
_FEW_ITEMS, _FEW_CELLS = 10, 10_000  # Plain Python solves these within a fraction of a second.

loaded: set[str] = set()


def run(problem: Problem, solver: str, control: Control) -> Solution:
    """Run a built-in solver. The clock starts once it is compiled."""
    if solver not in loaded and _is_small(problem, solver, control) and _is_uncompiled(solver):
        with kernels.plain_python():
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
    return kernels.needs_compiling(lambda: ready(solver, False))


def _module(solver: str) -> ModuleType:
    return importlib.import_module(f"knaplab.solvers.{solver}")


def run_function(problem: Problem, info: SolverInfo, control: Control) -> Solution:
    """Call a function in this process. Verify its plan against the budget and `core`'s bound."""
    if needed := info.bytes_for(needs.shape(problem, control.cells)):
        control.require(needed, info.name, "Pass fewer cells=, or use the solver 'core'.")
    plan = functions.plan_of(problem, info, control.cells)
    if not integers.fits(problem, plan):
        raise InvalidPlan(f"{info.name} {functions.overspending(problem, plan)}.")
    proof = run(problem, "core", functions.proof_control())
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
    loaded.add(solver)
    return algorithm


def _run(problem: Problem, solver: str, algorithm: ModuleType, control: Control) -> Solution:
    def answer(instance: Instance) -> Incumbent:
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


def solve_open_items(
    int64: Int64Problem, algorithm: Callable[[Instance], Incumbent]
) -> tuple[Mask, int, str]:
    """Presolve, and run an algorithm on what is left. Return the whole plan, bound and reason."""
    reason = ""
    is_saved = np.empty(len(int64.memory), dtype=np.bool_)
    index, memory, runtime, budget, unit, certain = _presolve(
        int64.memory, int64.runtime, int64.budget, is_saved
    )
    if len(index):
        plan, bound, reason = algorithm(Instance(memory, runtime, budget))
        saved = _merge_plan(plan, index, runtime, is_saved)
        certain += unit * (saved if bound is None else bound)
    return is_saved, certain * int64.runtime_unit, reason


@kernel
def _presolve(
    memory: Integers, runtime: Integers, budget: int, is_saved: Mask
) -> tuple[Integers, Integers, Integers, int, int, int]:
    """Save what is free, drop what is useless or too large, and divide the rest by its gcds."""
    index = np.empty(len(memory), dtype=np.int64)
    sizes, costs = np.empty_like(index), np.empty_like(index)
    count = certain = 0
    for item in range(len(memory)):
        is_saved[item] = memory[item] == 0 and runtime[item] > 0
        if is_saved[item]:
            certain += runtime[item]
        elif runtime[item] > 0 and memory[item] <= budget:
            index[count], sizes[count], costs[count] = item, memory[item], runtime[item]
            count += 1
    if sizes[:count].sum() <= budget:
        for place in range(count):
            is_saved[index[place]] = True
            certain += costs[place]
        count = 0
    budget //= _divide_by_gcd(sizes[:count])
    unit = _divide_by_gcd(costs[:count])
    return index[:count], sizes[:count], costs[:count], budget, unit, certain


@kernel
def _merge_plan(plan: Mask, index: Integers, runtime: Integers, is_saved: Mask) -> int:
    """Write the open items' plan into the whole one, and return its runtime."""
    total = 0
    for place in range(len(index)):
        is_saved[index[place]] = plan[place]
        total += runtime[place] * plan[place]
    return total


@kernel
def _divide_by_gcd(values: Integers) -> int:
    divisor = 0
    for value in values:
        divisor = math.gcd(divisor, value)
        if divisor == 1:
            return 1
    for place in range(len(values)):
        values[place] //= divisor
    return max(divisor, 1)

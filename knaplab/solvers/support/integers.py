"""The algorithms' input and output: a problem as int64 columns, a plan as a verified solution."""

import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import InvalidProblem
from knaplab.problem import Problem, Solution, Status
from knaplab.units import INT64_MAX, Integers, Mask, as_fraction

Records = NDArray[Any]

ROUNDED = "the numbers have too many digits for 64 bits, and were rounded"


class Instance(NamedTuple):
    """A presolved knapsack.

    Every number is positive, each item fits alone, not all fit together, and totals fit in int64.
    """

    memory: Integers
    runtime: Integers
    budget: int


class Incumbent(NamedTuple):
    """The best plan found, an upper bound on the runtime, and why the plan may fall short of it.

    A bound of ``None`` means that the plan is proved best.
    """

    is_saved: Mask
    bound: int | None = None
    reason: str = ""


class Int64Problem(NamedTuple):
    """Columns whose totals fit in int64. Each ``unit`` is what the exact digits were divided by."""

    memory: Integers
    runtime: Integers
    budget: int
    memory_unit: int = 1
    runtime_unit: int = 1
    memory_is_rounded: bool = False


def budget_digits(problem: Problem) -> int:
    """The budget on the scale of the problem's exact sizes."""
    budget, scale = problem.budget, problem._exact_memory.scale
    return budget * scale if isinstance(budget, int) else math.floor(as_fraction(budget) * scale)


def to_int64(problem: Problem, budget: int, *, sizes_up: bool) -> Int64Problem:
    """Convert exactly where that fits. Otherwise round decimals, and refuse to round integers.

    Runtimes round up, so a bound stays true. Sizes rounded up admit only plans that fit; rounded
    down, they admit every plan that fits.
    """
    memory, runtime = problem._exact_memory.digits, problem._exact_runtime.digits
    if not (memory.dtype.hasobject or runtime.dtype.hasobject):
        return Int64Problem(memory, runtime, min(budget, INT64_MAX))
    useful = (memory <= budget) & (runtime > 0)
    sizes, memory_unit, memory_is_rounded = _shrink(memory * useful, problem, "memory", sizes_up)
    costs, runtime_unit, _ = _shrink(runtime * useful, problem, "runtime", True)
    budget = min(budget // memory_unit, INT64_MAX)
    return Int64Problem(sizes, costs, budget, memory_unit, runtime_unit, memory_is_rounded)


def _shrink(
    digits: NDArray[Any], problem: Problem, field: str, up: bool
) -> tuple[Integers, int, bool]:
    digits = digits.astype(object)
    total, unit = int(digits.sum()), math.gcd(*digits) or 1
    rounded = total // unit > INT64_MAX
    if rounded and getattr(problem, field).dtype.kind == "i":
        raise InvalidProblem(
            f"{field} totals {total:,}, beyond 64-bit integers: use a larger unit, "
            "or give floats to let it be rounded safely."
        )
    if rounded:
        unit = total // (INT64_MAX - len(digits)) + 1
    column = (-(-digits // unit) if up else digits // unit).astype(np.int64)
    column.flags.writeable = False  # As a problem's columns are, so that one compilation serves.
    return column, unit, rounded


def fits(problem: Problem, is_saved: Mask) -> bool:
    return problem._exact_memory.total(is_saved) <= budget_digits(problem)


def totals(problem: Problem, is_saved: Mask) -> tuple[int | float, int | float]:
    """The memory and the runtime of any plan, within the budget or not."""
    memory, runtime = problem._exact_memory, problem._exact_runtime
    return memory.value(memory.total(is_saved)), runtime.value(runtime.total(is_saved))


def repaired(problem: Problem, is_saved: Mask) -> Mask:
    """Drop the worst items until a plan fits, then add the best that still do, in exact digits."""
    sizes, costs = problem._exact_memory.digits.tolist(), problem._exact_runtime.digits.tolist()
    useful = [item for item, size in enumerate(sizes) if size and costs[item] > 0]
    order = sorted(useful, key=lambda item: Fraction(costs[item], sizes[item]))
    plan, room = is_saved.copy(), budget_digits(problem) - problem._exact_memory.total(is_saved)
    while room < 0:
        saved = [item for item in order if plan[item]]
        enough = [item for item in saved if sizes[item] >= -room]
        dropped = min(enough, key=costs.__getitem__) if enough else saved[0]
        plan[dropped], room = False, room + sizes[dropped]
    for item in reversed(order):
        if not plan[item] and sizes[item] <= room:
            plan[item], room = True, room - sizes[item]
    return plan


def verified(
    problem: Problem, solver: str, is_saved: Mask, bound: int, reason: str = ""
) -> Solution:
    """Check a plan and its bound against the problem, in exact digits, for every solver."""
    memory, runtime = problem._exact_memory, problem._exact_runtime
    used, saved = memory.total(is_saved), runtime.total(is_saved)
    if used > budget_digits(problem) or saved > bound:
        raise RuntimeError(f"{solver} broke the budget or its own bound: this is a bug in knaplab.")
    proved = saved == bound
    return Solution(
        problem,
        solver,
        is_saved,
        memory.value(used),
        runtime.value(saved),
        Status.OPTIMAL if proved else Status.FEASIBLE,
        runtime.value(bound),
        "" if proved else reason or ROUNDED,
    )


def unproved(problem: Problem, solver: str, is_saved: Mask) -> Solution:
    """A solution for a function's plan, with the trivial bound of saving everything."""
    everything = problem._exact_runtime.total(problem.runtime > 0)
    return verified(problem, solver, is_saved, everything, "it does not reach knaplab's own bound")


def tightened(solution: Solution, other: Solution) -> Solution:
    """Give a solution the bound of another for the same problem, if that one is lower."""
    problem, runtime = solution.problem, solution.problem._exact_runtime
    if other.status is Status.OPTIMAL:
        bound = runtime.total(other.is_saved)
    else:  # A bound that is not whole is a float, and may be a hair below the true one.
        above = other.bound if runtime.scale == 1 else math.nextafter(other.bound, math.inf)
        bound = math.floor(Fraction(above) * runtime.scale)
    if solution.status is Status.OPTIMAL or runtime.value(bound) > solution.bound:
        return solution
    return verified(problem, solution.solver, solution.is_saved, bound, solution.reason)

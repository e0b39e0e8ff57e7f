"""Decisions that need no search, made once for every algorithm."""

import math
from collections.abc import Callable

import numpy as np

from knaplab.solvers.support.compiled import kernel
from knaplab.solvers.support.instance import Answer, Instance, Integers, Mask
from knaplab.solvers.support.integers import Int64Problem


def solve_open_items(
    int64: Int64Problem, algorithm: Callable[[Instance], Answer]
) -> tuple[Mask, int, str]:
    """Run an algorithm on the items that are in doubt. Return its `Answer` for all the items."""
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

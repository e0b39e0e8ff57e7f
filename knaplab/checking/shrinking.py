"""Simpler problems to try in a failing one's place."""

import math
from collections.abc import Iterator
from fractions import Fraction

from knaplab.problem import Problem
from knaplab.units import as_fraction, as_number

Column = list[Fraction]


def simpler(problem: Problem) -> Iterator[Problem]:
    """Fewer items first, then smaller numbers. No item is brought to 0, which is another kind."""
    memory, runtime = (
        list(map(as_fraction, c.tolist())) for c in (problem.memory, problem.runtime)
    )
    for sizes, costs, budget in _changes(memory, runtime, as_fraction(problem.budget)):
        if budget >= 0:
            numbers = ([as_number(each) for each in column] for column in (sizes, costs))
            yield Problem(next(numbers), next(numbers), as_number(budget))


def _changes(
    memory: Column, runtime: Column, budget: Fraction
) -> Iterator[tuple[Column, Column, Fraction]]:
    items = range(len(memory))
    for item in items if len(memory) > 1 else ():
        sizes, costs = (column[:item] + column[item + 1 :] for column in (memory, runtime))
        yield sizes, costs, budget
        yield sizes, costs, budget - memory[item]
    if (unit := _common_factor(memory)) != 1:
        yield [size / unit for size in memory], runtime, Fraction(budget // unit)
    if (unit := _common_factor(runtime)) != 1:
        yield memory, [cost / unit for cost in runtime], budget
    # Steps of the common factor keep a grid as small as it was.
    size_step, cost_step = _common_factor(memory), _common_factor(runtime)
    for item in items:
        for cost in _lower(runtime[item], cost_step):
            yield memory, [*runtime[:item], cost, *runtime[item + 1 :]], budget
        for size in _lower(memory[item], size_step):
            sizes = [*memory[:item], size, *memory[item + 1 :]]
            yield sizes, runtime, budget - (memory[item] - size)
            yield sizes, runtime, budget
    for lower in _lower(budget, size_step):
        yield memory, runtime, lower


def _common_factor(column: Column) -> Fraction:
    scale = math.lcm(*(each.denominator for each in column))
    return Fraction(math.gcd(*(int(each * scale) for each in column)) or scale, scale)


def _lower(number: Fraction, step: Fraction) -> list[Fraction]:
    steps = number // step
    return [
        count * step for count in sorted({1, steps // 2, steps - 1}) if 0 < count * step < number
    ]

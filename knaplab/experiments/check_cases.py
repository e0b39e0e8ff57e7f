"""The problems for `check`: seeded kinds that break knapsack code, and ways to shrink them."""

import math
import random
from collections.abc import Callable, Collection, Iterator
from decimal import Decimal
from fractions import Fraction
from itertools import islice

from knaplab.formats.examples import FAMILIES, generate, suite
from knaplab.problem import Problem
from knaplab.units import as_fraction, as_number

Numbers = list[int] | list[float]
Case = tuple[Numbers, Numbers, float]
Column = list[Fraction]

# Items in a problem, and how many problems of each kind have that many.
_COUNTS = {1: 6, 2: 12, 3: 16, 4: 16, 5: 10, 6: 6, 8: 3, 12: 1}
_LARGE_FAMILIES = FAMILIES[:7]
LARGE_KINDS = ("large", "real")


def cases(seed: int, kinds: Collection[str]) -> Iterator[tuple[str, Problem]]:
    """Each problem and its kind: the plainest kind first, and within a kind the fewest items."""
    for kind in (kind for kind in KINDS if kind in kinds):
        if kind == "empty":
            yield from ((kind, Problem([], [], budget)) for budget in (5, 0))
            continue
        if kind in LARGE_KINDS:
            problems = suite() if kind == "real" else _large(seed)
            # A dropout mask has a runtime of 0.
            yield from ((kind, p) for p in problems if "zeros" in kinds or p.runtime.all())
            continue
        chance = random.Random(f"{seed} {kind}")
        for items, count in _COUNTS.items():
            for _ in range(count):
                yield kind, Problem(*_MAKERS[kind](chance, items))


def _large(seed: int) -> Iterator[Problem]:
    """Hundreds of items, with budgets small enough for a textbook's table."""
    for items, budget in ((100, 2000), (300, 5000)):
        for family in _LARGE_FAMILIES:
            yield generate(family, items, budget, seed)


def _draw(chance: random.Random, items: int, high: int, low: int = 1) -> list[int]:
    return [chance.randint(low, high) for _ in range(items)]


def _some_total(chance: random.Random, memory: list[int]) -> int:
    """The size of some of the items together."""
    return sum(chance.sample(memory, chance.randint(1, len(memory))))


def _plain(chance: random.Random, items: int) -> Case:
    memory = _draw(chance, items, chance.choice([4, 9, 30]))
    return memory, _draw(chance, items, 20), chance.randint(1, sum(memory) + 1)


def _exact_fits(chance: random.Random, items: int) -> Case:
    memory = _draw(chance, items, 12)
    return memory, [size + chance.randint(0, 2) for size in memory], _some_total(chance, memory)


def _near_misses(chance: random.Random, items: int) -> Case:
    memory = _draw(chance, items, chance.choice([6, 40, 300]), low=2)
    return memory, _draw(chance, items, 20), _some_total(chance, memory) - 1


def _ties(chance: random.Random, items: int) -> Case:
    """Equal runtimes, equal sizes or equal ratios."""
    memory, runtime, same = _draw(chance, items, 6), _draw(chance, items, 6), [3] * items
    ratios = memory, [2 * size for size in memory]
    memory, runtime = chance.choice([(memory, same), (same, runtime), ratios])
    return memory, runtime, chance.randint(1, sum(memory))


def _duplicates(chance: random.Random, items: int) -> Case:
    pairs = chance.choices([_draw(chance, 2, 8) for _ in range(2)], k=items)
    memory, runtime = (list(column) for column in zip(*pairs, strict=True))
    return memory, runtime, chance.randint(1, sum(memory))


def _zeros(chance: random.Random, items: int) -> Case:
    memory, runtime = ([chance.choice([0, n]) for n in _draw(chance, items, 6)] for _ in range(2))
    return memory, runtime, chance.randint(0, sum(memory))


def _huge(chance: random.Random, items: int) -> Case:
    """Past 32 bits and past a float's digits. A common factor keeps an exact grid small."""
    if chance.random() < 0.25:  # Runtimes that float32 cannot tell apart.
        memory, runtime, budget = _ties(chance, items)
        return memory, [2**25 + extra for extra in _draw(chance, items, 3, low=0)], budget
    size_unit, runtime_unit = chance.choices([1, 2**31, 10**12 + 1, 2**53 + 1], k=2)
    memory = [size * size_unit for size in _draw(chance, items, 9)]
    runtime = [cost * runtime_unit for cost in _draw(chance, items, 20)]
    return memory, runtime, _some_total(chance, memory) - chance.randint(0, 1)


def _decimals(chance: random.Random, items: int) -> Case:
    return _shifted(chance.choice([_plain, _exact_fits])(chance, items), chance.choice([1, 2]))


def _tiny(chance: random.Random, items: int) -> Case:
    """Below any tolerance that a solver may have."""
    return _shifted(chance.choice([_plain, _near_misses])(chance, items), chance.choice([9, 12]))


def _shifted(case: Case, places: int) -> Case:
    def shift(number: float) -> float:
        return float(Decimal(number).scaleb(-places))

    memory, runtime, budget = case
    return list(map(shift, memory)), list(map(shift, runtime)), shift(budget)


_MAKERS: dict[str, Callable[[random.Random, int], Case]] = {
    "plain": _plain,
    "exact-fits": _exact_fits,
    "near-misses": _near_misses,
    "ties": _ties,
    "duplicates": _duplicates,
    "zeros": _zeros,
    "huge": _huge,
    "decimals": _decimals,
    "tiny": _tiny,
}
KINDS = (*list(_MAKERS)[:6], "empty", *list(_MAKERS)[6:], *LARGE_KINDS)


def simpler(problem: Problem, first: int = 0) -> Iterator[tuple[int, Problem]]:
    """Yield fewer items first, then smaller numbers. None becomes 0, which is another kind.

    Each problem comes with its number, and those before the ``first`` are left out.
    """
    memory, runtime = (
        list(map(as_fraction, c.tolist())) for c in (problem.memory, problem.runtime)
    )
    changes = enumerate(_changes(memory, runtime, as_fraction(problem.budget)))
    for number, (sizes, costs, budget) in islice(changes, first, None):
        if budget >= 0:
            numbers = ([as_number(each) for each in column] for column in (sizes, costs))
            yield number, Problem(next(numbers), next(numbers), as_number(budget))


def _changes(
    memory: Column, runtime: Column, budget: Fraction
) -> Iterator[tuple[Column, Column, Fraction]]:
    items = range(len(memory))
    for count in (len(memory) >> shift for shift in range(1, len(memory).bit_length())):
        for start in range(0, len(memory), count):
            sizes, costs = (c[:start] + c[start + count :] for c in (memory, runtime))
            yield sizes, costs, budget
            yield sizes, costs, budget - sum(memory[start : start + count])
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

"""Save every random operation, then plan the other items in the budget that is left.

Recomputing dropout draws a new mask, and gives wrong gradients. `solve` ignores that, because it
answers PyTorch's knapsack as it stands. Whatever plans a real training step uses this module.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from fractions import Fraction
from itertools import compress
from typing import Any

import numpy as np

from knaplab.problem import Problem, Solution
from knaplab.solvers.support import integers
from knaplab.units import as_fraction, as_number


class RandomFirst:
    """A problem, split into its random items and the ``rest``.

    Attributes
    ----------
    is_random, memory, runtime
        The random items, and their totals.
    """

    def __init__(self, problem: Problem, *, enabled: bool = True) -> None:
        self._problem = problem
        self.is_random = np.zeros(len(problem), dtype=np.bool_)
        self.is_random[list(problem.random) if enabled else []] = True
        sizes = problem._exact_memory
        self._reserved = Fraction(sizes.total(self.is_random), sizes.scale)
        self.memory, self.runtime = integers.totals(problem, self.is_random)
        others = ~self.is_random
        labels: dict[str, Any] = {
            field: list(compress(column, others))
            for field in ("names", "ops", "modules")
            if (column := getattr(problem, field))
        }
        self.rest = replace(
            problem,
            memory=problem.memory[others],
            runtime=problem.runtime[others],
            random=(),
            **labels,
        )

    def room(self, budget: float) -> int | float:
        """What a budget leaves for the rest. If no float is exact, it is rounded down."""
        exact = max(as_fraction(budget) - self._reserved, Fraction(0))
        nearest = as_number(exact)
        return nearest if as_fraction(nearest) <= exact else math.nextafter(nearest, 0)

    def solve(self, budget: float, solve_rest: Callable[[int | float], Solution]) -> Solution:
        """Solve the rest, and add the random items. The bound is among plans that save those.

        If the random items alone pass the budget they are saved anyway, and the solution's
        problem has their size as its budget.
        """
        budget = max(budget, self.memory)
        if as_fraction(budget) < self._reserved:
            budget = math.nextafter(budget, math.inf)
        room, costs = self.room(budget), self._problem._exact_runtime
        rest = ceiling = solve_rest(room)
        if as_fraction(room) + self._reserved < as_fraction(budget):
            ceiling = solve_rest(math.nextafter(room, math.inf))
        is_saved, at_best = self.is_random.copy(), self.is_random.copy()
        is_saved[~self.is_random], at_best[~self.is_random] = rest.is_saved, ceiling.is_saved
        gap = as_fraction(ceiling.bound) - as_fraction(ceiling.runtime_saved)
        bound = max(costs.total(is_saved), costs.total(at_best) + math.ceil(gap * costs.scale))
        problem = self._problem.with_budget(budget)
        return integers.verified(problem, rest.solver, is_saved, bound, rest.reason)

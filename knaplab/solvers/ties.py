"""The other plans that spare exactly as much as a given one.

Layers repeat, and many products share one ratio of FLOPs to bytes, so a real knapsack has a great
many optima. Items of equal memory and runtime are of one *kind*, and can stand in for each other.
"""

from collections.abc import Iterator

import numpy as np

from knaplab.problem import Problem, Solution, Status
from knaplab.solvers.support import integers
from knaplab.solvers.support.control import Control
from knaplab.units import Integers, Mask

_MOST_KINDS = 100  # Each costs two solves. Real models have a few dozen.
_MOST_ITEMS = 20_000
_RAM_CAP = 4 * 10**6  # Unlike a time limit, it gives the same answer in every process.


class Ties:
    """The ties of a solution.

    Attributes
    ----------
    kind_of
        Each item's kind.
    counts, totals
        For each kind, the items that the solution saves, and all of them.
    exchanges
        Changes to ``counts`` that give another tie: one for each way in which a kind can change.
    is_complete
        Whether all those were found. In a hard problem, or one of many kinds, some are missed.
    """

    def __init__(self, solution: Solution) -> None:
        self.solution, problem = solution, solution.problem
        pairs = zip(problem.memory.tolist(), problem.runtime.tolist(), strict=True)
        kinds: dict[tuple[float, float], int] = {}
        self.kind_of = np.array([kinds.setdefault(pair, len(kinds)) for pair in pairs], np.int64)
        self.totals = np.bincount(self.kind_of, minlength=len(kinds))
        self.counts = self.counts_in(solution.is_saved)
        self._runtime = problem._exact_runtime.total(solution.is_saved)
        self.is_complete = len(kinds) <= _MOST_KINDS and len(problem) <= _MOST_ITEMS
        self.exchanges = self._exchanges()

    def counts_in(self, is_saved: Mask) -> Integers:
        return np.bincount(self.kind_of[is_saved], minlength=len(self.totals))

    def is_tie(self, is_saved: Mask) -> bool:
        """Whether a plan fits, and spares exactly as much."""
        problem = self.solution.problem
        saves = problem._exact_runtime.total(is_saved)
        return saves == self._runtime and integers.fits(problem, is_saved)

    def _exchanges(self) -> list[Integers]:
        changes = {}
        for plan, is_proved in self._with_other_counts() if self.is_complete else ():
            if self.is_tie(plan):
                change = self.counts_in(plan) - self.counts
                changes[change.tobytes()] = change
            if not is_proved:  # The others would be as hard.
                self.is_complete = False
                break
        return list(changes.values())

    def tied_items(self) -> Mask:
        """The items that some tie treats differently."""
        is_open = (self.counts > 0) & (self.counts < self.totals)
        tied: Mask = np.any([is_open, *self.exchanges], axis=0)[self.kind_of]
        return tied

    def _with_other_counts(self) -> Iterator[tuple[Mask, bool]]:
        """For each kind, the best plan with fewer of its items, and the best with more."""
        problem = self.solution.problem
        for kind, count in enumerate(self.counts.tolist()):
            items = np.flatnonzero(self.kind_of == kind)
            if problem.runtime[items[0]] <= 0 or problem.memory[items[0]] == 0:
                continue
            if count:
                yield self._best(without=items[count - 1 :], saved=items[:0])
            if count < len(items):
                yield self._best(without=items[:0], saved=items[: count + 1])

    def _best(self, without: Integers, saved: Integers) -> tuple[Mask, bool]:
        """The best plan without some items and with others, and whether that is proved."""
        from knaplab.solvers import dispatch  # It loads numba.

        problem = self.solution.problem
        plan, is_open = np.zeros(len(problem), np.bool_), np.ones(len(problem), np.bool_)
        plan[saved], is_open[saved], is_open[without] = True, False, False
        sizes = problem._exact_memory
        if (room := integers.budget_digits(problem) - sizes.total(plan)) < 0:
            return plan, True
        rest = Problem(problem.memory[is_open], problem.runtime[is_open], sizes.value(room))
        best = dispatch.run(rest, "core", Control(ram_cap=_RAM_CAP))
        plan[is_open] = best.is_saved
        return plan, best.status is Status.OPTIMAL

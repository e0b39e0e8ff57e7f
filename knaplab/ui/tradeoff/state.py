"""A problem's whole curve, and the point on it that the user has chosen."""

import asyncio
from collections.abc import Callable
from typing import Any

import numpy as np
from traitlets import Bool

from knaplab.problem import Problem, Solution
from knaplab.profiling.stock import cells_in_compile
from knaplab.solvers import frontier, solve
from knaplab.solvers.support import integers
from knaplab.ui.shared import fields, plan_charts
from knaplab.ui.shared.source_state import OWN, SourceState
from knaplab.ui.tradeoff import charts

_REST_SECONDS = 0.25


class Landscape:
    """All that is worked out once for a problem, so that moving the budget is only a look-up.

    Where random operations are kept, they come off the budget first and the rest are planned.
    """

    def __init__(self, problem: Problem, keep_random: bool) -> None:
        self.problem = problem
        self.kept = np.zeros(len(problem), dtype=np.bool_)
        self.kept[list(problem.random) if keep_random else []] = True
        self.reserved, reserved_runtime = integers.totals(problem, self.kept)
        self.rest = Problem(problem.memory[~self.kept], problem.runtime[~self.kept], 0)
        self.curve = frontier(self.rest)
        self.total = integers.totals(problem, problem.runtime > 0)[1]
        self.stairs = charts.staircase(
            self.curve.memory + self.reserved,
            self.recomputed_share(self.curve.runtime_saved + reserved_runtime),
        )
        self.reach = max(self.stairs.memory[-1], problem.full_memory or 0) or 1
        self.layers, self.kinds = plan_charts.by_layer(problem), plan_charts.by_kind(problem)

    def recomputed_share(self, runtime_saved: Any) -> Any:
        return (self.total - runtime_saved) / (self.total or 1)

    def at(self, budget: float) -> Solution:
        """Where the kept operations alone pass the budget, the plan's budget is their size."""
        budget = max(budget, self.reserved)
        rest, is_saved = self.curve.at(budget - self.reserved), self.kept.copy()
        is_saved[~self.kept] = rest.is_saved
        problem = self.problem.with_budget(budget)
        if self.kept.any():
            return integers.unproved(problem, "frontier", is_saved)
        memory, runtime = rest.memory, rest.runtime_saved
        return Solution(problem, "frontier", is_saved, memory, runtime, rest.status, rest.bound)

    def losses(self, budget: float) -> dict[str, float]:
        """The share of the curve's saving that a coarse grid, and greedy, would give up."""
        rest = self.rest.with_budget(max(0, budget - self.reserved))
        best = self.curve.at(rest.budget).runtime_saved
        found = {"greedy": solve(rest, "greedy").runtime_saved}
        if len(rest) <= 100_000:
            cells = cells_in_compile(self.problem.with_budget(rest.budget))
            found["grid"] = solve(rest, "hirschberg", cells=cells).runtime_saved
        return {name: max(0, best - saved) / (best or 1) for name, saved in found.items()}


class TradeoffState(SourceState):
    keep_random = Bool(True)

    landscape: Landscape
    budget: int | float
    solution: Solution

    def __init__(self, problem: Problem | None = None) -> None:
        super().__init__()
        self.own, self.source = problem, "llama3-8b" if problem is None else OWN
        self.losses: dict[str, float] | None = None
        self.comparing: asyncio.Task[None] | None = None
        self._survey()
        self.observe(self._survey, ["source", "keep_random"])

    def _survey(self, change: Any = None) -> None:
        problem = self.chosen_problem()
        same_problem = change is not None and change.name == "keep_random"
        if same_problem or change is None or self.landscape.problem is not problem:
            self.landscape = Landscape(problem, self.keep_random)
            self.move(self.budget if same_problem else problem.budget or "30%")

    def prepare(self, problem: Problem) -> Callable[[], None]:
        landscape = Landscape(problem, self.keep_random)

        def switch() -> None:
            self.landscape, self.source = landscape, OWN
            dial = self.budget if self.budget < landscape.reach else "30%"
            self.move(problem.budget or dial)

        return switch

    def move(self, budget: float | str) -> None:
        """Choose a point on the curve. The comparisons need solvers, so they wait for a rest."""
        self.budget = fields.with_budget(self.landscape.problem, str(budget)).budget
        self.solution, self.losses, self.error = self.landscape.at(self.budget), None, ""
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self.losses = self.landscape.losses(self.budget)
        else:
            if self.comparing is None or self.comparing.done():
                self.comparing = loop.create_task(self._compare())
        self.changed()

    async def _compare(self) -> None:
        with self.reporting():
            while self.losses is None:
                point = self.solution
                await asyncio.sleep(_REST_SECONDS)
                if point is self.solution:
                    losses = await asyncio.to_thread(self.landscape.losses, self.budget)
                    self.losses = losses if point is self.solution else None
            self.changed()

    def snippet(self) -> str:
        """The line that applies this budget to a model. Only a captured model has one."""
        if not self.landscape.problem.full_memory:
            return ""
        return (
            "import knaplab.pytorch as kt\n\n"
            f'step = kt.compile(model, budget="{int(self.budget)} B")'
        )

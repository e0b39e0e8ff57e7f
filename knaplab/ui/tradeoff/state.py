"""A problem's whole curve, and the point on it that the user has chosen."""

import asyncio
import json
from typing import Any

from traitlets import Bool

from knaplab.display import models, plan_charts
from knaplab.problem import Problem, Solution
from knaplab.solvers import frontier, solve
from knaplab.solvers.random_first import RandomFirst
from knaplab.solvers.support import integers
from knaplab.solvers.support.needs import cells_in_compile
from knaplab.ui.shared import fields
from knaplab.ui.shared.source_state import SourceState
from knaplab.ui.tradeoff import charts

_REST_SECONDS = 0.25


class Landscape:
    """All that is worked out once for a problem, so that moving the budget is only a look-up.

    Where random operations are kept, they come off the budget first and the rest are planned.
    """

    def __init__(self, problem: Problem, keep_random: bool) -> None:
        self.problem, self.keep_random = problem, keep_random
        self.split = RandomFirst(problem, enabled=keep_random)
        self.curve = frontier(self.split.rest)
        self.total = integers.totals(problem, problem.runtime > 0)[1]
        self.stairs = charts.staircase(
            self.curve.memory + self.split.memory,
            self.recomputed_share(self.curve.runtime_saved + self.split.runtime),
        )
        self.reach = max(self.stairs.memory[-1], problem.full_memory or 0) or 1
        self.layers, self.kinds = plan_charts.by_layer(problem), plan_charts.by_kind(problem)

    def recomputed_share(self, runtime_saved: Any) -> Any:
        return (self.total - runtime_saved) / (self.total or 1)

    def losses(self, budget: float) -> dict[str, float]:
        """The share of the curve's saving that a coarse grid, and greedy, would give up."""
        rest = self.split.rest.with_budget(self.split.room(budget))
        best = self.curve.at(rest.budget).runtime_saved
        found = {"greedy": solve(rest, "greedy").runtime_saved}
        if len(rest) <= 100_000:
            cells = cells_in_compile(self.problem.with_budget(rest.budget))
            found["grid"] = solve(rest, "hirschberg", cells=cells).runtime_saved
        return {name: max(0, best - saved) / (best or 1) for name, saved in found.items()}


class TradeoffState(SourceState):
    """``solution`` is over ``budget`` only where the random operations alone are."""

    DIALS = ("source", "budget_text", "keep_random")

    keep_random = Bool(True)

    landscape: Landscape
    budget: int | float
    solution: Solution

    def __init__(self, problem: Problem | None = None) -> None:
        super().__init__()
        self.losses: dict[str, float] | None = None
        self.comparing: asyncio.Task[None] | None = None
        self._prepared: Landscape | None = None
        if problem is None:
            self.turn(source="llama3-8b")
        else:
            self.prepare(problem)
            self.adopt(problem)

    def prepare(self, problem: Problem) -> None:
        self._prepared = Landscape(problem, self.keep_random)

    def read(self) -> None:
        """The comparisons need solvers, so they wait for the dials to rest."""
        problem, ready = self.chosen_problem(), self._prepared
        if not (ready and ready.problem is problem and ready.keep_random == self.keep_random):
            ready = self._prepared = Landscape(problem, self.keep_random)
        budget = fields.with_budget(problem, self.budget_text).budget
        self.landscape, self.budget, self.losses = ready, budget, None
        self.solution = ready.split.solve(budget, ready.curve.at)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self.losses = ready.losses(budget)
        else:
            if self.comparing is None or self.comparing.done():
                self.comparing = loop.create_task(self._compare())

    def move(self, budget: float | str) -> None:
        """Type a budget. A wrong one raises, and changes nothing."""
        problem = self.chosen_problem()
        if not isinstance(budget, str):  # A number is a size, even one below 1.
            size = problem.with_budget(budget).budget
            budget = fields.size_text(
                int(size) if size < 1 and fields.is_in_bytes(problem) else size
            )
        fields.with_budget(problem, budget)
        self.turn(budget_text=budget)

    @property
    def fits(self) -> bool:
        return self.solution.problem.budget == self.budget

    @property
    def problem(self) -> Problem:
        return self.landscape.problem.with_budget(self.budget)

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
        """The line that makes this plan for a model, where one can."""
        problem = self.landscape.problem
        if self.fault or not problem.full_memory or (problem.random and not self.keep_random):
            return ""
        budget = f'"{int(self.budget)} B"'
        if not fields.is_in_bytes(problem) or problem.full_memory == 1:
            budget = str(float(min(self.budget / problem.full_memory, 1)))
        share, remarks, backend = (
            min(self.budget / problem.full_memory, 1),
            [],
            problem.about.get("backend"),
        )
        if budget.startswith('"'):
            step = " ".join(models.step_of(problem).split()) or "the step that was captured"
            remarks.append(
                f"These bytes are for {step}. For another shape, use budget={share:.3f}."
            )
        if backend not in (None, "inductor"):
            remarks.append(
                "This backend, which the curve is for, turns Inductor's generated kernels off."
            )
            remarks.append("Leave it out to use Inductor, whose items and curve differ.")
        options = f"budget={budget}" + (f", backend={json.dumps(backend)}" if backend else "")
        comments = "".join(f"# {remark}\n" for remark in remarks)
        return f"import knaplab.pytorch as kt\n\n{comments}step = kt.compile(model, {options})"

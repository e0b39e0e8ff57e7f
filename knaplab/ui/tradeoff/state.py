"""The Trade-off tab's problem, its whole curve, and the budget chosen on it."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from traitlets import Bool

from knaplab.experiments.display import markup, plan_charts
from knaplab.problem import Problem, Solution
from knaplab.solvers.random_first import RandomFirst
from knaplab.solvers.support import integers
from knaplab.solvers.support.needs import cells_in_compile
from knaplab.solving import frontier, solve
from knaplab.ui.shared import fields
from knaplab.ui.shared.source_state import SourceState

_MOST_CORNERS = 700


class TradeoffCurve:
    """A problem's curve, computed once so that moving the budget is only a look-up.

    With ``keep_random``, random operations come off the budget first, and the rest are planned.
    """

    def __init__(self, problem: Problem, keep_random: bool) -> None:
        self.problem, self.keep_random = problem, keep_random
        self.split = RandomFirst(problem, enabled=keep_random)
        self.curve = frontier(self.split.rest)
        self.total = integers.totals(problem, problem.runtime > 0)[1]
        self.layers, self.kinds = plan_charts.by_layer(problem), plan_charts.by_kind(problem)

        memory = (self.curve.memory + self.split.memory).astype(float)
        shares = self.recomputed_share(self.curve.runtime_saved + self.split.runtime).astype(float)
        across = (memory - memory[0]) / (memory[-1] - memory[0] or 1)
        # The knee lies furthest below the line from end to end.
        knee = int(np.argmin(across + shares / (shares[0] or 1)))
        self.knee = float(memory[knee]), float(shares[knee])
        # Keep about one corner for each pixel.
        pixel = np.floor(_MOST_CORNERS * (across + 1 - shares) / 2)
        kept = np.union1d(np.flatnonzero(np.diff(pixel, prepend=-1)), [knee, len(memory) - 1])
        self.memory, self.recomputed = memory[kept].tolist(), shares[kept].tolist()
        self.reach = max(self.memory[-1], problem.full_memory or 0) or 1

    def recomputed_share(self, runtime_saved: Any) -> Any:
        return (self.total - runtime_saved) / (self.total or 1)

    def compare(self, budget: float, losses: dict[str, float]) -> Iterator[bool]:
        """Fill in the share of the best saving that greedy and a coarse grid would each lose."""
        rest = self.split.rest.with_budget(self.split.room(budget))
        best = self.curve.at(rest.budget).runtime_saved
        found = {"greedy": solve(rest, "greedy").runtime_saved}
        if len(rest) <= 100_000:
            cells = cells_in_compile(self.problem.with_budget(rest.budget))
            found["grid"] = solve(rest, "hirschberg", cells=cells).runtime_saved
        losses |= {name: max(0, best - saved) / (best or 1) for name, saved in found.items()}
        yield True


class TradeoffState(SourceState):
    """``solution`` exceeds ``budget`` only if the random operations alone do."""

    keep_random = Bool(True)

    tradeoff: TradeoffCurve
    budget: int | float
    solution: Solution

    def __init__(self, problem: Problem | None = None) -> None:
        super().__init__()
        self.losses: dict[str, float] = {}  # Empty until the dials have rested.
        self._prepared: TradeoffCurve | None = None
        if problem is None:
            self.turn(source="llama3-8b")
        else:
            self.prepare(problem)
            self.adopt(problem)

    def prepare(self, problem: Problem) -> None:
        self._prepared = TradeoffCurve(problem, self.keep_random)

    def read(self) -> None:
        problem, ready = self.chosen_problem(), self._prepared
        if not (ready and ready.problem is problem and ready.keep_random == self.keep_random):
            ready = self._prepared = TradeoffCurve(problem, self.keep_random)
        budget = fields.with_budget(problem, self.budget_text).budget
        self.tradeoff, self.budget, self.losses = ready, budget, {}
        self.solution = ready.split.solve(budget, ready.curve.at)
        self.when_dials_rest(ready.compare(budget, self.losses))

    def move(self, budget: float | str) -> None:
        """Set the budget. An invalid one raises, and changes nothing."""
        problem = self.chosen_problem()
        if not isinstance(budget, str):  # A number is a size, even one below 1.
            size = problem.with_budget(budget).budget
            size = int(size) if size < 1 and fields.is_in_bytes(problem) else size
            budget = fields.size_text(size)
        fields.with_budget(problem, budget)
        self.turn(budget_text=budget)

    @property
    def fits(self) -> bool:
        return self.solution.problem.budget == self.budget

    @property
    def problem(self) -> Problem:
        return self.tradeoff.problem.with_budget(self.budget)

    def snippet(self) -> str:
        """The `kt.compile` call that gives this plan, or nothing if no call does."""
        problem = self.tradeoff.problem
        if self.dial_error or not problem.full_memory or (problem.random and not self.keep_random):
            return ""
        share = float(min(self.budget / problem.full_memory, 1))
        options, comments = f"budget={share}", ""
        if fields.is_in_bytes(problem) and problem.full_memory != 1:
            options = f'budget="{int(self.budget)} B"'
            step = " ".join(markup.step_of(problem).split()) or "the step that was captured"
            comments = f"# These bytes are for {step}. For another shape, use budget={share:.3f}.\n"
        if backend := problem.about.get("backend"):
            options += f", backend={json.dumps(backend)}"
        if backend not in (None, "inductor"):
            comments += (
                "# This backend, which the curve is for, turns Inductor's generated kernels off.\n"
                "# Leave it out to use Inductor, whose items and curve differ.\n"
            )
        return f"import knaplab.pytorch as kt\n\n{comments}step = kt.compile(model, {options})"

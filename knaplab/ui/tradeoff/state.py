"""The Trade-off tab's problem, its whole curve, and the budget chosen on it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from traitlets import Bool

from knaplab.experiments.display import markup
from knaplab.experiments.display.curve_chart import CurveChart
from knaplab.problem import Problem, Solution
from knaplab.solvers.random_first import RandomFirst
from knaplab.solvers.support import integers
from knaplab.solvers.support.needs import cells_in_compile
from knaplab.solvers.ties import Ties
from knaplab.solving import frontier, solve
from knaplab.ui.shared import fields
from knaplab.ui.shared.source_state import SourceState
from knaplab.ui.tradeoff.grid import PlanGrid
from knaplab.units import Mask


@dataclass
class OtherPlans:
    """What is found about one budget once the dials have rested.

    Attributes
    ----------
    losses
        The share of the best saving that "greedy" and a coarse "grid" would each lose.
    is_tied, has_all_ties
        The items that an equally good plan treats differently, and whether that may miss none.
    """

    losses: dict[str, float] = field(default_factory=dict)
    is_tied: Mask | None = None
    has_all_ties: bool = True


class TradeoffCurve:
    """A problem's curve, computed once so that moving the budget is only a look-up.

    With ``keep_random``, random operations come off the budget first, and the rest are planned.
    """

    def __init__(self, problem: Problem, keep_random: bool) -> None:
        self.problem, self.keep_random = problem, keep_random
        self.split = RandomFirst(problem, enabled=keep_random)
        self.curve = frontier(self.split.rest)
        self.grid = PlanGrid(problem)
        memory, saved = self.curve.memory, self.curve.runtime_saved
        self.chart = CurveChart(problem, memory + self.split.memory, saved + self.split.runtime)

    def compare(self, budget: float, others: OtherPlans) -> Iterator[bool]:
        """Fill in how other plans compare with the best at a budget."""
        rest = self.split.rest.with_budget(self.split.room(budget))
        plan = self.curve.at(rest.budget)
        best, ties = plan.runtime_saved, Ties(plan)
        is_tied = np.zeros(len(self.problem), np.bool_)
        is_tied[~self.split.is_random] = ties.tied_items()
        others.is_tied, others.has_all_ties = is_tied, ties.is_complete
        found = {"greedy": solve(rest, "greedy").runtime_saved}
        if len(rest) <= 100_000:
            cells = cells_in_compile(self.problem.with_budget(rest.budget))
            found["grid"] = solve(rest, "hirschberg", cells=cells).runtime_saved
        others.losses = {name: max(0, best - saved) / (best or 1) for name, saved in found.items()}
        yield True


class TradeoffState(SourceState):
    """``solution`` exceeds ``budget`` only if the random operations alone do.

    ``before`` is the plan before the budget's last move.
    """

    keep_random = Bool(True)

    tradeoff: TradeoffCurve
    budget: int | float
    solution: Solution

    def __init__(self, problem: Problem | None = None) -> None:
        super().__init__()
        self.others = OtherPlans()
        self.before: Mask | None = None
        self._shown: TradeoffCurve | None = None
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
        if self._shown is not ready:
            self.before = None
        elif budget != self.budget:
            self.before = self.solution.is_saved
        self._shown = self.tradeoff = ready
        self.budget, self.others = budget, OtherPlans()
        self.solution = ready.split.solve(budget, ready.curve.at)
        self.when_dials_rest(ready.compare(budget, self.others))

    @property
    def losses(self) -> dict[str, float]:
        return self.others.losses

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

    def plan_to_store(self) -> Solution:
        """The plan, with a bound that also holds for plans which recompute random operations."""
        plan = self.solution
        if not self.tradeoff.split.is_random.any():
            return plan
        unproved = integers.unproved(plan.problem, plan.solver, plan.is_saved)
        bounded = integers.tightened(unproved, solve(plan.problem))
        return replace(bounded, reason="it saves the random operations first" * bool(bounded.gap))

    def snippet(self) -> str:
        """The `kt.compile` call whose plan ties with this one, or nothing if no call's does."""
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

    def stock_snippet(self) -> str:
        """The same budget with PyTorch alone."""
        problem = self.tradeoff.problem
        if self.dial_error or not problem.full_memory:
            return ""
        backend = problem.about.get("backend")
        options = "" if backend is None else f", backend={json.dumps(backend)}"
        share = round(min(self.budget / problem.full_memory, 1), 4)
        risk = "# It redraws dropout here, which makes the gradients wrong.\n" * bool(
            problem.random
        )
        return (
            f"# PyTorch alone, with its own solver's plan.\n{risk}"
            "import torch._functorch.config\n\n"
            f"torch._functorch.config.activation_memory_budget = {float(share)}\n"
            f"step = torch.compile(model{options})"
        )

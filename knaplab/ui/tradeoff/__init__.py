"""The Trade-off tab: recomputation against the budget, for every budget."""

import ipywidgets as widgets

from knaplab.experiments.display import markup
from knaplab.problem import Problem, checked_problem
from knaplab.ui.shared import fields
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import (
    Dial,
    Downloads,
    SourcePicker,
    box,
    results,
    set_visible,
    tick,
)
from knaplab.ui.shared.panel import Panel, PanelValue
from knaplab.ui.tradeoff.state import TradeoffState
from knaplab.units import format_runtime, format_share, format_size

_NOT_THE_PEAK = (
    "Saved bytes are not the training peak. Gradients and recomputed tensors come on top, and a "
    "smaller budget can even raise the peak."
)
_HOVER = "Hover over a cell for its size, its runtime and their ratio."
_BY_PEAK = (
    " Their real peaks can differ, so kt.compile chooses among them by the peak, and its plan may "
    "not be this one."
)


class TradeoffPanel(Panel):
    """Drag the RAM budget along a problem's exact curve. With no problem, a bundled model."""

    ABOUT = (
        "How much recomputing does each gigabyte spare? "
        "Drag the budget along a real model's curve, which holds the best plan for every budget."
    )
    NOTEBOOK = "05_tradeoff.ipynb"

    budget = PanelValue(
        'The chosen budget in bytes. Set it to a number, "2 GiB" or "30%".',
        lambda state: state.budget,
        TradeoffState.move,
    )

    def __init__(self, problem: Problem | None = None) -> None:
        super().__init__()
        state = self.state = TradeoffState(None if problem is None else checked_problem(problem))
        self._source = SourcePicker(state, "Model", "A real training step, or your own file")
        hint = "Memory that the saved activations may take: 2 GiB, or a share such as 30% or 0.3"
        self._dial = Dial(state, "budget_text", "RAM budget", hint, self._written)
        hint = "Recomputing dropout draws a new mask and gives wrong gradients"
        self._keep = tick(state, "keep_random", "Always save random operations", hint)
        self._status, self._figures, self._notes, self._snippet = (widgets.HTML() for _ in range(4))
        self._curve, self._grid = Chart(), Chart()
        self._ties, self._stock_snippet = widgets.HTML(), widgets.HTML()
        self._save_plan = Downloads(state, "Plan", lambda: (self._subject(), state.plan_to_store()))
        self._save_problem = Downloads(state, "Problem", lambda: (self._subject(), state.problem))
        self._meaning = widgets.HTML()
        self._status.add_class("knap-line")
        card = box(
            "card",
            self._source,
            self._source.reading,
            box("stack", self._dial, self._keep),
            self._status,
            self._meaning,
        )
        plan = self._grid, self._ties, self._snippet, self._stock_snippet
        shown = results(state, self._figures, self._curve, self._notes, *plan)
        self.show(
            state,
            self._draw,
            box("bench", card, shown),
            files=[self._save_plan, self._save_problem],
        )

    def _written(self, budget: float) -> str:
        """Format the slider's value. At the last notch it is exact, to reach the curve's end."""
        if not fields.is_in_bytes(self.state.tradeoff.problem):
            return f"{budget:.6g}"
        write = format_size if budget < self.state.tradeoff.chart.reach else fields.size_text
        return write(round(budget))

    def _subject(self) -> str:
        self.state.check_dials()
        return f"{self.state.problem.title} {format_size(self.state.budget)}"

    def _draw(self) -> None:
        state = self.state
        tradeoff, solution = state.tradeoff, state.solution
        self._source.draw()
        self._dial.point_at(state.budget, 0, tradeoff.chart.reach)
        self._save_plan.enable(state.fits and not state.dial_error)
        self._save_problem.enable(not state.dial_error)
        set_visible(self._keep, bool(state.chosen_problem().random))
        self._status.value = markup.progress("Reading the file", None) if state.running else ""
        share = tradeoff.chart.recomputed_share(solution.runtime_saved)
        self._curve.figure = tradeoff.chart.figure((state.budget, share))
        self._grid.figure = tradeoff.grid.figure(solution, state.before, state.others.is_tied)
        self._ties.value = markup.paragraph(self._of_ties())
        self._figures.value = markup.tiles(self._headlines(share))
        meaning = "" if state.dial_error else markup.what_a_share_means(state.problem)
        self._meaning.value = markup.paragraph(meaning)
        self._notes.value = self._remarks()
        self._snippet.value = markup.code(state.snippet())
        self._stock_snippet.value = markup.code(state.stock_snippet())

    def _of_ties(self) -> str:
        others, problem = self.state.others, self.state.tradeoff.problem
        if others.is_tied is None:
            return f"{_HOVER} Looking for ties…"
        count = int(others.is_tied.sum())
        if not count:
            found = "No other plan spares as much." if others.has_all_ties else "No tie was found."
            return f"{_HOVER} {found}"
        return (
            f"{_HOVER} {'' if others.has_all_ties else 'At least '}{count:,} of {len(problem):,} "
            "items tie: other plans spare exactly as much, and treat them differently."
        ) + _BY_PEAK * bool(problem.full_memory)

    def _headlines(self, share: float) -> list[tuple[str, str, str]]:
        state, problem, solution = self.state, self.state.tradeoff.problem, self.state.solution
        full = problem.full_memory
        fraction = f"PyTorch's fraction: {state.budget / full:.3f}" if full else ""
        if full and state.budget > full:
            fraction = "more than PyTorch ever saves"
        work = format_runtime(
            state.tradeoff.chart.total - solution.runtime_saved, problem.runtime_unit
        )
        count = f"{solution.is_saved.sum():,} of {len(problem):,} operations"

        def loss(name: str) -> str:
            if not state.losses:
                return "…"
            return format_share(state.losses[name]) if name in state.losses else "not tried"

        return [
            ("RAM budget", format_size(state.budget), fraction),
            ("Saved", format_size(solution.memory), count),
            ("Recomputed", format_share(share), work),
            ("A 10,000-cell grid loses", loss("grid"), "of the runtime spared"),
            ("Greedy loses", loss("greedy"), "of the runtime spared"),
        ]

    def _remarks(self) -> str:
        state, tradeoff, problem = self.state, self.state.tradeoff, self.state.tradeoff.problem
        notes, warnings = [_NOT_THE_PEAK], problem.warning.splitlines()
        limit = (problem.knapsack_used_up_to or 0) * (problem.full_memory or 0)
        if 0 < limit < state.budget:
            notes.append(
                f"Above {format_size(limit)} PyTorch finds a plan without calling its knapsack."
            )
        if tolerance := tradeoff.curve.tolerance:
            missing = format_runtime(tolerance, problem.runtime_unit)
            notes.append(f"This curve is thinned: a point may miss up to {missing} of runtime.")
        random = f"{len(problem.random):,} random operations"
        if not state.fits:
            warnings.append(
                f"The {random} alone take {format_size(tradeoff.split.memory)}, more than this "
                "budget. kt.compile saves them all the same, to keep the gradients right, and so "
                "does the plan drawn here. It is over budget, so there is no plan file."
            )
        elif tradeoff.split.memory:
            notes.append(
                f"The {random} are saved first, and take {format_size(tradeoff.split.memory)}."
            )
        elif not state.solution.is_saved[list(problem.random)].all():
            warnings.append("This plan redraws random operations, so its gradients would be wrong.")
        if problem.random and not state.keep_random:
            notes.append(
                "kt.compile always saves random operations, so no line of code gives this plan."
            )
        return markup.paragraph(" ".join(warnings), "warning") + markup.paragraph(" ".join(notes))

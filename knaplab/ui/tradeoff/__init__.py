"""The Trade-off tab."""

import ipywidgets as widgets

from knaplab.experiments.display import markup, plan_charts
from knaplab.problem import Problem, checked_problem
from knaplab.ui.shared import fields
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import Dial, Downloads, Panel, box, results, set_visible, tick
from knaplab.ui.shared.source_picker import SourcePicker
from knaplab.ui.tradeoff.state import TradeoffState, curve
from knaplab.units import format_runtime, format_share, format_size

_NOT_THE_PEAK = (
    "Saved bytes are not the training peak. Gradients and recomputed tensors come on top, and a "
    "smaller budget can even raise the peak."
)


class TradeoffPanel(Panel):
    """Drag the RAM budget along a problem's exact curve. With no problem, a bundled model."""

    ABOUT = (
        "How much recomputing does each gigabyte spare? "
        "Drag the budget along a real model's curve, "
        "which holds the best plan for every budget."
    )
    NOTEBOOK = "04_tradeoff.ipynb"

    def __init__(self, problem: Problem | None = None) -> None:
        super().__init__()
        state = self.state = TradeoffState(None if problem is None else checked_problem(problem))
        self._source = SourcePicker(state, "Model", "A real training step, or your own file")
        hint = "Memory that the saved activations may take: 2 GiB, or a share such as 30% or 0.3"
        self._dial = Dial(state, "budget_text", "RAM budget", hint, self._written)
        hint = "Recomputing dropout draws a new mask and gives wrong gradients"
        self._keep = tick(state, "keep_random", "Always save random operations", hint)
        self._status, self._figures, self._notes, self._snippet = (widgets.HTML() for _ in range(4))
        self._curve, self._layers, self._kinds = (Chart() for _ in range(3))
        self._save_plan = Downloads(state, "Plan", lambda: (self._subject(), state.solution))
        self._save_problem = Downloads(state, "Problem", lambda: (self._subject(), state.problem))
        self._meaning = widgets.HTML()
        self._status.add_class("knap-line")
        card = box(
            "card",
            self._source,
            self._source.menus,
            box("stack", self._dial, self._keep),
            box("row", self._save_plan, self._save_problem),
            self._status,
            self._meaning,
            self._source.preview,
        )
        layers = box("columns", self._layers, self._kinds)
        shown = results(state, self._figures, self._curve, self._notes, layers, self._snippet)
        self.show(state, self._draw, box("bench", card, shown))

    @property
    def budget(self) -> int | float:
        """The chosen budget in bytes. Set it to a number, "2 GiB" or "30%"."""
        return self.state.budget

    @budget.setter
    def budget(self, budget: float | str) -> None:
        self.state.move(budget)

    def _written(self, budget: float) -> str:
        """What the slider types. Its last notch must reach the end of the curve."""
        if not fields.is_in_bytes(self.state.landscape.problem):
            return f"{budget:.6g}"
        return (
            format_size(round(budget))
            if budget < self.state.landscape.reach
            else fields.size_text(round(budget))
        )

    def _subject(self) -> str:
        self.state.check_dials()
        return f"{self.state.problem.title} {format_size(self.state.budget)}"

    def _draw(self) -> None:
        state = self.state
        landscape, solution = state.landscape, state.solution
        self._source.draw()
        self._dial.point_at(state.budget, 0, landscape.reach)
        self._save_plan.enable(state.fits and not state.fault)
        self._save_problem.enable(not state.fault)
        set_visible(self._keep, bool(state.chosen_problem().random))
        self._status.value = markup.progress("Reading the file", None) if state.running else ""
        share = landscape.recomputed_share(solution.runtime_saved)
        self._curve.figure = curve(landscape.stairs, state.problem, share, landscape.reach)
        self._layers.figure = plan_charts.grouped("By layer", solution, landscape.layers)
        self._kinds.figure = plan_charts.grouped("By kind", solution, landscape.kinds, across=True)
        self._figures.value = markup.tiles(self._headlines(share))
        self._meaning.value = markup.paragraph(
            "" if state.fault else markup.what_a_share_means(state.problem)
        )
        self._notes.value = self._remarks()
        self._snippet.value = markup.code(state.snippet())

    def _headlines(self, share: float) -> list[tuple[str, str, str]]:
        state, problem, solution = self.state, self.state.landscape.problem, self.state.solution
        full = problem.full_memory
        fraction = f"PyTorch's fraction: {state.budget / full:.3f}" if full else ""
        if full and state.budget > full:
            fraction = "more than PyTorch ever saves"
        work = format_runtime(state.landscape.total - solution.runtime_saved, problem.runtime_unit)
        count = f"{solution.is_saved.sum():,} of {len(problem):,} operations"

        def loss(name: str) -> str:
            if state.losses is None:
                return "…"
            return format_share(state.losses[name]) if name in state.losses else "not tried"

        return [
            ("RAM budget", format_size(state.budget), fraction),
            ("Saved", format_size(solution.memory), count),
            ("Recomputed", format_share(share), work),
            ("A 10,000-cell grid loses", loss("grid"), "of the runtime saved"),
            ("Greedy loses", loss("greedy"), "of the runtime saved"),
        ]

    def _remarks(self) -> str:
        state, landscape, problem = self.state, self.state.landscape, self.state.landscape.problem
        notes, warnings = [_NOT_THE_PEAK], []
        limit = (problem.knapsack_used_up_to or 0) * (problem.full_memory or 0)
        if 0 < limit < state.budget:
            notes.append(
                f"Above {format_size(limit)} PyTorch finds a plan without calling its knapsack."
            )
        if not state.is_users:
            notes.append(markup.CPU_GRAPH)
        if tolerance := landscape.curve.tolerance:
            missing = format_runtime(tolerance, problem.runtime_unit)
            notes.append(f"This curve is thinned: a point may miss up to {missing} of runtime.")
        random = f"{len(problem.random):,} random operations"
        if not state.fits:
            warnings.append(
                f"The {random} alone take {format_size(landscape.split.memory)}, more than this "
                "budget. kt.compile saves them all the same, to keep the gradients right, "
                "and so does "
                "the plan drawn here. It is over budget, so there is no plan file."
            )
        elif landscape.split.memory:
            notes.append(
                f"The {random} are saved first, and take {format_size(landscape.split.memory)}."
            )
        elif not state.solution.is_saved[list(problem.random)].all():
            warnings.append("This plan redraws random operations, so its gradients would be wrong.")
        if problem.random and not state.keep_random:
            notes.append(
                "kt.compile always saves random operations, so no line of code gives this plan."
            )
        return markup.paragraph(" ".join(warnings), "warning") + markup.paragraph(" ".join(notes))

"""The Trade-off tab."""

from typing import Any

import ipywidgets as widgets

from knaplab.problem import Problem
from knaplab.ui.shared import markup, plan_charts
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import Panel, box, error_line, set_visible, tie
from knaplab.ui.shared.downloads import Downloads
from knaplab.ui.shared.source import SourcePicker
from knaplab.ui.tradeoff import charts
from knaplab.ui.tradeoff.state import TradeoffState
from knaplab.units import format_runtime, format_share, format_size

_NOTCHES = 1000
_NOT_THE_PEAK = (
    "Saved bytes are not the training peak. Gradients and recomputed tensors come on top, and a "
    "smaller budget can even raise the peak."
)


class TradeoffPanel(Panel):
    """Drag the RAM budget along a problem's exact curve. With no problem, a bundled model."""

    def __init__(self, problem: Problem | None = None) -> None:
        super().__init__()
        state = self.state = TradeoffState(problem)
        self._source = SourcePicker(state, "Model", "A real training step, or your own file")
        hint = "Memory that the saved activations may take: 2 GiB, or 30%"
        self._typed = widgets.Text(description="RAM budget", tooltip=hint, continuous_update=False)
        self._slider = widgets.IntSlider(
            description="RAM budget slider", tooltip=hint, max=_NOTCHES, readout=False
        ).add_class("knap-bare")
        hint = "Recomputing dropout draws a new mask and gives wrong gradients"
        self._keep = widgets.Checkbox(
            description="Always save random operations", tooltip=hint, indent=False
        )
        self._status, self._figures, self._notes, self._snippet = (widgets.HTML() for _ in range(4))
        self._curve, self._layers, self._kinds = (Chart() for _ in range(3))
        self._drawing, self._shown = False, (-1.0, 0.0)
        self._typed.observe(self._moved, "value")
        self._slider.observe(self._moved, "value")
        downloads = [
            Downloads(state, "Plan", lambda: state.solution),
            Downloads(state, "Problem", lambda: state.solution.problem),
        ]
        for pair in downloads:
            pair.enable(True)
        budget = box(
            "stack", self._typed.add_class("knap-field"), tie(state, "keep_random", self._keep)
        )
        self.show(
            state,
            self._draw,
            box(
                "card",
                box("fields", self._source, budget),
                self._slider,
                error_line(state),
                self._source.notice,
                self._status,
            ),
            self._figures,
            self._curve,
            self._notes,
            box("columns", self._layers, self._kinds),
            self._snippet,
            box("row", *downloads),
        )

    @property
    def budget(self) -> int | float:
        """The chosen budget in bytes. Set it to a number, "2 GiB" or "30%"."""
        return self.state.budget

    @budget.setter
    def budget(self, budget: float | str) -> None:
        self.state.move(budget)

    def _moved(self, change: Any) -> None:
        if self._drawing:
            return
        landscape, budget = self.state.landscape, change.new
        if change.owner is self._slider:
            budget = landscape.reach * change.new / _NOTCHES
            budget = int(budget) if landscape.problem.memory.dtype.kind == "i" else budget
        with self.state.reporting():
            self.state.move(budget)

    def _draw(self) -> None:
        state = self.state
        landscape, solution = state.landscape, state.solution
        self._source.draw()
        if self._shown != (state.budget, landscape.reach):
            self._drawing, self._shown = True, (state.budget, landscape.reach)
            self._typed.value = format_size(state.budget)
            self._slider.value = round(_NOTCHES * min(1, state.budget / landscape.reach))
            self._drawing = False
        set_visible(self._keep, bool(landscape.problem.random))
        self._status.value = markup.progress("Reading the file", None) if state.running else ""
        share = landscape.recomputed_share(solution.runtime_saved)
        self._curve.figure = charts.curve(
            landscape.stairs, solution.problem, share, landscape.reach
        )
        self._layers.figure = plan_charts.grouped("By layer", solution, landscape.layers)
        self._kinds.figure = plan_charts.grouped("By kind", solution, landscape.kinds, across=True)
        self._figures.value = markup.tiles(self._headlines(share))
        self._notes.value = self._remarks()
        self._snippet.value = markup.code(state.snippet())

    def _headlines(self, share: float) -> list[tuple[str, str, str]]:
        state, problem, solution = self.state, self.state.landscape.problem, self.state.solution
        full = problem.full_memory
        fraction = f"PyTorch's fraction: {state.budget / full:.3f}" if full else ""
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
        if tolerance := landscape.curve.tolerance:
            missing = format_runtime(tolerance, problem.runtime_unit)
            notes.append(f"This curve is thinned: a point may miss up to {missing} of runtime.")
        random = f"{len(problem.random):,} random operations"
        if landscape.reserved > state.budget:
            warnings.append(
                f"The {random} alone take {format_size(landscape.reserved)}, more than this "
                "budget. They are saved all the same, to keep the gradients right."
            )
        elif landscape.reserved:
            notes.append(
                f"The {random} are saved first, and take {format_size(landscape.reserved)}."
            )
        elif not state.solution.is_saved[list(problem.random)].all():
            warnings.append("This plan redraws random operations, so its gradients would be wrong.")
        return markup.paragraph(" ".join(warnings), "warning") + markup.paragraph(" ".join(notes))

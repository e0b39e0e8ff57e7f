"""The "How it works" tab: the algorithms step by step, on a few items."""

from collections.abc import Sequence
from fractions import Fraction
from functools import partial
from typing import Any

import ipywidgets as widgets

from knaplab.experiments.display import markup, style
from knaplab.problem import Problem, checked_problem
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import (
    Downloads,
    Menu,
    box,
    button,
    results,
    set_visible,
    text,
    tie,
)
from knaplab.ui.shared.panel import Panel
from knaplab.ui.walkthrough import charts
from knaplab.ui.walkthrough.search_chart import search_tree
from knaplab.ui.walkthrough.state import MOST_CELLS, MOST_ITEMS, WalkthroughState

_MOST_NAMES = 4
_VIEWS = {
    "pick": (
        "1. Pick a plan",
        "Saving an operation's output takes memory, and spares the runtime of computing it again. "
        "Choose what to save within the budget.",
    ),
    "table": (
        "2. The full table",
        "Each cell is the better of two in the row above: without this item, or with it. "
        "Walking back from the last cell finds the plan, so every row must be kept.",
    ),
    "window": (
        "3. The sliding window",
        "The same rows, with only two alive. That finds the best total, but not the plan.",
    ),
    "hirschberg": (
        "4. Hirschberg's recursion",
        "Slide a row over each half of the items, see how they best share the budget, and repeat "
        "within each half. The plan comes back, for about twice the work.",
    ),
    "bounds": (
        "5. Bounds",
        "The ILP needs no table. It allows fractions to get a bound, branches on the one item that "
        "is cut, and prunes each branch whose bound cannot beat the best plan so far. HiGHS, which "
        "solves our ilp, adds presolve and cuts to this. Our core uses the same bound, to drop "
        "partial plans as it works outwards from the fractional item.",
    ),
}


class WalkthroughPanel(Panel):
    """Step through the table, the sliding window, Hirschberg's recursion, and branch and bound.

    Parameters
    ----------
    problem
        An example to open on: up to 12 items, with whole numbers and a budget of up to 200.
    part
        The part to open on: "pick", "table", "window", "hirschberg" or "bounds".
    """

    ABOUT = (
        "Why does the table need so much memory, and how can two rows or a bound do its job? "
        "Pick a plan, then step through each algorithm."
    )
    NOTEBOOK = "02_how_it_works.ipynb"

    def __init__(self, problem: Problem | None = None, *, part: str = "pick") -> None:
        super().__init__()
        state = self.state = WalkthroughState(
            None if problem is None else checked_problem(problem), part
        )
        table = widgets.Textarea(
            description="Items",
            tooltip=f"Up to {MOST_ITEMS} lines of name, memory and runtime. Click away to apply",
            rows=7,
            continuous_update=False,
        ).add_class("knap-field")
        hint = f"Cells of memory for the saved items, up to {MOST_CELLS}"
        budget = text(state, "budget", "RAM budget", hint)
        self._views = {
            view: button(state, label, hint, partial(state.set_trait, "view", view))
            for view, (label, hint) in _VIEWS.items()
        }
        hint = "Save this operation, or recompute it"
        self._picks = [widgets.ToggleButton(tooltip=hint) for _ in range(MOST_ITEMS)]
        for item, toggle in enumerate(self._picks):
            toggle.observe(partial(self._toggled, item), "value")
        hint = "Play or pause the steps"
        self._play = button(state, "Play", hint, state.play_or_pause, "primary")
        self._place, self._drawing = self._slider(0), False
        self._player = box(
            "row",
            self._play,
            button(state, "Back", "One step back", partial(state.step, -1)),
            button(state, "Step", "One step on", partial(state.step, 1)),
            self._place,
        )
        self._picker = box("row", *self._picks)
        self._idea, self._caption, self._counter = (widgets.HTML() for _ in range(3))
        self._caption.layout.min_height = "44px"
        self._main, self._side = Chart(), Chart()
        save = self._save = Downloads(state, "Problem", lambda: ("how it works", state.problem))
        hint = "Replace the items with those of a file that was uploaded on another tab"
        self._uploads = Menu(state, "Uploaded file", hint, self._use_upload)
        card = box(
            "card",
            box("row", *self._views.values()),
            budget,
            tie(state, "table", table),
            self._uploads,
            self._idea,
        )
        steps = self._steps = box("columns", self._main, self._side)
        shown = results(state, self._picker, self._player, self._caption, steps, self._counter)
        self.show(state, self._draw, box("bench", card, shown), files=[save])

    def _slider(self, last: int) -> widgets.IntSlider:
        slider = widgets.IntSlider(
            max=last, description="Step slider", tooltip="Jump to a step", readout=False
        )
        slider.observe(self._slid, "value")
        slider.add_class("knap-bare").layout.flex = "1"
        return slider

    def _use_upload(self, file: str) -> None:
        try:
            self.state.use_upload(file)
        finally:
            self._offer_uploads()

    def _offer_uploads(self) -> None:
        files = [(name[:60], name) for name in self.state.usable_uploads()]
        self._uploads.offer([("choose one", ""), *files] if files else [], "")

    def _toggled(self, item: int, change: Any) -> None:
        if not self._drawing:
            self.state.pick(item, change.new)

    def _slid(self, change: Any) -> None:
        if not self._drawing:
            self.state.position = min(change.new, self.state.last)

    def _draw(self) -> None:
        """Redraw, ignoring the change events that setting the controls fires."""
        self._drawing = True
        try:
            self._draw_view()
        finally:
            self._drawing = False

    def _draw_view(self) -> None:
        self._save.enable(not self.state.dial_error)
        self._offer_uploads()
        state, view = self.state, self.state.view
        for name, tab in self._views.items():
            (tab.add_class if name == view else tab.remove_class)("mod-active")
        self._idea.value = markup.paragraph(_VIEWS[view][1])
        set_visible(self._picker, view == "pick")
        set_visible(self._player, view != "pick")
        set_visible(self._side, view in ("hirschberg", "bounds"))
        self._steps.layout.grid_template_columns = "minmax(0, 1fr)" if view == "bounds" else None
        if view == "pick":
            self._draw_pick()
            return
        if self._place.max != state.last:  # A slider's End key goes to the end that it began with.
            old, self._place = self._place, self._slider(state.last)
            self._player.children = *self._player.children[:-1], self._place
            old.close()
        self._place.value = state.position
        self._play.description = "Pause" if state.playing else "Play"
        caption, tiles = self._draw_search() if view == "bounds" else self._draw_grid()
        self._caption.value = markup.paragraph(caption, "lead")
        step = ("Step", f"{state.position + 1} of {state.last + 1}", "")
        self._counter.value = markup.tiles([step, *tiles])

    def _draw_search(self) -> tuple[str, list[tuple[str, str, str]]]:
        state, problem = self.state, self.state.problem
        frame, is_over = state.search[min(state.position, state.last)], state.position >= state.last
        title = "The best plan" if is_over else "The relaxation: one item may be cut"
        self._main.figure = charts.knapsack(problem, frame.shares, title, height=160)
        self._side.figure = search_tree(charts.item_labels(problem), frame)
        cells, best = state.frames["table"][-1].computed, "…" if frame.best is None else frame.best
        return frame.caption, [
            ("Nodes visited", f"{frame.visited:,}", f"the full table computes {cells:,} cells"),
            ("Plans pruned", f"{frame.pruned:,}", f"of all {2 ** len(problem):,}"),
            ("Optimum" if is_over else "Best so far", str(best), self._saving(frame.saved)),
        ]

    def _saving(self, saved: Sequence[int]) -> str:
        names = style.distinct_labels(self.state.problem.names or (), 14)
        listed = ", ".join(names[item] for item in saved[:_MOST_NAMES])
        more = f" and {len(saved) - _MOST_NAMES} more" * (len(saved) > _MOST_NAMES)
        return f"saving {listed}{more}" if saved else ""

    def _draw_grid(self) -> tuple[str, list[tuple[str, str, str]]]:
        state, problem, view, frame = (
            self.state,
            self.state.problem,
            self.state.view,
            self.state.frame,
        )
        if view == "hirschberg":
            self._main.figure = charts.tree(problem, frame)
            self._side.figure = charts.profiles(frame)
        else:
            solver = "dp" if view == "table" else "hirschberg"
            self._main.figure = charts.rows(problem, frame, solver)
        whole = state.frames["table"][-1]
        most = max(each.alive for each in state.frames[view][: state.position + 1])
        return frame.caption, [
            ("Cells alive", str(frame.alive), ""),
            ("Most cells alive", str(most), f"the full table ends with {whole.alive}"),
            ("Cells computed", str(frame.computed), f"the full table computes {whole.computed}"),
            ("Optimum", "…" if frame.best is None else str(frame.best), self._saving(frame.saved)),
        ]

    def _draw_pick(self) -> None:
        state, problem = self.state, self.state.problem
        names = style.distinct_labels(problem.names or (), 24)
        for item, toggle in enumerate(self._picks):
            set_visible(toggle, item < len(problem))
            toggle.value = item in state.picked
            if item < len(names):
                costs = f"memory {problem.memory[item]}, runtime {problem.runtime[item]}"
                toggle.description = f"{names[item]}: {costs}"
        self._caption.value = markup.paragraph(state.judge_pick(), "lead")
        self._main.figure = charts.knapsack(
            problem, dict.fromkeys(sorted(state.picked), Fraction(1)), "Your knapsack"
        )
        self._counter.value = ""

"""The Scaling tab."""

from collections.abc import Iterable

from ipywidgets import HTML

from knaplab.display import markup
from knaplab.results import Results
from knaplab.solvers.functions.naming import Solver
from knaplab.ui.scaling.state import USUAL_SOLVERS, ScalingState
from knaplab.ui.scaling.view import ScalingView
from knaplab.ui.shared.controls import (
    Menu,
    Panel,
    box,
    button,
    choice,
    folded,
    solver_picker,
    text,
)
from knaplab.ui.shared.downloads import open_runs_button

_ACTIVITIES = {"sweep": "Sweeping", "map": "Mapping", "claims": "Checking the claims"}


class ScalingPanel(Panel):
    """Measure how time and memory grow, who is fastest where, and the published claims.

    Parameters
    ----------
    solvers
        The names and functions to tick. Functions join the solvers that are on offer.
    """

    ABOUT = (
        "Which solver should you use? Measure how time and memory grow on this machine, who is "
        "fastest at each size, and whether the published claims hold."
    )
    NOTEBOOK = "03_scaling.ipynb"

    def __init__(self, solvers: Solver | Iterable[Solver] | None = None) -> None:
        super().__init__()
        state = self.state = ScalingState(USUAL_SOLVERS if solvers is None else solvers)
        dials = box(
            "fields",
            choice(state, "axis", "Sweep", "The size that grows; the other stays fixed"),
            choice(state, "family", "Family", "The kind of problem"),
            text(state, "items", "Items", "The most items; fixed in a sweep of the grid"),
            text(state, "cells", "Grid cells", "The most cells; fixed in a sweep of the items"),
            text(state, "ram_cap", "Solver RAM cap", "Memory that the solver itself may use"),
            text(state, "time_limit", "Time limit (s)", "Seconds that each run may take"),
        )
        rare = (
            text(state, "repeats", "Repeats", "Runs of each solver at each size of a sweep"),
            text(state, "seed", "Seed", "The same seed gives the same problems"),
        )
        self._starts = [
            button(state, "Run sweep", "Measure each size in turn", state.run_sweep, "primary"),
            button(state, "Draw map", "Measure items against cells", state.draw_map),
            button(
                state,
                "Check the published claims",
                "Takes about a minute",
                state.check_claims,
                "small",
            ),
        ]
        self._stop = button(state, "Stop", "End it and keep what was measured", state.stop)
        self._status, self._view = HTML().add_class("knap-line"), ScalingView(state)
        self._stale = HTML().add_class("knap-line")
        hint = "Reopen any measurement since this page opened"
        self._menus = {
            kind: Menu(state, f"{kind.title()} shown", hint, state.show)
            for kind in (*_ACTIVITIES, "runs")
        }
        hint = "Lay another sweep or map beside the one shown"
        self._beside = Menu(state, "Compare with", hint, state.lay_beside)
        sweep, draw, claims = self._starts
        card = box(
            "card",
            box("row", sweep, draw, self._stop, claims, open_runs_button(state)),
            self._status,
            dials,
            solver_picker(state, state.roster),
            folded(state, ("repeats", "seed"), *rare),
            *self._menus.values(),
            self._beside,
        )
        self.show(state, self._draw, box("bench", card, box("stack", self._stale, self._view)))

    @property
    def results(self) -> Results:
        """The runs of the measurements that are shown, as `knaplab.sweep` returns them."""
        return self.state.results

    def _draw(self) -> None:
        state, shown = self.state, self.state.shown
        for start in self._starts:
            start.disabled = state.running
        self._stop.disabled = not state.running or state.is_stopping
        self._status.value = self._progress() if state.running else ""
        listed = [(str(each), each) for each in reversed(state.measurements)]
        for kind, menu in self._menus.items():
            kept = [(label, each) for label, each in listed if each.kind == kind]
            menu.offer(kept if len(kept) > 1 else [], shown.get(kind))
        others = [
            (label, each)
            for label, each in listed
            if each.kind in ("sweep", "map") and each is not shown[each.kind]
        ]
        self._beside.offer([("nothing", None), *others] if others else [], state.beside)
        stale = " and ".join(f"{each.kind} {each.number}" for each in state.stale)
        self._stale.value = markup.paragraph(
            stale and f"The dials are not those of {stale} below.", "stale"
        )
        self._view.draw()

    def _progress(self) -> str:
        running = next((each for each in self.state.measurements if each.is_running), None)
        if running is None:
            return markup.progress("Working", None)
        activity = "Stopping" if self.state.is_stopping else _ACTIVITIES[running.kind]
        return markup.progress(activity, running.done or None)

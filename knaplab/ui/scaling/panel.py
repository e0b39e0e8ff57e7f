"""The Scaling tab."""

from ipywidgets import HTML

from knaplab.profiling.claims import CLAIMS, TIMING_RULE, Finding
from knaplab.ui.scaling import charts
from knaplab.ui.scaling.state import ScalingState
from knaplab.ui.shared import markup
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import (
    Menu,
    Panel,
    box,
    button,
    choice,
    error_line,
    solver_picker,
    text,
)
from knaplab.ui.shared.downloads import Downloads

_KEY = (
    "Dotted lines are the slopes that theory gives. A cross marks out of memory and an hourglass "
    "out of time. That solver is then not run with more items, nor a grid solver with more cells."
)
_CREDIT = (
    "The sliding-window Hirschberg solver is Jędrzej Maczan's (PyTorch pull request 160914). "
    "Its four claims are measured here at 1/100 of the reported scale, and on PyTorch's own grid."
)
_ACTIVITIES = {"sweep": "Sweeping", "map": "Mapping", "claims": "Checking the claims"}
_VERDICTS = {True: "✓\u00a0holds", False: "✕\u00a0does\u00a0not\u00a0hold", None: "not decided"}


class ScalingPanel(Panel):
    """Measure how time and memory grow, who is fastest where, and the published claims."""

    ABOUT = (
        "Which solver should you use? Measure how time and memory grow on this machine, who is "
        "fastest at each size, and whether the published claims hold."
    )
    NOTEBOOK = "03_scaling.ipynb"

    def __init__(self) -> None:
        super().__init__()
        state = self.state = ScalingState()
        dials = box(
            "fields",
            choice(state, "axis", "Sweep", "The size that grows; the other stays fixed"),
            choice(state, "family", "Family", "The kind of problem"),
            text(state, "items", "Items", "The most items; fixed in a sweep of the grid"),
            text(state, "cells", "Grid cells", "The most cells; fixed in a sweep of the items"),
            text(state, "repeats", "Repeats", "Runs of each solver at each size of a sweep"),
            text(state, "ram_cap", "Solver RAM cap", "Memory that the solver itself may use"),
            text(state, "time_limit", "Time limit (s)", "Seconds that each run may take"),
            text(state, "seed", "Seed", "The same seed gives the same problems"),
        )
        self._starts = [
            button(state, "Run sweep", "Measure each size in turn", state.run_sweep, "primary"),
            button(state, "Draw map", "Measure items against cells", state.draw_map),
            button(state, "Check the published claims", "Takes about a minute", state.check_claims),
        ]
        self._stop = button(state, "Stop", "End it and keep what was measured", state.stop)
        self._status, self._claims = HTML(), HTML()
        self._time, self._memory, self._map = (Chart() for _ in range(3))
        self._save = Downloads(state, "Runs", lambda: ("scaling", state.shown_runs()))
        hint = "Reopen any measurement since this page opened"
        self._menus = {
            kind: Menu(state, f"{kind.title()} shown", hint, state.show) for kind in _ACTIVITIES
        }
        self._drawn: object = None
        actions = box("row", *self._starts, self._stop, self._status)
        self.show(
            state,
            self._draw,
            box("card", dials, solver_picker(state), error_line(state), actions),
            box("fields", *self._menus.values()),
            self._claims,
            box("columns", self._time, self._memory),
            HTML(markup.paragraph(_KEY)),
            self._map,
            self._save,
        )

    def _draw(self) -> None:
        state, shown = self.state, self.state.shown
        for start in self._starts:
            start.disabled = state.running
        self._stop.disabled = not state.running or state.is_stopping
        self._status.value = ""
        if state.running:
            latest = state.experiments[-1]
            activity = "Stopping" if state.is_stopping else _ACTIVITIES[latest.kind]
            self._status.value = markup.progress(activity, latest.done or None)
        for kind, menu in self._menus.items():
            kept = [(str(each), each) for each in reversed(state.experiments) if each.kind == kind]
            menu.offer(kept if len(kept) > 1 else [], shown.get(kind))
        if (
            progress := [(each, len(each.runs), len(each.findings)) for each in shown.values()]
        ) == self._drawn:
            return
        self._drawn = progress
        self._time.figure = charts.lines(shown.get("sweep"), "time")
        self._memory.figure = charts.lines(shown.get("sweep"), "memory")
        self._map.figure = charts.winners(shown.get("map"))
        self._claims.value = _claims(list(shown["claims"].findings) if "claims" in shown else [])
        self._save.enable(any(each.runs for each in shown.values()))


def _claims(findings: list[Finding]) -> str:
    rows = []
    for claim, rule in CLAIMS.items():
        for place, found in enumerate(each for each in findings if each.claim == claim):
            head = ("", "") if place else (claim, rule)
            rows.append((*head, found.setting, _VERDICTS[found.holds], found.evidence))
    table = markup.table(("Claim", "It holds if", "Setting", "Verdict", "Measured"), rows)
    return table + markup.paragraph(f"{_CREDIT} {TIMING_RULE}") if rows else ""

"""The Scaling tab."""

from ipywidgets import HTML

from knaplab.instances import FAMILIES
from knaplab.profiling.claims import CLAIMS
from knaplab.ui.scaling import charts
from knaplab.ui.scaling.state import ScalingState
from knaplab.ui.shared import markup
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import Panel, box, button, choice, error_line, solver_picker, text
from knaplab.ui.shared.downloads import Downloads

_KEY = (
    "Dotted lines are the slopes that theory gives. A cross marks out of memory and an hourglass "
    "out of time; that solver is then dropped from larger sizes."
)
_CREDIT = (
    "The sliding-window Hirschberg solver is Jędrzej Maczan's (PyTorch pull request 160914). "
    "Its four claims are measured here at 1/100 of the reported scale, and on PyTorch's own grid."
)
_VERDICTS = {True: "✓\u00a0holds", False: "✕\u00a0does\u00a0not\u00a0hold", None: "not decided"}


class ScalingPanel(Panel):
    """Measure how time and memory grow, who is fastest where, and the published claims."""

    def __init__(self) -> None:
        super().__init__()
        state = self.state = ScalingState()
        axes = [("Item count", "items"), ("Grid size", "cells")]
        dials = box(
            "fields",
            choice(state, "axis", "Sweep", "The size that grows; the other stays fixed", axes),
            choice(state, "family", "Family", "The kind of problem", FAMILIES),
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
        self._save = Downloads(state, "Runs", state.all_runs)
        actions = box("row", *self._starts, self._stop, self._status)
        self.show(
            state,
            self._draw,
            box("card", dials, solver_picker(state), error_line(state), actions),
            self._claims,
            box("columns", self._time, self._memory),
            HTML(markup.paragraph(_KEY)),
            self._map,
            self._save,
        )

    def _draw(self) -> None:
        state, swept = self.state, list(self.state.swept)
        for start in self._starts:
            start.disabled = state.running
        self._stop.disabled = not state.running
        self._status.value = markup.progress(state.activity, state.done or None) * state.running
        self._time.figure = charts.lines(swept, state.swept_axis, "time")
        self._memory.figure = charts.lines(swept, state.swept_axis, "memory")
        self._map.figure = charts.winners(list(state.mapped))
        rows, last = [], ""
        for found in sorted(state.findings, key=lambda found: CLAIMS.index(found.claim)):
            claim, last = found.claim * (found.claim != last), found.claim
            rows.append((claim, found.setting, _VERDICTS[found.holds], found.evidence))
        table = markup.table(("Claim", "Setting", "Verdict", "Measured"), rows)
        self._claims.value = table + markup.paragraph(_CREDIT) if rows else ""
        self._save.enable(bool(state.all_runs()))

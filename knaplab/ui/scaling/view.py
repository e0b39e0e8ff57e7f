"""The measurements that are shown: their charts, their tables and their files."""

import ipywidgets as widgets

from knaplab.display import markup, sweep_charts, verdicts
from knaplab.display.style import Figure
from knaplab.profiling.claims import CLAIMS, TIMING_RULE
from knaplab.run import Outcome
from knaplab.ui.scaling.state import Measurement, ScalingState
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import box, set_visible
from knaplab.ui.shared.downloads import RunDownloads

_CREDIT = (
    "The sliding-window Hirschberg solver is Jędrzej Maczan's (PyTorch pull request 160914). "
    "Its four claims are measured here at 1/100 of the reported scale, and on PyTorch's own grid."
)
_VERDICTS = {True: "✓\u00a0holds", False: "✕\u00a0does\u00a0not\u00a0hold", None: "not decided"}


class ScalingView(widgets.VBox):  # type: ignore[misc]
    """A sweep that is laid beside another gets the same axes."""

    def __init__(self, state: ScalingState) -> None:
        self._state, self._drawn = state, list[object]([None])
        self._claims, self._tables = widgets.HTML(), widgets.HTML()
        self._time, self._memory, self._map = (Chart() for _ in range(3))
        self._other_time, self._other_memory, self._other_map = (Chart() for _ in range(3))
        self._save = RunDownloads(
            state, lambda: ("scaling", state.results), lambda: _claims(state.shown.get("claims"))
        )
        self._lines = box("stack")
        key = widgets.HTML(markup.paragraph(sweep_charts.KEY))
        super().__init__(
            [self._claims, self._lines, key, self._map, self._other_map, self._tables, self._save]
        )
        self._together = [box("columns", self._time, self._memory)]
        self._apart = [
            box("columns", self._time, self._other_time),
            box("columns", self._memory, self._other_memory),
        ]
        self.add_class("knap")

    def draw(self) -> None:
        state, shown = self._state, self._state.shown
        progress: list[object] = [
            (each, each.results, len(each.findings), each.is_running) for each in state.on_page()
        ]
        if progress == self._drawn:
            return
        self._drawn = progress
        beside = {state.beside.kind: state.beside} if state.beside else {}
        sweep, other = shown.get("sweep"), beside.get("sweep")
        self._time.figure, self._memory.figure = _lines(sweep, other)
        self._other_time.figure, self._other_memory.figure = (
            _lines(other, sweep) if other else ({}, {})
        )
        self._lines.children = self._apart if other else self._together
        self._map.figure = _map(shown.get("map"), "map" in beside)
        self._other_map.figure = _map(beside["map"], True) if "map" in beside else {}
        set_visible(self._other_map, "map" in beside)
        self._claims.value = _claims(shown.get("claims"))
        self._tables.value = "".join(map(_table, state.on_page()))
        self._save.enable(bool(state.results))


def _lines(sweep: Measurement | None, other: Measurement | None) -> tuple[Figure, Figure]:
    runs, axis = (sweep.results, sweep.axis) if sweep else ((), "items")
    setting, others = _title(sweep, other is not None), other.results if other else ()
    time, memory = (sweep_charts.lines(runs, q, setting, axis, others) for q in ("time", "memory"))
    return time, memory


def _map(sizes: Measurement | None, is_compared: bool) -> Figure:
    runs, solvers = (sizes.results, sizes.solvers) if sizes else ((), ())
    return sweep_charts.winners(runs, solvers, _title(sizes, is_compared))


def _title(measurement: Measurement | None, is_compared: bool) -> str:
    if measurement is None:
        return ""
    return (
        f"{measurement.setting} ({measurement.kind} {measurement.number})"
        if is_compared
        else measurement.setting
    )


def _table(measurement: Measurement) -> str:
    runs = measurement.results
    if not runs:
        return ""
    stopped = ". It was stopped before its end" * (runs[-1].outcome is Outcome.CANCELLED)
    table = markup.table(*verdicts.table(runs, with_sizes=True))
    summary = f"The runs of {measurement}{stopped}"
    return markup.folded(
        summary, table, is_open=measurement.kind == "runs"
    ) + verdicts.remarks_html(runs)


def _claims(check: Measurement | None) -> str:
    rows, findings = [], list(check.findings) if check else []
    for claim, rule in CLAIMS.items():
        for place, found in enumerate(each for each in findings if each.claim == claim):
            head = ("", "") if place else (claim, rule)
            rows.append((*head, found.setting, _VERDICTS[found.holds], found.evidence))
    table = markup.table(("Claim", "It holds if", "Setting", "Verdict", "Measured"), rows)
    return table + markup.paragraph(f"{_CREDIT} {TIMING_RULE}") if rows else ""

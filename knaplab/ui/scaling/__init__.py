"""The Scaling tab: how the solvers' time and memory grow with the problem."""

from collections.abc import Iterable

import ipywidgets as widgets
from ipywidgets import HTML

from knaplab.experiments.display import claims_table, markup, suite_views, sweep_charts, verdicts
from knaplab.experiments.display.style import Figure, on_shared_axes
from knaplab.solvers.registry import Solver
from knaplab.ui.scaling.state import USUAL_SOLVERS, Measurement, ScalingState
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import (
    Menu,
    RunDownloads,
    box,
    button,
    choice,
    distinguishing,
    folded,
    open_runs_button,
    set_visible,
    solver_picker,
    text,
)
from knaplab.ui.shared.panel import Panel, PanelValue

_ACTIVITIES = {"sweep": "Sweeping", "map": "Mapping", "claims": "Checking the claims"}


class ScalingView(widgets.VBox):  # type: ignore[misc]
    """The measurements' charts, tables and downloads, latest first. Two sweeps share axes."""

    def __init__(self, state: ScalingState) -> None:
        self._state, self._drawn = state, list[object]([None])
        self._claims = widgets.HTML()
        self._time, self._memory, self._map = (Chart() for _ in range(3))
        self._other_time, self._other_memory, self._other_map = (Chart() for _ in range(3))
        self.files = RunDownloads(state, lambda: ("scaling", state.results))
        self._lines, key = box("stack"), widgets.HTML(markup.paragraph(sweep_charts.KEY))
        self._tables = {kind: widgets.HTML() for kind in ("sweep", "map", "claims", "runs")}
        charts = {
            "sweep": [self._lines, key],
            "map": [self._map, self._other_map, HTML(markup.paragraph(sweep_charts.MAP_KEY))],
            "claims": [self._claims],
        }
        self._sections = {
            kind: box("stack", *charts.get(kind, []), table) for kind, table in self._tables.items()
        }
        super().__init__([*self._sections.values()])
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
        for quantity, chart, other_chart in (
            ("time", self._time, self._other_time),
            ("memory", self._memory, self._other_memory),
        ):
            chart.figure, other_chart.figure = on_shared_axes(
                _lines(sweep, quantity, other is not None),
                _lines(other, quantity, True) if other else {},
            )
        self._lines.children = self._apart if other else self._together
        self._map.figure = _map(shown.get("map"), "map" in beside)
        self._other_map.figure = _map(beside["map"], True) if "map" in beside else {}
        set_visible(self._other_map, "map" in beside)
        self._claims.value = _claims(shown.get("claims"))
        for kind, section in self._sections.items():
            self._tables[kind].value = "".join(_table(m) for m in state.on_page() if m.kind == kind)
            set_visible(section, kind in shown or (kind == "sweep" and not shown))
            section.layout.order = str(-1 - list(shown).index(kind) if kind in shown else 0)
        self.files.enable(bool(state.results))


def _lines(sweep: Measurement | None, quantity: str, is_compared: bool) -> Figure:
    runs, axis = (sweep.results, sweep.axis) if sweep else ((), "items")
    return sweep_charts.lines(runs, quantity, _title(sweep, is_compared), axis)


def _map(sizes: Measurement | None, is_compared: bool) -> Figure:
    runs, solvers = (sizes.results, sizes.solvers) if sizes else ((), ())
    return sweep_charts.winners(runs, solvers, _title(sizes, is_compared))


def _title(measurement: Measurement | None, is_compared: bool) -> str:
    if measurement is None:
        return ""
    number = f" ({measurement.kind} {measurement.number})" * is_compared
    return measurement.setting + ", stopped early" * measurement.is_stopped + number


def _table(measurement: Measurement) -> str:
    runs = measurement.results
    if not runs:
        return ""
    table = markup.table(*verdicts.table(runs, with_sizes=True, left=runs[-1].origin.not_run))
    if runs[0].origin.experiment == "suite":
        table = markup.table(*suite_views.table(runs)) + suite_views.faults_html(runs)
    title, is_open = f"Table of runs ({measurement})", measurement.kind == "runs"
    return markup.folded(title, table, is_open=is_open) + verdicts.remarks_html(runs)


def _claims(check: Measurement | None) -> str:
    return claims_table.as_html(list(check.findings), is_running=check.is_running) if check else ""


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
    SOLVERS = USUAL_SOLVERS

    results = PanelValue(
        "The runs of the measurements that are shown, as `knaplab.sweep` returns them.",
        lambda state: state.results,
    )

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
        sweep = button(state, "Run sweep", "Measure each size in turn", state.run_sweep, "primary")
        draw = button(state, "Draw map", "Measure items against cells", state.draw_map)
        hint = f"Takes about a minute. {claims_table.OWN_SETTINGS}"
        claims = button(state, "Check the published claims", hint, state.check_claims, "small")
        self._starts = sweep, draw, claims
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
        card = box(
            "card",
            box("row", sweep, draw, self._stop, claims, open_runs_button(state)),
            self._status,
            dials,
            solver_picker(state),
            folded(state, ("repeats", "seed"), *rare),
        )
        menus = box("fields", *self._menus.values(), self._beside).add_class("knap-wide")
        shown = box("stack", menus, self._stale, self._view)
        self.show(state, self._draw, box("bench", card, shown), files=[self._view.files])

    def _draw(self) -> None:
        state, shown = self.state, self.state.shown
        for start in self._starts:
            start.disabled = state.running
        self._stop.disabled = not state.running or state.is_stopping
        self._status.value = self._progress() if state.running else ""
        listed = []
        for kind in self._menus:
            alike = [each for each in reversed(state.measurements) if each.kind == kind]
            labels = distinguishing([each.description() for each in alike])
            listed += [(f"{m.number}. {kind}: {n}", m) for m, n in zip(alike, labels, strict=True)]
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
        notice = f"The dials are not those of {stale} below." if stale else ""
        self._stale.value = markup.paragraph(notice, "stale")
        self._view.draw()

    def _progress(self) -> str:
        running = next((each for each in self.state.measurements if each.is_running), None)
        if running is None:
            return markup.progress("Working", None)
        activity = "Stopping" if self.state.is_stopping else _ACTIVITIES[running.kind]
        return markup.progress(activity, running.done or None)

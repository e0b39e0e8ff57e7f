"""One race, whole: its charts, its verdict, its table, its plan and its files."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from knaplab.profiling import audit
from knaplab.run import Run
from knaplab.solvers.table import TABLE
from knaplab.ui.race import charts
from knaplab.ui.race.race import Race
from knaplab.ui.race.state import RaceState
from knaplab.ui.shared import markup, plan_charts
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import box, set_visible
from knaplab.ui.shared.downloads import Downloads
from knaplab.units import format_runtime, format_seconds, format_share, format_size

_COLUMNS = (
    "Solver",
    "Outcome",
    "Time",
    "Peak RAM",
    "Runtime saved",
    "Gap to the best",
    "Budget used",
)


class RaceView(widgets.VBox):  # type: ignore[misc]
    """With no race yet, the only file is the problem that the dials describe."""

    def __init__(self, state: RaceState) -> None:
        self._state, self._drawn = state, tuple[object, ...]()
        self._race: Race | None = None
        self._memory, self._elapsed, self._plan, self._layers = (Chart() for _ in range(4))
        self._heading, self._verdict, self._table = (widgets.HTML() for _ in range(3))
        self._save_runs = Downloads(state, "Runs", self._file(lambda race: race.runs))
        self._save_plan = Downloads(state, "Plan", self._file(Race.best))
        self._save_problem = Downloads(
            state, "Problem", self._file(lambda race: race.setup.problem)
        )
        super().__init__(
            [
                self._heading,
                box("columns", self._memory, self._elapsed),
                self._verdict,
                self._table,
                box("columns", self._plan, self._layers),
                box("row", self._save_runs, self._save_plan, self._save_problem),
            ]
        )
        self.add_class("knap")

    def _file(self, part: Callable[[Race], Any]) -> Callable[[], tuple[str, Any]]:
        def get() -> tuple[str, Any]:
            if self._race is None:
                self._state.check_dials()
                return self._state.setup.facts["problem"], self._state.setup.problem
            return f"race {self._race.number} {self._race.setup.facts['problem']}", part(self._race)

        return get

    def draw(self, race: Race | None) -> None:
        self._race = race
        self._save_problem.enable(race is not None or not self._state.fault)
        progress = None if race is None else (race, len(race), race.is_running)
        is_new, self._drawn = (progress,) != self._drawn, (progress,)
        runs = [] if race is None else race.runs
        if is_new or (race is not None and race.is_running):
            lanes = [charts.Lane(run.solver, run.samples, run.outcome) for run in runs]
            if race is not None and race.is_running:
                waiting = race.setup.solvers[len(runs) :]
                lanes += [
                    charts.Lane(name, [] if n else list(race.live))
                    for n, name in enumerate(waiting)
                ]
            cap = 0 if race is None else race.setup.control.ram_cap or 0
            self._memory.figure = charts.memory_over_time(lanes, cap)
            self._elapsed.figure = charts.elapsed(lanes)
        if is_new:  # Sorting a million items is too slow to repeat.
            self._draw_results(race, runs)

    def _draw_results(self, race: Race | None, runs: list[Run]) -> None:
        solution = None if race is None else race.best()
        self._plan.figure, self._layers.figure = plan_charts.readable(solution)
        set_visible(self._layers, bool(self._layers.figure))
        self._save_runs.enable(bool(runs))
        self._save_plan.enable(solution is not None)
        if race is None:
            return
        best, left = (
            audit.best_runtime(runs),
            () if race.is_running else race.setup.solvers[len(runs) :],
        )
        rows = [_row(run, *best) for run in runs] + [[name, "not run", *"–––––"] for name in left]
        self._table.value = markup.table(_COLUMNS, rows)
        self._heading.value = markup.paragraph(f"Race {race.number}. {race.setup}", "heading")
        redrawn = int((~solution.is_saved[list(solution.problem.random)]).sum()) if solution else 0
        warning = (
            f"This plan recomputes {redrawn:,} random operations, such as dropout. It is PyTorch's "
            "knapsack as it stands, and training with it would give wrong gradients. The Trade-off "
            "tab and kt.compile save them first."
        )
        self._verdict.value = markup.paragraph(
            "" if race.is_running else race.summary(), "lead"
        ) + markup.paragraph(warning if redrawn else "", "warning")


def _row(run: Run, best: float, proved: bool) -> list[str]:
    outcome = run.outcome.words
    if TABLE[run.solver].uses_threads:
        outcome += " (1 thread)" if run.threads == 1 else f" ({run.threads} threads)"
    cells = [run.solver, outcome, format_seconds(run.seconds), format_size(run.peak_bytes)]
    if run.memory is None or run.runtime_saved is None:
        return [*cells, "–", "no plan", "–"]
    budget = run.problem.budget
    return [
        *cells,
        format_runtime(run.runtime_saved, run.problem.runtime_unit),
        audit.verdict(run, best, proved),
        format_size(run.memory) + (f" ({format_share(run.memory / budget)})" if budget else ""),
    ]

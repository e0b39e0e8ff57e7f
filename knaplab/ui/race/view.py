"""One race, whole: its charts, its verdict, its table, its plan and its files."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from knaplab.display import markup, plan_charts, race_charts, style, verdicts
from knaplab.formats.outline import Outline
from knaplab.problem import Solution
from knaplab.results.experiment import Experiment
from knaplab.ui.race.race import Race
from knaplab.ui.race.state import RaceState
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import box, set_visible
from knaplab.ui.shared.downloads import Downloads, RunDownloads


class RaceView(widgets.VBox):  # type: ignore[misc]
    """With no race yet, the only file is the problem that the dials describe."""

    def __init__(self, state: RaceState) -> None:
        self._state, self._drawn = state, tuple[object, ...]()
        self._race: Race | None = None
        self._memory, self._elapsed, self._plan, self._layers = (Chart() for _ in range(4))
        self._heading, self._verdict, self._table = (widgets.HTML() for _ in range(3))
        self._save_runs = RunDownloads(state, self._file(lambda race: race.results))
        self._save_plan = Downloads(state, "Plan", self._file(_best_plan))
        self._save_problem = Downloads(
            state, "Problem", self._file(lambda race: race.setup.problem)
        )
        self._live = box("columns", self._memory, self._elapsed)
        self._plans = box("columns", self._plan, self._layers)
        super().__init__(
            [
                self._heading,
                self._live,
                self._verdict,
                self._table,
                self._plans,
                box("row", self._save_runs, self._save_plan, self._save_problem),
            ]
        )
        self.add_class("knap").add_class("knap-race")

    def _file(self, part: Callable[[Race], Any]) -> Callable[[], tuple[str, Any]]:
        def get() -> tuple[str, Any]:
            if self._race is None:
                self._state.check_dials()
                return self._state.setup.title, self._state.setup.problem
            return f"race {self._race.number} {self._race.setup.title}", part(self._race)

        return get

    def draw(self, race: Race | None) -> None:
        self._race = race
        set_visible(self._live, race is not None)
        set_visible(self._plans, race is not None)
        has_items = race is None or not isinstance(race.setup.problem, Outline)
        self._save_problem.enable(has_items and (race is not None or not self._state.fault))
        progress = None if race is None else (race, race.updates, race.is_running)
        is_new, self._drawn = (progress,) != self._drawn, (progress,)
        if is_new or (race is not None and race.is_running):
            lanes = [] if race is None else list(map(race_charts.Lane.of, race.results))
            if race is not None and race.is_running:
                lanes += [
                    race_charts.Lane(name, [] if n else list(race.live))
                    for n, name in enumerate(race.setup.solvers[len(lanes) :])
                ]
            cap = None if race is None else race.setup.control.ram_cap
            self._memory.figure = race_charts.memory_over_time(lanes, cap)
            self._elapsed.figure = race_charts.elapsed(lanes)
        if is_new:  # Sorting a million items is too slow to repeat.
            self._draw_results(race, has_items)

    def _draw_results(self, race: Race | None, has_items: bool) -> None:
        solution = None if race is None else _best_plan(race)
        self._plan.figure, self._layers.figure = plan_charts.readable(solution)
        if not has_items:
            self._plan.figure = style.empty("The plan", "The file does not hold the plan.", 200)
        set_visible(self._layers, bool(self._layers.figure))
        self._save_runs.enable(race is not None and len(race) > 0)
        self._save_plan.enable(solution is not None)
        if race is None:
            return
        runs = race.results
        head, rows = verdicts.table(runs, with_sizes=False)
        left = () if race.is_running else race.setup.solvers[len(runs) :]
        rows += [[name, "not run", *"–––––"] for name in left]
        self._table.value = markup.table(head, rows) + verdicts.remarks_html(runs)
        self._heading.value = markup.paragraph(f"Race {race}", "heading")
        redrawn = int((~solution.is_saved[list(solution.problem.random)]).sum()) if solution else 0
        warning = (
            f"This plan recomputes {redrawn:,} random operations, such as dropout. It is PyTorch's "
            "knapsack as it stands, and training with it would give wrong gradients. The Trade-off "
            "tab and kt.compile save them first."
        )
        self._verdict.value = markup.paragraph(
            "" if race.is_running else race.summary(), "lead"
        ) + markup.paragraph(warning if redrawn else "", "warning")


def _best_plan(race: Race) -> Solution | None:
    return Experiment(race.results).best_plan() if len(race) else None

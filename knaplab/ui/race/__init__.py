"""The Race tab: solvers run on one problem under a RAM cap."""

from collections.abc import Callable, Iterable
from functools import partial
from operator import attrgetter
from typing import Any

import ipywidgets as widgets
from ipywidgets import HTML

from knaplab.experiments.display import markup, plan_charts, race_charts, style, verdicts
from knaplab.experiments.display.style import Figure, shortened
from knaplab.experiments.experiment import Experiment
from knaplab.experiments.results import Results
from knaplab.formats.examples import FAMILIES
from knaplab.formats.problems import ProblemOutline
from knaplab.problem import Problem, Solution, checked_problem
from knaplab.solvers.registry import SOLVERS, Solver
from knaplab.ui.race.state import PRESETS, Race, RaceState
from knaplab.ui.shared.browser import Chart, Clock
from knaplab.ui.shared.controls import (
    Dial,
    Downloads,
    Menu,
    RunDownloads,
    SourcePicker,
    box,
    button,
    distinguishing,
    folded,
    open_runs_button,
    results,
    set_shown_in_place,
    set_visible,
    solver_picker,
    text,
)
from knaplab.ui.shared.panel import Panel, PanelValue
from knaplab.units import format_share, format_size


class RaceView(widgets.VBox):  # type: ignore[misc]
    """One race's charts, verdict, table and plan. The panel's menu shows its ``files``.

    Before the first race, only the problem can be downloaded.
    """

    def __init__(self, state: RaceState) -> None:
        self._state, self._drawn = state, tuple[object, ...]()
        self._race: Race | None = None
        self.charts = memory, elapsed, plan, self._layers = [Chart() for _ in range(4)]
        self.figures: list[Figure] = [{}] * len(self.charts)  # Each on its own axes.
        self._heading, self._verdict, self._table, self._whose = (HTML() for _ in range(4))
        self._save_runs = RunDownloads(state, self._file(attrgetter("results")))
        self._save_plan = Downloads(state, "Plan", self._file(_best_plan))
        self._save_problem = Downloads(state, "Problem", self._file(attrgetter("setup.problem")))
        self.files = box("stack", self._whose, self._save_runs, self._save_plan, self._save_problem)
        self._live = box("columns", memory, elapsed)
        self._plans = box("columns", plan, self._layers)
        super().__init__([self._heading, self._live, self._verdict, self._table, self._plans])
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
        has_items = race is None or not isinstance(race.setup.problem, ProblemOutline)
        self._save_problem.enable(has_items and (race is not None or not self._state.dial_error))
        progress = (None,) if race is None else (race, race.updates, race.is_running)
        is_new, self._drawn = progress != self._drawn, progress
        if is_new or (race is not None and race.is_running):
            lanes = [] if race is None else list(map(race_charts.Lane.of, race.results))
            if race is not None and race.is_running:
                lanes += [
                    race_charts.Lane(name, [] if n else list(race.live))
                    for n, name in enumerate(race.setup.solvers[len(lanes) :])
                ]
            cap = None if race is None else race.setup.control.ram_cap
            self.figures[:2] = race_charts.memory_over_time(lanes, cap), race_charts.elapsed(lanes)
        if is_new:  # Sorting a million items is too slow to repeat.
            self._draw_results(race, has_items)

    def _draw_results(self, race: Race | None, has_items: bool) -> None:
        solution = None if race is None else _best_plan(race)
        self.figures[2:] = plan_charts.readable(solution)
        if not has_items:
            self.figures[2] = style.empty("The plan", "The file does not hold the plan.", 200)
        set_visible(self._layers, bool(self.figures[3]))
        self._save_runs.enable(race is not None and len(race) > 0)
        self._save_plan.enable(solution is not None)
        if race is None:
            return
        runs, self._whose.value = race.results, markup.paragraph(f"Race {race.number}")
        head, rows = verdicts.table(runs, with_sizes=False, left=race.not_run)
        self._table.value = markup.table(head, rows) + verdicts.remarks_html(runs)
        self._heading.value = markup.paragraph(f"Race {race}", "heading")
        warning = Experiment(runs).warning() if runs else ""
        summary = markup.paragraph("" if race.is_running else race.summary(), "lead")
        self._verdict.value = summary + markup.paragraph(warning, "warning")


def _best_plan(race: Race) -> Solution | None:
    return Experiment(race.results).best_plan() if len(race) else None


class RacePanel(Panel):
    """Dial a problem, then race solvers under a RAM cap while their memory and time are drawn.

    Parameters
    ----------
    problem
        A problem to open on, in place of a generated one.
    solvers
        The names and functions to tick. Functions join the solvers that are on offer.
    """

    ABOUT = (
        "Choosing which activations to save is a knapsack, and solving it takes memory too. "
        "Race the solvers on one problem, and watch which of them run out."
    )
    NOTEBOOK = "01_race.ipynb"
    SOLVERS = SOLVERS

    results = PanelValue(
        "The runs of the race that is shown, as `knaplab.race` returns them.",
        lambda state: Results() if state.shown is None else state.shown.results,
    )

    def __init__(
        self, problem: Problem | None = None, *, solvers: Solver | Iterable[Solver] | None = None
    ) -> None:
        super().__init__()
        given = None if problem is None else checked_problem(problem)
        state = self.state = RaceState(given, SOLVERS if solvers is None else solvers)
        self._source = SourcePicker(state, "Source", "A seeded family, a real model or your file")
        hint = "How many operations to plan"
        self._items = Dial(state, "items", "Items", hint, "{:,.0f}".format, log=True)
        hint = "About what all the items take together. Another total gives other items"
        self._total = Dial(state, "total", "Total size", hint, format_size, log=True)
        hint = "Memory that the saved activations may take: 3.8 MB, 2 GiB or 30%. The items stay"
        self._budget = Dial(state, "budget_text", "RAM budget", hint, format_size, log=True)
        hint = "Memory that the solver itself may use while planning"
        self._cap = Dial(state, "ram_cap", "Solver RAM cap", hint, format_size, log=True)
        self._seed = text(state, "seed", "Seed", "The same seed gives the same problem")
        small = (
            self._total,
            text(state, "cells", "Grid cells", "'exact', or a number such as 10,000"),
            text(state, "time_limit", "Time limit (s)", "Seconds that each solver may take"),
            self._seed,
            text(state, "threads", "Threads", "Threads for hirschberg; the others use one"),
        )
        hint = "Race the chosen solvers, one after another"
        self._run = button(state, "Run", hint, state.run, "primary")
        self._stop = button(state, "Stop", "End the race and keep what has finished", state.stop)
        hint = "Round sizes up, so that every solver fits its cap"
        self._coarsen = button(state, "Use a coarser grid", hint, state.coarsen, "small")
        hint = "Reopen any race since this page opened"
        self._shown = Menu(state, "Race shown", hint, state.show)
        self._beside = Menu(state, "Compare with", "Lay another race beside it", state.lay_beside)
        self._size, self._changes = HTML().add_class("knap-lines"), HTML()
        self._status, self._share, self._stale = (HTML().add_class("knap-line") for _ in range(3))
        self._clock = Clock()
        self._forecast, self._view = Chart(), RaceView(state)
        self._views, self._other = box("columns", self._view), list[RaceView]()
        self._files = box("stack", self._view.files)

        presets = (
            button(state, name, hint, partial(state.apply_preset, name), "small")
            for name, (hint, _) in PRESETS.items()
        )
        dials = box(
            "card",
            box("row", self._run, self._stop, open_runs_button(state)),
            self._status,
            self._items,
            box("stack", self._budget, self._share),
            box("fields", self._cap, self._source),
            self._source.reading,
            solver_picker(state),
            folded(state, ("total", "cells", "time_limit", "seed", "threads"), *small),
        )
        menus = box("fields", self._shown, self._beside).add_class("knap-wide")
        races = box("stack", menus, self._clock, self._stale, self._changes, self._views)
        self._bench = box(
            "bench",
            dials,
            box("row", HTML("<b>Presets</b>"), *presets).add_class("knap-presets"),
            races.add_class("knap-races").add_class("knap-clocked"),
            results(state, self._forecast, self._size, box("row", self._coarsen)),
        ).add_class("knap-racing")
        self.show(state, self._draw, self._bench, files=[self._files])

    def _draw(self) -> None:
        state = self.state
        self._source.draw()
        self._seed.disabled = state.source not in FAMILIES
        given = None if state.source in FAMILIES or state.missing else state.chosen_problem()
        self._items.fix_at(None if given is None else f"{len(given):,}")
        self._total.fix_at(None if given is None else given._summary()["memory"])
        if state.refused:
            self._items.fix_at("–")
            self._total.fix_at("–")
        self._run.disabled = state.running
        self._stop.disabled = not state.running or state.is_stopping
        self._status.value = self._progress() if state.running else ""
        self._draw_forecast()
        self._draw_races()

    def _draw_forecast(self) -> None:
        state = self.state
        problem, cap = state.setup.problem, state.setup.control.ram_cap or 0
        self._items.point_at(len(problem), 10, 1e6)
        share, total = markup.budget_share(problem), float(problem.memory.sum(dtype=float)) or 1
        self._total.point_at(total, 1e3, 1e11)
        self._budget.point_at(problem.budget, total / 100, 1.1 * total)
        whole = f"the items' {format_size(total)}"
        if problem.full_memory:
            whole = f"PyTorch's full {format_size(problem.full_memory)}"
        words = "" if share is None or state.dial_error else f"{format_share(share)} of {whole}"
        self._share.value = markup.paragraph(words)
        self._cap.point_at(cap, 1e6, 1e11)
        self._forecast.figure = race_charts.forecast(state.forecast, cap)
        items, cells, width, *_ = state.shape
        size = f"The table is {items:,} items by {cells:,} cells of {width} bytes."
        if (settled := len(problem) - items) and items:
            size += f" The other {settled:,} are free, useless or too large, and need no row."
        if not items:
            size = "This budget leaves nothing to decide, so no solver has work to do."
        self._size.value = markup.paragraph(
            f"{state.setup}. {size} {markup.what_a_share_means(problem)} {problem.warning}"
        )
        set_shown_in_place(self._coarsen, bool(state.coarser_cells))
        self._coarsen.description = f"Use a coarser grid of {state.coarser_cells or 0:,} cells"

    def _draw_races(self) -> None:
        state, shown, beside = self.state, self.state.shown, self.state.beside
        labels = distinguishing([race.description() for race in state.races])
        listed = [(f"{r.number}. {label}", r) for r, label in zip(state.races, labels, strict=True)]
        listed.reverse()
        several = len(listed) > 1
        self._shown.offer(listed if several else [], shown)
        others = [("no other race", None), *(each for each in listed if each[1] is not shown)]
        self._beside.offer(others if several else [], beside)
        self._draw_views(shown, beside)
        (self._bench.remove_class if shown is None else self._bench.add_class)("knap-raced")
        compared = stale = ""
        if shown is not None and beside is not None:
            old, new = sorted((shown, beside), key=lambda race: race.number)
            changes = new.changes_from(old) or "nothing, so only the measurements differ"
            compared = f"What changed from race {old.number} to race {new.number}: {changes}."
        if shown is not None and (state.dial_error or state.setup.changes_from(shown.setup)):
            stale = f"These are race {shown.number}'s results and files, not those of the dials."
        self._changes.value = markup.paragraph(compared)
        self._stale.value = markup.paragraph(stale, "stale")

    def _draw_views(self, shown: Race | None, beside: Race | None) -> None:
        views = [self._view]
        self._view.draw(shown)
        if beside is not None:
            self._other = self._other or [RaceView(self.state)]  # Most visits never need a second.
            self._other[0].draw(beside)
            views += self._other
        for place in range(len(self._view.charts)):
            figures = [view.figures[place] for view in views]
            shared = figures if beside is None else style.on_shared_axes(*figures)
            for view, figure in zip(views, shared, strict=True):
                view.charts[place].figure = figure
        self._views.children, self._files.children = views, [view.files for view in views]
        races = [race for race in (shown, beside) if race is not None]
        set_visible(self._clock, bool(races))
        is_over = not any(race.is_running for race in races)
        self._clock.seconds = is_over * max((race.seconds for race in races), default=0)

    def _progress(self) -> str:
        race = next((race for race in self.state.races if race.is_running), None)
        if self.state.is_stopping:
            return markup.progress("Stopping", None)
        if race is None:
            return markup.progress("Reading the file", None)
        if not (waiting := race.setup.solvers[len(race) :]):
            return markup.progress("Checking the plans", None)
        solver, samples = waiting[0], race.live[-1:]
        if not samples:
            return markup.progress(f"Loading or compiling {shortened(solver, 22)}", None)
        done = samples[0].progress
        return markup.progress(
            f"Running {shortened(solver, 28)}" + (f", {done:.0%}" if done else ""), done
        )

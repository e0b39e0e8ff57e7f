"""The Race tab."""

from functools import partial

from ipywidgets import HTML

from knaplab.instances import FAMILIES
from knaplab.profiling import audit
from knaplab.run import Run
from knaplab.ui.race import charts
from knaplab.ui.race.state import PRESETS, RaceState, describe
from knaplab.ui.shared import markup, plan_charts
from knaplab.ui.shared.browser import Chart
from knaplab.ui.shared.controls import Dial, Panel, box, button, error_line, solver_picker, text
from knaplab.ui.shared.downloads import Downloads
from knaplab.ui.shared.source import SourcePicker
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


class RacePanel(Panel):
    """Dial a problem, then race solvers under a RAM cap while their memory and time are drawn."""

    def __init__(self) -> None:
        super().__init__()
        state = self.state = RaceState()
        self._source = SourcePicker(state, "Source", "A seeded family, a real model or your file")
        self._items = Dial(
            state, "items", "Items", "How many operations to plan", (10, 1e6), "{:,.0f}".format
        )
        hint = "Memory that the saved activations may take: 3.8 MB, 2 GiB, or 30% of a model"
        self._budget = Dial(state, "budget", "RAM budget", hint, (1e3, 1e11), format_size)
        hint = "Memory that the solver itself may use while planning"
        cap = Dial(state, "ram_cap", "Solver RAM cap", hint, (1e6, 1e11), format_size)
        self._seed = text(state, "seed", "Seed", "The same seed gives the same problem")
        small = (
            text(state, "cells", "Grid cells", "'exact', or a number such as PyTorch's 10,000"),
            text(state, "time_limit", "Time limit (s)", "Seconds that each solver may take"),
            self._seed,
            text(state, "threads", "Threads", "Threads for hirschberg; the others use one"),
        )
        self._run = button(
            state, "Run", "Race the chosen solvers, one after another", state.run, "primary"
        )
        self._stop = button(state, "Stop", "End the race and keep what has finished", state.stop)
        self._status, self._size, self._verdict, self._table, self._earlier = (
            HTML() for _ in range(5)
        )
        self._forecast, self._memory, self._elapsed, self._plan = (Chart() for _ in range(4))
        self._save_runs = Downloads(state, "Runs", lambda: list(state.runs))
        self._save_plan = Downloads(state, "Plan", state.best)
        self._save_problem = Downloads(state, "Problem", lambda: state.setup.problem)
        self._save_problem.enable(True)
        self._drawn_plan: object = self

        presets = (
            button(state, name, hint, partial(state.apply_preset, name), "small")
            for name, (hint, _) in PRESETS.items()
        )
        dials = box(
            "card",
            box("fields", self._source, self._items, self._budget, cap),
            box("fields", *small),
            solver_picker(state),
            error_line(state),
            self._source.notice,
            box("row", self._run, self._stop, self._status),
        )
        self.show(
            state,
            self._draw,
            box("row", HTML("<b>Presets</b>"), *presets),
            box("columns", dials, box("stack", self._forecast, self._size)),
            box("columns", self._memory, self._elapsed),
            self._verdict,
            self._table,
            self._plan,
            box("row", self._save_runs, self._save_plan, self._save_problem),
            self._earlier,
        )

    def _draw(self) -> None:
        self._draw_dials()
        self._draw_race()

    def _draw_dials(self) -> None:
        state, (problem, solvers, control) = self.state, self.state.setup
        self._source.draw()
        self._items.fix_at(None if state.source in FAMILIES else f"{len(problem):,}")
        self._seed.disabled = state.source not in FAMILIES
        if "%" in state.budget:
            self._budget.point_at(problem.budget)
        self._run.disabled, self._stop.disabled = state.running, not state.running
        floors = [solver for solver in solvers if not solver.endswith(("dp", "hirschberg"))]
        self._forecast.figure = charts.forecast(state.forecast, floors, control.ram_cap or 0)
        items, cells, width = state.shape
        size = f"The table is {items:,} items by {cells:,} cells of {width} bytes."
        if not items:
            size = "This budget leaves nothing to decide, so no solver has work to do."
        self._size.value = markup.paragraph(f"{describe(state.setup)}. {size}")

    def _draw_race(self) -> None:
        state, runs = self.state, list(self.state.runs)
        waiting = list(state.samples)[len(runs) :]
        lanes = [charts.Lane(run.solver, run.samples, run.outcome) for run in runs]
        lanes += [charts.Lane(solver, list(state.samples[solver])) for solver in waiting]
        cap = state.raced.control.ram_cap if state.raced else 0
        self._memory.figure = charts.memory_over_time(lanes, cap or 0)
        self._elapsed.figure = charts.elapsed(lanes)
        self._status.value = self._progress(lanes[len(runs) :]) if state.running else ""

        best = audit.best_runtime(runs)
        self._table.value = markup.table(_COLUMNS, (_row(run, *best) for run in runs))
        self._verdict.value = (
            markup.paragraph(state.summary(), "lead") + markup.paragraph(describe(state.raced))
            if state.raced and runs and not state.running
            else ""
        )
        self._earlier.value = markup.table(("Earlier races", "What happened"), state.earlier)
        solution = state.best()
        if solution is not self._drawn_plan:  # Sorting a million items is too slow to repeat.
            self._plan.figure, self._drawn_plan = plan_charts.items(solution), solution
        self._save_runs.enable(bool(runs))
        self._save_plan.enable(solution is not None)

    def _progress(self, waiting: list[charts.Lane]) -> str:
        if not waiting:
            return markup.progress("Working", None)
        solver, samples, _ = waiting[0]
        if not samples:
            return markup.progress(f"Preparing {solver} (the first time, it compiles)", None)
        done = samples[-1].progress
        return markup.progress(f"Running {solver}" + (f", {done:.0%}" if done else ""), done)


def _row(run: Run, best: float, proved: bool) -> list[str]:
    outcome = run.outcome.words
    if run.solver == "hirschberg":
        outcome += f" ({run.threads} thread{'s' * (run.threads > 1)})"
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

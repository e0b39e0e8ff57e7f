"""The runs of one call on one machine: their table, their charts and code to repeat them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.experiments.display import plan_charts, race_charts, sweep_charts, verdicts
from knaplab.experiments.display.style import Figure
from knaplab.experiments.run import Origin, Outcome, Run
from knaplab.formats.examples import FAMILIES, example, example_names, generate
from knaplab.formats.problems import ProblemOutline
from knaplab.problem import Problem, Solution
from knaplab.solvers.function_source import variable_for
from knaplab.solvers.registry import TABLE
from knaplab.units import format_seconds, format_size

CHARTS = {"race": ("memory", "time", "plan"), "sweep": ("time", "memory", "map"), "runs": ()}
RUNS_FILE = "runs.json"
_MOST_ITEMS_INLINE, _WIDTH = 50, 100


class Experiment:
    """A group of runs. ``kind`` is "race", "sweep", or else "runs", which has no charts."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.origin = tuple(runs), runs[0].origin
        self.solvers = tuple(dict.fromkeys(run.solver for run in runs))
        self.items = sorted({len(run.problem) for run in runs})
        self.cells = sorted({run.problem.budget for run in runs})
        self.axis = "cells" if len(self.items) == 1 < len(self.cells) else "items"
        self.is_grid = len(self.items) > 1 and len(self.cells) > 1
        self.is_stopped = any(run.outcome is Outcome.CANCELLED for run in runs)
        situations = {(run.problem, run.ram_cap, run.time_limit) for run in runs}
        is_race = len(situations) == 1 and len(self.solvers) == len(runs)
        self.kind = "sweep" if self.origin.experiment == "sweep" else "race" if is_race else "runs"

    @property
    def setting(self) -> str:
        """What all its runs have in common."""
        problem = self.runs[0].problem
        if self.kind == "sweep":
            return sweep_setting(problem.about.get("family", ""), self.items, self.cells)
        if self.kind == "race":
            size = f"{len(problem):,} items, RAM budget {format_size(problem.budget)}"
            return f"{problem.title or 'Your problem'}: {size}"
        return f"{len(self.runs):,} runs of {', '.join(self.solvers)}"

    @property
    def title(self) -> str:
        return self.setting if self.kind == "runs" else f"{self.kind.title()}. {self.setting}"

    def sentence(self) -> str:
        stopped = "It was stopped before its end." if self.is_stopped else ""
        return f"{verdicts.sentence(self.runs) if self.kind == 'race' else ''} {stopped}".strip()

    def table(self) -> verdicts.Table:
        return verdicts.table(self.runs, with_sizes=self.kind != "race")

    def settings(self) -> dict[str, str]:
        runs = self.runs
        caps, limits = (run.ram_cap for run in runs), (run.time_limit for run in runs)
        return {
            "Problem": _listed(run.problem.title or "Your problem" for run in runs),
            "Items": _listed(f"{items:,}" for items in self.items),
            "RAM budget": _listed(f"{budget:,}" for budget in self.cells),
            "Grid cells": _listed(f"{run.cells:,}" if run.cells else "default" for run in runs),
            "Solver RAM cap": _listed("none" if n is None else format_size(n) for n in caps),
            "Time limit": _listed("none" if n is None else format_seconds(n) for n in limits),
            "Threads": str(max(run.threads for run in runs)),
            "Solvers": _listed(self.solvers),
        }

    def best_plan(self) -> Solution | None:
        plans = [run.solution for run in self.runs if run.solution]
        return max(plans, key=lambda plan: (plan.runtime_saved, -plan.gap), default=None)

    def chart(self, name: str) -> Figure:
        """One of this kind's `CHARTS`."""
        if self.kind == "sweep":
            if name == "map":
                return sweep_charts.winners(self.runs, self.solvers, self.setting)
            return sweep_charts.lines(self.runs, name, self.setting, self.axis)
        if name == "plan":
            return plan_charts.readable(self.best_plan())[0]
        lanes, caps = list(map(race_charts.Lane.of, self.runs)), {run.ram_cap for run in self.runs}
        if name == "time":
            return race_charts.elapsed(lanes)
        return race_charts.memory_over_time(lanes, caps.pop() if len(caps) == 1 else None)

    def charts(self) -> list[Figure]:
        """The charts that have any data."""
        figures = (self.chart(name) for name in CHARTS[self.kind] if name != "map" or self.is_grid)
        return [figure for figure in figures if figure["data"]]


def experiments(runs: Iterable[Run]) -> list[Experiment]:
    """Split runs by call and machine. Single measurements on one machine stay together."""
    groups = defaultdict(list)
    for run in runs:
        origin = run.origin
        call = origin.experiment and (origin.experiment, origin.date)
        groups[call, run.problem.about.get("experiment"), frozenset(origin.machine.items())].append(
            run
        )
    return list(map(Experiment, groups.values()))


def sweep_setting(family: str, items: Sequence[float], cells: Sequence[float]) -> str:
    """The family, and any size that stays fixed."""
    fixed = (
        f"{sizes[0]:,} {name}"
        for name, sizes in (("items", items), ("cells", cells))
        if len(sizes) == 1
    )
    return ", ".join([family, *fixed])


def where_and_when(origin: Origin) -> str:
    """Such as "AMD EPYC 7B13, 2026-05-04 10:15 UTC"."""
    return f"{origin.machine.get('processor', 'an unknown machine')}, {when(origin)}"


def when(origin: Origin) -> str:
    return f"{origin.date[:16].replace('T', ' ')} UTC" if origin.date else "date not recorded"


def _listed(texts: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(texts))


def repeating_code(parts: Sequence[Experiment], stored: Sequence[Run]) -> str:
    """Code that repeats experiments. A long problem is read from ``stored``, in `RUNS_FILE`."""
    blocks = ["import knaplab"]
    for number, part in enumerate(parts):
        definitions = {
            run.origin.definition or f"{variable_for(run.solver)} = ...  # Fill this in.": None
            for run in part.runs
            if run.solver not in TABLE
        }
        name = f"results_{number + 1}" if len(parts) > 1 else "results"
        blocks += [*definitions, f"{_statements(part, stored, name)}\nprint({name})"]
    return "\n\n".join(blocks) + "\n"


def problem_code(problem: Problem) -> str:
    """Code that constructs a problem, with every field that a solver could read."""
    arguments = {
        field: value.tolist() if isinstance(value, np.ndarray) else value
        for field, value in problem._arguments().items()
        if field in ("memory", "runtime", "budget") or (field != "about" and value)
    }
    return _call("Problem", **arguments)


def _statements(part: Experiment, stored: Sequence[Run], name: str) -> str:
    first, solvers = part.runs[0], f"[{', '.join(map(_solver, part.solvers))}]"
    limits = {"ram_cap": first.ram_cap, "time_limit": first.time_limit}
    if part.kind == "sweep" and (recipe := _recipe(first.problem)):
        repeats = Counter((run.problem, run.solver) for run in part.runs).most_common(1)[0][1]
        sizes = {"items": part.items, "cells": part.cells, "repeats": repeats}
        return f"{name} = {_call('sweep', solvers, **sizes, **recipe, **limits)}"
    if part.kind == "race" and part.origin.experiment == "race":
        options = _changed(cells=first.cells, threads=max(run.threads for run in part.runs))
        call = _call("race", "problem", solvers, **limits, **options)
        return f"problem = {_problem(first, stored)}\n{name} = {call}"
    lines, problem = ["runs = []"], None
    for run in part.runs:
        if run.problem != problem:
            problem = run.problem
            lines.append(f"problem = {_problem(run, stored)}")
        options = _changed(
            ram_cap=run.ram_cap, time_limit=run.time_limit, cells=run.cells, threads=run.threads
        )
        lines.append(f"runs.append({_call('measure', 'problem', _solver(run.solver), **options)})")
    return "\n".join([*lines, f"{name} = knaplab.Results(runs)"])


def _changed(threads: int, **options: Any) -> dict[str, Any]:
    given = {name: value for name, value in options.items() if value is not None}
    return given | ({"threads": threads} if threads > 1 else {})


def _solver(name: str) -> str:
    return repr(name) if name in TABLE else variable_for(name)


def _problem(run: Run, stored: Sequence[Run]) -> str:
    problem, sources = run.problem, dict[str, Callable[[], Problem]]()
    if recipe := _recipe(problem):
        recipe = recipe | {"items": len(problem), "budget": problem.budget}
        recipe |= {"total": problem.about["total"]} if "total" in problem.about else {}
        sources[_call("generate", **recipe)] = partial(generate, **recipe)
    for name in example_names():
        if example(name).title == problem.title:
            call = f"knaplab.example({name!r}).with_budget({problem.budget!r})"
            sources[call] = partial(example(name).with_budget, problem.budget)
    if isinstance(problem, ProblemOutline):
        return f"{next(iter(sources), '...')}  # Check this: the file does not hold the items."
    for call, make in sources.items():
        with suppress(InvalidProblem):
            if make() == problem:  # A description stays on a problem whose budget was changed.
                return call
    if len(problem) <= _MOST_ITEMS_INLINE:
        return problem_code(problem)
    place = next(place for place, each in enumerate(stored) if each.problem == problem)
    return f"knaplab.read_runs({RUNS_FILE!r})[{place}].problem  # The JSON of these runs."


def _recipe(problem: Problem) -> dict[str, Any]:
    family, seed = problem.about.get("family"), problem.about.get("seed", "")
    is_generated = family in FAMILIES and seed.isdecimal() and len(seed) < 20
    return {"family": family, "seed": int(seed)} if is_generated else {}


def _call(function: str, *code: str, **values: Any) -> str:
    arguments = [*code, *(f"{name}={value!r}" for name, value in values.items())]
    if len(line := f"knaplab.{function}({', '.join(arguments)})") <= _WIDTH - 12:
        return line
    return f"knaplab.{function}(\n" + "".join(f"    {each},\n" for each in arguments) + ")"

"""The runs of one call on one machine: their words, their table and their charts."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from knaplab.experiments.claims import Finding, findings_in
from knaplab.experiments.display import (
    plan_charts,
    race_charts,
    suite_views,
    sweep_charts,
    verdicts,
)
from knaplab.experiments.display.style import Figure
from knaplab.experiments.run import Origin, Outcome, Run
from knaplab.problem import Solution
from knaplab.units import format_seconds, format_size

CHARTS = {
    "race": ("memory", "time", "plan"),
    "suite": ("quality", "time"),
    "sweep": ("time", "memory", "map"),
    "runs": (),
}


class Experiment:
    """A group of runs. ``kind`` is "race", "suite", "sweep", or else "runs", which has no charts.

    ``name`` is what users call it. A "map" is of the kind "sweep", and "claims" of the kind "runs".
    """

    def __init__(self, runs: Sequence[Run]) -> None:
        self.runs, self.origin = tuple(runs), runs[0].origin
        self.solvers = tuple(dict.fromkeys(run.solver for run in runs))
        self.not_run = runs[-1].origin.not_run
        self.items = sorted({len(run.problem) for run in runs})
        self.cells = sorted({run.problem.budget for run in runs})
        self.axis = "cells" if len(self.items) == 1 < len(self.cells) else "items"
        self.is_grid = len(self.items) > 1 and len(self.cells) > 1
        self.is_stopped = any(run.outcome is Outcome.CANCELLED for run in runs)
        situations = {(run.problem, run.ram_cap, run.time_limit) for run in runs}
        is_race = len(situations) == 1 and len(self.solvers) == len(runs)
        called = self.origin.experiment
        self.kind = "race" if is_race else "suite" if called == "suite" else "runs"
        if called in ("sweep", "map"):
            self.kind = "sweep"
        self.name = called if called == "map" or (called == "claims" and not is_race) else self.kind

    @property
    def setting(self) -> str:
        """What all its runs have in common."""
        problem = self.runs[0].problem
        if self.kind == "sweep":
            return sweep_setting(problem.about.get("family", ""), self.items, self.cells)
        if self.kind == "race":
            size = f"{len(problem):,} items, RAM budget {format_size(problem.budget)}"
            return f"{problem.title or 'Your problem'}: {size}"
        if self.kind == "suite":
            problems = sum(run.solver == self.solvers[0] for run in self.runs)
            return f"{', '.join(self.solvers)} on {problems:,} problems"
        return f"{len(self.runs):,} runs of {', '.join(self.solvers)}"

    @property
    def title(self) -> str:
        return self.setting if self.name == "runs" else f"{self.name.title()}. {self.setting}"

    def sentence(self) -> str:
        stopped = "It was stopped before its end." if self.is_stopped else ""
        found = verdicts.sentence(self.runs) if self.kind == "race" else ""
        return " ".join(filter(None, [found, stopped, verdicts.not_run(self.not_run)]))

    def warning(self) -> str:
        """What a reader must know before trusting the problems, or training with a race's plan."""
        captured = dict.fromkeys(run.problem.warning for run in self.runs)
        return " ".join(filter(None, [*captured, self._of_redrawing()]))

    def _of_redrawing(self) -> str:
        plan = self.best_plan() if self.kind == "race" else None
        redrawn = int((~plan.is_saved[list(plan.problem.random)]).sum()) if plan else 0
        return bool(redrawn) * (
            f"This plan recomputes {redrawn:,} random operations, such as dropout. It is PyTorch's "
            "knapsack as it stands, and training with it would give wrong gradients. The Trade-off "
            "tab and kt.compile save them first."
        )

    def findings(self) -> list[Finding]:
        return findings_in(self.runs) if self.name == "claims" else []

    def table(self) -> verdicts.Table:
        if self.kind == "suite":
            return suite_views.table(self.runs)
        return verdicts.table(self.runs, with_sizes=self.kind != "race", left=self.not_run)

    def settings(self) -> dict[str, str]:
        runs = self.runs
        caps, limits = (run.ram_cap for run in runs), (run.time_limit for run in runs)
        budgets = _listed(f"{budget:,}" for budget in self.cells)
        cells = _listed(f"{run.cells:,}" if run.cells else "default" for run in runs)
        if self.kind == "suite":
            cells = "default" if ";" in cells else cells
            budgets = f"from {format_size(self.cells[0])} to {format_size(self.cells[-1])}"
        return {
            "Problem": _listed(run.problem.title or "Your problem" for run in runs),
            "Items": _listed(f"{items:,}" for items in self.items),
            "RAM budget": budgets,
            "Grid cells": cells,
            "Solver RAM cap": _listed("none" if n is None else format_size(n) for n in caps),
            "Time limit": _listed("none" if n is None else format_seconds(n) for n in limits),
            "Threads": str(max(run.threads for run in runs)),
            "Solvers": _listed(self.solvers + self.not_run),
        }

    def best_plan(self) -> Solution | None:
        plans = [run.solution for run in self.runs if run.solution]
        return max(plans, key=lambda plan: (plan.runtime_saved, -plan.gap), default=None)

    def chart(self, name: str) -> Figure:
        """One of this kind's `CHARTS`."""
        if self.kind == "sweep":
            if name == "map":
                return sweep_charts.winners(self.runs, self.solvers + self.not_run, self.setting)
            return sweep_charts.lines(self.runs, name, self.setting, self.axis)
        if self.kind == "suite":
            return suite_views.against_budget(self.runs, name)
        if name == "plan":
            return plan_charts.readable(self.best_plan())[0]
        lanes, caps = list(map(race_charts.Lane.of, self.runs)), {run.ram_cap for run in self.runs}
        if name == "time":
            return race_charts.elapsed(lanes)
        return race_charts.memory_over_time(lanes, caps.pop() if len(caps) == 1 else None)

    def charts(self) -> list[Figure]:
        """The charts that have any data."""
        has_map = self.is_grid or self.name == "map"
        figures = (self.chart(name) for name in CHARTS[self.kind] if name != "map" or has_map)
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

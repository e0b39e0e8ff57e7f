"""The runs of one call on one machine, and all that follows from them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from knaplab.display import plan_charts, race_charts, sweep_charts, verdicts
from knaplab.display.style import Figure
from knaplab.problem import Solution
from knaplab.run import Origin, Outcome, Run
from knaplab.units import format_seconds, format_size

CHARTS = {"race": ("memory", "time", "plan"), "sweep": ("time", "memory", "map"), "runs": ()}


class Experiment:
    """``kind`` is "race", "sweep", or "runs" for any other mixture, which has no charts."""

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
        """Those that have something to show."""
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

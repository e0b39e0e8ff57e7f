"""The race's dials, its forecast and its results."""

import os
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from traitlets import Tuple, Unicode

from knaplab.instances import FAMILIES, generate
from knaplab.problem import Problem, Solution
from knaplab.profiling import audit, stock
from knaplab.profiling.supervisor import Supervisor
from knaplab.run import Run, Sample
from knaplab.solvers import SOLVERS
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.ui.shared import fields
from knaplab.ui.shared.source_state import OWN, SourceState
from knaplab.units import format_size

_OPENING = {
    "source": "uncorrelated",
    "items": "100",
    "budget": "3.8 MB",
    "cells": "exact",
    "ram_cap": "640 MB",
    "time_limit": "60",
    "seed": "0",
    "threads": "1",
    "solvers": SOLVERS,
}
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "The table runs out of memory": ("100 items, 3.8e6 cells and a 640 MB cap", {}),
    "2,000 items": ("Twenty times the items under the same cap", {"items": "2,000"}),
    "Inside torch.compile": (
        "GPT-2 on PyTorch's grid of 10,000 cells, where the table is small",
        {"source": "gpt2", "budget": "30%", "cells": "10,000"},
    ),
    "Llama-3 8B": (
        "A real training step on a grid of 3.8e6 cells",
        {"source": "llama3-8b", "budget": "30%", "cells": "3,800,000"},
    ),
}
_MOST_SAMPLES = 600


class Setup(NamedTuple):
    problem: Problem
    solvers: tuple[str, ...]
    control: Control


class RaceState(SourceState):
    """``setup`` and ``forecast`` follow the dials. ``raced`` is what the results belong to."""

    items = Unicode()
    budget = Unicode()
    cells = Unicode()
    ram_cap = Unicode()
    time_limit = Unicode()
    seed = Unicode()
    threads = Unicode()
    solvers = Tuple()

    setup: Setup
    shape: needs.Shape
    forecast: dict[str, int]

    def __init__(self) -> None:
        super().__init__()
        self.raced: Setup | None = None
        self.runs: list[Run] = []
        self.samples: dict[str, list[Sample]] = {}
        self.earlier: deque[tuple[str, str]] = deque(maxlen=8)
        self._turning = False
        self.observe(self._turned, list(_OPENING))
        self.turn(**_OPENING)

    def sources(self) -> list[tuple[str, str]]:
        families = [(family.replace("-corr", " corr").capitalize(), family) for family in FAMILIES]
        return families + super().sources()

    def turn(self, **dials: Any) -> None:
        """Set several dials as one change."""
        self._turning = True
        try:
            for name, value in dials.items():
                self.set_trait(name, value)
        finally:
            self._turning = False
        self.error = ""
        with self.reporting():
            self._read_dials()
        self.changed()

    def apply_preset(self, name: str) -> None:
        self.turn(**_OPENING | PRESETS[name][1])

    def prepare(self, problem: Problem) -> Callable[[], None]:
        needs.shape(problem)
        return lambda: self.turn(source=OWN, budget=self._own_budget())

    def _own_budget(self) -> str:
        """The file's budget, or else the dial's, unless nobody has turned it."""
        if self.own is not None and self.own.budget:
            return str(self.own.budget)
        return "30%" if self.budget == _OPENING["budget"] else self.budget

    def _turned(self, change: Any) -> None:
        if self._turning:
            return
        # One source's bytes make no sense for another, nor does a share for a family.
        if change.name != "source" or {change.old, change.new} <= set(FAMILIES):
            self.turn()
        elif change.new in FAMILIES:
            self.turn(budget=_OPENING["budget"])
        elif change.new == OWN:
            self.turn(budget=self._own_budget())
        else:
            self.turn(budget=self.budget if "%" in self.budget else "30%")

    def _read_dials(self) -> None:
        if self.source in FAMILIES:
            items = fields.count(self.items, "Items", 10, 1_000_000)
            seed = fields.count(self.seed, "Seed", 0, 10**15)
            problem = generate(self.source, items, fields.size(self.budget, "RAM budget"), seed)
        else:
            problem = fields.with_budget(self.chosen_problem(), self.budget)
        exact = self.cells.strip().lower() in ("", "exact")
        cells = None if exact else fields.count(self.cells, "Grid cells (or 'exact')", 1, 10**12)
        threads = fields.count(self.threads, "Threads", 1, max(2, os.cpu_count() or 1))
        control = Control(
            fields.seconds(self.time_limit), fields.ram_cap(self.ram_cap), cells, threads
        )
        solvers, shape = fields.some_solvers(self.solvers), needs.shape(problem, cells)
        self.setup, self.shape = Setup(problem, solvers, control), shape
        self.forecast = {
            solver: shape.bytes_for(solver)
            if solver in SOLVERS
            else stock.bytes_needed(problem, solver, cells)
            for solver in solvers
        }

    def run(self) -> None:
        """Start a race, unless one is running. Wrong dials leave the last results in place."""
        self._read_dials()
        setup = self.setup
        runs: list[Run] = []
        samples: dict[str, list[Sample]] = {solver: [] for solver in setup.solvers}

        def clear() -> None:
            if self.raced and self.runs:
                self.earlier.appendleft((describe(self.raced), self.summary()))
            self.raced, self.runs, self.samples = setup, runs, samples

        def race() -> None:
            with Supervisor(self.cancel) as supervisor:
                for solver in setup.solvers:
                    record = partial(_record, samples[solver])
                    runs.append(supervisor.measure(setup.problem, solver, setup.control, record))
                    if self.cancel.is_set():
                        return

        self.start(race, before=clear, measures=True)

    def summary(self) -> str:
        return audit.summary(self.runs, *audit.best_runtime(self.runs)) if self.runs else ""

    def best(self) -> Solution | None:
        plans = [run.solution for run in self.runs if run.solution]
        return max(plans, key=lambda plan: (plan.runtime_saved, -plan.gap), default=None)


def describe(setup: Setup) -> str:
    problem, _, control = setup
    grid = f"at most {control.cells:,} cells" if control.cells else "exact grid"
    return (
        f"{problem.title or 'Your problem'}: {len(problem):,} items, RAM budget "
        f"{format_size(problem.budget)}, {grid}, cap {format_size(control.ram_cap or 0)}"
    )


def _record(samples: list[Sample], sample: Sample) -> None:
    samples.append(sample)
    if len(samples) > _MOST_SAMPLES:
        del samples[1:-1:2]

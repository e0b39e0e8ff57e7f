"""The race's dials, its forecast and every race so far."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

from traitlets import Tuple, Unicode

from knaplab.instances import FAMILIES, example, generate
from knaplab.problem import Problem
from knaplab.profiling import stock
from knaplab.profiling.supervisor import Supervisor
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.table import SOLVERS, TABLE
from knaplab.ui.race.race import Race, Setup
from knaplab.ui.shared import fields
from knaplab.ui.shared.source_state import SourceState

_OPENING = {
    "source": "uncorrelated",
    "items": "100",
    "budget_text": "3.8 MB",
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
        "GPT-2 on PyTorch's own grid, where a budget of 30% gets 3,000 cells",
        {
            "source": "gpt2",
            "budget_text": "30%",
            "cells": f"{stock.cells_in_compile(example('gpt2')):,}",
        },
    ),
    "Llama-3 8B": (
        "A real training step on a grid of 3.8e6 cells",
        {"source": "llama3-8b", "budget_text": "30%", "cells": "3,800,000"},
    ),
}

_generated = lru_cache(maxsize=3)(generate)  # For the dials, the race shown, and one beside it.


class RaceState(SourceState):
    """``setup`` and ``forecast`` follow the dials. ``shown`` and ``beside`` are among ``races``."""

    DIALS = tuple(_OPENING)

    items = Unicode()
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
        self.races: list[Race] = []
        self.shown: Race | None = None
        self.beside: Race | None = None
        self.turn(**_OPENING)

    def sources(self) -> list[tuple[str, str]]:
        families = [(family.replace("-corr", " corr").capitalize(), family) for family in FAMILIES]
        return families + super().sources()

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        is_solvers = dial == "solvers"
        return (
            [(name, name) for name in stock.available_solvers()]
            if is_solvers
            else super().choices(dial)
        )

    def budget_group(self) -> tuple[str, str]:
        return ("families", "3.8 MB") if self.source in FAMILIES else super().budget_group()

    def apply_preset(self, name: str) -> None:
        self.turn(**_OPENING | PRESETS[name][1])

    def prepare(self, problem: Problem) -> None:
        needs.shape(problem)

    def receive(self, problem: Problem) -> None:
        """Take a problem from another tab."""
        self.file = None
        self.adopt(problem)

    def read(self) -> None:
        make: Callable[[], Problem]
        if self.source in FAMILIES:
            items = fields.count(self.items, "Items", 10, 1_000_000)
            seed = fields.count(self.seed, "Seed", 0, 10**15)
            make = partial(
                _generated, self.source, items, fields.size(self.budget_text, "RAM budget"), seed
            )
        else:
            problem = fields.with_budget(self.chosen_problem(), self.budget_text)
            make = partial(problem.with_budget, problem.budget)
        exact = self.cells.strip().lower() in ("", "exact")
        cells = None if exact else fields.count(self.cells, "Grid cells (or 'exact')", 1, 10**12)
        threads = fields.count(self.threads, "Threads", 1, max(2, os.cpu_count() or 1))
        control = Control(
            fields.seconds(self.time_limit), fields.ram_cap(self.ram_cap), cells, threads
        )
        solvers, shape = fields.some_solvers(self.solvers), needs.shape(make(), cells)
        self.setup, self.shape = Setup.of(make, solvers, control), shape
        self.forecast = {solver: TABLE[solver].bytes_for(shape) for solver in solvers}

    @property
    def coarser_cells(self) -> int | None:
        """A round grid on which every chosen solver fits its cap, if some do not on this one."""
        cap = self.setup.control.ram_cap or 0
        largest = max(
            (size for name, size in self.forecast.items() if TABLE[name].uses_grid), default=0
        )
        fitting = int(0.8 * self.shape.cells * cap / largest) if largest > cap else 0
        return int(str(fitting)[0].ljust(len(str(fitting)), "0")) or None

    def coarsen(self) -> None:
        self.check_dials()
        if cells := self.coarser_cells:
            self.cells = f"{cells:,}"

    def run(self) -> None:
        """Start a race, unless one is running. Earlier ones are kept."""
        self.check_dials()
        race = Race(len(self.races) + 1, self.setup)

        def begin() -> None:
            self.races.append(race)
            self.shown = race

        def measure() -> None:
            problem, (_, solvers, control, _) = race.setup.problem, race.setup
            try:
                with Supervisor(self.cancel) as supervisor:
                    for solver in solvers:
                        if not self.cancel.is_set():
                            race.add(supervisor.measure(problem, solver, control, race.live.append))
            finally:
                race.is_running = False

        self.start(measure, before=begin, measures=True)

    def show(self, race: Race) -> None:
        self.shown, self.beside = race, None if self.beside is race else self.beside
        self.changed()

    def lay_beside(self, race: Race | None) -> None:
        self.beside = race
        self.changed()

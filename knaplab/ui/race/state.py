"""The race's dials, its forecast and every race so far."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from traitlets import Tuple, Unicode

from knaplab.instances import FAMILIES, example, generate
from knaplab.problem import Problem
from knaplab.profiling import experiments
from knaplab.results.experiment import Experiment
from knaplab.solvers.functions.naming import Solver
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.table import SOLVERS
from knaplab.ui.race.race import Race, Setup
from knaplab.ui.shared import fields
from knaplab.ui.shared.roster import Roster
from knaplab.ui.shared.source_state import SourceState

_OPENING = {
    "source": "uncorrelated",
    "items": "100",
    "total": "7.6 MB",
    "budget_text": "3.8 MB",
    "cells": "exact",
    "ram_cap": "640 MB",
    "time_limit": "60",
    "seed": "0",
    "threads": "1",
}
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "The table runs out of memory": (
        "100 items that total 7.6 MB, a budget of 3.8 MB and a 640 MB cap",
        {},
    ),
    "2,000 items": (
        "Twenty times the items, with the same total, budget and cap",
        {"items": "2,000"},
    ),
    "Inside torch.compile": (
        "GPT-2 on PyTorch's own grid, where a budget of 30% gets 3,000 cells",
        {
            "source": "gpt2",
            "budget_text": "30%",
            "cells": f"{needs.cells_in_compile(example('gpt2')):,}",
        },
    ),
    "Llama-3 8B": (
        "A real training step on a grid of 3.8e6 cells",
        {"source": "llama3-8b", "budget_text": "30%", "cells": "3,800,000"},
    ),
}


@lru_cache(maxsize=4)  # Two for the dials, the race shown, and one beside it.
def _generated(family: str, items: int, total: float, seed: int, budget: float = 0) -> Problem:
    return generate(family, items, budget, seed, total=total)


class RaceState(SourceState):
    """``setup`` and ``forecast`` follow the dials. ``shown`` and ``beside`` are among ``races``."""

    DIALS = (*_OPENING, "solvers")
    SHOWS = ("race",)

    items = Unicode()
    total = Unicode()
    cells = Unicode()
    ram_cap = Unicode()
    time_limit = Unicode()
    seed = Unicode()
    threads = Unicode()
    solvers = Tuple()

    setup: Setup
    shape: needs.Shape
    forecast: dict[str, int | None]

    def __init__(
        self, problem: Problem | None = None, solvers: Solver | Iterable[Solver] = SOLVERS
    ) -> None:
        super().__init__()
        self.roster = Roster(solvers)
        self.races: list[Race] = []
        self.shown: Race | None = None
        self.beside: Race | None = None
        self.turn(**_OPENING, solvers=self.roster.opening)
        if problem is not None:
            self.prepare(problem)
            self.adopt(problem)

    def sources(self) -> list[tuple[str, str]]:
        families = [(family.replace("-corr", " corr").capitalize(), family) for family in FAMILIES]
        return families + super().sources()

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        return self.roster.choices() if dial == "solvers" else super().choices(dial)

    def budget_group(self) -> tuple[str, str]:
        return ("families", "3.8 MB") if self.source in FAMILIES else super().budget_group()

    def restore(self, link: Mapping[str, str]) -> list[str]:
        """In a link without a total, the items take twice the budget."""
        if (
            "total" not in link
            and "budget_text" in link
            and link.get("source", self.source) in FAMILIES
        ):
            with suppress(ValueError):
                budget = fields.size(link["budget_text"], "RAM budget")
                link = {**link, "total": fields.size_text(2 * budget)}
        return super().restore(link)

    def apply_preset(self, name: str) -> None:
        """The user's own functions stay ticked."""
        own = (name for name in self.solvers if name in self.roster.functions)
        self.turn(**_OPENING | PRESETS[name][1], solvers=(*SOLVERS, *own))

    def prepare(self, problem: Problem) -> None:
        needs.shape(problem)

    def receive(self, problem: Problem) -> None:
        """Take a problem from another tab."""
        self.adopt(problem)

    def read(self) -> None:
        make: Callable[[], Problem]
        if self.source in FAMILIES:
            items = fields.count(self.items, "Items", 10, 1_000_000)
            seed = fields.count(self.seed, "Seed", 0, 10**15)
            make = partial(
                _generated, self.source, items, fields.size(self.total, "Total size"), seed
            )
            make = partial(make, fields.with_budget(make(), self.budget_text).budget)
        else:
            problem = fields.with_budget(self.chosen_problem(), self.budget_text)
            make = partial(problem.with_budget, problem.budget)
        exact = self.cells.strip().lower() in ("", "exact")
        cells = None if exact else fields.count(self.cells, "Grid cells (or 'exact')", 1, 10**12)
        threads = fields.count(self.threads, "Threads", 1, max(2, os.cpu_count() or 1))
        control = Control(
            fields.seconds(self.time_limit), fields.ram_cap(self.ram_cap), cells, threads
        )
        solvers = fields.some_solvers(self.solvers)
        shape = needs.shape(make(), cells or needs.exact_cells(make()))
        self.setup, self.shape = Setup.of(make, solvers, control), shape
        self.forecast = {solver: self.roster.rows[solver].bytes_for(shape) for solver in solvers}

    @property
    def coarser_cells(self) -> int | None:
        """A round grid on which every chosen solver fits its cap, if some do not on this one."""
        cap = self.setup.control.ram_cap or 0
        on_grid = (size for name, size in self.forecast.items() if self.roster.rows[name].uses_grid)
        largest = max(filter(None, on_grid), default=0)
        fitting = int(0.8 * self.shape.cells * cap / largest) if largest > cap else 0
        return int(str(fitting)[0].ljust(len(str(fitting)), "0")) or None

    def coarsen(self) -> None:
        self.check_dials()
        if cells := self.coarser_cells:
            self.cells = f"{cells:,}"

    def run(self) -> None:
        """Start a race, unless one is running. Earlier ones are kept."""
        self.check_dials()
        race, solvers = (
            Race(len(self.races) + 1, self.setup),
            self.roster.newest(self.setup.solvers),
        )

        def begin() -> None:
            self.races.append(race)
            self.shown, self.beside = race, None

        def measure() -> None:
            problem, control = race.setup.problem, race.setup.control
            cells = control.cells
            if cells is None and any(solver.in_torch_form for solver in solvers):
                cells = needs.exact_cells(problem)  # What "exact" says, and not compile's scale.
            try:
                experiments.race(
                    problem,
                    solvers,
                    ram_cap=control.ram_cap,
                    time_limit=control.time_limit,
                    cells=cells,
                    threads=control.threads,
                    on_sample=lambda sample: race.live.append(sample),
                    on_update=race.update,
                    cancel=self.cancel,
                )
            finally:
                race.is_running = False

        self.start(measure, before=begin, measures=True)

    def take(self, file: str, experiment: Experiment) -> None:
        self.races.append(Race.from_file(len(self.races) + 1, file, experiment))
        if self.shown is None or not self.shown.is_running:
            self.shown = self.races[-1]

    def show(self, race: Race) -> None:
        self.shown, self.beside = race, None if self.beside is race else self.beside
        self.changed()

    def lay_beside(self, race: Race | None) -> None:
        self.beside = race
        self.changed()

"""The race's dials, its forecast and every race so far.

One race: its set-up and its results, kept for as long as the page lives.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

from traitlets import Tuple, Unicode

from knaplab.experiments import racing
from knaplab.experiments.display import verdicts
from knaplab.experiments.experiment import Experiment, where_and_when
from knaplab.experiments.results import Results
from knaplab.experiments.run import Run, Sample
from knaplab.formats.examples import FAMILIES, example, generate
from knaplab.formats.problems import Outline
from knaplab.problem import Problem
from knaplab.solvers.registry import SOLVERS, Solver
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.ui.shared import fields
from knaplab.ui.shared.panel_state import Roster
from knaplab.ui.shared.source_state import SourceState
from knaplab.units import format_seconds, format_size

_NO_ITEMS = Problem([], [], 0)


class Fact(NamedTuple):
    """Races are compared by ``exact``. ``brief`` may be the same for two that differ."""

    exact: str
    brief: str

    @classmethod
    def of(cls, text: str) -> "Fact":
        return cls(text, text)

    @classmethod
    def size(cls, size: float | None) -> "Fact":
        return cls.of("none") if size is None else cls(f"{size:,} B", format_size(size))


class Setup(NamedTuple):
    """``make`` gives the problem again, so that an old race need not hold a million items.

    ``digests`` stand for the problem's columns. A file without items has none.
    """

    make: Callable[[], Problem]
    solvers: tuple[str, ...]
    control: Control
    facts: dict[str, Fact]
    digests: dict[str, int]

    @classmethod
    def of(cls, make: Callable[[], Problem], solvers: tuple[str, ...], control: Control) -> "Setup":
        problem, limit, digests = make(), control.time_limit, {}
        facts = {
            "problem": Fact.of(problem.title or "Your problem"),
            "items": Fact.of(f"{len(problem):,}"),
            "RAM budget": Fact.size(problem.budget),
            "grid": Fact.of(f"at most {control.cells:,} cells" if control.cells else "exact grid"),
            "cap": Fact.size(control.ram_cap),
            "time limit": Fact.of("none")
            if limit is None
            else Fact(f"{limit} s", format_seconds(limit)),
            "threads": Fact.of(str(control.threads)),
            "solvers": Fact(", ".join(sorted(solvers)), ", ".join(solvers)),
        }
        if not isinstance(problem, Outline):
            sizes = problem._exact_memory
            facts["the items' total size"] = Fact.size(sizes.value(sizes.total()))
            digests = {
                "sizes": hash(problem.memory.tobytes()),
                "runtimes": hash((problem.runtime.tobytes(), problem.runtime_unit)),
                "names": hash((problem.names, problem.ops, problem.modules)),
            }
        return cls(make, solvers, control, facts, digests)

    @property
    def problem(self) -> Problem:
        return self.make()

    @property
    def title(self) -> str:
        return self.facts["problem"].brief

    def __str__(self) -> str:
        title, items, budget, grid, cap, *_ = (fact.brief for fact in self.facts.values())
        return f"{title}: {items} items, RAM budget {budget}, {grid}, cap {cap}"

    def changes_from(self, other: "Setup") -> str:
        changes = {}
        for name, new in self.facts.items():
            old = other.facts.get(name, new)
            if old.exact != new.exact:
                before, after = (
                    (old.exact, new.exact) if old.brief == new.brief else (old.brief, new.brief)
                )
                changes[name] = f"{name} from {before} to {after}"
        columns = [
            name for name, new in self.digests.items() if other.digests.get(name, new) != new
        ]
        if columns and not changes.keys() & {"problem", "items"}:
            changes["columns"] = f"the items' {' and '.join(columns)}"
        return "; ".join(changes.values())


@dataclass(eq=False)
class Race:
    """``file`` names the file that it was read from, if it was not run on this page."""

    number: int
    setup: Setup
    is_running: bool = True
    file: str = ""
    live: list[Sample] = field(default_factory=list)  # Of the solver that is running.
    updates: int = 0
    _runs: list[Run] = field(default_factory=list)

    @classmethod
    def from_file(cls, number: int, file: str, experiment: Experiment) -> "Race":
        first, threads = experiment.runs[0], max(run.threads for run in experiment.runs)
        cells = max((run.cells for run in experiment.runs if run.cells), default=None)
        control = Control(first.time_limit, first.ram_cap, cells, threads)
        race = cls(
            number, Setup.of(lambda: first.problem, experiment.solvers, control), False, file
        )
        race.update(Results(experiment.runs))
        return race

    def update(self, results: Results) -> None:
        self.live, self._runs = [], [run._on(_NO_ITEMS) for run in results]
        self.updates += 1

    def __len__(self) -> int:
        return len(self._runs)

    def __str__(self) -> str:
        origin = f". From {self.file} ({self.origin})" if self.file else ""
        return f"{self.number}. {self.setup}{origin}"

    @property
    def origin(self) -> str:
        return where_and_when(self._runs[0].origin) if self._runs else ""

    @property
    def results(self) -> Results:
        problem = self.setup.problem
        return Results(run._on(problem) for run in self._runs)

    def summary(self) -> str:
        found, left = verdicts.sentence(self.results), ", ".join(self.setup.solvers[len(self) :])
        return f"{found} Not run: {left}.".strip() if left and not self.is_running else found

    def changes_from(self, other: "Race") -> str:
        """The dials, and what else can differ: the machine, and a function's source."""
        changes = [self.setup.changes_from(other.setup)]
        if self._runs and other._runs:
            old, new = other._runs[0].origin.machine, self._runs[0].origin.machine
            changes += [
                f"{fact} from {old[fact]} to {new[fact]}"
                for fact in new
                if old.get(fact, new[fact]) != new[fact]
            ]
        if not (self.setup.digests and other.setup.digests):
            changes.append("perhaps the items, which a file does not hold")
        before = {run.solver: run.origin.definition for run in other._runs}
        changes += [
            f"the code of {run.solver}"
            for run in self._runs
            if before.get(run.solver, run.origin.definition) != run.origin.definition
        ]
        return "; ".join(filter(None, changes))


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
    shape: needs.TableShape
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
                racing.race(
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

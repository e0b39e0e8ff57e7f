"""The Race tab's dials, its memory forecast, and every race so far."""

import os
from collections.abc import Callable, Iterable, Sequence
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
from knaplab.formats.problems import ProblemOutline
from knaplab.problem import Problem
from knaplab.solvers.function_source import FILL_IN
from knaplab.solvers.registry import SOLVERS, TABLE, Solver, available_solvers
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.ui.shared import fields
from knaplab.ui.shared.panel_state import OfferedSolvers
from knaplab.ui.shared.source_state import SourceState
from knaplab.units import format_seconds, format_size

_NO_ITEMS = Problem([], [], 0)
# Each preset's tooltip, and the dials that differ from their defaults.
PRESETS: dict[str, tuple[str, dict[str, Any]]] = {
    "The table runs out of memory": (
        "100 items that total 7.6 MB, a budget of 3.8 MB and a 640 MB cap",
        {},
    ),
    "2,000 items": (
        "Twenty times the items, with the same total, budget and cap: two rows still fit",
        {"items": "2,000"},
    ),
    "Two rows are faster": (
        "With 40 items the table fits too, so the two can be timed against each other",
        {"items": "40", "solvers": ("dp", "hirschberg")},
    ),
    "The ILP is fastest": (
        "Few items and a large budget: a grid grows with the budget, and the ILP does not",
        {"items": "12", "total": "20 MB", "budget_text": "10 MB"}
        | {"solvers": ("dp", "hirschberg", "ilp")},
    ),
    "Inside torch.compile": (
        "GPT-2 on PyTorch's own grid, where a budget of 30% gets 3,000 cells",
        {
            "source": "gpt2",
            "budget_text": "30%",
            "cells": f"{needs.cells_in_compile(example('gpt2')):,}",
            "solvers": tuple(TABLE),
        },
    ),
    "Llama-3 8B": (
        "A real training step on a grid of 3.8e6 cells",
        {"source": "llama3-8b", "budget_text": "30%", "cells": "3,800,000"},
    ),
}


class Fact(NamedTuple):
    """One setting of a race: ``exact`` text to compare, and ``brief``, rounded text to show."""

    exact: str
    brief: str

    @classmethod
    def of(cls, text: str) -> "Fact":
        return cls(text, text)

    @classmethod
    def size(cls, size: float | None) -> "Fact":
        return cls.of("none") if size is None else cls(f"{size:,} B", format_size(size))


class Setup(NamedTuple):
    """A race's problem, solvers and limits.

    ``make`` rebuilds the problem, so that an old race need not hold a million items. ``digests``
    are hashes of the problem's columns. A file of runs without items has none.
    """

    make: Callable[[], Problem]
    solvers: tuple[str, ...]
    control: Control
    facts: dict[str, Fact]
    digests: dict[str, int]

    @classmethod
    def of(cls, make: Callable[[], Problem], solvers: tuple[str, ...], control: Control) -> "Setup":
        problem, limit, digests = make(), control.time_limit, {}
        is_threaded = any(TABLE[name].uses_threads for name in solvers if name in TABLE)
        facts = {
            "problem": Fact.of(problem.title or "Your problem"),
            "items": Fact.of(f"{len(problem):,}"),
            "RAM budget": Fact.size(problem.budget),
            "grid": Fact.of(_grid(problem, control.cells)),
            "cap": Fact.size(control.ram_cap),
            "time limit": Fact(f"{float(limit)} s", format_seconds(limit))
            if limit
            else Fact.of("none"),
            "threads": Fact.of(str(control.threads if is_threaded else 1)),
            "solvers": Fact(", ".join(sorted(solvers)), ", ".join(solvers)),
        }
        if not isinstance(problem, ProblemOutline):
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
                changes[name] = f"{name} from {old.brief} to {new.brief}"
                if old.brief == new.brief:
                    changes[name] = f"{name} from {old.exact} to {new.exact}"
        columns = [
            name for name, new in self.digests.items() if other.digests.get(name, new) != new
        ]
        if columns and not changes.keys() & {"problem", "items"}:
            changes["columns"] = f"the items' {' and '.join(columns)}"
        return "; ".join(changes.values())


def _grid(problem: Problem, cells: int | None) -> str:
    """Describe a grid. Runs of a solver in PyTorch's form have cells even on the exact one."""
    if cells is None:
        return "exact grid"
    if isinstance(problem, ProblemOutline):
        is_exact = cells == problem.budget
    else:
        is_exact = cells >= needs.exact_cells(problem)
    return "exact grid" if is_exact else f"at most {cells:,} cells"


@dataclass(eq=False)
class Race:
    """A race's set-up and runs. ``file`` is the upload that it came from, if any."""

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
        setup = Setup.of(lambda: first.problem, experiment.solvers + experiment.not_run, control)
        if scaled := [run.solver for run in experiment.runs if "compile's scale" in run.message]:
            setup.facts["grid"] = Fact.of(f"torch.compile's grid for {' and '.join(scaled)}")
        race = cls(number, setup, is_running=False, file=file)
        race.update(Results(experiment.runs))
        return race

    def update(self, results: Results) -> None:
        self.live, self._runs = [], [run._on(_NO_ITEMS) for run in results]
        self.updates += 1

    def __len__(self) -> int:
        return len(self._runs)

    def __str__(self) -> str:
        origin = self.file and f". From {self.file} ({where_and_when(self._runs[0].origin)})"
        return f"{self.number}. {self.setup}{origin}"

    def description(self) -> list[str]:
        """Its settings in brief, with those that most often differ first."""
        facts = {name: fact.brief for name, fact in self.setup.facts.items()}
        return [
            facts["problem"].partition(", seed")[0],
            f"{facts['items']} items",
            f"budget {facts['RAM budget']}",
            f"cap {facts['cap']}",
            self.file,
            "".join(facts["problem"].partition("seed ")[1:]),
            facts["grid"],
            f"time limit {facts['time limit']}",
            f"threads {facts['threads']}",
            facts["solvers"],
        ]

    @property
    def seconds(self) -> float:
        """The time of its longest run."""
        return max((run.seconds for run in self._runs), default=0)

    @property
    def results(self) -> Results:
        problem = self.setup.problem
        return Results(run._on(problem) for run in self._runs)

    @property
    def not_run(self) -> tuple[str, ...]:
        return () if self.is_running else self.setup.solvers[len(self) :]

    def summary(self) -> str:
        return f"{verdicts.sentence(self.results)} {verdicts.not_run(self.not_run)}".strip()

    def changes_from(self, other: "Race") -> str:
        """Describe how the dials, the machine and the functions' source differ."""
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
        changes += [
            f"perhaps the values that {run.solver} uses, which are not recorded"
            for run in self._runs
            if FILL_IN in run.origin.definition and before.get(run.solver) == run.origin.definition
        ]
        return "; ".join(filter(None, changes))


@lru_cache(maxsize=4)  # Two for the dials, the race shown, and one beside it.
def _generated(family: str, items: int, total: float, seed: int, budget: float = 0) -> Problem:
    return generate(family, items, budget, seed, total=total)


class RaceState(SourceState):
    """``setup`` and ``forecast`` follow the dials. ``shown`` and ``beside`` are among ``races``."""

    SHOWS = ("race",)

    source = Unicode("uncorrelated")
    budget_text = Unicode("3.8 MB")
    items = Unicode("100")
    total = Unicode("7.6 MB")
    cells = Unicode("exact")
    ram_cap = Unicode("640 MB")
    time_limit = Unicode("60")
    seed = Unicode("0")
    threads = Unicode("1")
    solvers = Tuple()

    setup: Setup
    shape: needs.TableShape
    forecast: dict[str, int | None]

    def __init__(
        self, problem: Problem | None = None, solvers: Solver | Iterable[Solver] = SOLVERS
    ) -> None:
        super().__init__()
        self.offered = OfferedSolvers(solvers)
        self.races: list[Race] = []
        self.shown: Race | None = None
        self.beside: Race | None = None
        self.turn(solvers=self.offered.initial)
        if problem is not None:
            self.prepare(problem)
            self.adopt(problem)

    def sources(self) -> list[tuple[str, str]]:
        families = [(family.replace("-corr", " corr").capitalize(), family) for family in FAMILIES]
        return families + super().sources()

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        return self.offered.choices() if dial == "solvers" else super().choices(dial)

    def budget_group(self) -> tuple[str, str]:
        return ("families", "3.8 MB") if self.source in FAMILIES else super().budget_group()

    def apply_preset(self, name: str) -> None:
        """Set every dial as a preset says. The user's own functions stay ticked."""
        own = (name for name in self.solvers if name in self.offered.functions)
        defaults: Any = self.trait_defaults(*self.dials)
        dials = PRESETS[name][1]
        ticked = (each for each in dials.get("solvers", SOLVERS) if each in available_solvers())
        self.turn(**defaults | dials | {"solvers": (*ticked, *own)})

    def prepare(self, problem: Problem) -> None:
        needs.shape(problem)

    def read(self) -> None:
        make: Callable[[], Problem]
        if self.source in FAMILIES:
            items = fields.count(self.items, "Items", 10, 1_000_000)
            seed = fields.count(self.seed, "Seed", 0, 10**15)
            total = fields.size(self.total, "Total size")
            make = partial(_generated, self.source, items, total, seed)
            make = partial(make, fields.with_budget(make(), self.budget_text).budget)
        else:
            problem = fields.with_budget(self.chosen_problem(), self.budget_text)
            make = partial(problem.with_budget, problem.budget)
        exact = self.cells.strip().lower() in ("", "exact")
        cells = None if exact else fields.count(self.cells, "Grid cells (or 'exact')", 1, 10**12)
        threads = fields.count(self.threads, "Threads", 1, max(2, os.cpu_count() or 1))
        seconds, ram_cap = fields.seconds(self.time_limit), fields.ram_cap(self.ram_cap)
        control = Control(seconds, ram_cap, cells, threads)
        solvers = fields.some_solvers(self.solvers)
        shape = needs.shape(make(), cells or needs.exact_cells(make()))
        self.setup, self.shape = Setup.of(make, solvers, control), shape
        self.forecast = {solver: self.offered.rows[solver].bytes_for(shape) for solver in solvers}

    @property
    def coarser_cells(self) -> int | None:
        """A round grid on which every chosen solver fits its cap, if some do not on this one."""
        cap = self.setup.control.ram_cap or 0
        on_grid = (
            size for name, size in self.forecast.items() if self.offered.rows[name].uses_grid
        )
        largest = max(filter(None, on_grid), default=0)
        fitting = int(0.8 * self.shape.cells * cap / largest) if largest > cap else 0
        return int(str(fitting)[0].ljust(len(str(fitting)), "0")) or None

    def coarsen(self) -> None:
        self.check_dials()
        if cells := self.coarser_cells:
            self.cells = f"{cells:,}"

    def run(self) -> None:
        """Start a race, unless one is running. Earlier ones are kept."""
        if self.waits_to(self.run):
            return
        self.check_dials()
        race = Race(len(self.races) + 1, self.setup)
        solvers = self.offered.newest(self.setup.solvers)

        def begin() -> None:
            self.races.append(race)
            self.shown, self.beside = race, None

        def measure() -> None:
            problem, control = race.setup.problem, race.setup.control
            cells = control.cells
            if cells is None and any(solver.form.is_pytorchs for solver in solvers):
                cells = needs.exact_cells(problem)  # They would default to torch.compile's grid.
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

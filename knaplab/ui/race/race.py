"""One race: its set-up and its results, kept for as long as the page lives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from knaplab.display import verdicts
from knaplab.problem import Problem
from knaplab.results import Results
from knaplab.results.experiment import Experiment, where_and_when
from knaplab.run import Run, Sample
from knaplab.solvers.support.control import Control
from knaplab.units import format_seconds, format_size

_NO_ITEMS = Problem([], [], 0)


class Setup(NamedTuple):
    """``make`` gives the problem again, so that an old race need not hold a million items."""

    make: Callable[[], Problem]
    solvers: tuple[str, ...]
    control: Control
    facts: dict[str, str]

    @classmethod
    def of(cls, make: Callable[[], Problem], solvers: tuple[str, ...], control: Control) -> "Setup":
        problem = make()
        facts = {
            "problem": problem.title or "Your problem",
            "items": f"{len(problem):,}",
            "RAM budget": format_size(problem.budget),
            "grid": f"at most {control.cells:,} cells" if control.cells else "exact grid",
            "cap": "none" if control.ram_cap is None else format_size(control.ram_cap),
            "time limit": "none"
            if control.time_limit is None
            else format_seconds(control.time_limit),
            "threads": str(control.threads),
            "solvers": ", ".join(solvers),
        }
        return cls(make, solvers, control, facts)

    @property
    def problem(self) -> Problem:
        return self.make()

    def __str__(self) -> str:
        title, items, budget, grid, cap, *_ = self.facts.values()
        return f"{title}: {items} items, RAM budget {budget}, {grid}, cap {cap}"

    def changes_from(self, other: "Setup") -> str:
        pairs = ((name, other.facts[name], value) for name, value in self.facts.items())
        return "; ".join(f"{name} from {old} to {new}" for name, old, new in pairs if old != new)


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
        before = {run.solver: run.origin.definition for run in other._runs}
        changes += [
            f"the code of {run.solver}"
            for run in self._runs
            if before.get(run.solver, run.origin.definition) != run.origin.definition
        ]
        return "; ".join(filter(None, changes))

"""One race: its set-up and its results, kept for as long as the page lives."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from knaplab.display import verdicts
from knaplab.formats.outline import Outline
from knaplab.problem import Problem
from knaplab.results import Results
from knaplab.results.experiment import Experiment, where_and_when
from knaplab.run import Run, Sample
from knaplab.solvers.support.control import Control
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

"""One race: its set-up and its results, kept for as long as the page lives."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from knaplab.problem import Problem, Solution
from knaplab.profiling import audit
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
            "cap": format_size(control.ram_cap or 0),
            "time limit": format_seconds(control.time_limit or 0),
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
    number: int
    setup: Setup
    is_running: bool = True
    live: list[Sample] = field(default_factory=list)  # Of the solver that is running.
    _results: list[Run] = field(default_factory=list)

    def add(self, run: Run) -> None:
        self.live = []
        self._results.append(_on(run, _NO_ITEMS))

    def __len__(self) -> int:
        return len(self._results)

    @property
    def runs(self) -> list[Run]:
        problem = self.setup.problem
        return [_on(run, problem) for run in self._results]

    def summary(self) -> str:
        runs = self.runs
        left = ", ".join(self.setup.solvers[len(runs) :])
        found = audit.summary(runs, *audit.best_runtime(runs)) if runs else ""
        return f"{found} Not run: {left}.".strip() if left and not self.is_running else found

    def best(self) -> Solution | None:
        plans = [run.solution for run in self.runs if run.solution]
        return max(plans, key=lambda plan: (plan.runtime_saved, -plan.gap), default=None)


def _on(run: Run, problem: Problem) -> Run:
    return replace(
        run, problem=problem, solution=run.solution and replace(run.solution, problem=problem)
    )

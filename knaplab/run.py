"""What one measured solve leaves behind."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.problem import Problem, ReadOnlyDict, Solution, Status
from knaplab.units import format_seconds, format_size


class Outcome(StrEnum):
    """How a run ended."""

    DONE = "done"
    OUT_OF_MEMORY = "out_of_memory"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    CRASHED = "crashed"

    @property
    def words(self) -> str:
        """Such as "out of memory"."""
        return self.replace("_", " ")


class Sample(NamedTuple):
    """One reading: resident bytes above the baseline, and progress from 0 to 1 where known."""

    seconds: float
    bytes: int
    progress: float | None


class Best(NamedTuple):
    """The most runtime that any known plan saves, and whether none can save more."""

    runtime_saved: int | float
    is_proved: bool


@dataclass(frozen=True)
class Origin:
    """Where a run comes from. It travels with the run, through files and to other machines.

    Attributes
    ----------
    machine
        The hardware and the versions.
    experiment, date
        "race", "sweep" or "claims", and when that began. A single `measure` has only a date.
    definition
        For a user's function, source text that defines it. It is shown, and never run.
    """

    machine: Mapping[str, str] = field(default_factory=ReadOnlyDict, hash=False)
    experiment: str = ""
    date: str = ""
    definition: str = ""


@dataclass(frozen=True, repr=False)
class Run:
    """One solver on one problem, measured in a worker process.

    Attributes
    ----------
    seconds
        Time in the solver, without start-up and compilation.
    peak_bytes
        Peak resident memory above the warmed-up worker's.
    solution
        The plan, if there is one that fits. A run that timed out keeps its best plan so far.
    memory, runtime_saved, is_saved
        Our totals of the plan that the solver returned, and its mask, even if it is over budget.
    message
        What went wrong, or is worth knowing. A function's traceback follows the first line.
    printed
        What a function wrote to its standard output and error.
    status, bound
        Those of the solution. A run from a file without plans has them too.
    best
        The best plan known for the problem when the run was made.
    """

    problem: Problem
    solver: str
    outcome: Outcome
    seconds: float = 0.0
    peak_bytes: int = 0
    samples: tuple[Sample, ...] = ()
    solution: Solution | None = None
    memory: int | float | None = None
    runtime_saved: int | float | None = None
    message: str = ""
    ram_cap: int | None = None
    time_limit: float | None = None
    cells: int | None = None
    threads: int = 1
    _: KW_ONLY
    is_saved: NDArray[np.bool_] | None = field(default=None, compare=False)
    printed: str = ""
    status: Status | None = None
    bound: int | float | None = None
    best: Best | None = None
    origin: Origin = field(default_factory=Origin)

    def __post_init__(self) -> None:
        if plan := self.solution:
            vars(self).update(is_saved=plan.is_saved, status=plan.status, bound=plan.bound)
            vars(self).update(memory=plan.memory, runtime_saved=plan.runtime_saved)

    @property
    def within_budget(self) -> bool | None:
        """Whether its plan fits the budget, or None if it has no plan."""
        return None if self.memory is None else self.status is not None

    def _on(self, problem: Problem) -> "Run":
        """The same run, holding another copy of its problem."""
        solution = self.solution and replace(self.solution, problem=problem)
        return replace(self, problem=problem, solution=solution)

    def __repr__(self) -> str:
        return (
            f"<Run {self.solver}: {self.outcome} after {format_seconds(self.seconds)}, "
            f"peak {format_size(self.peak_bytes)}{self.message and f'; it {self.message}'}>"
        )


def median_run(runs: Sequence[Run]) -> Run:
    """The run whose time is in the middle."""
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]

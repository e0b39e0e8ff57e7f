"""What one measured solve leaves behind."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from knaplab.problem import Problem, Solution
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
    memory, runtime_saved
        Totals of the plan that the solver returned, even one of PyTorch's that is over budget.
    message
        Why a run that is not done ended.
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

    def __repr__(self) -> str:
        return (
            f"<Run {self.solver}: {self.outcome} after {format_seconds(self.seconds)}, "
            f"peak {format_size(self.peak_bytes)}>"
        )


def median_run(runs: Sequence[Run]) -> Run:
    """The run whose time is in the middle."""
    return sorted(runs, key=lambda run: run.seconds)[len(runs) // 2]

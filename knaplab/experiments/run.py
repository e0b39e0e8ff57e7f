"""A measured solve (`Run`), the machine that it ran on, and how its plan is judged.

Every sentence, table, chart and file takes its verdict from `judge`, so that they all agree.
"""

import os
import platform
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from enum import StrEnum
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from numpy.typing import NDArray

from knaplab.problem import Problem, ReadOnlyDict, Solution, Status
from knaplab.solvers.registry import TABLE
from knaplab.units import format_seconds, format_share, format_size, is_same_total

NOT_INSTALLED, WRONG_VALUE = "not installed", "value above the optimum"
_PACKAGES = ("knaplab", "numpy", "numba", "scipy", "torch")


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
        "race", "suite" (a race on several problems), "sweep", "map" or "claims", and when that
        began. A `measure` has only a date.
    definition
        For a user's function, source text that defines it. It is shown, and never run.
    not_run
        For a run that was stopped, the solvers whose first turn had not come.
    """

    machine: Mapping[str, str] = field(default_factory=ReadOnlyDict, hash=False)
    experiment: str = ""
    date: str = ""
    definition: str = ""
    not_run: tuple[str, ...] = ()


@cache
def environment() -> Mapping[str, str]:
    """Describe this installation and machine, without importing the packages or naming the host."""
    facts = {
        **{package: _version(package) for package in _PACKAGES},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": _processor(),
        "cores": str(_cores()),
        "ram_bytes": str(psutil.virtual_memory().total),
    }
    return ReadOnlyDict(facts)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return NOT_INSTALLED


def _processor() -> str:
    # On Linux, platform.processor() gives no more than the architecture.
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cores() -> int:
    """The logical cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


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
        Of a function that returned a value alone, there is only ``runtime_saved``: that value.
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

    @property
    def is_value_alone(self) -> bool:
        return self.memory is None and self.runtime_saved is not None

    @property
    def bytes_wanted(self) -> int:
        """Its peak, or its cap if that stopped it: an allocation that is refused leaves no peak."""
        was_capped = self.outcome is Outcome.OUT_OF_MEMORY and "its RAM cap" in self.message
        return max(self.peak_bytes, self.ram_cap or 0) if was_capped else self.peak_bytes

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


class Standing(StrEnum):
    """How a run's plan compares with the budget, and with the best plan known."""

    OPTIMAL = "optimal"
    BEST_FOUND = "best_found"
    SHORT = "short"
    OVER_BUDGET = "over_budget"
    NO_PLAN = "no_plan"


class Judgement(NamedTuple):
    """A run, beside the best plan known for its problem. It prints as its verdict."""

    run: Run
    best: Best | None

    @property
    def shortfall(self) -> float | None:
        """The share of the best known saving that it misses, if it has a plan within budget.

        A value alone has one too, which is negative if the value is higher than that saving.
        """
        if self.run.within_budget is False or not self.best or self.run.runtime_saved is None:
            return None
        if self.run.is_value_alone and is_same_total(
            self.run.runtime_saved, self.best.runtime_saved
        ):
            return 0.0
        missing = self.best.runtime_saved - self.run.runtime_saved
        return missing / (self.best.runtime_saved or abs(missing)) if missing else 0.0

    @property
    def standing(self) -> Standing:
        if self.run.within_budget is None:
            return Standing.NO_PLAN
        if not self.run.within_budget:
            return Standing.OVER_BUDGET
        if self.shortfall:
            return Standing.SHORT
        return Standing.OPTIMAL if self.best and self.best.is_proved else Standing.BEST_FOUND

    @property
    def has_best_plan(self) -> bool:
        return self.standing in (Standing.OPTIMAL, Standing.BEST_FOUND)

    @property
    def is_finished(self) -> bool:
        return self.run.outcome is Outcome.DONE

    @property
    def fault(self) -> str:
        """What rules the run out, such as "timed out" or "over budget by 3%", if anything does."""
        if not self.is_finished:
            return self.run.outcome.words
        if (self.shortfall or 0) < 0 and self.best and self.best.is_proved:
            return WRONG_VALUE
        return str(self) if self.standing is Standing.OVER_BUDGET else ""

    def __str__(self) -> str:
        """Such as "optimal", "over budget by 2.9%" or "21% short of the optimum"."""
        if self.standing is Standing.OVER_BUDGET:
            budget = self.run.problem.budget
            excess = (self.run.memory or 0) - budget
            amount = format_share(excess / budget) if budget else format_size(excess)
            return f"over budget by {amount if excess else 'a rounding error'}"
        gap, best = self.shortfall, "optimum" if self.best and self.best.is_proved else "best found"
        distance = f"{format_share(abs(gap))} {'short of' if gap > 0 else 'above'} " if gap else ""
        if self.run.is_value_alone and gap is not None:
            return f"no plan, and its value is {distance}the {best}"
        return f"{distance}the {best}" if gap else self.standing.replace("_", " ")


def judge(runs: Sequence[Run]) -> list[Judgement]:
    """Judge each run against all that these runs know about its problem."""
    best: dict[Problem, Best] = {}
    for run in runs:
        known = [best.get(run.problem), run.best]
        if run.within_budget and run.runtime_saved is not None:
            known.append(Best(run.runtime_saved, run.status is Status.OPTIMAL))
        if any(known):
            best[run.problem] = max(filter(None, known))
    return [Judgement(run, best.get(run.problem)) for run in runs]


def typical(repeats: Sequence[Judgement]) -> Judgement | None:
    """The repeat with the median time, or the worst one if they did not all end alike."""
    if len({(each.fault, each.shortfall) for each in repeats}) > 1:
        return max(repeats, key=lambda each: (bool(each.fault), each.shortfall or 0))
    return (
        Judgement(median_run([each.run for each in repeats]), repeats[0].best) if repeats else None
    )


def rules_out(run: Run, solver: str, items: int, cells: float) -> bool:
    """Whether a run failed at a size no larger. Cells make only a grid solver's work larger."""
    uses_grid = solver in TABLE and TABLE[solver].uses_grid
    return (
        run.solver == solver
        and run.outcome not in (Outcome.DONE, Outcome.CANCELLED)
        and items >= len(run.problem)
        and (cells >= run.problem.budget if uses_grid else cells == run.problem.budget)
    )

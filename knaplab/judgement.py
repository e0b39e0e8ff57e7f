"""The one judgement of a run, which every sentence, table, chart and file reads."""

from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from knaplab.problem import Problem, Status
from knaplab.run import Best, Outcome, Run, median_run
from knaplab.solvers.table import TABLE
from knaplab.units import format_share, format_size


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
        """The share of the best known saving that it misses, if it has a plan within budget."""
        if not (self.run.within_budget and self.best and self.run.runtime_saved is not None):
            return None
        missing = self.best.runtime_saved - self.run.runtime_saved
        return missing / (self.best.runtime_saved or missing) if missing else 0.0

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
        return str(self) if self.standing is Standing.OVER_BUDGET else ""

    def __str__(self) -> str:
        """Such as "optimal", "over budget by 2.9%" or "21% short of the optimum"."""
        if self.standing is Standing.OVER_BUDGET:
            budget = self.run.problem.budget
            excess = (self.run.memory or 0) - budget
            amount = format_share(excess / budget) if budget else format_size(excess)
            return f"over budget by {amount if excess else 'a rounding error'}"
        if self.shortfall:
            best = "optimum" if self.best and self.best.is_proved else "best found"
            return f"{format_share(self.shortfall)} short of the {best}"
        return self.standing.replace("_", " ")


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

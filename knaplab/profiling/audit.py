"""Runs judged against each other, in words."""

from collections.abc import Sequence

from knaplab.problem import Status
from knaplab.run import Outcome, Run
from knaplab.solvers.table import TABLE
from knaplab.units import format_seconds, format_share, format_size


def best_runtime(runs: Sequence[Run]) -> tuple[float, bool]:
    """The most runtime that a plan within budget saves, and whether some run proved it optimal."""
    plans = [run.solution for run in runs if run.solution]
    best = max((plan.runtime_saved for plan in plans), default=0)
    return best, any(plan.status is Status.OPTIMAL for plan in plans)


def verdict(run: Run, best: float, proved: bool) -> str:
    """Such as "optimal", "over budget by 2.9%" or "21% short of the optimum"."""
    if run.memory is None or run.runtime_saved is None:
        return "no plan"
    if run.solution is None:
        excess, budget = run.memory - run.problem.budget, run.problem.budget
        return f"over budget by {format_share(excess / budget) if budget else format_size(excess)}"
    if run.runtime_saved >= best:
        return "optimal" if proved else "best found"
    shortfall = format_share((best - run.runtime_saved) / best)
    return f"{shortfall} short of the {'optimum' if proved else 'best'}"


def summary(runs: Sequence[Run], best: float, proved: bool) -> str:
    """One sentence on what happened in a race."""
    clauses = [_failure(run) for run in runs if run.outcome is not Outcome.DONE]
    done = [run for run in runs if run.outcome is Outcome.DONE]
    winners = [run for run in done if run.solution and run.solution.runtime_saved >= best]
    winner = min(winners, key=lambda run: run.seconds, default=None)
    leanest = min(winners, key=lambda run: run.peak_bytes, default=None)
    table_died = any(
        TABLE[run.solver].keeps_table and run.outcome is Outcome.OUT_OF_MEMORY for run in runs
    )
    for run in done:
        if not run.solution:
            clauses.append(f"{run.solver} went {verdict(run, best, proved)}")
        elif run is not winner and (not winner or (table_died and TABLE[run.solver].uses_grid)):
            clauses.append(f"{run.solver} finished {_cost(run)}")
    if winner:
        verb = "was the fastest to find" if len(winners) > 1 else "found"
        plan = "the optimum" if proved else "the best plan, not proved optimal,"
        clauses.append(f"{winner.solver} {verb} {plan} {_cost(winner)}")
    if winner and leanest and len(winners) > 1:
        is_same = leanest.peak_bytes == winner.peak_bytes
        clauses.append(
            "no solver with as good a plan needed less memory"
            if is_same
            else f"{leanest.solver} was the leanest, {_cost(leanest)}"
        )
    return "; ".join(clauses) + "."


def _cost(run: Run) -> str:
    memory = format_size(run.peak_bytes) if run.peak_bytes else "too little memory to measure"
    return f"in {format_seconds(run.seconds)} with {memory}"


def _failure(run: Run) -> str:
    after = f"after {format_seconds(run.seconds)}"
    return (
        f"{run.solver} "
        + {
            Outcome.OUT_OF_MEMORY: f"ran out of memory {after} (it {run.message})",
            Outcome.TIMED_OUT: f"ran out of time {after}",
            Outcome.CANCELLED: "was stopped",
            Outcome.CRASHED: f"crashed: {run.message}",
        }[run.outcome]
    )

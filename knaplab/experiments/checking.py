"""Give a solver each problem in a worker, judge its plan against all plans, shrink a failure."""

import math
from collections.abc import Collection
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.experiments.check_cases import KINDS, cases, simpler
from knaplab.experiments.check_report import CheckReport, checking_code, reproducing_code
from knaplab.experiments.run import Outcome, Run
from knaplab.experiments.supervisor import Supervisor
from knaplab.problem import Problem, Solution, whole_number
from knaplab.solvers import functions
from knaplab.solvers.registry import Solver, SolverInfo, solver_info
from knaplab.solvers.support import integers, needs
from knaplab.solvers.support.control import Control, checked_control
from knaplab.units import as_fraction, format_share, parse_size

_STATEFUL = (
    "keeps something between calls, or is random. It is right on this problem alone, but after "
    "the earlier ones it "
)
_MOST_SHRINKS = 2000
_MOST_RESTARTS = 3  # While shrinking. Each costs a new worker, and a hang its whole time limit.
_FLOAT_DIGITS = 10**12  # Shares of a whole cannot tell sizes apart much more finely than this.


class _Failure(NamedTuple):
    """While a problem shrinks, ``kind`` must stay the same."""

    kind: str
    reason: str
    run: Run
    best: Solution


def check(
    solver: Solver,
    *,
    gap: float | str = 0,
    skip: Collection[str] = (),
    seed: int = 0,
    time_limit: float | None = 3,
    ram_cap: float | str | None = "1 GB",
) -> CheckReport:
    """Try a solver on about 600 small problems, and shrink the first one that it gets wrong.

    It runs in a worker process, so a hang or a crash is a failure like any other. A pass is
    evidence, and no proof: no problem has more than 12 items.

    Parameters
    ----------
    solver
        A name or a function, as for `solve`.
    gap
        For a heuristic, the share of the best runtime that it may miss: 0.05 or "5%". Going over
        budget always fails.
    skip
        Kinds of problem that it need not handle: "plain", "exact-fits", "near-misses", "ties",
        "duplicates", "zeros", "empty", "huge", "decimals" or "tiny".
    time_limit, ram_cap
        For each problem.
    """
    info, control = solver_info(solver), checked_control(time_limit, ram_cap, None, 1)
    allowed = parse_size(gap, "gap", whole=Fraction(1))
    if allowed > 1:
        raise InvalidProblem(f"gap is {gap!r}: give a share from 0 to 1, such as 0.05 or '5%'.")
    skipped = (
        ",".join([skip] if isinstance(skip, str) else map(str, skip)).replace(",", " ").split()
    )
    kinds = [kind for kind in KINDS if kind not in skipped]
    if not kinds or not set(skipped) <= set(KINDS):
        raise InvalidProblem(f"skip is {skip!r:.80}: give some of {', '.join(KINDS)}.")
    tried, failure, kind = 0, None, ""
    with Supervisor(peaks_matter=False) as supervisor:
        trial = _Checker(supervisor, info, control, Fraction(str(allowed)))
        for kind, problem in cases(whole_number(seed, "seed", 0), kinds):  # noqa: B007
            tried += 1
            if failure := trial.failure_on(problem, keeps_state=True):
                break
        # A worker that was replaced has lost the state, and trying again would cost another.
        alone = failure and (trial.failure_on(problem) if supervisor.has_worker else failure)
        if alone:
            failure = trial.shrunk(alone)
    if failure is None:
        return CheckReport(info.name, tried, allowed, tuple(skipped))
    return CheckReport(
        info.name,
        tried,
        allowed,
        tuple(skipped),
        kind=kind,
        reason=f"{info.name} {'' if alone else _STATEFUL}{failure.reason}",
        counterexample=failure.run.problem,
        run=failure.run,
        best=failure.best,
        code=reproducing_code(info, failure.run, failure.best, allowed)
        if alone
        else checking_code(info, allowed, skipped, seed),
    )


class _Checker(NamedTuple):
    supervisor: Supervisor
    info: SolverInfo
    control: Control
    gap: Fraction

    def failure_on(self, problem: Problem, *, keeps_state: bool = False) -> _Failure | None:
        run = self.supervisor.measure(problem, self.info, self.control, keeps_state=keeps_state)
        best, costs = _best_plan(problem, self.info.in_torch_form), problem._exact_runtime
        if run.outcome is not Outcome.DONE or run.is_saved is None:
            # Such as "raised KeyError", without the key.
            kind = (
                run.message.split(":")[0] if run.message.startswith("raised") else run.message[:7]
            )
            return _Failure(f"{run.outcome} {kind}", run.message, run, best)
        if not run.within_budget:
            if self.info.in_torch_form and _is_rounding_error(problem, run):
                return None
            return _Failure("over budget", functions.overspending(problem, run.is_saved), run, best)
        saved, most = costs.total(run.is_saved), costs.total(best.is_saved)
        if saved >= (1 - self.gap) * most:
            return None
        reason = (
            f"fell {format_share((most - saved) / most)} short: its plan saves a runtime of "
            f"{run.runtime_saved:,}, and one that saves {best.runtime_saved:,} fits"
        )
        return _Failure("short", reason, run, best)

    def shrunk(self, failure: _Failure) -> _Failure:
        seen, restarts = set[Problem](), 0
        waiting = simpler(failure.run.problem)
        while (problem := next(waiting, None)) is not None:
            if problem in seen:
                continue
            seen.add(problem)
            found = self.failure_on(problem)
            if found and found.kind == failure.kind:
                failure, waiting = found, simpler(problem)
            restarts += bool(found and not self.supervisor.has_worker)
            if restarts == _MOST_RESTARTS or len(seen) == _MOST_SHRINKS:
                break
        return failure


def _best_plan(problem: Problem, in_torch_form: bool) -> Solution:
    """The best of all plans, found with none of the solvers that may be on trial.

    PyTorch's form gets shares, which it may round up to a grid of 1e-4, or add up to a hair more
    than the budget that they fill. So it is held only to plans that fit all the same.
    """
    plans = (np.arange(2 ** len(problem))[:, None] >> np.arange(len(problem)) & 1).astype(np.bool_)
    fits = plans.dot(problem._exact_memory.digits) <= integers.budget_digits(problem)
    saved = plans.dot(problem._exact_runtime.digits)
    most = int(saved[fits].max())
    if in_torch_form:
        one = float(needs.torch_unit(problem, None))
        shares = [*(problem.memory / one).tolist(), problem.budget / one]
        *sizes, budget = (as_fraction(share) * needs.TORCH_CELLS for share in shares)
        cells = np.array([math.ceil(size) for size in sizes], dtype=np.int64)
        is_a_sum = plans.dot((cells > 0).astype(np.int64)) > 1
        fits &= plans.dot(cells) + is_a_sum <= math.floor(budget)
    plan = plans[np.where(fits, saved, -1).argmax()]
    return integers.verified(
        problem, "all plans", plan, most, "a better one nearly fills the budget"
    )


def _is_rounding_error(problem: Problem, run: Run) -> bool:
    """Whether a plan is over by less than its solver could see in the floats that it was given."""
    return ((run.memory or 0) - problem.budget) * _FLOAT_DIGITS < problem.budget

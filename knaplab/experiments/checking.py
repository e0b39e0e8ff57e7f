"""`check`: test a solver on small problems and on large ones, shrink a failure, and report it."""

import math
import re
import sys
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.experiments.check_cases import KINDS, LARGE_KINDS, cases, simpler
from knaplab.experiments.display import markup, verdicts
from knaplab.experiments.repeating import problem_code
from knaplab.experiments.run import Outcome, Run
from knaplab.experiments.supervisor import Supervisor
from knaplab.problem import Problem, Solution, whole_number
from knaplab.solvers import functions
from knaplab.solvers.function_source import definition, free_name, in_own_scope, variable_for
from knaplab.solvers.functions import proof_control
from knaplab.solvers.registry import TABLE, Solver, SolverInfo, solver_info
from knaplab.solvers.support import integers, needs
from knaplab.solvers.support.control import Control, checked_control
from knaplab.units import Integers, as_fraction, format_seconds, format_share, parse_size

_STATEFUL = (
    "keeps something between calls, or is random. It is right on this problem alone, but after "
    "the earlier ones it "
)
_TAKEN = ("knaplab", "problem", "solution", "run")  # By the code that shows a failure.
_MOST_SHRINKS, _MOST_BY_BRUTE_FORCE, _MOST_ROWS = 20_000, 12, 24
_LIMITS_IN_ALL = 10  # Time limits.
_TOO_LARGE = (Outcome.TIMED_OUT, Outcome.OUT_OF_MEMORY)
_NEARLY_FULL = "a better one nearly fills the budget"
_MISCOUNT = "miscount"
_MOST_RESTARTS = 3  # While shrinking. Each costs a new worker, and a hang its whole time limit.
_FLOAT_DIGITS = 10**12  # Shares of a whole cannot tell sizes apart much more finely than this.
_OPTIONAL = {
    "zeros": "Sizes, runtimes and budgets may be 0.",
    "empty": "A problem may have no items.",
    "huge": "Real sizes and runtimes pass 32 bits, and a float cannot hold all their digits.",
    "decimals": "A float stands for the decimal that it prints as, so 0.1 and 0.2 fit in 0.3.",
    "tiny": "A float stands for the decimal that it prints as, however small.",
    "large": "It had hundreds of items before it was shrunk.",
    "real": "It was a real model's knapsack before it was shrunk.",
}


@dataclass(frozen=True, repr=False)
class CheckReport:
    """What `check` found. It is true if the solver passed.

    Attributes
    ----------
    tried
        The problems that it was given, up to and including one that it failed.
    gap, skipped
        The gap that it was allowed, and the kinds of problem that were left out.
    reason, kind
        What is wrong, and the kind of problem that first showed it.
    counterexample
        The failing problem, shrunk.
    run, best
        The solver's run on that problem, and the plan that it should have matched.
    code
        Python source that fails in the same way.
    too_large
        For each large kind that it could not finish in its time or memory, why. That is no failure.
    has_plans
        False if it passed with values alone, so that there was no plan to verify.
    """

    solver: str
    tried: int
    gap: float = 0
    skipped: tuple[str, ...] = ()
    kind: str = ""
    reason: str = ""
    counterexample: Problem | None = None
    run: Run | None = None
    best: Solution | None = None
    code: str = ""
    too_large: Mapping[str, str] = field(default_factory=dict, hash=False)
    has_plans: bool = True
    _reading: str = ""

    @property
    def passed(self) -> bool:
        return self.counterexample is None

    def __bool__(self) -> bool:
        return self.passed

    def _headline(self) -> str:
        if not self.passed:
            return f"Failed: {self.reason.splitlines()[0].rstrip('.')}."
        quality = f"within {format_share(self.gap)} of the best" if self.gap else "a best"
        without = f" Skipped: {', '.join(self.skipped)}." if self.skipped else ""
        plan = f"a plan {quality}" if self.gap else f"{quality} plan"
        if not self.has_plans:
            plan = f"a value {quality}" if self.gap else "the best value"
            without = f" It gave no plan, so only its value was checked.{without}"
        unfinished = "".join(
            f" It was too slow or too large to finish the {kind} ones: {cause}."
            for kind, cause in self.too_large.items()
        )
        passed = f"Passed: {self.solver} found {plan} for all {self.tried:,} problems"
        return f"{passed}{' that it finished' * bool(unfinished)}.{without}{unfinished}"

    def _details(self) -> str:
        """The traceback, and what the solver printed."""
        printed = f"It printed:\n{self.run.printed}" if self.run and self.run.printed else ""
        return "\n\n".join(filter(None, [self.reason.partition("\n")[2], printed]))

    def _context(self) -> str:
        assert self.counterexample is not None
        words = (
            f"Problem {self.tried:,}, of the kind {self.kind!r}, showed it. "
            f"The budget below is {self.counterexample.budget:,}."
        )
        words += f" It was given {self._reading}." * bool(self._reading)
        if self.kind in _OPTIONAL:
            words += f" {_OPTIONAL[self.kind]} If your solver need not handle that, skip this kind."
        if self.kind in LARGE_KINDS and self.run and self.run.within_budget:
            words += " If it is a heuristic, give gap=."
        return words

    def _table(self) -> verdicts.Table:
        assert self.run is not None and self.best is not None
        problem, plans = self.run.problem, (self.run, self.best)
        rows = [
            [str(item), f"{size:,}", f"{cost:,}"]
            + ["–" if p.is_saved is None else "saved" if p.is_saved[item] else "" for p in plans]
            for item, (size, cost) in enumerate(
                zip(problem.memory.tolist(), problem.runtime.tolist(), strict=True)
            )
        ]
        if len(rows) > _MOST_ROWS:
            differing = [row for row in rows if row[-1] != row[-2]]
            shown, rest = differing[:_MOST_ROWS], ["alike" * (len(differing) <= _MOST_ROWS)] * 2
            rows = [*shown, [f"{len(rows) - len(shown):,} more", "", "", *rest]]
        for total, name in (("Memory used", "memory"), ("Runtime saved", "runtime_saved")):
            values = (getattr(plan, name) for plan in plans)
            rows.append([total, "", "", *("–" if n is None else f"{n:,}" for n in values)])
        rival = "Best plan" if self.best.status == "optimal" else "A plan that fits"
        return ["Item", "Memory", "Runtime", f"Plan of {self.solver}", rival], rows

    def __repr__(self) -> str:
        if self.passed:
            return self._headline()
        table, code = verdicts.as_text(*self._table()), f"To reproduce it:\n\n{self.code}"
        return "\n\n".join(
            filter(None, [self._headline(), self._details(), self._context(), table, code])
        )

    def _repr_html_(self) -> str:
        content = f"<b>{markup.paragraph(self._headline())}</b>"
        if not self.passed:
            content += markup.code(self._details()) + markup.paragraph(self._context())
            content += markup.table(*self._table()) + markup.paragraph("To reproduce it:")
            content += markup.code(self.code)
        return markup.in_notebook(content)


class _Failure(NamedTuple):
    """A wrong answer. Shrinking accepts only a problem that fails with the same ``kind``."""

    kind: str
    reason: str
    run: Run
    best: Solution


class _Attempts(NamedTuple):
    tried: int
    kind: str
    failure: _Failure | None
    too_large: dict[str, str]


def check(
    solver: Solver,
    *,
    gap: float | str = 0,
    skip: Collection[str] = (),
    seed: int = 0,
    time_limit: float | None = 3,
    ram_cap: float | str | None = "1 GB",
) -> CheckReport:
    """Try a solver on about 700 problems, and shrink the first one that it gets wrong.

    It runs in a worker process, so a hang or a crash is a failure like any other. Most problems
    have up to 12 items. The last have hundreds, and a solver that is only too slow for those is
    told so, and passes. A pass is evidence, not proof.

    Parameters
    ----------
    solver
        A name or a function, as for `solve`.
    gap
        For a heuristic, the share of the best runtime that it may miss: 0.05 or "5%". Going over
        budget always fails.
    skip
        Kinds of problem that it need not handle: "plain", "exact-fits", "near-misses", "ties",
        "duplicates", "zeros", "empty", "huge", "decimals", "tiny", "large" or "real". "huge"
        includes "real".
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
    if "huge" in skipped and "real" in kinds:  # Real sizes are huge too.
        kinds.remove("real")
        skipped.append("real")
    with Supervisor(peaks_matter=False) as supervisor:
        checker = _Checker(supervisor, info, control, Fraction(str(allowed)), set())
        tried, kind, failure, too_large = checker.first_failure(
            whole_number(seed, "seed", 0), kinds
        )
        if failure and tried == 1 and functions.question_after(info.form, failure.reason):
            raise InvalidProblem(f"{info.name} {failure.reason}")
        # A worker that was replaced has lost the state, and trying again would cost another.
        alone = failure and (
            checker.failure_on(failure.run.problem) if supervisor.has_worker else failure
        )
        if alone:
            failure = checker.shrunk(alone)
    if failure is None:
        return CheckReport(
            info.name,
            tried,
            allowed,
            tuple(skipped),
            too_large=too_large,
            has_plans=not checker.values_alone,
        )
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
        _reading=info.form.reading,
        code=_reproducing_code(info, failure.run, failure.best, allowed)
        if alone and failure.kind != _MISCOUNT
        else _checking_code(info, allowed, skipped, seed),
    )


class _Checker(NamedTuple):
    supervisor: Supervisor
    info: SolverInfo
    control: Control
    gap: Fraction
    values_alone: set[Problem]  # Those that it answered with no plan.

    def failure_on(self, problem: Problem, *, keeps_state: bool = False) -> _Failure | None:
        run = self.supervisor.measure(problem, self.info, self.control, keeps_state=keeps_state)
        best, costs = _best_plan(problem, self.info.form.is_pytorchs), problem._exact_runtime
        if run.outcome is Outcome.DONE and run.is_value_alone:
            self.values_alone.add(problem)
            return self._wrong_value(run, best)
        if run.outcome is not Outcome.DONE or run.is_saved is None:
            # Such as "raised KeyError", without the key.
            kind = (
                run.message.split(":")[0] if run.message.startswith("raised") else run.message[:7]
            )
            return _Failure(f"{run.outcome} {kind}", run.message, run, best)
        if not run.within_budget:
            if self.info.form.is_pytorchs and _is_rounding_error(problem, run):
                return None
            return _Failure("over budget", functions.overspending(problem, run.is_saved), run, best)
        if functions.MISCOUNTED in run.message:
            return _Failure(_MISCOUNT, run.message, run, best)
        saved, most = costs.total(run.is_saved), costs.total(best.is_saved)
        if saved >= (1 - self.gap) * most:
            return None
        reason = (
            f"fell {format_share((most - saved) / most)} short: its plan spares a runtime of "
            f"{run.runtime_saved:,}, and one that spares {best.runtime_saved:,} fits"
        )
        return _Failure("short", reason, run, best)

    def _wrong_value(self, run: Run, best: Solution) -> _Failure | None:
        value, most = as_fraction(run.runtime_saved), as_fraction(best.runtime_saved)
        said = f"returned {run.runtime_saved:,} with no plan, but"
        if value > as_fraction(best.bound):
            reason = f"{said} no plan within the budget spares more than {best.bound:,}"
            return _Failure("too high", reason, run, best)
        if value < (1 - self.gap) * most:
            reason = f"{said} a plan that spares {best.runtime_saved:,} fits"
            return _Failure("too low", reason, run, best)
        return None

    def first_failure(self, seed: int, kinds: list[str]) -> _Attempts:
        """Try the problems in turn. A kind ends where the solver is too slow or large for it."""
        tried, seconds, too_large = 0, dict.fromkeys(kinds, 0.0), dict[str, str]()
        for kind, problem in cases(seed, kinds):
            if kind in too_large:
                continue
            began = time.monotonic()
            failure = self.failure_on(problem, keeps_state=True)
            seconds[kind] += time.monotonic() - began
            if kind in LARGE_KINDS and failure and failure.run.outcome in _TOO_LARGE:
                cause = failure.reason.splitlines()[0].rstrip(".")
                too_large[kind] = f"on {len(problem):,} items it {cause}"
                continue
            tried += 1
            if failure:
                return _Attempts(tried, kind, failure, too_large)
            if kind in LARGE_KINDS and seconds[kind] > self._patience:
                too_large[kind] = f"they took over {format_seconds(self._patience)} together"
        return _Attempts(tried, "", None, too_large)

    @property
    def _patience(self) -> float:
        """The seconds for all the problems of a large kind, and for shrinking."""
        return _LIMITS_IN_ALL * (self.control.time_limit or math.inf)

    def shrunk(self, failure: _Failure) -> _Failure:
        """Simplify a problem while it fails alike, until a whole round of changes finds nothing."""
        seen, restarts, began = set[Problem](), 0, time.monotonic()
        waiting, is_whole_round = simpler(failure.run.problem), True
        while restarts < _MOST_RESTARTS and len(seen) < _MOST_SHRINKS:
            number, problem = next(waiting, (0, None))
            is_large = len(failure.run.problem) > _MOST_BY_BRUTE_FORCE
            if is_large and time.monotonic() - began > self._patience:
                break
            if problem is None:
                if is_whole_round:
                    break
                waiting, is_whole_round = simpler(failure.run.problem), True
            elif problem not in seen:
                seen.add(problem)
                found = self.failure_on(problem)
                if found and found.kind == failure.kind:
                    # The earlier changes have just failed, and a large problem has many.
                    number *= is_large
                    failure, waiting, is_whole_round = found, simpler(problem, number), not number
                restarts += bool(found and not self.supervisor.has_worker)
        return failure


def _best_plan(problem: Problem, in_torch_form: bool) -> Solution:
    """The best plan: by brute force, which uses no solver that may be under test, or by `core`.

    PyTorch's signature gets shares, which a solver may round up to a grid of 1e-4, or sum to just
    over a budget that they fill exactly. So it is compared only with plans that fit even then.
    """
    if len(problem) > _MOST_BY_BRUTE_FORCE:
        return _best_by_core(problem, in_torch_form)
    plans = (np.arange(2 ** len(problem))[:, None] >> np.arange(len(problem)) & 1).astype(np.bool_)
    fits = plans.dot(problem._exact_memory.digits) <= integers.budget_digits(problem)
    saved = plans.dot(problem._exact_runtime.digits)
    most = int(saved[fits].max())
    if in_torch_form:
        cells, budget = _on_pytorchs_grid(problem)
        is_a_sum = plans.dot((cells > 0).astype(np.int64)) > 1
        fits &= plans.dot(cells) + is_a_sum <= budget
    plan = plans[np.where(fits, saved, -1).argmax()]
    return integers.verified(problem, "all plans", plan, most, _NEARLY_FULL)


def _best_by_core(problem: Problem, in_torch_form: bool) -> Solution:
    from knaplab.solvers import dispatch  # It loads numba.

    best = dispatch.run(problem, "core", proof_control())
    if not in_torch_form:
        return best
    cells, budget = _on_pytorchs_grid(problem)
    on_grid = Problem(cells, problem.runtime, max(0, budget - 1))
    plan = dispatch.run(on_grid, "core", proof_control()).is_saved
    return integers.tightened(integers.unproved(problem, "core", plan), best)


def _on_pytorchs_grid(problem: Problem) -> tuple[Integers, int]:
    """The sizes in cells, rounded up, and the budget, rounded down."""
    one = float(needs.torch_unit(problem, None))
    shares = [*(problem.memory / one).tolist(), problem.budget / one]
    *sizes, budget = (as_fraction(share) * needs.TORCH_CELLS for share in shares)
    return np.array([math.ceil(size) for size in sizes], dtype=np.int64), math.floor(budget)


def _is_rounding_error(problem: Problem, run: Run) -> bool:
    """Whether a plan is over by less than its solver could see in the floats that it was given."""
    return ((run.memory or 0) - problem.budget) * _FLOAT_DIGITS < problem.budget


def _reproducing_code(info: SolverInfo, run: Run, best: Solution, gap: float) -> str:
    """Code that shows the failure."""
    imports, solver = _reference(info)
    # A limit puts the function in a worker, where it cannot take the caller with it.
    limits = f", time_limit={run.time_limit!r}, ram_cap={run.ram_cap!r}"
    is_safe = run.outcome is Outcome.DONE or run.message.startswith(("raised", "returned"))
    share = f"{1 - gap:.12g} * " if gap else ""
    test = [
        f"solution = knaplab.solve(problem, {solver}{'' if is_safe else limits})",
        f"assert solution.runtime_saved >= {share}{best.runtime_saved!r}",
    ]
    if run.is_value_alone or (info.form.is_textbook and run.is_saved is None):
        test = [  # `solve` would refuse a value alone, even the right one.
            f"run = knaplab.measure(problem, {solver}{limits})",
            'assert run.outcome == "done" and run.within_budget is not False, run',
            f"assert {share}{best.runtime_saved!r} <= run.runtime_saved <= {best.bound!r}",
        ]
    return "\n".join([*imports, "", f"problem = {problem_code(run.problem)}", *test])


def _checking_code(info: SolverInfo, gap: float, skip: list[str], seed: int) -> str:
    """Code that repeats the whole check, for a failure that `solve` alone would not show."""
    imports, solver = _reference(info)
    return "\n".join([*imports, "", f"assert knaplab.check({solver}, {gap=}, {skip=}, {seed=})"])


def _reference(info: SolverInfo) -> tuple[list[str], str]:
    """The first lines of the code, and the name by which it then knows the solver.

    A function that has a name is only named, so that the code can be run again after a fix.
    """
    if info.name in TABLE:
        return ["import knaplab"], repr(info.name)
    function, own = info.function, variable_for(info.name)
    variable = free_name(own, _TAKEN)
    if found := functions.origin_of(function):
        line = f"{variable} = runpy.run_path({str(found[0])!r})[{found[1]!r}]"
        return ["import runpy", "", "import knaplab", "", line], variable
    home, name = getattr(function, "__module__", ""), getattr(function, "__name__", "")
    if getattr(sys.modules.get(home), name, None) is function and home != "__main__":
        alias = "" if variable == name else f" as {variable}"
        return ["import knaplab", f"from {home} import {name}{alias}"], variable
    notebook = getattr(function, "__globals__", vars(sys.modules["__main__"]))
    if "__file__" not in notebook:  # The names of a script end with it.
        for name, value in notebook.items():
            if value is function and name not in _TAKEN and not re.fullmatch(r"_+\d*", name):
                return ["import knaplab"], name
    # In a scope of its own, so that it replaces none of a notebook's helpers.
    text = in_own_scope(definition(function, info.name), own, variable)
    return ["import knaplab", "", text], variable

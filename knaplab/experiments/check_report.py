"""What `check` found, for a terminal and for a notebook."""

import sys
from dataclasses import dataclass

from knaplab.experiments.display import markup, verdicts
from knaplab.experiments.experiment import problem_code
from knaplab.experiments.run import Outcome, Run
from knaplab.problem import Problem, Solution
from knaplab.solvers import functions
from knaplab.solvers.function_source import variable_for
from knaplab.solvers.registry import TABLE, SolverInfo
from knaplab.units import format_share

_OPTIONAL = {
    "zeros": "Sizes, runtimes and budgets may be 0.",
    "empty": "A problem may have no items.",
    "huge": "Real sizes and runtimes pass 32 bits, and a float cannot hold all their digits.",
    "decimals": "A float stands for the decimal that it prints as, so 0.1 and 0.2 fit in 0.3.",
    "tiny": "A float stands for the decimal that it prints as, however small.",
}


@dataclass(frozen=True, repr=False)
class CheckReport:
    """It is true if the solver passed.

    Attributes
    ----------
    tried
        The problems that it was given, up to and including one that it failed.
    gap, skipped
        What it was allowed.
    reason, kind
        What is wrong, and the kind of problem that first showed it.
    counterexample
        The failing problem, shrunk.
    run, best
        The solver's run on that problem, and the plan that it should have matched.
    code
        Python source that fails in the same way.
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
        return f"Passed: {self.solver} found {plan} for all {self.tried:,} small problems.{without}"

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
        if self.kind in _OPTIONAL:
            words += f" {_OPTIONAL[self.kind]} If your solver need not handle that, skip this kind."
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
        for total, field in (("Memory used", "memory"), ("Runtime saved", "runtime_saved")):
            values = (getattr(plan, field) for plan in plans)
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


def reproducing_code(info: SolverInfo, run: Run, best: Solution, gap: float) -> str:
    """It names the function and does not list it, so that it can be run again after a fix."""
    imports, solver = _reference(info)
    # A limit puts the function in a worker, where it cannot take the caller with it.
    limits = f", time_limit={run.time_limit!r}, ram_cap={run.ram_cap!r}"
    is_safe = run.outcome is Outcome.DONE or run.message.startswith(("raised", "returned"))
    share = f"{1 - gap:.12g} * " if gap else ""
    return "\n".join(
        [
            *imports,
            "",
            f"problem = {problem_code(run.problem)}",
            f"solution = knaplab.solve(problem, {solver}{'' if is_safe else limits})",
            f"assert solution.runtime_saved >= {share}{best.runtime_saved!r}",
        ]
    )


def checking_code(info: SolverInfo, gap: float, skip: list[str], seed: int) -> str:
    """For a failure that needs the earlier problems too."""
    imports, solver = _reference(info)
    return "\n".join([*imports, "", f"assert knaplab.check({solver}, {gap=}, {skip=}, {seed=})"])


def _reference(info: SolverInfo) -> tuple[list[str], str]:
    """The first lines of the code, and the name by which it then knows the solver."""
    if info.name in TABLE:
        return ["import knaplab"], repr(info.name)
    home, name = getattr(info.function, "__module__", ""), getattr(info.function, "__name__", "")
    if found := functions.origin_of(info.function):
        path, name = found
        line = f"{name} = runpy.run_path({str(path)!r})[{name!r}]"
        return ["import runpy", "", "import knaplab", "", line], name
    if getattr(sys.modules.get(home), name, None) is info.function and home != "__main__":
        return ["import knaplab", f"from {home} import {name}"], name
    if name.isidentifier():
        return ["import knaplab"], name
    name = variable_for(info.name)
    return ["import knaplab", "", f"{name} = ...  # Your function."], name

"""The published claims for the sliding-window Hirschberg solver, put to measurement.

The solver is Jędrzej Maczan's, from PyTorch pull request 160914. Its experiment is repeated at
1/100 scale, and on the small grid that PyTorch uses inside torch.compile.
"""

from collections.abc import Callable, Iterator
from threading import Event
from typing import NamedTuple

from knaplab.instances import example, generate
from knaplab.problem import Problem
from knaplab.profiling import audit, stock
from knaplab.profiling.supervisor import Supervisor
from knaplab.run import Outcome, Run
from knaplab.solvers.support.control import Control
from knaplab.units import format_seconds, format_share, format_size

CLAIMS = (
    "It solves 20 times the items under one RAM cap",
    "It is about 37% faster than the table",
    "It is exact",
    "SciPy's ILP is faster still",
)
_CELLS, _CAP, _TIME_LIMIT = 3_800_000, 640 * 10**6, 30
_ROOMY_CAP = 2 * 10**9  # Lets the table finish, so that it can be timed.
_ABOUT_37_PERCENT = 0.3


class Finding(NamedTuple):
    """One claim in one setting. ``holds`` is None where a run that it needs did not finish."""

    claim: str
    setting: str
    holds: bool | None
    evidence: str
    runs: tuple[Run, ...]


class _Stopped(Exception):
    pass


def finding_count() -> int:
    return 8 * (1 + stock.has_torch())


def check_claims(cancel: Event | None = None) -> Iterator[Finding]:
    """Yield findings as they are measured: for our solvers, then for PyTorch's if installed."""
    with Supervisor(cancel) as supervisor:
        measured: dict[tuple[Problem, str, int, int | None], Run] = {}

        def run(problem: Problem, solver: str, cap: int, grid: int | None) -> Run:
            key = (problem, solver, cap, grid)
            if key not in measured:
                control = Control(_TIME_LIMIT, cap, grid)
                tries = [supervisor.measure(problem, solver, control)]
                while len(tries) < 3 and tries[0].seconds < 0.5:  # Short runs are noisy.
                    tries.append(supervisor.measure(problem, solver, control))
                if supervisor.cancel.is_set():
                    raise _Stopped
                measured[key] = sorted(tries, key=lambda run: run.seconds)[len(tries) // 2]
            return measured[key]

        try:
            for prefix in ("", "torch-")[: 1 + stock.has_torch()]:
                yield from _findings(run, prefix)
        except _Stopped:
            return


def _findings(
    run: Callable[[Problem, str, int, int | None], Run], prefix: str
) -> Iterator[Finding]:
    table, window, ilp = (prefix + name for name in ("dp", "hirschberg", "ilp"))
    whose = "PyTorch's" if prefix else "Ours"
    for grid in (_CELLS, stock.TORCH_CELLS):
        few, many = (generate("uncorrelated", items, grid) for items in (100, 2000))
        where = f"{whose}, {grid:,} cells"
        lean = run(many, window, _CAP, None)
        yield _more_items(where, run(few, table, _CAP, None), lean)
        pair = run(few, window, _ROOMY_CAP, None), run(few, table, _ROOMY_CAP, None)
        yield _faster(CLAIMS[1], f"{where}, 100 items", *pair, _ABOUT_37_PERCENT)
        yield _faster(CLAIMS[3], f"{where}, 2,000 items", run(many, ilp, _CAP, None), lean, 0)
        if grid == _CELLS:
            yield _exact(f"{where}, whole-cell sizes", lean, run(many, "core", _CAP, None))
    model = example("llama3-8b")
    yield _exact(
        f"{whose}, Llama-3 8B on the grid of torch.compile",
        run(model, window, _CAP, stock.cells_in_compile(model)),
        run(model, "core", _CAP, None),
    )


def _more_items(setting: str, table: Run, window: Run) -> Finding:
    runs = (table, window)
    evidence = "; ".join(
        f"{run.solver} at {len(run.problem):,} items "
        + (f"finished in {format_size(run.peak_bytes)}" if _done(run) else run.message)
        for run in runs
    )
    decided = all(run.outcome in (Outcome.DONE, Outcome.OUT_OF_MEMORY) for run in runs)
    holds = table.outcome is Outcome.OUT_OF_MEMORY and _done(window)
    return Finding(CLAIMS[0], setting, holds if decided else None, evidence, runs)


def _faster(claim: str, setting: str, quick: Run, slow: Run, margin: float) -> Finding:
    runs = (quick, slow)
    if not _done(*runs):
        return _undecided(claim, setting, runs)
    saving = 1 - quick.seconds / slow.seconds
    times = " against ".join(f"{run.solver} {format_seconds(run.seconds)}" for run in runs)
    change = f"{format_share(abs(saving))} {'less' if saving > 0 else 'more'} time"
    if saving < -2:
        change = f"{1 - saving:,.0f} times as long"
    return Finding(claim, setting, saving > margin, f"{times}: {change}", runs)


def _exact(setting: str, window: Run, reference: Run) -> Finding:
    runs = (window, reference)
    if not _done(*runs):
        return _undecided(CLAIMS[2], setting, runs)
    verdict = audit.verdict(window, *audit.best_runtime(runs))
    evidence = f"{window.solver}'s plan is {verdict}, checked against core"
    return Finding(CLAIMS[2], setting, verdict == "optimal", evidence, runs)


def _done(*runs: Run) -> bool:
    return all(run.outcome is Outcome.DONE for run in runs)


def _undecided(claim: str, setting: str, runs: tuple[Run, ...]) -> Finding:
    evidence = "; ".join(f"{run.solver} {run.message}" for run in runs if not _done(run))
    return Finding(claim, setting, None, evidence, runs)

"""The published claims for the sliding-window Hirschberg solver, put to measurement.

The solver is Jędrzej Maczan's, from PyTorch pull request 160914. Its experiment is repeated at
1/100 scale, and on the small grid that PyTorch uses inside torch.compile.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from threading import Event
from typing import NamedTuple

from knaplab.experiments.run import (
    NOT_INSTALLED,
    Judgement,
    Outcome,
    Run,
    Standing,
    judge,
    median_run,
)
from knaplab.experiments.supervisor import Supervisor
from knaplab.formats.examples import example, generate
from knaplab.problem import Problem
from knaplab.solvers.registry import has_torch
from knaplab.solvers.support import needs
from knaplab.solvers.support.child import Stopped
from knaplab.solvers.support.control import Control
from knaplab.units import format_seconds, format_share, format_size

# Each claim, and the rule by which it holds.
CLAIMS = {
    "The window solves 20 times the items under one RAM cap": (
        "The table runs out of memory at 100 items, and the window finishes 2,000. "
        "The cap is 640 MB for 3.8 million cells, and in proportion for fewer."
    ),
    "The window is about 37% faster than the table": "The window takes at least 30% less time.",
    "The window is exact": "The window's plan saves as much as the one that core proves best.",
    "SciPy's ILP is faster still": "The ILP takes less time than the window.",
}
TIMING_RULE = (
    "Timings are taken in turns, up to five times. One is decided by a first pair that clears its "
    "rule twofold, or by three or more that all clear it by 15%. A run that did not finish needs "
    "at least the time that it had taken. A claim for a solver that went over budget does not hold."
)
TIME_LIMIT = 30
_MORE_ITEMS, _FASTER, _EXACT, _ILP = CLAIMS
_CELLS, _CAP = 3_800_000, 640 * 10**6
_ROOMY_CAP = 2 * 10**9  # Lets the table finish, so that it can be timed.
_ABOUT_37_PERCENT, _MOST_PAIRS, _CLEAR = 0.3, 5, 1.15

Measure = Callable[[Problem, str, int, int | None], Run]


class Finding(NamedTuple):
    """One claim in one setting. ``holds`` is None where a run gave no plan, or was too close."""

    claim: str
    setting: str
    holds: bool | None
    evidence: str
    runs: tuple[Run, ...]


def finding_count(runs: Sequence[Run] = ()) -> int:
    """The findings of a whole check: on the machine that made ``runs``, or else on this one."""
    version = runs[0].origin.machine.get("torch") if runs else None
    return 8 * (1 + (has_torch() if version is None else version != NOT_INSTALLED))


def check_claims(cancel: Event | None = None, time_limit: float = TIME_LIMIT) -> Iterator[Finding]:
    """Yield findings as they are measured: for our solvers, then for PyTorch's if installed."""
    with Supervisor(cancel, experiment="claims") as supervisor:

        def run(problem: Problem, solver: str, cap: int, grid: int | None) -> Run:
            control = Control(time_limit, cap, grid)
            (measured,) = supervisor.with_proofs([supervisor.measure(problem, solver, control)])
            if supervisor.cancel.is_set():
                raise Stopped
            return measured

        yield from _all_findings(run, has_torch())


def findings_in(runs: Sequence[Run]) -> list[Finding]:
    """Judge a check's runs again, by the same rules, so that a file need not hold verdicts."""
    waiting = defaultdict[object, deque[Run]](deque)
    for run in runs:
        waiting[len(run.problem), run.problem.budget, run.solver, run.ram_cap, run.cells].append(
            run
        )

    def recalled(problem: Problem, solver: str, cap: int, grid: int | None) -> Run:
        if queue := waiting[len(problem), problem.budget, solver, cap, grid]:
            return queue.popleft()
        raise Stopped

    return list(_all_findings(recalled, with_torch=True))


def _all_findings(run: Measure, with_torch: bool) -> Iterator[Finding]:
    with suppress(Stopped):
        yield from _findings(run, "Ours", "dp", "hirschberg", "ilp")
        if with_torch:
            yield from _findings(run, "PyTorch's", "torch-dp", "torch-hirschberg", "torch-ilp")


def _findings(run: Measure, whose: str, table: str, window: str, ilp: str) -> Iterator[Finding]:
    for grid in (_CELLS, needs.TORCH_CELLS):
        few, many = (generate("uncorrelated", items, grid) for items in (100, 2000))
        where, cap = f"{whose}, {grid:,} cells", _CAP * grid // _CELLS
        lean = run(many, window, cap, grid)
        yield _more_items(f"{where}, cap {format_size(cap)}", run(few, table, cap, grid), lean)
        if grid == _CELLS:
            yield _exact(f"{where}, whole-cell sizes", lean, run(many, "core", _CAP, None))
        for claim, problem, pair, margin in (
            (_FASTER, few, (window, table), _ABOUT_37_PERCENT),
            (_ILP, many, (ilp, window), 0),
        ):
            quick, slow = (partial(run, problem, solver, _ROOMY_CAP, grid) for solver in pair)
            yield _faster(claim, f"{where}, {len(problem):,} items", quick, slow, margin)
    model = example("llama3-8b")
    yield _exact(
        f"{whose}, Llama-3 8B on the grid of torch.compile",
        run(model, window, _CAP, needs.cells_in_compile(model)),
        run(model, "core", _CAP, None),
    )


def _more_items(setting: str, table: Run, window: Run) -> Finding:
    runs = (table, window)
    evidence = "; ".join(
        f"{run.solver} at {len(run.problem):,} items "
        + (f"finished in {format_size(run.peak_bytes)}" if _solved(run) else _fault(run))
        for run in runs
    )
    decided = all(run.outcome in (Outcome.DONE, Outcome.OUT_OF_MEMORY) for run in runs)
    holds = table.outcome is Outcome.OUT_OF_MEMORY and _solved(window)
    decided |= window.within_budget is False
    return Finding(_MORE_ITEMS, setting, holds if decided else None, evidence, runs)


def _faster(
    claim: str, setting: str, quick: Callable[[], Run], slow: Callable[[], Run], margin: float
) -> Finding:
    runs: list[Run] = []
    holds = None
    while holds is None and len(runs) < 2 * _MOST_PAIRS:
        runs += [quick(), slow()]
        if not _solved(*runs):
            return _with_a_fault(claim, setting, tuple(runs), margin)
        pairs = zip(runs[::2], runs[1::2], strict=True)
        ratios = [ours.seconds / ((1 - margin) * theirs.seconds) for ours, theirs in pairs]
        clear = 2 if len(ratios) < 3 else _CLEAR
        if max(ratios) < 1 / clear or min(ratios) > clear:
            holds = ratios[0] < 1
    ours, theirs = median_run(runs[::2]), median_run(runs[1::2])
    saving = 1 - ours.seconds / theirs.seconds
    times = " against ".join(
        f"{run.solver} {format_seconds(run.seconds)}" for run in (ours, theirs)
    )
    change = f"{format_share(abs(saving))} {'less' if saving > 0 else 'more'} time"
    if saving < -2:
        change = f"{1 - saving:,.0f} times as long"
    repeats = f", the medians of {len(runs) // 2}" if len(runs) > 2 else ""
    close = ". Too close to call" if holds is None else ""
    return Finding(claim, setting, holds, f"{times}{repeats}: {change}{close}", tuple(runs))


def _with_a_fault(claim: str, setting: str, runs: tuple[Run, ...], margin: float) -> Finding:
    """Judge a timing by its last pair, in which a run did not finish or went over budget."""
    ours, theirs = runs[-2:]
    allowed, holds = (1 - margin) * theirs.seconds, None
    if ours.within_budget is False or (
        theirs.outcome is Outcome.DONE and ours.seconds > _CLEAR * allowed
    ):
        holds = False
    elif _solved(ours) and _CLEAR * ours.seconds < allowed:
        holds = True
    evidence = "; ".join(
        f"{run.solver} " + (f"took {format_seconds(run.seconds)}" if _solved(run) else _fault(run))
        for run in (ours, theirs)
    )
    return Finding(claim, setting, holds, evidence, runs)


def _exact(setting: str, window: Run, reference: Run) -> Finding:
    runs = (window, reference)
    if any(run.outcome is not Outcome.DONE for run in runs):
        faults = "; ".join(f"{run.solver} {_fault(run)}" for run in runs if not _solved(run))
        return Finding(_EXACT, setting, None, faults, runs)
    verdict = judge(runs)[0]
    evidence = f"{window.solver}'s plan is {verdict}, checked against core"
    return Finding(_EXACT, setting, verdict.standing is Standing.OPTIMAL, evidence, runs)


def _solved(*runs: Run) -> bool:
    return not any(each.fault for each in judge(runs))


def _fault(run: Run) -> str:
    judgement = Judgement(run, None)
    if judgement.is_finished:
        return f"finished in {format_seconds(run.seconds)}, but went {judgement.fault}"
    return run.message.partition("\n")[0]

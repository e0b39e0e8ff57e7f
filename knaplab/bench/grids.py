"""The grid solvers beside PyTorch's, each measured in a worker process on one thread."""

from knaplab.bench.report import Report, counting, times
from knaplab.errors import INSTALL_TORCH
from knaplab.instances import generate
from knaplab.judgement import Judgement
from knaplab.problem import Problem
from knaplab.profiling.supervisor import Supervisor
from knaplab.run import Best, Outcome, Run, median_run
from knaplab.solvers import SOLVERS, solve
from knaplab.solvers.functions.naming import available_solvers, has_torch
from knaplab.solvers.support.control import Control
from knaplab.units import format_seconds, format_size

_SMALL, _LARGE, _CAP = 5000, 3_800_000, 640 * 10**6


def _median_run(supervisor: Supervisor, problem: Problem, solver: str, control: Control) -> Run:
    runs = [supervisor.measure(problem, solver, control)]
    while len(runs) < 5 and sum(run.seconds for run in runs) < 2:
        runs.append(supervisor.measure(problem, solver, control))
    return median_run(runs)


def _describe(report: Report, run: Run) -> str:
    best = solve(run.problem).runtime_saved
    verdict = str(Judgement(run, Best(best, True)))
    if run.outcome is not Outcome.DONE:
        verdict = run.outcome.words
    elif run.solver in SOLVERS and run.solver != "greedy":
        report.check(verdict == "optimal", f"{run.solver} on {run.problem}")
    return f"{format_seconds(run.seconds)}, {format_size(run.peak_bytes)}, {verdict}"


def grid(report: Report) -> None:
    solvers = available_solvers()
    runs = {}
    with Supervisor() as supervisor:
        for solver, cells in counting(((s, c) for s in solvers for c in (_SMALL, _LARGE)), "grid"):
            problem = generate("uncorrelated", 2000, cells)
            control = Control(ram_cap=_CAP, cells=cells)
            runs[solver, cells] = _median_run(supervisor, problem, solver, control)
        threaded = _median_run(supervisor, problem, "hirschberg", Control(threads=2))
    rows = [[s, *(_describe(report, runs[s, c]) for c in (_SMALL, _LARGE))] for s in solvers]
    rows.insert(2, ["hirschberg, 2 threads", "", _describe(report, threaded)])
    head = ("Solver", f"{_SMALL:,} cells", f"{_LARGE:,} cells")
    report.table("2,000 uncorrelated items under a 640 MB cap: time, peak RAM, plan", head, rows)

    per_cell = runs["hirschberg", _LARGE].peak_bytes / _LARGE
    report.target("hirschberg in at most 17 bytes a cell", f"{per_cell:.1f}", per_cell <= 17)
    if not has_torch():
        report.skip("the ratios to PyTorch", INSTALL_TORCH)
        return
    for solver, cells, wanted in (
        ("hirschberg", _SMALL, 120),
        ("hirschberg", _LARGE, 5),
        ("dp", _SMALL, 3),
    ):
        ratio = runs[f"torch-{solver}", cells].seconds / runs[solver, cells].seconds
        target = f"{solver} at {cells:,} cells, {wanted}× faster than PyTorch's"
        report.target(target, times(ratio), ratio >= wanted)
    ratio = runs["torch-hirschberg", _LARGE].peak_bytes / runs["hirschberg", _LARGE].peak_bytes
    report.target("hirschberg in less memory than PyTorch's", f"{times(ratio)} less", ratio > 1)


def published(report: Report) -> None:
    """The experiment reported for PyTorch's Hirschberg solver, at its full size."""
    problem = generate("uncorrelated", 2000, 380_000_000)
    with Supervisor() as supervisor:
        rows = [
            [solver, _describe(report, supervisor.measure(problem, solver, Control()))]
            for solver in counting(("hirschberg", "ilp", "core"), "published")
        ]
    report.table("2,000 items at 380,000,000 cells", ("Solver", "Time, peak RAM, plan"), rows)

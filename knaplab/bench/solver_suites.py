"""The suites that time our knapsack solvers, on bundled and generated problems."""

import json
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from statistics import median

import numpy as np

from knaplab.bench import Report, counting, timed, times
from knaplab.errors import INSTALL_TORCH
from knaplab.experiments.display import suite_views
from knaplab.experiments.racing import race
from knaplab.experiments.results import Results
from knaplab.experiments.run import Best, Judgement, Outcome, Run, median_run
from knaplab.experiments.supervisor import Supervisor, measure
from knaplab.formats.examples import example, example_names, generate, suite
from knaplab.problem import Problem, Status
from knaplab.solvers.registry import SOLVERS, TORCH_SOLVERS, available_solvers, has_torch
from knaplab.solvers.support.control import Control
from knaplab.solving import frontier, solve
from knaplab.units import format_seconds, format_size

_SMALL, _LARGE, _CAP = 5000, 3_800_000, 640 * 10**6  # The grid suite's cells, and its RAM cap.
_RATIO_CAP, _RATIO_SECONDS = 500 * 10**6, 5
_BYTES_PER_SECOND = 2e9
_FIRST_CALL = """
import json, sys, time
clock = [time.perf_counter()]
import knaplab
if sys.argv[2] == "3":
    problem = knaplab.Problem(memory=[4, 2, 3], runtime=[10, 7, 8], budget=5)
else:
    problem = knaplab.generate("uncorrelated", int(sys.argv[2]), 5000)
for _ in range(2):
    clock.append(time.perf_counter())
    knaplab.solve(problem, sys.argv[1])
clock.append(time.perf_counter())
print(json.dumps([after - before for before, after in zip(clock, clock[1:])]))
"""


def saved_by_core(problem: Problem) -> tuple[int, ...]:
    """What is timed: the whole call, up to the list of saved items."""
    return solve(problem).saved


def models(report: Report) -> None:
    if not has_torch():
        report.skip("the real models", INSTALL_TORCH)
        return
    results = race(suite(), ["core", "torch-dp"])
    _check_ours(report, results)
    frontier(example("gpt2"))  # Loading the kernels belongs to the suite "startup".
    rows, ratios, curves = [], {}, []
    for name in example_names():
        own = Results(run for run in results if run.problem.title == example(name).title)
        ours, theirs = own.summary()["median_seconds"]
        curve_seconds, curve = timed(partial(frontier, example(name)), 0.3)
        ratios[name] = theirs / ours
        curves.append(10 * theirs / curve_seconds)
        whole = f"{format_seconds(curve_seconds)}, {len(curve):,} points"
        medians = map(format_seconds, (ours, theirs))
        rows.append([name, len(example(name)), *medians, times(ratios[name]), whole])
    head = ("Model", "Items", "core", "PyTorch's dp", "Faster by", "frontier")
    report.table("Real models: the median over the budgets of knaplab.suite", head, rows)
    overall, llama, whisper = median(ratios.values()), ratios["llama3-8b"], ratios["whisper-small"]
    report.target("Median 100× faster than PyTorch's dp", times(overall), overall >= 100)
    report.target("Whisper 20× faster", times(whisper), whisper >= 20)
    report.target("Llama-3 8B 20× faster", times(llama), llama >= 20)
    figure = f"at least {times(min(curves))}"
    report.target("Each frontier faster than ten calls of PyTorch's dp", figure, min(curves) > 1)


def audit(report: Report) -> None:
    solvers = [name for name in available_solvers() if name != "dp"]  # It plans as hirschberg.
    results = race(suite(), solvers, time_limit=5)
    _check_ours(report, results)
    title = f"{len(example_names())} models at the {len(suite())} budgets that reach the knapsack"
    report.table(title, *suite_views.table(results))


def _check_ours(report: Report, results: Results) -> None:
    for solver, summary in suite_views.summaries(results).items():
        report.check(solver in TORCH_SOLVERS or not summary.over_budget, f"{solver} is over budget")
        report.check(solver != "core" or not (summary.short or summary.failed), "core falls short")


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


def scale(report: Report) -> None:
    rows, figures = [], []
    for items in counting((100_000, 1_000_000), "scale"):
        problem = generate("uncorrelated", items, 25_000 * items)
        run = measure(problem)
        report.check(bool(run.solution and run.solution.status is Status.OPTIMAL), f"{problem}")
        saved_by_core(problem)
        seconds = timed(partial(saved_by_core, problem), 1)[0]
        sort = timed(partial(np.argsort, problem.runtime / problem.memory), 1)[0]
        figures.append((seconds, run.peak_bytes))
        rows.append(
            [f"{items:,}", *map(format_seconds, (seconds, sort)), format_size(run.peak_bytes)]
        )
    report.table("Uncorrelated items", ("Items", "core", "numpy.argsort", "core's peak RAM"), rows)
    report.target(
        "A million items within 6× one argsort", times(seconds / sort), seconds <= 6 * sort
    )
    growth = [large / small for small, large in zip(*figures, strict=True)]
    figure = " and ".join(map(times, growth))
    report.target("Ten times the items, at most 15× the time and memory", figure, max(growth) <= 15)


def startup(report: Report) -> None:
    rows, first = [], {}
    for solver in counting(("core", "hirschberg"), "startup"):
        with tempfile.TemporaryDirectory() as cache:
            small, cold, cached = (_first_calls(solver, items, cache) for items in (3, 100, 100))
        first[solver] = small[1] / cold[1]
        rows.append([solver, *map(format_seconds, (cached[0], small[1], cold[1], *cached[1:]))])
    head = (
        "Solver",
        "import knaplab",
        "3 items, never compiled",
        "100 items, compiling",
        "First call in a later process",
        "Next call",
    )
    report.table("First-call cost: compiling once, then loading numba and the cache", head, rows)
    worst = max(first.values())
    report.target("Three items within a fifth of the time to compile", times(worst), worst <= 0.2)


def _first_calls(solver: str, items: int, cache: str) -> list[float]:
    """The seconds of a new process's import, first call and second call."""
    command = [sys.executable, "-c", _FIRST_CALL, solver, str(items)]
    printed = subprocess.check_output(command, env=os.environ | {"NUMBA_CACHE_DIR": cache})
    return list(json.loads(printed))


def ratios(report: Report) -> None:
    with Supervisor() as supervisor:
        _proofs(report, supervisor)
        _gaps(report, supervisor)
        problem = generate("transformer-like", 5000, 10**8)
        run = supervisor.measure(problem, "core", Control())
    report.check(_is_proved(run), f"core on {problem}")
    target = "transformer-like, 5,000 items, a budget of 1e8, in 50 MB"
    report.target(target, format_size(run.peak_bytes), run.peak_bytes <= 50e6)


def _proofs(report: Report, supervisor: Supervisor) -> None:
    doubling = [2**power for power in range(40)]
    problems = [
        Problem(doubling, doubling, sum(doubling) // 3, title="1, 2, 4, ... 2^39"),
        *(generate("odd-one-out", 1000, 2_500_000, seed) for seed in range(2)),
        *(generate("powers-of-two", 100, 10**8, seed) for seed in range(2)),
        generate("bandwidth-bound", 200, 10**9),
    ]
    rows, worst = [], 0.0
    for problem in counting(problems, "proofs"):
        ours, *rivals = runs = [
            supervisor.measure(problem, solver, Control(_RATIO_SECONDS, _RATIO_CAP))
            for solver in ("core", "ilp", "hirschberg")
        ]
        best = max(run.runtime_saved or 0 for run in runs)
        report.check(bool(ours.solution and ours.solution.bound >= best), f"core on {problem}")
        quickest = min((run.seconds for run in rivals if _is_proved(run)), default=_RATIO_SECONDS)
        worst = max(worst, ours.seconds / quickest if _is_proved(ours) else math.inf)
        rows.append([f"{problem.title} ({len(problem):,} items)", *map(_proof_cell, runs)])
    head = ("Problem", "core", "ilp", "hirschberg")
    report.table(f"One ratio, in {_RATIO_SECONDS} s and {format_size(_RATIO_CAP)}", head, rows)
    report.target("Proved within 3× the best of ilp and hirschberg", times(worst), worst <= 3)


def _gaps(report: Report, supervisor: Supervisor) -> None:
    random, rows, behind = np.random.default_rng(0), [], 0
    for name in counting(example_names(), "gaps"):
        memory = example(name).memory + random.integers(0, 64, len(example(name)))
        problem = Problem(memory, memory / _BYTES_PER_SECOND, "30%")
        runs = [
            supervisor.measure(problem, solver, Control(1, _RATIO_CAP))
            for solver in ("core", "ilp")
        ]
        ours, theirs = (run.solution.gap if run.solution else math.inf for run in runs)
        behind += ours > theirs
        rows.append([name, f"{ours:.1e}", format_size(runs[0].peak_bytes), f"{theirs:.1e}"])
    title = "The models, a few bytes added to each size and priced by bandwidth, in 1 s"
    report.table(title, ("Model", "core's gap", "core's peak RAM", "ilp's gap"), rows)
    report.target("A gap no larger than ilp's", f"{len(rows) - behind} of {len(rows)}", not behind)


def _is_proved(run: Run) -> bool:
    return run.solution is not None and run.solution.status is Status.OPTIMAL


def _proof_cell(run: Run) -> str:
    result = "proved" if _is_proved(run) else "unproved" if run.solution else run.outcome.words
    return f"{format_seconds(run.seconds)}, {format_size(run.peak_bytes)}, {result}"

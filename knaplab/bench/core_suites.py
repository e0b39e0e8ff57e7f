"""Published benchmark files, in the folder that KNAPLAB_BENCHMARKS names.

Its optima.csv has the columns file, instance, optimum and combo_ms.

`core` on very many items, and what the first call in a process costs.

Problems in which many items share one ratio, so that bounds prune nothing.
"""

import csv
import json
import math
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from knaplab.bench import Report, counting, timed, times
from knaplab.bench.peers import LIMIT_SECONDS, Peers
from knaplab.bench.solver_suites import saved_by_core
from knaplab.experiments.run import Run
from knaplab.experiments.supervisor import Supervisor, measure
from knaplab.formats import read
from knaplab.formats.examples import example, example_names, generate
from knaplab.problem import Problem, Status
from knaplab.solvers.support import integers
from knaplab.solvers.support.control import Control
from knaplab.solving import solve
from knaplab.units import format_seconds, format_share, format_size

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


_CAP, _SECONDS = 500 * 10**6, 5
_BYTES_PER_SECOND = 2e9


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
            supervisor.measure(problem, solver, Control(_SECONDS, _CAP))
            for solver in ("core", "ilp", "hirschberg")
        ]
        best = max(run.runtime_saved or 0 for run in runs)
        report.check(bool(ours.solution and ours.solution.bound >= best), f"core on {problem}")
        quickest = min((run.seconds for run in rivals if _is_proved(run)), default=_SECONDS)
        worst = max(worst, ours.seconds / quickest if _is_proved(ours) else math.inf)
        rows.append([f"{problem.title} ({len(problem):,} items)", *map(_describe, runs)])
    head = ("Problem", "core", "ilp", "hirschberg")
    report.table(f"One ratio, in {_SECONDS} s and {format_size(_CAP)}", head, rows)
    report.target("Proved within 3× the best of ilp and hirschberg", times(worst), worst <= 3)


def _gaps(report: Report, supervisor: Supervisor) -> None:
    random, rows, behind = np.random.default_rng(0), [], 0
    for name in counting(example_names(), "gaps"):
        memory = example(name).memory + random.integers(0, 64, len(example(name)))
        problem = Problem(memory, memory / _BYTES_PER_SECOND, "30%")
        runs = [supervisor.measure(problem, solver, Control(1, _CAP)) for solver in ("core", "ilp")]
        ours, theirs = (run.solution.gap if run.solution else math.inf for run in runs)
        behind += ours > theirs
        rows.append([name, f"{ours:.1e}", format_size(runs[0].peak_bytes), f"{theirs:.1e}"])
    title = "The models, a few bytes added to each size and priced by bandwidth, in 1 s"
    report.table(title, ("Model", "core's gap", "core's peak RAM", "ilp's gap"), rows)
    report.target("A gap no larger than ilp's", f"{len(rows) - behind} of {len(rows)}", not behind)


def _is_proved(run: Run) -> bool:
    return run.solution is not None and run.solution.status is Status.OPTIMAL


def _describe(run: Run) -> str:
    result = "proved" if _is_proved(run) else "unproved" if run.solution else run.outcome.words
    return f"{format_seconds(run.seconds)}, {format_size(run.peak_bytes)}, {result}"


_HARD_SECONDS, _HARD_CAP = 10, 10**9
_HALF_DIGIT = 5e-5  # One optimum is published to four decimals.

Case = tuple[dict[str, str], Problem]


def _cases(report: Report, *folders: str) -> list[Case]:
    root = os.environ.get("KNAPLAB_BENCHMARKS")
    if not root:
        report.skip(" and ".join(folders), "set KNAPLAB_BENCHMARKS to the folder of public files")
        return []
    with Path(root, "optima.csv").open(newline="") as listing:
        rows = [row for row in csv.DictReader(listing) if row["file"].startswith(folders)]
    return [(row, read(Path(root, row["file"]), instance=row["instance"] or None)) for row in rows]


def _is_exact(row: dict[str, str], problem: Problem) -> bool:
    solution = solve(problem)
    right = abs(solution.runtime_saved - float(row["optimum"])) < _HALF_DIGIT
    return right and solution.status is Status.OPTIMAL


def public(report: Report) -> None:
    cases = _cases(report, "kplib", "instances_01_KP")
    if not cases:
        return
    peers, rows, ratios = Peers(), [], []
    ahead = dict.fromkeys(peers.names, 0)
    for row, problem in counting(cases, "public"):
        report.check(_is_exact(row, problem), row["file"])
        seconds, best = timed(partial(saved_by_core, problem))[0], solve(problem).runtime_saved
        cells = [row["file"].split("/", 1)[1], format_seconds(seconds), ""]
        if row["combo_ms"]:
            ratios.append(1000 * seconds / float(row["combo_ms"]))
            cells[2] = times(ratios[-1])
        for name in peers.names:
            taken, plan = peers.attempt(name, problem)
            ahead[name] += seconds < taken
            if math.isinf(taken) or plan is None:
                cells.append(f"over {LIMIT_SECONDS:g} s")
                continue
            right = integers.fits(problem, plan) and integers.totals(problem, plan)[1] == best
            cells.append(format_seconds(taken) + ", wrong" * (not right))
        rows.append(cells)
    report.table("kplib and instances_01_KP", ("File", "core", "Against COMBO", *peers.names), rows)
    mean = geometric_mean(ratios)
    report.target("Geometric mean within 2× COMBO's listed time", times(mean), mean <= 2)
    report.target("None over 10×", times(max(ratios)), max(ratios) <= 10)
    for name, wins in ahead.items():
        report.target(f"Ahead of {name} on each", f"{wins} of {len(cases)}", wins == len(cases))
    many = _cases(report, "pisinger_csv")
    exact = sum(_is_exact(*case) for case in many)
    report.check(exact == len(many), "pisinger_csv")
    report.target("pisinger_csv all exact", f"{exact} of {len(many)}", exact == len(many))


def hard(report: Report) -> None:
    rows, missed, proved = [], 0, 0
    with Supervisor() as supervisor:
        for row, problem in counting(_cases(report, "jooken"), "hard"):
            run = supervisor.measure(problem, "core", Control(_HARD_SECONDS, _HARD_CAP))
            plan, optimum = run.solution, int(row["optimum"])
            report.check(bool(plan and plan.runtime_saved <= optimum <= plan.bound), row["file"])
            is_proved = bool(plan and plan.status is Status.OPTIMAL)
            proved += is_proved
            missed += not is_proved and not row["combo_ms"].startswith(">")
            result = "proved" if is_proved else f"gap {format_share(plan.gap) if plan else '?'}"
            measured = format_seconds(run.seconds), format_size(run.peak_bytes)
            rows.append([row["file"].split("/")[1], *measured, result, row["combo_ms"]])
    if rows:
        head = ("Instance", "Time", "Peak RAM", "Result", "COMBO's listed ms")
        report.table("Jooken's instances, in 10 s and 1 GB", head, rows)
        report.target("All that COMBO proves", f"{proved} of {len(rows)} proved", not missed)

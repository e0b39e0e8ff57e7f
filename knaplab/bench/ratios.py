"""Problems in which many items share one ratio, so that bounds prune nothing."""

import math

import numpy as np

from knaplab.bench.report import Report, counting, times
from knaplab.instances import example, example_names, generate
from knaplab.problem import Problem, Status
from knaplab.profiling.supervisor import Supervisor
from knaplab.run import Run
from knaplab.solvers.support.control import Control
from knaplab.units import format_seconds, format_size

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

"""`core` on very many items, and what the first call in a process costs."""

import json
import os
import subprocess
import sys
import tempfile
from functools import partial

import numpy as np

from knaplab.bench.models import saved_by_core
from knaplab.bench.report import Report, counting, timed, times
from knaplab.instances import generate
from knaplab.problem import Status
from knaplab.profiling.supervisor import measure
from knaplab.units import format_seconds, format_size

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

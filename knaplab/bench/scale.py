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
problem = knaplab.generate("uncorrelated", 100, 5000)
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
    rows = []
    for solver in counting(("core", "hirschberg"), "startup"):
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", _FIRST_CALL, solver]
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            cold, cached = (
                json.loads(subprocess.check_output(command, env=environment)) for _ in range(2)
            )
        rows.append([solver, *map(format_seconds, (cached[0], cold[1], cached[1], cached[2]))])
    head = ("Solver", "import knaplab", "First call ever", "First call in a process", "Next call")
    report.table("First-call cost: compiling once, then loading numba and the cache", head, rows)

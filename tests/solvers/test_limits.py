import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

from knaplab import InvalidProblem, OutOfMemory, Problem, example, generate, solve
from knaplab.solvers.registry import SOLVERS, TABLE
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control, container_room
from tests.support import hard_problem, plan_totals, traced_peak


def test_a_table_that_cannot_fit_is_refused_before_it_is_allocated():
    problem = generate("uncorrelated", 100, 3_800_000)
    solve(Problem([1], [1], 1), "dp")

    def refused():
        with pytest.raises(OutOfMemory, match=r"1\.54 GB.*640 MB.*cells=1584157.*hirschberg"):
            solve(problem, "dp", ram_cap="640 MB")

    assert traced_peak(refused) < 10**6


def test_the_suggested_grid_fits():
    problem = generate("uncorrelated", 100, 3_800_000)
    with pytest.raises(OutOfMemory) as refusal:
        solve(problem, "dp", ram_cap="5 MB")
    cells = int(str(refusal.value).split("cells=")[1].split()[0])
    assert solve(problem, "dp", ram_cap="5 MB", cells=cells).status == "feasible"


@pytest.mark.parametrize("solver", ["dp", "hirschberg"])
def test_the_machine_is_a_limit_too(solver):
    with pytest.raises(OutOfMemory, match="this machine has room for"):
        solve(generate("uncorrelated", 100, 10**15), solver)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_cap_too_small_for_anything(solver):
    with pytest.raises(OutOfMemory, match=f"{solver} needs .* RAM cap is 1 B"):
        solve(generate("uncorrelated"), solver, ram_cap=1)


@pytest.mark.parametrize(("solver", "items"), [("dp", 20), ("hirschberg", 20), ("hirschberg", 900)])
def test_the_forecast_is_what_is_allocated(solver, items):
    problem = generate("uncorrelated", items, 500_000)
    solve(Problem([1], [1], 1), solver)
    forecast = TABLE[solver].bytes_for(needs.shape(problem))
    assert traced_peak(lambda: solve(problem, solver)) == pytest.approx(forecast, rel=0.05)


@pytest.mark.parametrize(
    ("line", "folder", "limit", "used", "idle"),
    [
        ("0::/jobs/one", "jobs", "max", "current", "inactive_file"),
        ("4:cpu,memory:/a", "memory", "limit_in_bytes", "usage_in_bytes", "total_inactive_file"),
    ],
)
def test_a_container_limit_counts(tmp_path, line, folder, limit, used, idle):
    (tmp_path / "cgroup").write_text(f"3:pids:/\n{line}\n")
    (tmp_path / folder).mkdir()
    for name, text in ((limit, "1000\n"), (used, "700\n"), ("stat", f"anon 5\n{idle} 200\n")):
        (tmp_path / folder / f"memory.{name}").write_text(text)
    assert container_room(tmp_path, tmp_path / "cgroup") == 500


@pytest.mark.parametrize("solver", ["dp", "hirschberg", "ilp"])
def test_no_time_still_gives_a_plan_and_a_true_bound(solver):
    problem = generate("strongly-correlated", 200, 100_000)
    solution = solve(problem, solver, time_limit=0)
    assert solution.status == "feasible"
    assert 0 < plan_totals(solution) <= solve(problem).runtime_saved <= solution.bound


@pytest.mark.parametrize("limit", [{"time_limit": 0.05}, {"ram_cap": "20 MB"}])
def test_core_stops_with_its_best_plan(limit):
    solution = solve(hard_problem(), **limit)
    assert solution.status == "feasible"
    assert plan_totals(solution) < solution.bound
    assert solution.gap < 1e-3


def test_core_stays_under_its_cap_and_its_early_bound_is_true():
    problem = hard_problem(24)
    best = solve(problem).runtime_saved
    for cap in (150_000, 400_000, 1_000_000):
        assert traced_peak(lambda cap=cap: solve(problem, ram_cap=cap)) <= cap
        early = solve(problem, ram_cap=cap)
        assert early.runtime_saved <= best <= early.bound


def test_ilp_does_not_repeat_a_false_proof_from_highs():
    memory = [
        1000001,
        500003,
        500006,
        500007,
        1000002,
        1000008,
        2,
        500005,
        500001,
        500008,
        500001,
        2,
        2,
    ]
    runtime = [10000013, 5000033, 5000061, 1, 10000023, 1, 23, 1, 5000013, 5000083, 5000012, 1, 21]
    assert solve(Problem(memory, runtime, 2500014), "ilp").bound >= 25000154


def test_ilp_claims_no_proof_where_tolerances_hide_small_runtimes():
    problem = example("resnet50")
    solution, best = solve(problem, "ilp", time_limit=20), solve(problem).runtime_saved
    assert best * (1 - 1e-6) <= solution.runtime_saved <= best <= solution.bound


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"solver": "fast"}, "solver is 'fast'.*hirschberg"),
        ({"time_limit": float("nan")}, "time_limit"),
        ({"time_limit": "soon"}, "time_limit"),
        ({"ram_cap": "lots"}, "ram_cap"),
        ({"cells": 0}, "cells"),
        ({"threads": 1.5}, "threads"),
    ],
)
def test_wrong_options_are_named(options, cause):
    with pytest.raises(InvalidProblem, match=cause):
        solve(Problem([1], [1], 1), **options)


INTERRUPTED = """
import knaplab, signal, sys
from knaplab.solvers.registry import TABLE
from tests.support import hard_problem
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".
solver = sys.argv[1]
problem = knaplab.generate("uncorrelated", 50_000, 10**7)
if solver in ("core", "ilp"):
    problem = hard_problem()
options = {"cells": 20_000} if solver == "dp" else {"threads": 2}
try:
    knaplab.solve(problem, solver, progress=lambda _: print("solving", flush=True), **options)
except KeyboardInterrupt:
    sys.exit(7)
"""


@pytest.mark.parametrize("solver", ["dp", "hirschberg", "ilp", "core"])
def test_ctrl_c_interrupts(solver):
    command = [sys.executable, "-c", INTERRUPTED, solver]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for _ in range(3):
            assert process.stdout.readline() == b"solving\n"
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=30)
        assert process.returncode == 7


def test_every_process_makes_the_same_plan():
    code = "import knaplab as k; print(k.solve(k.generate('subset-sum', 500, 10**6)).saved)"
    there = subprocess.check_output(
        [sys.executable, "-c", code], env=os.environ | {"PYTHONHASHSEED": "5"}, text=True
    )
    assert there.strip() == str(solve(generate("subset-sum", 500, 10**6)).saved)


def test_kernels_run_where_no_cache_can_be_written(monkeypatch):
    from numba.core import caching

    from knaplab.solvers.support.kernels import kernel

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", _refuse)
    assert kernel(lambda number: number + 1)(1) == 2


def _refuse(self):
    raise PermissionError


def test_the_update_in_place_is_vectorised():
    import numba

    from knaplab.solvers import hirschberg

    slide, one = numba.njit(hirschberg.slide.py_func), np.ones(1, dtype=np.int64)
    slide(np.zeros(2, dtype=np.int32), one, one, 1, np.zeros(3, dtype=np.int64), 1)
    assert re.search(r"smax\.v\d+i32", slide.inspect_llvm(slide.signatures[0]))


def test_core_can_stop_at_every_pause_even_inside_a_step(monkeypatch):
    """Its lists pass a burst's length here, so some pauses fall in the middle of a merge."""
    problem, pauses = hard_problem(25), []
    best = solve(problem, progress=pauses.append)
    assert plan_totals(best) == best.bound
    monkeypatch.setattr(Control, "may_continue", lambda *_: next(allowed, False))
    for count in (len(pauses) - 1, len(pauses) - 2, len(pauses) - 3):
        allowed = iter([True] * count)
        early = solve(problem)
        assert plan_totals(early) <= best.runtime_saved <= early.bound

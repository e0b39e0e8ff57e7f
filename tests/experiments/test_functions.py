"""Functions as solvers, in real worker processes."""

import ctypes
import functools
import importlib
import itertools
import os
import subprocess
import sys
import threading
import time

import numba
import numpy as np
import psutil
import pytest

from knaplab import (
    InvalidPlan,
    InvalidProblem,
    OutOfMemory,
    Problem,
    generate,
    measure,
    race,
    solve,
)
from knaplab.experiments.supervisor import Supervisor
from knaplab.solvers.support.child import resident_bytes
from knaplab.solvers.support.control import Control
from tests.support import descendants, is_gone, wait_until

TINY = Problem([4, 2, 3, 9], [10, 7, 8, 1], 5, ["qkv", "up", "norm", "out"])


@functools.cache
def best(items, room):
    if not items:
        return 0, ()
    (number, size, cost), rest = items[0], items[1:]
    saved, plan = best(rest, room - size) if size <= room else (-cost - 1, ())
    return max(best(rest, room), (saved + cost, (number, *plan)))


def recursive(problem):
    return best(
        tuple(zip(range(99), problem.memory, problem.runtime, strict=False)), problem.budget
    )[1]


@numba.njit
def first_fit(memory, runtime, max_memory):
    saved = [item for item in range(len(memory)) if memory[item] <= max_memory][:1]
    return 0.0, saved, [item for item in range(len(memory)) if item not in saved]


class Chooser:
    def __call__(self, problem):
        return [problem.names.index("up")]


def test_every_kind_of_function_works_in_a_process_of_its_own():
    def choosing(items):
        return lambda problem: print(os.getpid()) or items

    solvers = [recursive, choosing([2]), choosing([1, 2]), first_fit, Chooser()]
    results = race(TINY, solvers, ram_cap="20 MB", time_limit=0.5)
    assert [(run.outcome, run.solution.saved, run.status) for run in results] == [
        ("done", (1, 2), "optimal"),
        ("done", (2,), "feasible"),
        ("done", (1, 2), "optimal"),
        ("done", (0,), "feasible"),
        ("done", (1,), "feasible"),
    ]
    assert len({results[1].printed, results[2].printed, str(os.getpid())}) == 3
    assert results[1].message == f"printed '{results[1].printed}'"
    assert not descendants(os.getpid(), "knaplab.experiments.worker")


def test_its_memory_is_watched_and_capped_but_its_imports_are_not():
    def climbing(problem):
        import scipy.optimize  # noqa: F401

        rows = []
        for _ in range(len(problem)):
            rows.append(np.ones(10**6, np.uint8))
            time.sleep(0.002)
        return []

    seen = []
    run = measure(generate("uncorrelated", 30), climbing, ram_cap="40 MB", on_sample=seen.append)
    assert (run.outcome, run.peak_bytes) == ("done", pytest.approx(30e6, rel=0.1))
    assert any(5e6 < sample.bytes < 25e6 for sample in seen)
    run = measure(generate("uncorrelated", 60), climbing, ram_cap="40 MB")
    assert run.outcome == "out_of_memory"
    assert "rows.append(np.ones" in run.message


def test_a_warm_up_that_holds_the_gil_is_held_to_the_cap_too():
    sizes = [0]

    def note():
        workers = descendants(os.getpid(), "knaplab.experiments.worker")
        sizes.extend(resident_bytes(worker.pid) for worker in workers)

    with Supervisor(on_poll=note) as supervisor:
        run = supervisor.measure(
            TINY, lambda p: list(itertools.count()), Control(ram_cap=50 * 10**6)
        )
    assert (run.outcome, max(sizes) < 10**9) == ("out_of_memory", True)


def divides(problem):
    print("about to divide")
    return [1 // (len(problem) - 4)]


def loops(problem):
    while len(problem) == 4:
        print("still here")


def always_sleeps(problem):
    time.sleep(600)


@numba.njit
def spin(count):
    while count > 0:
        count |= 1


def holds_the_gil(problem):
    spin(len(problem) - 3)


def segfaults(problem):
    ctypes.string_at(0)


def exits(problem):
    sys.exit("giving up")


def test_each_fault_is_named_with_the_users_own_traceback_and_the_race_goes_on():
    faults = {
        divides: ("crashed", "raised ZeroDivisionError", "return [1 // (len(problem) - 4)]"),
        loops: ("timed_out", "needs more than its time limit", "in loops"),
        always_sleeps: ("timed_out", "needs more than its time limit", "time.sleep(600)"),
        holds_the_gil: ("timed_out", "needs more than its time limit", "spin(len(problem) - 3)"),
        segfaults: ("crashed", "crashed: its worker process was killed", "ctypes.string_at(0)"),
        exits: ("crashed", "raised SystemExit: giving up", "in exits"),
    }
    *failed, nonsense, over, ours = race(
        TINY, [*faults, lambda p: "all", lambda p: [0, 1], "core"], time_limit=0.5
    )
    for run, (outcome, cause, line) in zip(failed, faults.values(), strict=True):
        assert (run.outcome, run.message[: len(cause)], run.within_budget) == (outcome, cause, None)
        assert 'File "test_functions.py"' in run.message
        assert line in run.message
        assert "worker.py" not in run.message
    assert failed[0].printed == "about to divide"
    assert "lines left out" in failed[1].printed
    assert len(failed[1].printed) < 1000
    assert (nonsense.outcome, nonsense.message[:14]) == ("crashed", "returned 'all'")
    assert (over.outcome, over.solution, over.within_budget) == ("done", None, False)
    assert (over.memory, over.message[:16]) == (6, "went over budget")
    assert ours.status == "optimal"


def test_solve_holds_a_function_to_its_limits():
    assert solve(TINY, recursive, time_limit=60) == solve(TINY, recursive)
    with pytest.raises(TimeoutError, match="loops needs more than"):
        solve(TINY, loops, time_limit=0.1)
    with pytest.raises(OutOfMemory, match="RAM cap of 10 MB"):
        solve(TINY, lambda problem: np.ones(10**8), ram_cap="10 MB")
    with pytest.raises(InvalidPlan, match="over budget"):
        solve(TINY, lambda problem: [0, 1], time_limit=60)


def test_the_function_that_is_given_is_the_one_that_runs(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "its_helper.py").write_text("def twice(n): return 2 * n")
    source = "import its_helper\ndef mine(problem): return [its_helper.twice({})]"
    (tmp_path / "edited.py").write_text(source.format(0))
    module = importlib.import_module("edited")
    old = module.mine
    (tmp_path / "edited.py").write_text(source.format(1))
    results = race(TINY, [old, importlib.reload(module).mine])
    assert [run.solution.saved for run in results] == [(0,), (2,)]


def test_what_cannot_be_pickled_is_imported_or_named(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    source = "import ctypes\nC = ctypes.pointer(ctypes.c_int(2))\ndef mine(problem): return [C[0]]"
    (tmp_path / "wraps_c.py").write_text(source)
    assert measure(TINY, importlib.import_module("wraps_c").mine).solution.saved == (2,)
    lock = threading.Lock()
    with pytest.raises(InvalidProblem, match=r"lambda cannot be sent to a worker.*lock"):
        race(TINY, ["core", lambda problem: lock and []])


def test_what_a_hung_function_started_is_ended_with_it():
    def starts(problem):
        if len(problem) == 4:
            with subprocess.Popen(["sleep", "600"]) as child:
                print(child.pid)

    pid = int(measure(TINY, starts, time_limit=1).printed)
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)))


ORPHAN = """
import knaplab
from tests.experiments.test_functions import TINY, holds_the_gil
knaplab.measure(TINY, holds_the_gil, on_sample=lambda s: s.seconds > 0.1 and print(flush=True))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends an orphan from outside")
def test_a_worker_that_holds_the_gil_does_not_outlive_its_parent():
    with subprocess.Popen([sys.executable, "-c", ORPHAN], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline()
        warm, fork = psutil.Process(parent.pid).children(recursive=True)
        parent.kill()
    try:
        wait_until(lambda: is_gone(warm) and is_gone(fork), 15)
    finally:
        for worker in itertools.filterfalse(is_gone, (warm, fork)):
            worker.kill()

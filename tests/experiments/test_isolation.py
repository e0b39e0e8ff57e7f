"""No run of a function changes another, and its limits hold whatever it does."""

import ctypes
import importlib
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numba
import numpy as np
import psutil
import pytest

from knaplab import Problem, check, measure, race, solve
from knaplab.experiments.check_cases import KINDS
from knaplab.experiments.supervisor import Supervisor
from knaplab.experiments.warm_process import WarmProcess
from knaplab.solvers.support import child
from knaplab.solvers.support.control import Control
from tests.support import descendants, is_gone, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="these functions fork")

MB = 10**6
FOUR = Problem([4, 2, 3, 9], [10, 7, 8, 1], 5)


@pytest.fixture(params=["fork", "no fork"])
def either_system(request, monkeypatch):
    monkeypatch.setattr(child, "CAN_FORK", request.param == "fork")


@pytest.fixture
def helper(tmp_path, monkeypatch):
    """Write a module, and return a solver that imports it and calls its ``work``."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def written(source):
        (tmp_path / "its_helper.py").write_text(source)
        return lambda problem: importlib.import_module("its_helper").work(problem)

    return written


def repeated(function, times=2):
    with Supervisor() as supervisor:
        return [supervisor.measure(FOUR, function, Control(time_limit=30)) for _ in range(times)]


def test_a_function_that_spoils_its_process_spoils_no_other_run(either_system):
    def forks(problem):
        if (pid := os.fork()) == 0:
            sys.exit(7)
        if os.fork() == 0:
            return [2]
        print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        return [0]

    def litters(problem):
        threading.Thread(target=time.sleep, args=(600,), name="litter").start()
        sys.stdout.close()
        return [1]

    def looks(problem):
        print(any(thread.name == "litter" for thread in threading.enumerate()))
        return [2]

    runs = race(FOUR, [forks, litters, looks, "core"], time_limit=30)
    assert [(run.outcome, run.solution.saved, run.printed) for run in runs] == [
        ("done", (0,), "7"),
        ("done", (1,), ""),
        ("done", (2,), "False"),
        ("done", (1, 2), ""),
    ]


STATEFUL = """
import functools, threading, time
print("imported")
calls = []

@functools.cache
def table():
    print("filled")

def work(problem):
    table()
    calls.append(problem)
    print(len(calls), sum(thread.name == "litter" for thread in threading.enumerate()))
    threading.Thread(target=time.sleep, args=(600,), name="litter").start()
    return []
"""


def test_a_run_has_the_warm_ups_imports_but_none_of_its_state(helper, either_system):
    assert [run.printed for run in repeated(helper(STATEFUL))] == ["filled\n1 0"] * 2


COMPILED = """
import numba
from numba.core import event
from numba.experimental import jitclass

def adding(n):
    return numba.njit(lambda values: values.sum() + n)

@jitclass([("n", numba.int64)])
class Counter:
    def __init__(self, n):
        self.n = n
    def next(self):
        return self.n + 1

kernels = [adding(1), adding(2)]
applied = numba.njit(lambda kernel, values: kernel(values))
one = numba.njit(lambda values: 1)
double = numba.vectorize(lambda n: 2 * n)

def work(problem):
    with event.install_recorder("numba:compile") as compiled:
        print([kernel(double(problem.memory)) for kernel in kernels], Counter(1).next())
        applied(one, problem.memory)
    print(len(compiled.buffer))
    return []
"""


def test_numba_compiles_before_the_clock_starts(helper):
    runs = repeated(helper(COMPILED))
    assert [run.printed for run in runs] == ["[37, 38] 2\n0"] * 2
    assert "compile" not in runs[0].message


def test_compiling_that_could_not_be_prepared_is_reported():
    (run,) = repeated(lambda problem: [numba.njit(lambda: 1)()], 1)
    assert "had numba compile" in run.message


POOLS = {
    "from the import": """
from concurrent.futures import ThreadPoolExecutor
pool = ThreadPoolExecutor(1)
pool.submit(int).result()
def work(problem): return [pool.submit(int, "2").result()]
""",
    "numba's": """
import numba
@numba.njit(parallel=True)
def count(n):
    total = 0
    for _ in numba.prange(n):
        total += 1
    return total
def work(problem): return [count(2)]
""",
}


@pytest.mark.parametrize(
    "name", ["from the import", pytest.param("numba's", marks=pytest.mark.slow)]
)
def test_a_pool_of_threads_that_a_fork_would_lose_still_works(helper, name):
    assert [run.solution.saved for run in repeated(helper(POOLS[name]))] == [(2,)] * 2


def hangs_without_descriptors(problem):
    if len(problem) == 4:
        os.closerange(0, 4096)
        time.sleep(600)


def waits_for_its_child(problem):
    if len(problem) == 4:
        if os.fork() == 0:
            time.sleep(600)
        os.wait()


@pytest.mark.parametrize("function", [hangs_without_descriptors, waits_for_its_child])
def test_the_time_limit_and_cancel_hold(function, either_system):
    cancel = threading.Event()
    with Supervisor(cancel) as supervisor:
        late = supervisor.measure(FOUR, function, Control(time_limit=0.2))
        stopped = supervisor.measure(
            FOUR, function, Control(), lambda sample: sample.seconds > 0.2 and cancel.set()
        )
    assert (late.outcome, stopped.outcome) == ("timed_out", "cancelled")
    assert not descendants(os.getpid(), "knaplab.experiments.worker")


def test_an_answer_that_cannot_be_sent_is_explained_and_goes_into_no_file(tmp_path):
    def reopens(problem):
        os.closerange(3, 4096)
        for _ in range(20):
            os.open(tmp_path / "theirs", os.O_WRONLY | os.O_CREAT)
        return [0]

    run = measure(FOUR, reopens)
    assert (run.outcome, "closed the file descriptor" in run.message) == ("crashed", True)
    assert (tmp_path / "theirs").read_bytes() == b""


@pytest.mark.parametrize("outcome", ["done", "crashed"])
def test_its_children_end_with_it(outcome, either_system, tmp_path):
    def starts(problem):
        if (copy := os.fork()) == 0:
            time.sleep(600)
        detached = subprocess.Popen(["sleep", "600"], start_new_session=True)
        (tmp_path / str(copy)).touch()
        (tmp_path / str(detached.pid)).touch()
        return ctypes.string_at(0) if outcome == "crashed" else []

    def has_ended(pid):
        try:
            return is_gone(psutil.Process(pid))
        except psutil.NoSuchProcess:
            return True

    with Supervisor() as supervisor:
        run = supervisor.measure(FOUR, starts, Control(time_limit=30))
        pids = [int(path.name) for path in tmp_path.iterdir()]
        wait_until(lambda: all(map(has_ended, pids)), 15)
    assert (run.outcome, len(pids)) == (outcome, 4)  # Two are the warm-up's.
    assert ("signal 11" in run.message) == (outcome == "crashed")


def test_a_crash_that_is_noticed_late_is_still_a_crash():
    def segfaults(problem):
        return ctypes.string_at(0) if len(problem) == 4 else []

    with Supervisor() as supervisor:
        run = supervisor.measure(
            FOUR, segfaults, Control(time_limit=2), lambda s: s.seconds or time.sleep(3)
        )
    assert run.outcome == "crashed"


def test_its_childrens_memory_is_counted_and_capped(either_system, tmp_path):
    seen = tmp_path / "seen"

    def delegates(problem):
        for _ in range(2 * (len(problem) == 4)):
            if os.fork() == 0:
                held = np.ones(50 * MB, np.uint8)
                time.sleep(600 * held[0].item())
        while len(problem) == 4 and not seen.exists():
            time.sleep(0.01)
        return []

    with Supervisor() as supervisor:
        capped = supervisor.measure(FOUR, delegates, Control(30, ram_cap=70 * MB))
        run = supervisor.measure(
            FOUR, delegates, Control(30), lambda sample: sample.bytes > 100 * MB and seen.touch()
        )
    assert (capped.outcome, run.outcome) == ("out_of_memory", "done")
    assert 100 * MB < run.peak_bytes < 125 * MB


def test_a_fork_that_passes_the_cap_cannot_hide_that():
    def delegates(problem):
        if len(problem) == 4 and os.fork() == 0:
            try:
                held = np.ones(100 * MB, np.uint8)  # A temporary could go between two samples.
                time.sleep(600 * held[0].item())
            finally:
                os._exit(0)
        if len(problem) == 4:
            os.wait()
        return []

    with Supervisor() as supervisor:
        run = supervisor.measure(FOUR, delegates, Control(30, ram_cap=50 * MB))
    assert run.outcome == "out_of_memory"


def test_starting_a_program_is_not_charged_the_workers_memory():
    def starts(problem):
        for _ in range(300 * (len(problem) == 4)):
            subprocess.run(["true"], check=True)
        return []

    with Supervisor() as supervisor:
        assert supervisor.measure(FOUR, starts, Control()).peak_bytes < 5 * MB


def test_a_forks_peak_is_that_of_our_own_solver():
    table = Problem(np.arange(1000, 5000, 41), np.arange(98) + 1000, 100_000)
    with Supervisor() as supervisor:
        ours, theirs, idle = (
            supervisor.measure(table, solver, Control()).peak_bytes
            for solver in ("dp", lambda problem: solve(problem, "dp"), lambda problem: [])
        )
    assert theirs == pytest.approx(ours, abs=2 * MB)
    assert (ours > 30 * MB, idle < 2 * MB) == (True, True)


def test_reading_a_plan_is_not_charged_to_the_function():
    class Plan:
        def __array__(self, *_, **__):
            held = np.ones(50 * MB, np.uint8)
            time.sleep(0.3)
            return held[:1].astype(int)

    run = measure(FOUR, lambda problem: Plan())
    assert (run.solution.saved, run.peak_bytes < 2 * MB) == ((1,), True)


def test_check_tells_a_helpers_stale_cache_from_a_wrong_answer(helper):
    source = "seen = []\ndef work(problem): return seen.append(1) or [99] * (len(seen) > 9)"
    report = check(helper(source), gap=1, skip=KINDS[1:])
    assert "keeps something between calls" in report.reason


def test_a_shared_warm_process_stays_warm_but_never_goes_stale(helper, tmp_path, monkeypatch):
    def printed(function):
        with warm_process.shared():
            return repeated(function, 1)[0].printed

    warm_process, notebook = WarmProcess(), {"__name__": "__main__", "chosen": 0}
    kernel = numba.njit(eval("lambda: chosen", notebook))

    def reports(problem):
        print(os.getppid(), kernel())

    try:
        parent, first = printed(reports).split()
        notebook["chosen"] = 1
        assert [first, *printed(reports).split()] == ["0", parent, "1"]
        monkeypatch.chdir(tmp_path)
        assert printed(lambda problem: print(Path.cwd())) == str(tmp_path)
        for word in ("old", "new"):
            assert printed(helper(f"def work(problem): print({word!r})")) == word
    finally:
        warm_process.close()

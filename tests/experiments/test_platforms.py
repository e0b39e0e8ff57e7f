"""Stand-ins on Linux for what Windows, macOS and sandboxed containers do differently."""

import faulthandler
import os
import runpy
import signal
import subprocess
import sys
import time
import venv
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from knaplab import check, generate, measure
from knaplab.experiments import checking, monitor, supervisor
from knaplab.experiments.check_cases import KINDS
from knaplab.solvers.support import child
from knaplab.solvers.support.control import Control
from tests.support import call, descendants, is_gone, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins need Linux")


def launcher(tmp_path, monkeypatch, line):
    script = tmp_path / "python"
    script.write_text(f"#!/bin/sh\n{line}\n")
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))


@pytest.fixture
def windows_venv(tmp_path, monkeypatch):
    """A virtual environment whose ``python``, as on Windows, starts the real one and waits."""
    venv.create(tmp_path, symlinks=True)
    python = tmp_path / "bin" / "python"
    python.unlink()
    launcher(
        python.parent, monkeypatch, f'__PYVENV_LAUNCHER__=$0 {sys._base_executable} "$@"; exit'
    )
    (packages,) = tmp_path.glob("lib/*/site-packages")
    (packages / "ours.pth").write_text("\n".join(sys.path))
    monkeypatch.setattr(child, "ON_WINDOWS", True)
    return tmp_path


def test_on_windows_a_child_is_python_itself_in_the_same_environment(windows_venv):
    with closing(child.Child(call)) as process:
        pid = process.pid
        process.send("__import__('os').getpid(), __import__('sys').prefix")
        assert process.wait(child.ChildLimits()) == (pid, str(windows_venv))


def test_on_windows_the_background_work_itself_is_slowed_paused_and_ended(windows_venv):
    with child.in_background(signal.pause):
        path = str(Path(sys._base_executable).resolve())
        (work,) = wait_until(
            lambda: [each for each in descendants(os.getpid(), "pause()") if each.exe() == path]
        )
        try:
            assert (work.ppid(), work.nice()) == (os.getpid(), 19)
            child.pause_background(True)
            wait_until(lambda: work.status() == psutil.STATUS_STOPPED)
        except BaseException:
            work.kill()
            raise
    assert is_gone(work)


def test_on_windows_the_worker_is_watched_and_ended(windows_venv):
    family = []

    def note(_):
        family[:] = family or descendants(os.getpid(), "knaplab.experiments.worker")

    with supervisor.Supervisor(hard_cap=False) as watchdog:
        run = watchdog.measure(generate("uncorrelated"), "dp", Control(ram_cap=100 * 10**6), note)
    assert run.outcome == "out_of_memory"
    assert 100e6 < run.peak_bytes < 1e9
    assert len(family) == 1
    wait_until(lambda: all(map(is_gone, family)))


def test_a_check_keeps_one_worker_where_a_measurement_cannot(monkeypatch, tmp_path):
    monkeypatch.setattr(checking, "Supervisor", partial(supervisor.Supervisor, hard_cap=False))

    def nothing(problem):
        (tmp_path / str(os.getpid())).touch()
        return []

    assert check(nothing, gap=1, skip=KINDS[1:]).tried > 50
    assert len(list(tmp_path.iterdir())) == 1


def test_a_worker_that_never_starts_ends_in_a_time_limit(tmp_path, monkeypatch):
    launcher(tmp_path, monkeypatch, "exec sleep 600")
    monkeypatch.setattr(monitor, "START_SECONDS", 0.3)
    run = measure(generate("uncorrelated"))
    assert (run.outcome, run.message[:13]) == ("timed_out", "did not start")


def test_no_thread_of_a_child_reads_descriptor_zero(tmp_path, monkeypatch):
    code = "import os\ndef handle(*_): return os.readlink('/proc/self/fd/0')"
    (tmp_path / "asks.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    worker = child.Child(runpy.run_path(tmp_path / "asks.py", run_name="asks")["handle"])
    worker.send("which?")
    assert worker.wait(child.ChildLimits(time.monotonic() + 60)) == os.devnull
    worker.close()


# As Python 3.14 writes it, but for the folders and most of the C stack.
CRASH = """Fatal Python error: Segmentation fault

Thread 0x00007fca7f6da6c0 [Thread-1 (liste] (most recent call first):
  File "child.py", line 331 in _read_all

Current thread 0x00007fca7fada500 [python] (most recent call first):
  File "mine.py", line 4 in solve
  File "child.py", line 275 in serve
"""
C_STACK = """
Current thread's C stack trace (most recent call first):
  Binary file "python", at _Py_DumpStack+0x4a [0x55c91b252397]
  Binary file "libc.so.6", at +0x3c050 [0x7fca7fb17050]

Extension modules: numpy._core._multiarray_umath (total: 1)
"""


@pytest.mark.parametrize("after", ["", C_STACK], ids=["3.13", "3.14"])
def test_a_crash_gives_the_python_stack_of_the_main_thread(after):
    stack = monitor.StackFile()
    Path(stack.path).write_text(CRASH + after)
    assert stack.frames() == (("child.py", 275, "serve"), ("mine.py", 4, "solve"))


def test_a_stack_has_names_as_they_are_spelt():
    stack, file = monitor.StackFile(), "C:\\Users\\José\\x64\\解法😀.py"
    with Path(stack.path).open("w") as output:
        names = {"dump": partial(faulthandler.dump_traceback, output, all_threads=False)}
        exec(compile("def résous(): dump()\ndef serve(): résous()\nserve()", file, "exec"), names)
    assert stack.frames()[-1] == (file, 1, "résous")


def test_without_a_high_water_mark_the_baseline_is_the_present_size(monkeypatch):
    monkeypatch.setattr(child, "_status", lambda *_: 0)
    assert child.take_baseline() == pytest.approx(psutil.Process().memory_info().rss, rel=0.1)


def test_macos_counts_compressed_pages(monkeypatch):
    def proc_pid_rusage(pid, flavour, usage):
        usage[8], usage[9] = 100, 700  # After the UUID and six counters: resident, and footprint.
        return 0

    monkeypatch.setattr(child.platform, "system", lambda: "Darwin")
    monkeypatch.setattr(
        child.ctypes, "CDLL", lambda _: SimpleNamespace(proc_pid_rusage=proc_pid_rusage)
    )
    assert child.resident_bytes(1) == 700


def test_background_compiling_pauses_for_a_measurement(monkeypatch):
    with subprocess.Popen(["sleep", "600"]) as sleeper:
        process, states = psutil.Process(sleeper.pid), []
        monkeypatch.setenv(child._BACKGROUND, f"{process.pid} {process.create_time()}")
        try:
            problem = generate("uncorrelated", 2000)
            measure(problem, "hirschberg", on_sample=lambda _: states.append(process.status()))
            assert psutil.STATUS_STOPPED in states
            wait_until(lambda: process.status() != psutil.STATUS_STOPPED)
        finally:
            sleeper.kill()

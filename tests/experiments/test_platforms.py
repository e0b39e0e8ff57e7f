"""Stand-ins on Linux for what Windows, macOS and sandboxed containers do differently."""

import os
import runpy
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import psutil
import pytest

from knaplab import check, generate, measure
from knaplab.experiments import checking, monitor, supervisor
from knaplab.experiments.check_cases import KINDS
from knaplab.solvers.support import child
from knaplab.solvers.support.control import Control
from tests.support import descendants, is_gone, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins need Linux")


def launcher(tmp_path, monkeypatch, line):
    script = tmp_path / "python"
    script.write_text(f"#!/bin/sh\n{line}\n")
    script.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(script))


def test_the_worker_behind_a_launcher_is_watched_and_ended(tmp_path, monkeypatch):
    launcher(tmp_path, monkeypatch, f'"{sys.executable}" "$@"; exit')
    family = []

    def note(_):
        family[:] = family or descendants(os.getpid(), "knaplab.experiments.worker")

    with supervisor.Supervisor(hard_cap=False) as watchdog:
        run = watchdog.measure(generate("uncorrelated"), "dp", Control(ram_cap=100 * 10**6), note)
    assert run.outcome == "out_of_memory"
    assert 100e6 < run.peak_bytes < 1e9
    assert len(family) == 2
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

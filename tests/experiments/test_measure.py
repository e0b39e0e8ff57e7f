import asyncio
import os
import subprocess
import sys
import threading

import psutil
import pytest

from knaplab import InvalidProblem, Problem, example, generate, measure, solve, sweep
from knaplab.experiments.run import judge
from knaplab.experiments.supervisor import Supervisor
from knaplab.solvers.support.control import Control
from tests.support import descendants, hard_problem, is_gone, wait_until

MB = 10**6
SMALL = generate("uncorrelated", 50, 5000)
ENDLESS = generate("uncorrelated", 200_000, 10**7)


def workers():
    return descendants(os.getpid(), "knaplab.experiments.worker")


def test_the_table_climbs_to_its_cap_and_dies():
    run = measure(generate("uncorrelated", 100, 3_800_000), "dp", ram_cap="640 MB")
    assert (run.outcome, run.solution) == ("out_of_memory", None)
    assert 600 * MB < run.peak_bytes <= 642 * MB
    assert sum(50 * MB < sample.bytes < 600 * MB for sample in run.samples) >= 3
    assert "640 MB" in run.message


def test_hirschberg_solves_twenty_times_the_items_under_that_cap():
    problem, seen = generate("uncorrelated", 2000, 3_800_000), []
    run = measure(problem, "hirschberg", ram_cap="640 MB", on_sample=seen.append)
    assert run.outcome == "done"
    assert run.solution.runtime_saved == solve(problem).runtime_saved
    assert 8 * 3_700_000 < run.peak_bytes < 9 * 3_800_000
    progress = [sample.progress for sample in seen if sample.progress is not None]
    assert progress == sorted(progress)
    assert 0 <= progress[0] < progress[len(progress) // 2] < progress[-1] == 1
    assert not workers()


def test_a_kept_worker_hides_nothing_and_inherits_nothing():
    table = generate("uncorrelated", 100, 200_000)
    with Supervisor() as supervisor:
        peaks = [supervisor.measure(p, "dp", Control()).peak_bytes for p in (table, SMALL, table)]
    assert peaks[0] == pytest.approx(81 * MB, rel=0.1)
    assert peaks[2] == pytest.approx(81 * MB, rel=0.1)
    assert peaks[1] < 5 * MB


def test_peaks_stay_true_after_another_solver_ran_out_of_memory():
    runs = sweep(
        ["dp", "hirschberg", "ilp"], items=[10, 30, 100, 300], cells=10**6, ram_cap="200 MB"
    )
    peaks = [run.peak_bytes for run in runs if run.solver == "hirschberg"]
    assert peaks == [pytest.approx(8 * MB, rel=0.3)] * 12


def test_the_watchdog_alone_stops_the_table():
    with Supervisor(hard_cap=False) as supervisor:
        problem = generate("uncorrelated", 300, 3_800_000)
        run = supervisor.measure(problem, "dp", Control(ram_cap=100 * MB))
    assert run.outcome == "out_of_memory"
    assert 100 * MB < run.peak_bytes < 2000 * MB


def test_each_fault_is_an_outcome_and_the_next_run_works():
    with Supervisor() as supervisor:
        late = supervisor.measure(ENDLESS, "hirschberg", Control(time_limit=0.2))
        assert (late.outcome, late.solution) == ("timed_out", None)
        killed = supervisor.measure(
            ENDLESS, "hirschberg", Control(), lambda _: [worker.kill() for worker in workers()]
        )
        assert (killed.outcome, "signal 9" in killed.message) == ("crashed", True)
        for solver in ("dp", "hirschberg", "ilp", "greedy", "core"):
            assert (
                supervisor.measure(ENDLESS, solver, Control(ram_cap=1)).outcome == "out_of_memory"
            )
        full = supervisor.measure(hard_problem(), "core", Control(ram_cap=30 * MB))
        assert (full.outcome, full.solution.status) == ("out_of_memory", "feasible")
        assert supervisor.measure(SMALL, "core", Control()).solution == solve(SMALL)


def test_a_second_thread_needs_no_room_under_the_cap():
    run = measure(generate("uncorrelated"), "hirschberg", threads=2, ram_cap="35 MB")
    assert (run.outcome, run.threads) == ("done", 2)


def test_bad_input_is_an_error_and_not_a_crash():
    with pytest.raises(InvalidProblem, match="beyond 64-bit"):
        measure(Problem([2**62, 2**62 - 1, 2**62 - 3], [1, 2, 3], 2**63))


def test_cancel():
    cancel = threading.Event()
    run = measure(ENDLESS, "hirschberg", cancel=cancel, on_sample=lambda _: cancel.set())
    assert run.outcome == "cancelled"
    assert not workers()


def test_inside_a_running_event_loop():
    async def cell():
        return measure(SMALL, "ilp")

    assert asyncio.run(cell()).solution.runtime_saved == solve(SMALL).runtime_saved


ORPHAN = """
import knaplab, sys
from tests.support import hard_problem
problem = hard_problem() if sys.argv[1] == "ilp" else knaplab.generate("uncorrelated", 10**5, 10**7)
knaplab.measure(problem, sys.argv[1], on_sample=lambda s: s.seconds > 0.3 and print(flush=True))
"""


@pytest.mark.parametrize("solver", ["hirschberg", "ilp"])
def test_no_worker_outlives_its_parent(solver):
    with subprocess.Popen([sys.executable, "-c", ORPHAN, solver], stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline()
        (worker,) = psutil.Process(parent.pid).children()
        parent.kill()
    try:
        assert wait_until(lambda: is_gone(worker), 15)
    finally:
        if not is_gone(worker):
            worker.kill()


def test_a_sweep_drops_a_failed_solver_from_larger_sizes():
    runs = sweep(
        ["dp", "core"], items=[2000, 10, 1000], cells=[100, 10**5], repeats=2, ram_cap="50 MB"
    )
    table = [
        (len(run.problem), run.outcome) for run in runs if (run.solver, run.cells) == ("dp", 10**5)
    ]
    assert table == [(10, "done")] * 2 + [(1000, "out_of_memory")]
    assert [sum(run.solver == name for run in runs) for name in ("dp", "core")] == [9, 12]


def test_pytorch_plans_are_audited():
    pytest.importorskip("torch")
    over = measure(Problem([4] * 10, [1] * 10, 10), "torch-dp", cells=1)
    short = measure(Problem([1, 5000], [1, 1000], 5000), "torch-greedy")
    assert (over.solution, over.within_budget) == (None, False)
    assert list(map(str, judge([over, short]))) == [
        "over budget by 300%",
        "100% short of the optimum",
    ]


@pytest.mark.parametrize("problem", [generate("uncorrelated"), example("gpt2")])
def test_pytorchs_solvers_get_the_exact_grid(problem):
    pytest.importorskip("torch")
    assert measure(problem, "torch-dp", ram_cap="50 MB").outcome == "out_of_memory"

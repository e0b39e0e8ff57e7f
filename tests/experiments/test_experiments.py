import os
import signal
import subprocess
import sys
import threading

import pytest

from knaplab import InvalidProblem, Problem, generate, race, sweep

TRAP = Problem([1, 50, 50], [2, 60, 60], 100)
INTERRUPTED = """
import sys, time, knaplab

def slow(problem):
    time.sleep(600 * (len(problem) > 3))
    return []

solvers = [lambda problem: [], slow, "core"]
if sys.argv[1] == "race":
    results = knaplab.race(knaplab.generate("uncorrelated"), solvers)
else:
    results = knaplab.sweep(solvers, items=[10, 20], repeats=1)
print(*(run.outcome for run in results), results[0].within_budget, "stopped" in repr(results))
"""


@pytest.mark.parametrize("call", ["race", "sweep"])
def test_a_long_call_shows_progress_and_ctrl_c_keeps_what_has_finished(call):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", INTERRUPTED, call], **pipes) as process:
        shown = b""
        while b"slow, " not in shown:
            more = process.stderr.read1()
            assert more, shown
            shown += more
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does, to its worker too.
        out, err = process.communicate()
    assert (out.split(), process.returncode) == ([b"done", b"cancelled", b"True", b"True"], 0)
    assert b" runs, " in shown + err
    assert b"Interrupted" in err


def test_heuristics_alone_are_still_judged_against_the_optimum():
    greedy, nothing = race(TRAP, ["greedy", lambda problem: []]).to_pandas().itertuples()
    assert (greedy.runtime_saved, greedy.best_known, greedy.verdict) == (62, 120, "short")
    assert (greedy.gap_to_best, nothing.gap_to_best) == (58 / 120, 1)


def test_a_plan_that_another_solver_proves_is_optimal_everywhere():
    results = race(Problem([3, 2, 2], [7, 3, 3], 4), ["greedy", "core"])
    assert (results[0].solution.status, results[0].solution.gap) == ("optimal", 0)
    assert results.to_pandas()[["status", "verdict"]].eq("optimal").all(axis=None)


def test_a_sweep_has_a_run_for_each_size_solver_and_repeat():
    updates = []
    results = sweep(
        [lambda p: [], "hirschberg"],
        items=[40, 20],
        cells=[1000],
        repeats=2,
        on_update=updates.append,
    )
    assert [(len(run.problem), run.solver) for run in results] == [
        (items, name) for items in (20, 40) for name in ("lambda", "hirschberg") for _ in range(2)
    ]
    assert results[0].problem == generate("uncorrelated", 20, 1000)
    assert (len(updates[0]), updates[-1]) == (1, results)


def test_a_race_that_is_stopped_at_once_says_so():
    cancel = threading.Event()
    cancel.set()
    assert [run.outcome for run in race(TRAP, cancel=cancel)] == ["cancelled"]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: race(TRAP, []), "solvers is empty"),
        (lambda: race(TRAP, ["core", "magic"]), "solver is 'magic'"),
        (lambda: race([len], TRAP), "first, and the solvers after it"),
        (lambda: race("ops.csv"), "knaplab.read"),
        (lambda: sweep("dp", items=[]), "items is empty"),
        (lambda: sweep("dp", cells=[1.5]), "cells is 1.5"),
        (lambda: sweep("dp", repeats=0), "repeats is 0"),
        (lambda: sweep("dp", family="odd things"), "family is"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(InvalidProblem, match=cause):
        call()

"""With an empty cache, as after `pip install`."""

import os
import pickle
import pty
import random
import subprocess
import sys

import pytest

import knaplab

SOLVE_ALL = """
import pickle, sys
import knaplab
from knaplab.solvers.support.control import POLICY

POLICY.plain_seconds, POLICY.on_compile = 1e9, lambda: sys.exit("It compiled.")
found = [knaplab.solve(problem, solver) for problem, solver in pickle.load(sys.stdin.buffer)]
pickle.dump([(each.saved, each.status, each.bound) for each in found], sys.stdout.buffer)
"""
GREEDY = "import knaplab; knaplab.{}(knaplab.generate('uncorrelated', {}, 99), 'greedy')"


@pytest.fixture
def uncached(tmp_path):
    return os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}


def small_problem(chance, largest):
    """Most have several best plans, so only the same algorithm gives the same one."""
    count, scale = chance.randint(0, 10), chance.choice([1, 1, 10**9, 2**50])
    memory = [chance.randint(0, largest) for _ in range(count)]
    runtime = chance.choice(
        [
            memory,
            [size + 1 for size in memory],
            [chance.randint(0, 3) * scale for _ in memory],
            [chance.randint(1, 4) / 10 for _ in memory],
        ]
    )
    return knaplab.Problem(memory, runtime, chance.randint(0, sum(memory)))


def test_small_problems_get_the_compiled_plan_without_compiling(uncached):
    chance, count = random.Random(0), int(os.environ.get("KNAPLAB_SEEDS", 100))
    jobs = [
        (small_problem(chance, largest), solver)
        for solver in ("core", "dp", "hirschberg", "greedy")
        for largest in ((3, 12, 1000, 2**58) if solver in ("core", "greedy") else (3, 12, 80))
        for _ in range(count)
    ]
    jobs.append((knaplab.Problem([4, 2, 3], [10, 7, 8], 5), "ilp"))
    command = [sys.executable, "-W", "error", "-c", SOLVE_ALL]
    printed = subprocess.check_output(command, input=pickle.dumps(jobs), env=uncached)

    for solver in knaplab.solvers.registry.SOLVERS:
        knaplab.solve(knaplab.generate("uncorrelated", 20, 99), solver)
    compiled = [knaplab.solve(*job) for job in jobs]
    assert pickle.loads(printed) == [(each.saved, each.status, each.bound) for each in compiled]


def on_a_terminal(code, environment):
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", code], stderr=theirs, env=environment, check=True)
    os.write(theirs, b".")
    shown = os.read(ours, 10_000).decode()
    os.close(ours), os.close(theirs)
    return shown


@pytest.mark.parametrize("call", ["solve", "measure"])
def test_a_terminal_is_told_of_compiling_once(uncached, call):
    assert on_a_terminal(GREEDY.format(call, 20), uncached).count("compiling") == 1
    assert on_a_terminal(GREEDY.format(call, 20), uncached) == "."


def test_many_small_problems_are_worth_compiling_for_and_a_pipe_is_not_told(uncached, tmp_path):
    code = "from knaplab.solvers.support.control import POLICY; POLICY.plain_seconds = 1e-9; "
    for calls in (1, 2):
        command = [sys.executable, "-c", code + "; ".join([GREEDY.format("solve", 3)] * calls)]
        assert subprocess.run(command, env=uncached, capture_output=True, check=True).stderr == b""
        assert any(tmp_path.rglob("*.nbi")) == (calls == 2)

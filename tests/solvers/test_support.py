import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import knaplab
from knaplab import InvalidProblem, Problem, frontier, solve
from knaplab.solvers.random_first import RandomFirst
from knaplab.solvers.registry import SOLVERS
from knaplab.solvers.support import kernels

KERNEL = """
from knaplab.solvers.support.kernels import kernel

@kernel
def double(number):
    return 2 * number
"""


@pytest.mark.parametrize("ending", ["nbi", "nbc"])
def test_a_truncated_cache_file_is_compiled_again(tmp_path, ending):
    (tmp_path / "mine.py").write_text(KERNEL)
    code = "from mine import double; print(double(21), sum(double.stats.cache_hits.values()))"

    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        command = [sys.executable, "-c", code]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True).split()

    assert run() == ["42", "0"]
    (file,) = tmp_path.rglob(f"*.{ending}")
    file.write_bytes(file.read_bytes()[:40])
    assert [run(), run()] == [["42", "0"], ["42", "1"]]


def test_a_full_disk_does_not_fail_a_kernel(monkeypatch):
    from numba.core import caching

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(caching.IndexDataCacheFile, "save", full)
    assert kernels.kernel(lambda number: number + 2)(1) == 3


@pytest.mark.parametrize("edited", ["core/counts.py", "support/states.py", "greedy.py"])
def test_the_cache_key_covers_what_a_kernel_imports(tmp_path, edited):
    package, keys = Path(knaplab.__file__).parent, []
    for copy in (tmp_path / "before", tmp_path / "after"):
        for source in package.glob("solvers/**/*.py"):
            target = copy / "knaplab" / source.relative_to(package)
            target.parent.mkdir(parents=True, exist_ok=True)
            is_edited = copy.name == "after" and source == package / "solvers" / edited
            target.write_bytes(source.read_bytes() + (b"# edit" if is_edited else b""))
        keys.append(kernels.fingerprint("knaplab.solvers.core.search", copy))
    assert keys[0] != keys[1]


@pytest.mark.parametrize(
    ("problem", "saved", "budget"),
    [
        (Problem([0.1, 0.2], [1, 5], 0.3, random=[0]), (0, 1), 0.3),
        (Problem([4, 2, 3], [1, 7, 8], 7, random=[0]), (0, 2), 7),
        (Problem([4, 2, 3], [0, 7, 8], 1, random=[0]), (0,), 4),
    ],
)
def test_random_operations_are_saved_first(problem, saved, budget):
    split = RandomFirst(problem)
    for solve_rest in (frontier(split.rest).at, lambda room: solve(split.rest.with_budget(room))):
        solution = split.solve(problem.budget, solve_rest)
        assert (solution.saved, solution.problem.budget, solution.gap) == (saved, budget, 0)


@pytest.mark.parametrize("wrap", [np.asarray, list])
def test_whole_floats_of_any_width_stay_exact(wrap):
    def sizes(values, dtype=np.float32):
        return wrap(np.array(values, dtype))

    assert solve(Problem(sizes([2**27] * 2), [1, 1], "256 MiB")).saved == (0, 1)
    assert len(solve(Problem(sizes([2**30] * 2), [1, 1], 2**31 - 10)).saved) == 1
    assert Problem(sizes([65504, 0.1], np.float16), [1, 1], 0).memory.tolist() == [65504, 0.1]
    assert Problem([1], [1], np.float32(2**30)).budget == 2**30
    assert solve(Problem(sizes([2**60] * 2, np.float64), [1, 1], 2**61)).saved == (0, 1)


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_size_lost_in_rounding_does_not_cost_the_large_item(solver):
    solution = solve(Problem([1000.0, 1e-17], [1000, 1.5], 1000), solver, cells=1000)
    assert solution.runtime_saved == 1000


@pytest.mark.parametrize(
    ("memory", "runtime", "budget", "cause"),
    [
        (np.ma.array([1, 2], mask=[0, 1]), [1, 1], 1, r"memory\[1\] is masked"),
        ([1, np.ma.masked], [1, 1], 1, r"memory\[1\] is masked"),
        ([1], np.array([5], "timedelta64[ms]"), 1, r"runtime\[0\].*divided by"),
        ([1], np.array([5], "timedelta64[ns]"), 1, r"runtime\[0\].*divided by"),
        ([1], [1], np.timedelta64(1, "s"), "budget is"),
    ],
)
def test_what_is_no_number_is_named(memory, runtime, budget, cause):
    with pytest.raises(InvalidProblem, match=cause):
        Problem(memory, runtime, budget)

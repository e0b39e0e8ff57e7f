import inspect
import itertools
import random
import subprocess
import sys
from fractions import Fraction

import pytest

from knaplab import InvalidProblem, compat

DPS = [compat.dp_knapsack, compat.dp_knapsack_sliding_hirschberg]
EXACT = [*DPS, compat.ilp_knapsack]
ALL = [*EXACT, compat.greedy_knapsack]


def total(values, items):
    return sum(Fraction(str(values[item])) for item in items)


def tied_cases(count, most_items):
    """Sizes on the grid and small runtimes: PyTorch's table is right here, and ties abound."""
    rng = random.Random(0)
    for _ in range(count):
        items = rng.randint(1, most_items)
        memory = [rng.randint(1, 6) / 100 for _ in range(items)]
        yield memory, [float(rng.randint(1, 4)) for _ in memory], rng.randint(0, 3 * items) / 100


@pytest.fixture
def stock():
    return pytest.importorskip("torch._functorch._activation_checkpointing.knapsack")


@pytest.mark.parametrize("function", EXACT)
def test_the_optimum_is_that_of_brute_force(function):
    for memory, runtime, budget in tied_cases(30, 8):
        items = range(len(memory))
        plans = (p for size in range(len(memory) + 1) for p in itertools.combinations(items, size))
        best = max(total(runtime, p) for p in plans if total(memory, p) <= Fraction(str(budget)))
        value, saved, recomputed = function(memory, runtime, budget)
        assert value == total(runtime, saved) == best
        assert sorted(saved + recomputed) == list(items)


@pytest.mark.parametrize("function", ALL)
def test_sizes_off_the_grid_never_overspend(function):
    rng = random.Random(1)
    for _ in range(30):
        memory = [rng.random() / 500 for _ in range(20)]
        runtime, budget = [rng.random() for _ in memory], rng.uniform(0.002, 0.01)
        _, saved, _ = function(memory, runtime, budget)
        assert 0 < total(memory, saved) <= Fraction(str(budget))


@pytest.mark.parametrize("function", DPS)
def test_ties_fall_as_in_pytorchs_table(function, stock):
    for case in tied_cases(300, 40):
        assert function(*case) == stock.dp_knapsack(*case)


def test_greedy_gives_pytorchs_lists(stock):
    for memory, runtime, budget in tied_cases(100, 20):
        case = [round(100 * size) for size in memory], runtime, round(100 * budget)
        assert compat.greedy_knapsack(*case) == stock.greedy_knapsack(*case)


@pytest.mark.parametrize("function", ALL)
def test_the_arguments_have_pytorchs_names(function, stock):
    theirs = inspect.signature(getattr(stock, function.__name__))
    assert list(inspect.signature(function).parameters) == list(theirs.parameters)


@pytest.mark.parametrize("function", DPS)
def test_earlier_items_win(function):
    assert function([0.1] * 9, [1] * 9, 0.3) == (3.0, [0, 1, 2], [8, 7, 6, 5, 4, 3])


@pytest.mark.parametrize("function", ALL)
@pytest.mark.parametrize(
    ("memory", "runtime", "budget", "best"),
    [
        ([0.0004, 0.0002], [1, 2], 0.0005, 2),
        ([0.1, 0.1], [10**13, 1], 0.5, 10**13 + 1),
        ([0.00004], [1], 0.0, 0),
        ([0.50004], [1], 0.5, 0),
        ([0.1, 0.2], [1, 1], 0.3, 2),
        ([0.0], [1], 0.5, 1),
        ([0.0, 0.1], [-1, -1], 0.5, 0),
        ([1, 2, 4], [3, 5, 9], 1e300, 17),
        ([1e300, 0.1], [5, 1], 0.5, 1),
        ([], [], 0.5, 0),
    ],
)
def test_edge_cases(function, memory, runtime, budget, best):
    value, _, _ = function(memory, runtime, budget)
    assert value == best and type(value) is float


@pytest.mark.parametrize("function", ALL)
@pytest.mark.parametrize(
    ("memory", "runtime", "budget", "field"),
    [
        ([0.4], [float("nan")], 0.5, "runtime"),
        ([-0.1], [1], 0.5, "memory"),
        ([0.1], [1], -0.1, "budget"),
        ([0.1], [1, 2], 0.5, "runtime has 2 entries"),
    ],
)
def test_bad_input_is_refused(function, memory, runtime, budget, field):
    with pytest.raises(InvalidProblem, match=field):
        function(memory, runtime, budget)


FEW_ROWS = """
import random, sys
sys.modules["torch"] = None
from knaplab import compat
from knaplab.solvers.support import child
solve = getattr(compat, sys.argv[1])
rng = random.Random(0)
memory, runtime = [rng.random() / 5 for _ in range(600)], [rng.random() for _ in range(600)]
solve(memory[:50], runtime[:50], 1)
before = child.take_baseline()
assert solve(memory, runtime, 30)[1]
print(child.peak_bytes() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a peak that can be reset")
def test_hirschberg_needs_a_few_rows_where_the_table_needs_them_all_and_no_torch():
    table, window = (
        int(subprocess.check_output([sys.executable, "-c", FEW_ROWS, function.__name__]))
        for function in DPS
    )
    row = 300_000 * 8
    assert window < 20 * row < 500 * row < table

import pickle
from decimal import Decimal

import numpy as np
import pytest

from knaplab import InvalidProblem, Problem, solve
from knaplab.units import format_seconds, format_share, format_size

NAN, INF = float("nan"), float("inf")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, NAN], [1, 1], 1, ["a", "b"]), r"memory\[1\] \('b'\) is nan"),
        (([1, 1], [INF, 1], 1), r"runtime\[0\] is inf"),
        (([1, -2], [1, 1], 1), r"memory\[1\] is -2"),
        (([1, "2"], [1, 1], 1), r"memory\[1\] is '2'"),
        (([True], [1], 1), r"memory\[0\] is True"),
        (([2**63], [1], 1), r"memory\[0\] is beyond 64-bit"),
        ((np.array([2**63], dtype=np.uint64), [1], 1), r"memory\[0\] is beyond 64-bit"),
        (([10**18 + 1, 0.5], [1, 1], 1), r"memory\[0\].*would round"),
        ((np.ones((2, 2)), [1, 1], 1), "memory has shape"),
        ((3, [1], 1), "memory is a int"),
        (([1], [1, 2], 1), "runtime has 2 entries but memory has 1"),
        (([1], [1], 1, ["a", "b"]), "names has 2"),
        (([1], [1], 1, [7]), r"names\[0\]"),
        (([1], [1], -1), "budget is -1"),
        (([1], [1], INF), "budget is inf"),
        (([1], [1], None), "budget is None"),
        (([1], [1], "1,234"), "budget is '1,234'"),
        (([1], [1], "2 apples"), "budget is '2 apples'"),
    ],
)
def test_bad_input_names_the_field_and_the_item(arguments, cause):
    with pytest.raises(InvalidProblem, match=cause):
        Problem(*arguments)


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        ("2 GiB", 2**31),
        ("640MB", 640_000_000),
        ("1.5 kb", 1500),
        ("3.8e6", 3_800_000),
        ("3,800,000", 3_800_000),
        ("30%", 30),
        (np.float32(0.1), 0.1),
        (10**30 + 1, 10**30 + 1),
    ],
)
def test_budgets_as_people_write_them(budget, expected):
    assert Problem([60, 41], [1, 1], 0).with_budget(budget).budget == expected


def test_a_percentage_is_of_full_memory_where_there_is_one():
    assert Problem([60, 40], [1, 1], "30%", full_memory=1000).budget == 300


@pytest.mark.parametrize("make", [float, np.float32, Decimal])
def test_floats_stand_for_their_decimals(make):
    sizes = [make("0.1"), make("0.2")]
    assert solve(Problem(sizes, [1, 1], 0.3)).memory == 0.3
    assert solve(Problem(np.array(sizes), [1, 1], 0.3)).saved == (0, 1)


def test_problems_and_solutions_are_immutable_values():
    sizes = np.array([4, 2, 3])
    problem = Problem(sizes, [10, 7, 8], 5, title="<b>")
    solution = solve(problem)
    sizes[0] = 1
    assert problem.memory[0] == 4
    for array in (problem.memory, solution.is_saved):
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 1
    with pytest.raises(AttributeError):
        problem.budget = 9
    assert pickle.loads(pickle.dumps(solution)) == solution
    assert problem != problem.with_budget(6)
    assert "&lt;b&gt;" in problem._repr_html_()
    assert "2 of 3 items" in repr(solution)


def test_figures_are_written_to_three_digits():
    assert [format_size(n) for n in (0, 999_600, 640e6)] == ["0 B", "1 MB", "640 MB"]
    assert [format_seconds(n) for n in (4e-5, 0.00125, 62)] == ["40 µs", "1.25 ms", "62 s"]
    assert [format_share(n) for n in (0, 1e-12, 0.029, 0.21)] == ["0%", "<0.001%", "2.9%", "21%"]


def test_all_of_the_memory_holds_all_of_the_items():
    for seed in range(40):
        sizes = np.random.default_rng(seed).random(5)
        assert solve(Problem(sizes, [1] * 5, "100%")).recomputed == ()
    assert Problem([10**18 + 1], [1], "50%").budget == 5 * 10**17


def test_tensors_are_numbers_too():
    torch = pytest.importorskip("torch")
    sizes = torch.tensor([4, 2, 3])
    for runtime in (
        torch.tensor([10.0, 7, 8], requires_grad=True),
        torch.tensor([10, 7, 8]).bfloat16(),
    ):
        assert solve(Problem(sizes, runtime, sizes[1:].sum())).saved == (1, 2)
    problem = Problem(list(sizes), list(torch.tensor([0.1, 1, 1])), np.array(5), random=sizes[1:2])
    assert (problem.runtime[0], problem.random) == (0.1, (2,))

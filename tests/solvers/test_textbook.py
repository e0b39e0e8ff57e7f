"""Solvers as textbooks write them, in this process and in a worker."""

import functools

import pytest

import knaplab
from knaplab import InvalidPlan, InvalidProblem, Problem, solve

TINY = Problem([4, 2, 3], [10, 7, 8], 5)
SMALL = ["large", "real"]


def table(weights, values, capacity):
    best = [(0, ())] * (capacity + 1)
    for item, (weight, value) in enumerate(zip(weights, values, strict=True)):
        for room in reversed(range(weight, capacity + 1)):
            total, items = best[room - weight]
            best[room] = max(best[room], (total + value, (*items, item)))
    return best[-1][0], list(best[-1][1])


def value_only(W, wt, val, n):
    assert n == len(wt)
    return table(wt, val, W)[0]


@pytest.mark.parametrize(
    ("parameters", "order"),
    [
        ("weights, values, capacity", "wvc"),
        ("W, wt, val, n", "cwvn"),
        ("w, wt, val, n", "cwvn"),
        ("val, wt, W", "vwc"),
        ("W, w, v", "cwv"),
        ("v, w, C, N", "vwcn"),
        ("n, profit, weight, maxWeight", "nvwc"),
        ("values, weights, weight_limit, memo=None", "vwc"),
        ("prices, values, budget", "wvc"),
        ("weight, cost, W", "wvc"),
        ("w, c, C", "wvc"),
        ("budget, memory, runtime", "cwv"),
        ("weights, values, verbose=False, capacity=50", "wvc"),
        ("*, capacity, item_values, item_weights", "cvw"),
    ],
)
def test_the_names_say_what_to_pass(parameters, order):
    seen = []
    solve(TINY, eval(f"lambda {parameters}: seen.append(locals()) or []", {"seen": seen}))
    given = [value for name, value in seen[0].items() if name not in ("memo", "verbose")]
    assert repr(given) == repr(
        [{"w": [4, 2, 3], "v": [10, 7, 8], "c": 5, "n": 3}[k] for k in order]
    )


@pytest.mark.parametrize(
    ("problem", "arguments"),
    [
        (Problem([0.1, 0.2], [1.5, 2], 0.39), ([1, 2], [15, 20], 3)),
        (Problem([2, 4], [1, 1], 7), ([2, 4], [1, 1], 7)),
        (Problem([2**40, 2**41], [1, 1], 2**41 - 1), ([1, 2], [1, 1], 1)),
        (Problem([2, 3], [1, 1], 10**15), ([2, 3], [1, 1], 5)),
    ],
)
def test_numbers_are_made_whole_with_no_rounding(problem, arguments):
    seen = []
    solve(problem, lambda weights, values, capacity: seen.append((weights, values, capacity)) or [])
    assert repr(seen) == repr([arguments])


@pytest.mark.parametrize(
    "returned",
    [(15, [1, 2]), ([1, 2], 15), [15, {1, 2}], (15.0, [0, 1, 1]), (15, [1, 2], [0])],
    ids=repr,
)
def test_only_the_items_of_an_answer_count(returned):
    solution = solve(TINY, lambda weights, values, capacity: returned)
    assert (solution.saved, solution.runtime_saved) == ((1, 2), 15)


@pytest.mark.parametrize("limit", [None, 5])
def test_a_value_that_is_not_the_items_total_is_not_believed(limit):
    with pytest.warns(
        knaplab.PlanWarning, match="a value of 15, but the items that it gave spare 8"
    ):
        assert solve(TINY, lambda problem: (15, [2]), time_limit=limit).runtime_saved == 8


def test_a_mask_beside_a_value_is_known_on_two_items():
    def bits(weights, values, capacity):
        value, items = table(weights, values, capacity)
        return value, [int(item in items) for item in range(len(weights))]

    assert solve(Problem([9, 1], [1, 1], 5), bits).saved == (1,)


def test_a_cached_function_gets_tuples():
    assert solve(TINY, functools.cache(table)).saved == (1, 2)


@pytest.mark.parametrize(
    "unclear",
    [
        lambda items, capacity: table(*zip(*items, strict=True), capacity),
        lambda a, b, c: table(a, b, c),
        lambda memory, runtime, budget: table(memory, runtime, budget),
        lambda a, b, c, d: table(a, b, c),
        lambda profits, weights, capacity, index: table(weights, profits, capacity),
        lambda W, wt, val, n, memo: table(wt, val, W),
        lambda weights, values, room=50: table(weights, values, room),
    ],
)
def test_unclear_names_get_a_wrapper_that_works(unclear):
    with pytest.raises(InvalidProblem, match="name the parameters weights") as refusal:
        solve(TINY, unclear)
    names = {"solver": unclear}
    exec(str(refusal.value).splitlines()[-1].strip(), names)
    assert solve(TINY, names["wrapped"]).saved == (1, 2)


def test_check_and_race_ask_too():
    def unclear(a, b, c):
        return 15

    with pytest.raises(InvalidProblem, match=r"return unclear\(a=weights, b=values, c=capacity\)"):
        knaplab.check(unclear)
    assert "def wrapped(" in repr(knaplab.race(TINY, unclear))


def test_solve_needs_a_plan():
    for limit in (None, 5):
        with pytest.raises(InvalidPlan, match="returned 15, which is a value and not a plan"):
            solve(TINY, value_only, time_limit=limit)


def test_a_race_judges_a_value_alone(tmp_path):
    solvers = {"right": value_only, "low": lambda problem: 12, "high": lambda problem: 18.0}
    results = knaplab.race(TINY, solvers)
    assert [(run.runtime_saved, run.solution) for run in results] == [
        (n, None) for n in (15, 12, 18)
    ]
    for words in ("the optimum", "20% short of the optimum", "20% above the optimum"):
        assert f"no plan, and its value is {words}" in repr(results)
    assert "found the optimum" not in repr(results)
    assert results.to_pandas().gap_to_best.tolist() == [0, 0.2, -0.2]
    assert results.summary()[["short", "failed"]].to_numpy().tolist() == [[0, 0], [1, 0], [0, 1]]
    knaplab.write(results, tmp_path / "runs.json")
    assert knaplab.read_runs(tmp_path / "runs.json") == results


def test_check_passes_a_right_table_with_no_kind_of_number_skipped():
    assert "a best plan" in repr(knaplab.check(table, skip=SMALL))
    assert "It gave no plan" in repr(knaplab.check(value_only, skip=SMALL))


def one_short(weights, values, capacity):
    return table(weights, values, max(0, capacity - 1))[0]


def one_over(weights, values, capacity):
    return table(weights, values, capacity + 1)[0]


def miscounts(weights, values, capacity):
    value, items = table(weights, values, capacity)
    return value + 1, items


@pytest.mark.parametrize(
    ("solver", "cause"),
    [
        (one_short, "returned 0 with no plan, but a plan that spares 1 fits"),
        (one_over, "returned 1 with no plan, but no plan within the budget spares more than 0"),
        (miscounts, "but the items that it gave spare"),
    ],
)
def test_check_finds_a_wrong_value(solver, cause):
    report = knaplab.check(solver)
    assert cause in repr(report) and len(report.counterexample) == 1
    assert "It was given weights as the weights, values as the values" in repr(report)
    with pytest.raises(AssertionError):
        exec(report.code, {})


def test_cells_coarsen_a_real_model_and_the_plan_still_fits():
    def on_a_grid(weights, values, capacity):
        assert capacity == 300
        return table(weights, values, capacity)

    model = knaplab.example("vit-base").with_budget("30%")
    coarse, ours = (solve(model, each, cells=300) for each in (on_a_grid, "dp"))
    assert coarse.memory <= model.budget
    assert coarse.runtime_saved == pytest.approx(ours.runtime_saved, rel=0.2)
    assert solve(TINY, table, cells=300).runtime_saved == 15


def test_a_table_that_is_too_large_is_told_of_cells():
    model = knaplab.example("bert-base").with_budget("30%")
    assert "cells= gives it fewer" in knaplab.measure(model, table, time_limit=0.2).message

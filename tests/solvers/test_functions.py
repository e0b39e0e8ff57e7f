"""Functions as solvers, called in this process."""

import dataclasses
import functools
import itertools
import math

import numpy as np
import pytest

import knaplab
from knaplab import InvalidPlan, InvalidProblem, Problem, solve
from knaplab.solvers.function_source import definition, is_library, variable_for
from knaplab.solvers.registry import solver_infos
from tests import support

TINY = Problem([4, 2, 3], [10, 7, 8], 5)
STEP = 2


@pytest.mark.parametrize(
    "plan",
    [
        [1, 2],
        (2, 1),
        {1, 2},
        range(1, 3),
        np.array([1, 2], np.uint8),
        [False, True, True],
        [0, 1, 1],
        np.array([0.0, 1.0, 1.0]),
        solve(TINY),
    ],
    ids=repr,
)
def test_a_plan_is_numbers_or_a_mask(plan):
    solution = solve(TINY, lambda problem: plan)
    assert (solution.saved, solution.runtime_saved, solution.status) == ((1, 2), 15, "optimal")


def test_a_generator_yields_its_plan():
    assert solve(TINY, lambda problem: (item for item in (1, 2))).saved == (1, 2)


@pytest.mark.parametrize("memory", [[9], [1], [9, 1], [1, 9], [1, 1], [9, 9]])
def test_zeros_and_ones_on_few_items_mean_what_they_mean_on_more(memory):
    problem, fitting = Problem(memory, memory, 5), [n for n, size in enumerate(memory) if size < 5]
    as_bits = solve(problem, lambda p: [int(size < 4) for size in p.memory])
    as_numbers = solve(problem, lambda p: np.flatnonzero(p.memory < 4))
    assert list(as_bits.saved) == list(as_numbers.saved) == fitting


@pytest.mark.parametrize(
    ("returned", "cause"),
    [
        (None, "returned None, which is not a plan"),
        ("12", "not a plan"),
        (15, "not a plan"),
        ((15, [1, 2], [0]), "not a plan"),
        ({1: True}, "not a plan"),
        ([3], "no item 3: they are numbered 0 to 2"),
        ([-1], "no item -1"),
        ([0.5], "no item 0.5"),
        ([math.nan], "no item nan"),
        ([1, 1], "item 1 more than once"),
        ([True, False], "mask of length 2 for 3 items"),
        ([0, 1], "went over budget by 20%: its plan takes 6, and the budget is 5"),
    ],
)
def test_nonsense_and_overspending_raise(returned, cause):
    def mine(problem):
        return returned

    with pytest.raises(InvalidPlan, match=f"^mine .*{cause}"):
        solve(TINY, mine)


def test_its_word_is_never_taken():
    boasted = solve(TINY, lambda memory, runtime, max_memory: (1e9, [0], [1, 2]))
    assert (boasted.runtime_saved, boasted.status, boasted.bound) == (10, "feasible", 15)
    forged = dataclasses.replace(boasted, status=knaplab.Status.OPTIMAL, runtime_saved=99, bound=99)
    assert solve(TINY, lambda problem: forged) == boasted
    with pytest.raises(InvalidPlan, match="both saves and recomputes item 1"):
        solve(TINY, lambda memory, runtime, max_memory: (0, [1], [0, 1, 2]))
    with pytest.raises(InvalidPlan, match=r"returns \(value, saved, recomputed\)"):
        solve(TINY, lambda memory, runtime, max_memory: [1, 2])


def test_one_byte_over_a_huge_budget_is_seen():
    with pytest.raises(InvalidPlan, match="takes 9,007,199,254,740,993"):
        solve(Problem([2**53, 1], [1, 1], 2**53), lambda problem: [True, True])


@pytest.mark.parametrize(
    ("problem", "cells", "share"),
    [
        (knaplab.example("gpt2"), None, 0.3),
        (Problem([30_001, 69_999], [1, 2], 25_000), None, 0.25),
        (TINY, None, 0.0005),
        (knaplab.generate("uncorrelated"), 20_000, 2),
    ],
)
def test_pytorchs_form_gets_shares(problem, cells, share):
    seen = []
    solve(problem, lambda m, r, b: seen.extend([m, r, b]) or (0, [], []), cells=cells)
    memory, runtime, max_memory = seen
    assert max_memory == pytest.approx(share)
    assert memory == pytest.approx((problem.memory / problem.budget * share).tolist())
    assert runtime == problem.runtime.tolist()
    assert {type(number) for number in [*memory, *runtime, max_memory]} == {float}


def test_pytorchs_four_are_such_functions():
    pytest.importorskip("torch")
    from torch._functorch._activation_checkpointing import knapsack

    for name in ("torch-dp", "torch-ilp", "torch-hirschberg", "torch-greedy"):
        assert solve(Problem([4, 2, 9], [10, 7, 1], 7), name).saved == (0, 1)
    model = knaplab.example("resnet50").with_budget("20%")
    assert solve(model, "torch-greedy").saved == solve(model, knapsack.greedy_knapsack).saved
    with pytest.raises(InvalidPlan, match="torch-dp went over budget"):
        solve(Problem([4] * 10, [1] * 10, 10), "torch-dp", cells=1)
    with pytest.raises(knaplab.OutOfMemory, match="torch-dp needs"):
        solve(knaplab.generate("uncorrelated", 1000, 10**12), "torch-dp", cells=10**12)


def test_what_is_no_solver_is_named():
    with pytest.raises(InvalidProblem, match=r"takes \(memory, runtime\)"):
        solve(TINY, lambda memory, runtime: [])
    with pytest.raises(InvalidProblem, match="solver is 3: choose from dp"):
        solve(TINY, 3)
    with pytest.raises(InvalidProblem, match="dp twice"):
        solver_infos(["dp", "dp"])


def test_every_solver_has_a_name_of_its_own():
    def greedy(problem, depth=1): ...

    given = ["greedy", greedy, functools.partial(greedy, depth=2), lambda p: [], lambda p: []]
    names = ["greedy", "greedy (yours)", "greedy (yours) (2)", "lambda", "lambda (2)"]
    assert [info.name for info in solver_infos(given)] == names


def every_other(problem):
    return np.arange(len(problem))[::STEP]


def last(count):
    def some(problem):
        return every_other(problem)[-count:]

    return some


def test_listed_functions_work_away_from_home():
    functions = {"a": last(1), "b": last(2), "c": lambda p: every_other(p)[:1], "d": lambda p: [1]}
    names = {}
    exec("\n".join(definition(function, name) for name, function in functions.items()), names)
    assert [list(names[name](TINY)) for name in functions] == [[2], [0, 2], [0], [1]]


def test_what_cannot_be_listed_is_marked():
    table = np.zeros(3)
    assert "table = ...  # Fill this in" in definition(lambda problem: table, "mine")
    assert "given_n = ...  # Fill this in" in definition(lambda problem, n=table: n, "mine")


def top(problem, count=1):
    return list(range(count))


def test_variants_are_named_and_listed_with_their_own_arguments():
    variants = [functools.partial(top, count=2), top, *(lambda p, k=k: [k] for k in (1, 2))]
    infos, names = solver_infos(variants), {}
    exec("\n".join(definition(info.function, info.name) for info in infos), names)
    assert [names[variable_for(info.name)](TINY) for info in infos] == [[0, 1], [0], [1], [2]]
    assert [info.name for info in solver_infos({"two": variants[0], "dp": "dp"})] == ["two", "dp"]
    with pytest.raises(InvalidProblem, match="needs a new one"):
        solver_infos({"dp": top})


def test_an_endless_generator_is_no_plan():
    with pytest.raises(InvalidPlan, match="no item 3"):
        solve(TINY, lambda problem: itertools.count())


def test_a_file_beside_the_package_is_the_users_own():
    assert is_library("knaplab.problem")
    assert not is_library(support.__name__)

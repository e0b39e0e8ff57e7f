"""Problems on which the linear bound prunes nothing, and each of `core`'s other ways."""

import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knaplab import PlanWarning, Problem, example, generate, solve
from knaplab.solvers.core.alternatives import Alternatives, _WorkBudget
from knaplab.solvers.support import control
from knaplab.solvers.support.integers import Instance
from tests.support import brute_force, hard_problem, plan_totals, traced_peak

WAYS = ["_meet_halves", "_bound_residues", "_fill_grid", "_search_beam", "_swap"]


def subset_sum(sizes, budget):
    return Problem(sizes, sizes, budget)


@pytest.mark.parametrize(
    ("problem", "optimum"),
    [
        (subset_sum([2**k for k in range(40)], 366_503_875_925), 366_503_875_925),
        (subset_sum([3**k for k in range(30)], 3**29 + 2 * 3**10), 3**29 + (3**11 - 1) // 2),
        (generate("odd-one-out", 1000, 2_500_001), 2_500_000),
        (generate("odd-one-out", 3000, 10**12 + 1), 10**12),
        (generate("powers-of-two", 100, 10**8), 10**8),
    ],
)
def test_they_are_proved_in_little_memory(problem, optimum):
    solution = solve(problem, ram_cap="100 MB")
    assert (plan_totals(solution), solution.status, solution.reason) == (optimum, "optimal", "")


def test_few_kinds_in_many_copies_need_few_states():
    problem = generate("transformer-like", 5000, 10**8)
    assert solve(problem).status == "optimal"
    assert traced_peak(lambda: solve(problem)) < 50e6


def test_sizes_just_off_a_grid_come_close():
    memory = example("gpt2").memory + np.random.default_rng(1).integers(0, 64, 117)
    assert solve(Problem(memory, memory / 2e9, "30%"), ram_cap="100 MB").gap < 5e-6


@pytest.mark.parametrize("way", WAYS)
@given(
    st.lists(
        st.tuples(st.integers(1, 40), st.integers(0, 2), st.integers(0, 3)), min_size=2, max_size=10
    ),
    st.sampled_from([1, 3, 256]),
    st.floats(0, 0.99),
    st.sampled_from([8, 2**16]),
)
def test_each_way_keeps_a_plan_that_fits_and_a_true_bound(way, kinds, factor, share, room):
    memory = np.array([factor * size + (odd == 0) for size, odd, _ in kinds])
    runtime = memory + [extra == 0 for _, _, extra in kinds]
    budget = int(memory.max() + share * (memory.sum() - memory.max()))
    order = np.argsort(-runtime / memory, kind="stable")
    split = int((memory[order].cumsum() <= budget).sum())
    greedy, rate = np.isin(np.arange(len(memory)), order[:split]), order[split]
    alternatives = Alternatives(
        Instance(memory, runtime, budget), greedy, (int(memory[rate]), int(runtime[rate]))
    )
    getattr(alternatives, way)(
        _WorkBudget(np.arange(len(memory)), 2**16, 80 * room, control.Control())
    )
    best = brute_force(Problem(memory, runtime, budget))
    assert memory.dot(alternatives.plan) <= budget
    assert runtime.dot(alternatives.plan) == alternatives.runtime <= best <= alternatives.ceiling
    if way == "_meet_halves" and room > 8:
        assert alternatives.runtime == alternatives.ceiling


def test_a_run_that_is_cut_short_is_never_worse_than_greedy():
    cut = 0
    for seed in range(40):
        problem = generate(["strongly", "subset", "inversely"][seed % 3], 600, 10**13, seed)
        early = solve(problem, time_limit=0)
        cut += early.reason == control.TIME_LIMIT
        assert early.bound >= plan_totals(early) >= solve(problem, "greedy").runtime_saved
    assert cut > 30


def test_with_no_cap_it_takes_half_of_the_free_memory_and_warns(monkeypatch):
    solve(hard_problem(), ram_cap="50 MB")
    monkeypatch.setattr(control, "available_memory", lambda: 100 * 10**6)
    with pytest.warns(PlanWarning, match="share of this machine's free memory.*ram_cap="):
        assert traced_peak(lambda: solve(hard_problem())) < 100e6


@pytest.mark.parametrize(
    ("solver", "options", "reason"),
    [
        ("core", {"ram_cap": "5 MB"}, "RAM cap"),
        ("core", {"time_limit": 0}, "time limit"),
        ("hirschberg", {"cells": 100}, "grid of 100 cells"),
        ("dp", {"cells": 100, "time_limit": 0}, "time limit"),
        ("greedy", {}, "does not search"),
    ],
)
def test_an_unproved_plan_says_why_and_a_limit_of_the_callers_gives_no_warning(
    solver, options, reason
):
    with warnings.catch_warnings(action="error"):
        solution = solve(hard_problem(), solver, **options)
    assert reason in solution.reason
    assert reason in repr(solution)

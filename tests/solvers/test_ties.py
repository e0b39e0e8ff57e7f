"""Equally good plans: which items they differ in, and which one is given."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knaplab import Problem, example, example_names, frontier, generate, solve
from knaplab.solvers.ties import Ties

ITEMS = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=8)


@given(ITEMS, st.integers(0, 16))
def test_the_tied_items_are_those_in_which_the_best_plans_differ(items, budget):
    problem = Problem(*zip(*items, strict=True), budget)
    plans = (np.arange(2 ** len(items))[:, None] >> np.arange(len(items)) & 1).astype(bool)
    plans = plans[plans @ problem.memory <= budget]
    best = plans[plans @ problem.runtime == (plans @ problem.runtime).max()]
    ties = Ties(solve(problem))
    assert ties.is_complete
    assert ties.tied_items().tolist() == (best.any(axis=0) & ~best.all(axis=0)).tolist()


def test_a_problem_of_many_kinds_says_that_ties_may_be_missed():
    assert not Ties(solve(generate("uncorrelated", 500))).is_complete


@pytest.mark.parametrize("name", example_names())
def test_the_frontier_gives_the_plan_of_solve(name):
    problem, curve = example(name), frontier(example(name))
    for budget in ("10%", "30%", "45%"):
        solution = solve(problem.with_budget(budget))
        assert curve.at(budget).saved == solution.saved
        assert solution.runtime_saved == curve.runtime_saved[curve.memory <= solution.memory][-1]

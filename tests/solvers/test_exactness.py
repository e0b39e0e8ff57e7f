import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knaplab import InvalidProblem, Problem, frontier, generate, solve
from knaplab.formats.examples import FAMILIES
from knaplab.solvers.registry import SOLVERS
from tests.support import brute_force, every_plan, plan_totals

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())
SEEDS = int(os.environ.get("KNAPLAB_SEEDS", 400))
NEAR_LIMIT = (2**63 - 1) // 10


@st.composite
def problems(draw, sizes, runtimes):
    """Up to ten items, drawn from a few kinds so that duplicates and equal ratios are common."""
    kinds = draw(st.lists(st.tuples(sizes, runtimes), min_size=1, max_size=10))
    if max(max(kind) for kind in kinds) < 10**15:
        kinds += [(2 * size, 2 * runtime) for size, runtime in kinds[:2]]
    items = draw(st.lists(st.sampled_from(kinds), max_size=10))
    memory, runtime = [size for size, _ in items], [runtime for _, runtime in items]
    budget = sum(size for size in memory if draw(st.booleans())) + draw(st.integers(-1, 2))
    return Problem(memory, runtime, max(0, budget))


SMALL = problems(st.integers(0, 60), st.integers(-3, 60))
HUGE = st.one_of(
    problems(st.integers(0, 60), st.one_of(st.just(1), st.integers(10**13, 10**13 + 50))),
    problems(st.integers(10**12, 10**12 + 99), st.integers(1, 10**13)),
    problems(st.integers(NEAR_LIMIT - 99, NEAR_LIMIT), st.integers(NEAR_LIMIT - 99, NEAR_LIMIT)),
    problems(st.integers(0, NEAR_LIMIT), st.integers(0, NEAR_LIMIT)),
)
FLOATS = problems(st.floats(0, 1e6), st.floats(-1, 1e6))


@pytest.mark.parametrize("solver", ["dp", "hirschberg", "ilp", "core"])
@given(SMALL)
def test_exact_solvers_match_brute_force(solver, problem):
    solution = solve(problem, solver)
    assert plan_totals(solution) == solution.runtime_saved == solution.bound == brute_force(problem)
    assert solution.status == "optimal"


@given(HUGE)
def test_core_is_exact_on_huge_numbers(problem):
    solution = solve(problem)
    assert plan_totals(solution) == solution.bound == brute_force(problem)


@pytest.mark.parametrize("solver", SOLVERS)
@given(st.one_of(SMALL, HUGE, FLOATS), st.integers(1, 300))
def test_every_plan_fits_and_every_bound_is_true(solver, problem, cells):
    solution, best = solve(problem, solver, cells=cells), brute_force(problem)
    saved = plan_totals(solution)
    assert solution.bound >= (best if isinstance(solution.bound, int) else float(best))
    assert solution.status == "feasible" or saved == best


@given(st.one_of(SMALL, HUGE))
def test_frontier_is_the_staircase_of_all_plans(problem):
    stairs = []
    for memory, runtime in sorted(every_plan(problem), key=lambda plan: (plan[0], -plan[1])):
        if not stairs or runtime > stairs[-1][1]:
            stairs.append((memory, runtime))
    curve = frontier(problem)
    assert list(zip(curve.memory.tolist(), curve.runtime_saved.tolist(), strict=True)) == stairs
    assert plan_totals(curve.at(problem.budget)) == brute_force(problem)


@given(st.one_of(SMALL, HUGE, FLOATS), st.integers(4, 20))
def test_a_thinned_frontier_keeps_its_promises(problem, points):
    curve, best = frontier(problem, max_points=points), brute_force(problem)
    solution = curve.at(problem.budget)
    saved = plan_totals(solution)
    assert len(curve) <= points
    assert solution.bound >= (best if isinstance(solution.bound, int) else float(best))
    if problem.memory.dtype.kind == "i":
        assert best - saved <= curve.tolerance


def mid_sized(seed):
    """Large enough for grouping, pairing, the count bounds and several words of history."""
    random = np.random.default_rng(seed)
    count, largest = int(random.integers(20, 260)), int(random.choice([12, 100, 1000]))
    memory = random.integers(1, largest, count)
    noise = random.integers(0, 3, count)
    runtime = [
        random.integers(1, largest, count),
        memory + largest // 10 + noise,
        np.maximum(1, memory - largest // 10) + noise,
        memory + np.where(memory % 6, 2, 3) * largest // 10,
        3 * -(-memory // 3),
        np.where(noise, memory * 4096, 1),
        2 * memory + (memory == 1),
        (largest * np.sqrt(4 - (memory / largest - 2) ** 2)).astype(int) + 1,
    ][seed % 8]
    if seed % 3 == 0:
        kinds = random.integers(0, random.integers(2, 20), count)
        memory, runtime = memory[kinds], runtime[kinds]
    if seed % 5 == 0:
        memory = memory + (largest * 2 ** random.integers(0, 5, count))
        runtime = memory + random.integers(-9, 9, count)
    return Problem(memory, runtime, int(memory.sum() * random.uniform(0.05, 0.95)))


def test_core_and_frontier_match_hirschberg():
    for seed in range(SEEDS):
        problem = mid_sized(seed)
        best = solve(problem, "hirschberg").runtime_saved
        solution = solve(problem)
        assert (solution.runtime_saved, solution.status) == (best, "optimal"), seed
        if seed % 7 == 0:
            curve = frontier(problem)
            assert 0 <= best - curve.at(problem.budget).runtime_saved <= curve.tolerance, seed
            assert curve.tolerance == 0 or problem.memory.sum() > 10**6, seed
            wide = Problem(problem.memory * 10**9 + 1, problem.runtime * 10**6 + 1, 0)
            wide = wide.with_budget(problem.budget * 10**9 + len(problem))
            assert solve(wide).runtime_saved // 10**6 == best, seed


@pytest.mark.parametrize("family", FAMILIES)
def test_large_grids_agree_whatever_the_threads(family):
    problem = generate(family, items=300, budget=400_000, seed=1)
    plans = [solve(problem, "hirschberg", threads=threads) for threads in (1, 2, 5)]
    assert plans[0].saved == plans[1].saved == plans[2].saved
    assert plans[0].runtime_saved == solve(problem).runtime_saved
    assert plans[0].runtime_saved == solve(problem, "dp").runtime_saved


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["kind"])
def test_cases_that_pytorch_gets_wrong(case, solver):
    def number(value):
        return float(value) if isinstance(value, str) else value

    columns = [[number(value) for value in case[field]] for field in ("memory", "runtime")]
    if case["runtime_saved"] is None:
        with pytest.raises(InvalidProblem, match=r"memory|runtime|budget"):
            Problem(*columns, number(case["budget"]))
    else:
        solution = solve(Problem(*columns, case["budget"]), solver)
        assert solution.runtime_saved <= case["runtime_saved"] <= solution.bound
        assert solution.runtime_saved == case["runtime_saved"] or solver == "greedy"


def test_a_large_frontier_says_how_far_it_was_thinned():
    for items, points in ((300, 2000), (50_000, 1000)):
        problem = generate("uncorrelated", items, budget=10**9)
        curve, best = frontier(problem, max_points=points), solve(problem).runtime_saved
        plan = curve.at(problem.budget)
        assert "thinned" in repr(curve)
        assert 0 < curve.tolerance < 0.02 * best
        assert best - curve.tolerance <= plan.runtime_saved <= best <= plan.bound


def test_totals_beyond_int64_are_exact_or_refused():
    assert solve(Problem([2**62] * 3, [1, 2, 3], 2**63)).saved == (1, 2)
    with pytest.raises(InvalidProblem, match=r"runtime totals .* beyond 64-bit"):
        solve(Problem([1, 1, 1], [2**62, 2**62 + 1, 2**62 + 2], 2))


def test_rounded_sizes_never_let_a_plan_through():
    solution = solve(Problem([1.0, 1e-30, 0.5], [5, 1, 1], 1.0))
    assert plan_totals(solution) <= 5 <= solution.bound


def test_a_frontier_of_long_floats_finds_an_exact_fit_and_pickles():
    sizes = [37501.060101230345, 0.0014093691800647014, 47.41356260589152, 754555337.946424]
    curve = pickle.loads(pickle.dumps(frontier(Problem(sizes, [1, 2, 9, 4], 0))))
    assert [curve.at(size).saved for size in sizes[1:3]] == [(1,), (2,)]

from hypothesis import given
from hypothesis import strategies as st

from knaplab import Problem, solve
from knaplab.solvers import walkthrough
from knaplab.solvers.walkthrough.branching import Fate, bounds

ITEMS = st.lists(st.tuples(st.integers(0, 15), st.integers(0, 20)), min_size=1, max_size=12)


@given(ITEMS, st.integers(1, 40))
def test_the_steps_end_where_the_solvers_do(items, budget):
    problem = Problem(*zip(*items, strict=True), budget)
    solution = solve(problem, "dp")
    table, window, recursion = (
        list(steps(problem))
        for steps in (walkthrough.table, walkthrough.window, walkthrough.hirschberg)
    )
    assert table[-1].saved == solution.saved
    assert table[-1].best == window[-1].best == solve(problem, "hirschberg").runtime_saved
    saved = list(recursion[-1].saved)
    assert problem.runtime[saved].sum() == recursion[-1].best == solution.runtime_saved
    assert problem.memory[saved].sum() <= budget
    for frame in table + window + recursion:
        assert frame.alive == sum(map(len, frame.rows + frame.profiles))
    assert max(frame.alive for frame in window + recursion) == 2 * (budget + 1)


@given(ITEMS, st.integers(1, 40))
def test_bounds_are_true_and_end_at_the_optimum(items, budget):
    problem = Problem(*zip(*items, strict=True), budget)
    frames = list(bounds(problem))
    saved, best = list(frames[-1].saved), solve(problem).runtime_saved
    assert frames[-1].best == problem.runtime[saved].sum() == best
    assert problem.memory[saved].sum() <= budget
    assert all(sum(share < 1 for share in frame.shares.values()) <= 1 for frame in frames)
    leaves = [node for node in frames[-1].nodes if node.fate is not Fate.BRANCHED]
    assert sum(2 ** (len(items) - len(node.fixed)) for node in leaves) == 2 ** len(items)
    for node in frames[-1].nodes[:20]:
        used, gain = (sum(items[n][k] for n in node.fixed if node.fixed[n]) for k in (0, 1))
        rest = [each for n, each in enumerate(items) if n not in node.fixed] or [(0, 0)]
        if used <= budget:
            below = solve(Problem(*zip(*rest, strict=True), budget - used)).runtime_saved
            assert gain + below <= node.bound

from hypothesis import given
from hypothesis import strategies as st

from knaplab import Problem, solve
from knaplab.solvers import walkthrough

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

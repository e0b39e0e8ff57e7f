import numpy as np
import pytest

from knaplab import InvalidProblem, generate
from knaplab.formats.examples import FAMILIES


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_seeded_and_totals_twice_its_budget(family):
    problem = generate(family, items=2000, budget="1 GB", seed=3)
    assert problem == generate(family.split("-")[0], 2000, 10**9, 3)
    assert not np.array_equal(problem.memory, generate(family, 2000, 10**9, 4).memory)
    assert problem.memory.sum() == pytest.approx(2e9, rel=0.06)
    assert min(problem.memory.min(), problem.runtime.min()) >= 1
    assert len(generate(family, 10, 0)) == 10


def test_families_have_their_shapes():
    def excess(family):
        problem = generate(family, 1000, 250_000)
        return set((problem.runtime - problem.memory).tolist())

    assert (excess("strongly"), excess("inversely"), excess("subset")) == ({100}, {-100}, {0})
    assert max(map(abs, excess("weakly"))) == 100
    assert len(excess("transformer")) <= 7


def test_wrong_arguments_are_named():
    for arguments, cause in [(("even",), "family"), (("weakly", -1), "items")]:
        with pytest.raises(InvalidProblem, match=cause):
            generate(*arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_with_a_total_the_items_do_not_depend_on_the_budget(family):
    low, high = (generate(family, 100, budget, total="7.6 MB") for budget in ("4.1 MB", "100%"))
    assert low.with_budget(high.budget) == high
    assert high.budget == high.memory.sum() == pytest.approx(7.6e6, rel=0.25)
    assert generate(family, 100, "3.8 MB", total="7.6 MB") == generate(family, 100, "3.8 MB")

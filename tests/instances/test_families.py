import numpy as np
import pytest

from knaplab import InvalidProblem, generate
from knaplab.instances import FAMILIES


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

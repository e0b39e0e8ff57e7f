import pytest

from knaplab import InvalidProblem
from knaplab.formats.examples import example, example_names


def test_the_names_are_sorted_and_include_the_first_models():
    names = example_names()
    assert names == tuple(sorted(names))
    assert {"bert-base", "gpt2", "llama3-8b", "resnet50"} <= set(names)


@pytest.mark.parametrize("name", example_names())
def test_each_model_is_described_and_leaves_a_choice_to_make(name):
    problem = example(name)
    assert problem.title and problem.names and problem.ops and problem.modules
    assert problem.runtime_unit == "FLOPs"
    assert {"inputs", "torch", "backend", "precision"} <= set(problem.about)
    assert problem.budget == problem.full_memory * 3 // 10
    assert problem.budget < problem.memory.sum()


def test_a_model_is_read_once():
    assert example("gpt2") is example("gpt2")


@pytest.mark.parametrize("name", ["gpt3", "../models/gpt2", ["gpt2"], None])
def test_an_unknown_name_lists_the_known_ones(name):
    with pytest.raises(InvalidProblem, match=r"no example .*bert-base, gpt2"):
        example(name)

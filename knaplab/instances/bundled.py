"""The knapsacks of real models that ship with the package."""

from functools import cache
from pathlib import Path

from knaplab.errors import InvalidProblem
from knaplab.formats import read
from knaplab.problem import Problem

_MODELS = Path(__file__).with_name("models")


def example_names() -> tuple[str, ...]:
    """Return the names that `example` takes, in alphabetical order."""
    return tuple(sorted(path.stem for path in _MODELS.glob("*.json")))


def example(name: str) -> Problem:
    """Return the knapsack that PyTorch built for one training step of a real model.

    Parameters
    ----------
    name
        One of `example_names`, such as "llama3-8b".

    Returns
    -------
    Problem
        Memory in bytes and runtime in FLOPs, under a budget of 30%.
    """
    names = example_names()
    if name not in names:
        raise InvalidProblem(f"There is no example {name!r:.60}: choose from {', '.join(names)}.")
    return _read_model(name)


@cache
def _read_model(name: str) -> Problem:
    return read(_MODELS / f"{name}.json")

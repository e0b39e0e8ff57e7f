"""The training steps of real models that ship with the package."""

from functools import cache
from pathlib import Path

from knaplab.errors import InvalidProblem
from knaplab.peak.graph.files import read_step
from knaplab.peak.graph.step import Step

_FOLDER = Path(__file__).with_name("steps")
_SUFFIX = ".json.gz"


def step_names() -> tuple[str, ...]:
    """Return the names that `example_step` takes, in alphabetical order."""
    return tuple(sorted(path.name.removesuffix(_SUFFIX) for path in _FOLDER.glob(f"*{_SUFFIX}")))


@cache
def example_step(name: str) -> Step:
    """Return one training step of a real model, such as "llama3-8b": one of `step_names`."""
    if name not in step_names():
        raise InvalidProblem(
            f"There is no example step {name!r:.60}: choose from {', '.join(step_names())}."
        )
    return read_step(_FOLDER / f"{name}{_SUFFIX}")

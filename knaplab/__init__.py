"""Choose which activations to save and which to recompute, and see what the choice costs."""

from typing import TYPE_CHECKING, Any

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.formats import read, write
from knaplab.instances import example, generate
from knaplab.problem import Problem, Solution, Status
from knaplab.profiling.supervisor import measure
from knaplab.run import Outcome, Run
from knaplab.solvers import frontier, solve

if TYPE_CHECKING:
    from knaplab.solvers.curve import Frontier

__all__ = [
    "Frontier",
    "InvalidProblem",
    "OutOfMemory",
    "Outcome",
    "Problem",
    "Run",
    "Solution",
    "Status",
    "example",
    "frontier",
    "generate",
    "measure",
    "read",
    "solve",
    "write",
]


def __getattr__(name: str) -> Any:
    """`Frontier` needs numba, so it is imported only when it is asked for."""
    if name != "Frontier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from knaplab.solvers.curve import Frontier

    return Frontier

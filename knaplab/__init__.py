"""Choose which activations to save and which to recompute, and see what the choice costs."""

from typing import TYPE_CHECKING, Any

from knaplab.checking import CheckReport, check
from knaplab.errors import InvalidPlan, InvalidProblem, OutOfMemory
from knaplab.formats import read
from knaplab.instances import example, example_names, generate
from knaplab.problem import Problem, Solution, Status
from knaplab.profiling.experiments import race, sweep
from knaplab.profiling.supervisor import measure
from knaplab.results import Results, read_runs, write
from knaplab.run import Outcome, Run
from knaplab.solvers import frontier, solve

if TYPE_CHECKING:
    from knaplab.solvers.curve import Frontier

__all__ = [
    "CheckReport",
    "Frontier",
    "InvalidPlan",
    "InvalidProblem",
    "OutOfMemory",
    "Outcome",
    "Problem",
    "Results",
    "Run",
    "Solution",
    "Status",
    "check",
    "example",
    "example_names",
    "frontier",
    "generate",
    "measure",
    "race",
    "read",
    "read_runs",
    "solve",
    "sweep",
    "write",
]


def __getattr__(name: str) -> Any:
    """`Frontier` needs numba, so it is imported only when it is asked for."""
    if name != "Frontier":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from knaplab.solvers.curve import Frontier

    return Frontier

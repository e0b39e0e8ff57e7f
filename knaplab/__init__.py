"""Choose which activations to save and which to recompute, and see what the choice costs."""

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.formats import read, write
from knaplab.instances import example, generate
from knaplab.problem import Problem, Solution
from knaplab.profiling.supervisor import measure
from knaplab.solvers import frontier, solve

__all__ = [
    "InvalidProblem",
    "OutOfMemory",
    "Problem",
    "Solution",
    "example",
    "frontier",
    "generate",
    "measure",
    "read",
    "solve",
    "write",
]

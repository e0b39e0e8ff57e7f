"""Choose which activations to save and which to recompute, and see what the choice costs."""

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.problem import Problem, Solution

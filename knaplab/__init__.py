"""Choose which activations to save and which to recompute, and see what the choice costs."""

from knaplab.errors import InvalidPlan, InvalidProblem, OutOfMemory, PlanWarning
from knaplab.experiments.checking import CheckReport, check
from knaplab.experiments.display import curve_chart  # noqa: F401  It registers Frontier's chart.
from knaplab.experiments.racing import race, sweep
from knaplab.experiments.results import Results, read_runs, write
from knaplab.experiments.run import Outcome, Run
from knaplab.experiments.supervisor import measure
from knaplab.formats import read
from knaplab.formats.examples import example, example_names, generate, suite
from knaplab.problem import Problem, Solution, Status
from knaplab.solvers.frontier import Frontier
from knaplab.solving import frontier, solve

__version__ = "0.2.0"
__all__ = [
    "CheckReport",
    "Frontier",
    "InvalidPlan",
    "InvalidProblem",
    "OutOfMemory",
    "Outcome",
    "PlanWarning",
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
    "suite",
    "sweep",
    "write",
]

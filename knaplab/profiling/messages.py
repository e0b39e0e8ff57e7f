"""What a measuring process and its worker tell each other. Progress travels as a bare float."""

from typing import NamedTuple

from knaplab.problem import Problem, Status
from knaplab.profiling.shipping import Parcel
from knaplab.run import Outcome
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.instance import Mask

Frame = tuple[str, int, str]  # A file, a line and a function.

TICK_SECONDS = 0.02


class Job(NamedTuple):
    """``parcel`` holds a solver that is not ours. Its stack goes to ``stack_file`` if it stops."""

    problem: Problem
    solver: str
    control: Control
    hard_cap: int | None
    parcel: Parcel | None = None
    stack_file: str = ""
    is_warm_up: bool = False
    keeps_state: bool = False  # Go on with the function as the last such job left it.


class Tick(NamedTuple):
    """A warm-up goes on. Importing and compiling count as loading."""

    is_loading: bool


class Compiling(NamedTuple):
    """One of our kernels was not on the disk."""


class Started(NamedTuple):
    clock: float
    baseline: int


class Finished(NamedTuple):
    """``proof`` is a plan's status, bound and reason. A function gives none."""

    outcome: Outcome
    seconds: float
    peak_bytes: int
    plan: Mask | None = None
    proof: tuple[Status, int | float, str] | None = None
    message: str = ""
    stack: tuple[Frame, ...] = ()

"""What a measuring process and its worker tell each other. Progress travels as a bare float."""

from typing import NamedTuple

from knaplab.problem import Problem, Status
from knaplab.run import Outcome
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.instance import Mask


class Job(NamedTuple):
    problem: Problem
    solver: str
    control: Control
    hard_cap: int | None


class Started(NamedTuple):
    clock: float
    baseline: int


class Finished(NamedTuple):
    """``proof`` is a plan's status, bound and reason. PyTorch's solvers give none."""

    outcome: Outcome
    seconds: float
    peak_bytes: int
    plan: Mask | None = None
    proof: tuple[Status, int | float, str] | None = None

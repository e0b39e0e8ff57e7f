"""One call of `scipy.optimize.milp`, in a child process that is kept for the next call.

HiGHS cannot be interrupted, overruns its time limit while presolving, has no memory limit and
prints to the standard output. A child process solves all four.
"""

import math
import threading
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import OutOfMemory
from knaplab.solvers.support import child
from knaplab.solvers.support.child import Child, ChildLimits
from knaplab.solvers.support.control import Control
from knaplab.units import format_size

Floats = NDArray[np.floating[Any]]
Program = tuple[Floats, list[Floats], list[float], float, int | None]
Result = tuple[Floats | None, float]

_GRACE_SECONDS = 0.5
_local = threading.local()


def maximise(
    gains: Floats,
    rows: list[Floats],
    limits: list[float],
    seconds: float,
    control: Control,
    nodes: int | None = None,
) -> Result:
    """Choose 0 or 1 of each item. Return the choice, if one was found, and HiGHS's bound."""
    program = gains, rows, limits, seconds, nodes
    if control.supervised:
        return call_milp(program)
    process: Child | None = vars(_local).pop("process", None)
    try:
        if process is None or not process.is_running():
            process = Child(call_milp)
            with control.clock_stopped():  # Loading SciPy counts against neither limit.
                _load_scipy(process)
        result = _answer(process, program, control)
    except BaseException:
        if process:
            process.close()
        raise
    _local.process = process
    return result


def _load_scipy(process: Child) -> None:
    process.send((np.ones(1), [np.ones(1)], [1.0], math.inf, None))
    try:
        process.wait(ChildLimits(time.monotonic() + child.START_SECONDS))
    except child.ChildFailed as failure:
        raise RuntimeError(f"ilp failed: its process did not start ({failure!r}).") from None


def _answer(process: Child, program: Program, control: Control) -> Result:
    room = control.room()
    cap = child.resident_bytes(process.pid) + room
    process.send(program)
    try:
        limits = ChildLimits(control.deadline + _GRACE_SECONDS, cap)
        result: Result = process.wait(limits, lambda *_: control.may_continue())
    except child.Overdue:
        process.close()
        return None, math.inf
    except child.OverCap:
        advice = "Use the solver 'core'."
        raise OutOfMemory(f"ilp needs more than {format_size(room)}. {advice}") from None
    except child.ChildFailed as failure:
        raise RuntimeError(f"ilp failed: {failure}") from None
    return result


def call_milp(program: Program, send: object = None) -> Result:
    from scipy.optimize import Bounds, LinearConstraint, milp

    gains, rows, limits, seconds, nodes = program
    result = milp(
        -gains,
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(np.array(rows), ub=limits),
        # The default gap of 1e-4 would call a plan optimal that is not.
        options={"mip_rel_gap": 0, "time_limit": max(seconds, 0), "node_limit": nodes},
    )
    if "memory" in result.message.lower():
        raise MemoryError
    return result.x, math.inf if result.mip_dual_bound is None else -result.mip_dual_bound

"""One call of `scipy.optimize.milp`, in a child process that can be ended.

HiGHS cannot be interrupted, overruns its time limit while presolving, knows no memory limit and
prints to the standard output. A child process solves all four. It is kept for the next call.
"""

import math
import threading
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import OutOfMemory
from knaplab.solvers.support.child import START_SECONDS, Child, serve
from knaplab.solvers.support.control import Control
from knaplab.units import format_size

Floats = NDArray[np.floating[Any]]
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
    job = (gains, rows, limits, seconds, nodes)
    if control.supervised:
        return _call_milp(job)
    child: Child | None = vars(_local).pop("child", None)
    try:
        if child is None or not child.is_running():
            child = Child(__name__)
            # A first call loads SciPy, which counts against neither the clock nor the cap.
            with control.clock_stopped():
                child.send((np.ones(1), [np.ones(1)], [1.0], math.inf, None))
                if child.receive(START_SECONDS) is None:
                    raise RuntimeError(
                        f"ilp failed: its process did not start in {START_SECONDS} s."
                    )
        result = _await(child, job, control)
    except BaseException:
        if child:
            child.close()
        raise
    _local.child = child
    return result


def _await(child: Child, job: tuple[Any, ...], control: Control) -> Result:
    baseline, room = child.resident_bytes(), control.room()
    child.send(job)
    while (reply := child.receive(0.02)) is None:
        control.may_continue()
        if time.monotonic() > control.deadline + _GRACE_SECONDS:
            child.close()
            return None, math.inf
        if child.resident_bytes() - baseline > room:
            reply = MemoryError()
            break
    if isinstance(reply, MemoryError):
        raise OutOfMemory(f"ilp needs more than {format_size(room)}. Use the solver 'core'.")
    if isinstance(reply, Exception):
        raise RuntimeError(f"ilp failed: {reply}")
    return reply[0], reply[1]


def _call_milp(job: tuple[Any, ...]) -> Result:
    from scipy.optimize import Bounds, LinearConstraint, milp

    gains, rows, limits, seconds, nodes = job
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


if __name__ == "__main__":
    serve(lambda job, send: _call_milp(job))

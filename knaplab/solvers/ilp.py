"""Integer programming with SciPy's `milp`. Its bound is trusted only for small numbers."""

import math
import time

import numpy as np

from knaplab.solvers import greedy
from knaplab.solvers.support import highs, needs
from knaplab.solvers.support.control import TIME_LIMIT, Control
from knaplab.solvers.support.integers import Incumbent, Instance
from knaplab.units import Mask

# HiGHS works to tolerances near 1e-6. With sizes of 1e8, or runtimes of 1e7, it has called a
# worse plan optimal.
_TRUSTED_MEMORY = 10**7
_TRUSTED_RUNTIME = 10**6
_TRUSTED_TOTAL = 10**8
_ROUNDS = 8


def solve(instance: Instance, control: Control) -> Incumbent:
    control.require(needs.ilp(len(instance.memory)), "ilp", "Use the solver 'core'.")
    memory, runtime, budget = instance
    best, bound = greedy.best_plan(instance), greedy.linear_bound(instance)
    # Whole numbers stay whole where they can. Huge ones are scaled by a power of two.
    memory_scale, runtime_scale = _scale(budget), _scale(int(runtime.max()))
    trusted = (
        budget <= _TRUSTED_MEMORY
        and runtime.max() <= _TRUSTED_RUNTIME
        and runtime.sum() <= _TRUSTED_TOTAL
    )
    rows, limits = [memory * memory_scale], [budget * memory_scale]
    for _ in range(_ROUNDS):
        if not control.may_continue():
            break
        seconds = control.deadline - time.monotonic()
        choice, ceiling = highs.maximise(runtime * runtime_scale, rows, limits, seconds, control)
        if choice is None:
            break
        plan: Mask = choice > 0.5  # Ones come back as 0.9999999 or 1.0000001.
        over_budget = memory.dot(plan) > budget
        if over_budget:  # Its tolerance let this plan through: forbid it, and ask again.
            rows.append(plan.astype(np.float64))
            limits.append(float(plan.sum() - 1))
        plan = greedy.topped_up(instance, plan)
        if runtime.dot(plan) >= runtime.dot(best):
            best = plan
        if trusted and math.isfinite(ceiling):
            proved = math.floor(ceiling / runtime_scale + 0.5)
            if proved >= runtime.dot(best):
                bound = min(bound, proved)
        if not over_budget:
            break
    reason = "HiGHS's tolerances could hide a better plan among numbers this large"
    return Incumbent(best, bound, reason if control.may_continue() else TIME_LIMIT)


def _scale(largest: int) -> float:
    return 2.0 ** min(0, 30 - largest.bit_length())

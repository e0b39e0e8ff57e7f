"""Steepest ascent over single exchanges, which fills the last few bytes between similar sizes."""

import numpy as np

from knaplab.solvers.support.instance import Instance, Mask

_MOST_PAIRS = 250_000


def climb(instance: Instance, plan: Mask, pairs: int) -> Mask:
    """Add or exchange an item while that gains, looking at about ``pairs`` moves in all."""
    # A last item of no size stands for "nothing", so that adding is an exchange too.
    memory, runtime = np.append(instance.memory, 0), np.append(instance.runtime, 0)
    plan, room = plan.copy(), instance.budget - int(instance.memory.dot(plan))
    while True:
        saved, others = (
            np.flatnonzero(np.append(plan, True)),
            np.flatnonzero(np.append(~plan, True)),
        )
        pairs -= len(saved) * len(others)
        if pairs < 0 or len(saved) * len(others) > _MOST_PAIRS:
            break
        growth = memory[others] - memory[saved, None]
        worth = np.where(growth <= room, runtime[others] - runtime[saved, None], 0)
        out, into = np.unravel_index(worth.argmax(), worth.shape)
        if worth[out, into] <= 0:
            break
        room -= int(growth[out, into])
        plan ^= np.isin(np.arange(len(plan)), (saved[out], others[into]))
    return plan

"""A guess at the best plan, from the prices that gave the count bound.

Where that bound is tight, the best plan may lie far from the greedy one, and the core is slow to
reach it. The prices settle most items clearly. The few that they leave nearly indifferent differ
widely in size, so a small search among them can fill the budget well.
"""

from collections.abc import Callable

import numpy as np

from knaplab.solvers.support.instance import Instance, Mask, Records

_ITEMS = 20


def guess(instance: Instance, sides: Records, search: Callable[[Instance], Mask]) -> Mask:
    """Return a plan that fits. It is empty if the settled items alone do not."""
    memory, runtime, budget = instance
    plan = np.zeros(len(memory), dtype=np.bool_)
    if len(memory) <= 2 * _ITEMS:
        return plan
    side = sides[sides["ceiling"].argmax()]
    surplus = runtime - side["per_byte"] * memory - side["per_item"]
    doubt = np.abs(surplus)
    # Not argpartition, whose choice among equals depends on the processor.
    close = np.flatnonzero(doubt <= np.partition(doubt, _ITEMS)[_ITEMS])
    close = close[np.argsort(doubt[close], kind="stable")[:_ITEMS]]
    settled: Mask = surplus > 0
    settled[close] = False
    room = budget - int(memory.dot(settled))
    if room < 0:
        return plan
    close = close[memory[close] <= room]
    all_fit = memory[close].sum() <= room
    settled[close] = all_fit or search(Instance(memory[close], runtime[close], room))
    return settled

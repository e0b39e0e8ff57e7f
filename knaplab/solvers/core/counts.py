"""Cardinality bounds: Lagrangian bounds from the number of items in a plan.

The linear bound saves ``split`` items and a part of one. A real plan saves at most ``split``, or
at least one more. Charging a price for each byte and for each item bounds either case, and any
prices give a true bound, so floats may search for good ones. Where runtime follows size closely,
this bound is met and the linear one is far off.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knaplab.solvers.support.integers import Instance, Records
from knaplab.solvers.support.kernels import kernel
from knaplab.units import Mask

Floats = NDArray[np.float64]

_PROBES = 16
_ITEMS = 20  # Those that `guess` searches among.
_ROUNDING = 1e-14  # Of the magnitudes summed: some forty times a compensated sum's worst error.


@kernel
def tighten(search: Any, side: Any, items: Records) -> None:
    """Search for a side's price per item. The bound is convex in it, so tangents close in."""
    count, sign = search.split + (side.sign > 0), -side.sign
    scratch = np.empty((2, len(items)))
    part = (search.budget - search.memory) / search.break_memory
    low, low_bound = 0.0, search.runtime + part * search.break_runtime
    low_slope = sign * (count - search.split - part)
    high = high_bound = high_slope = 0.0
    price = sign * _intercept(items)
    if not price > 0:
        price = float(search.break_runtime)
    for _ in range(_PROBES):
        per_byte, taken = _break_price(items, search.budget, sign * price, scratch)
        bound = _bound(items, search.budget, count, per_byte, sign * price)
        if bound < side.ceiling:
            side.ceiling, side.per_byte, side.per_item = bound, per_byte, sign * price
        slope = sign * (count - taken)
        if slope < 0:
            low, low_bound, low_slope = price, bound, slope
        else:
            high, high_bound, high_slope = price, bound, slope
        if side.ceiling < search.best + 1 or high_slope == low_slope:
            return
        if high == 0:
            price *= 4
            continue
        price = (high_bound - low_bound + low_slope * low - high_slope * high) / (
            low_slope - high_slope
        )
        lowest = low_bound + low_slope * (price - low)
        if not low < price < high or np.floor(lowest) >= np.floor(side.ceiling):
            return


@kernel
def _intercept(items: Records) -> float:
    """The runtime at no size, on the line that fits the items best: a first guess at the price."""
    x = y = xx = xy = 0.0
    for item in items:
        size, cost = float(item.memory), float(item.runtime)
        x, y, xx, xy = x + size, y + cost, xx + size * size, xy + size * cost
    spread = len(items) * xx - x * x
    return (y * xx - x * xy) / spread if spread > 0 else 0.0


@kernel
def _break_price(
    items: Records, budget: int, per_item: float, scratch: Floats
) -> tuple[float, float]:
    """Fill the budget by ratio after the charge. Return the last ratio, and the items taken."""
    ratio, size = scratch[0], scratch[1]
    start = stop = 0
    for item in items:
        ratio[stop], size[stop] = (item.runtime - per_item) / item.memory, item.memory
        stop += item.runtime > per_item
    room = float(budget)
    while start < stop:
        pivot = ratio[start + (start + 31 * stop) * 2654435761 % (stop - start)]
        first, better = _gather(ratio, size, start, stop, np.nextafter(pivot, np.inf))
        if better > room:
            stop = first
            continue
        last, equal = _gather(ratio, size, first, stop, pivot)
        if better + equal > room:
            return pivot, first + (last - first) * (room - better) / equal
        start, room = last, room - better - equal
    return 0.0, float(start)


@kernel
def _gather(ratio: Floats, size: Floats, start: int, stop: int, least: float) -> tuple[int, float]:
    """Move ratios of at least ``least`` to the front. Return where they end, and their size."""
    front, total = np.uint64(start), 0.0
    for place in range(np.uint64(start), np.uint64(stop)):
        own, weight = ratio[place], size[place]
        ratio[place], size[place] = ratio[front], size[front]
        ratio[front], size[front] = own, weight
        front += np.uint64(own >= least)
        total += weight * (own >= least)
    return int(np.int64(front)), total


@kernel
def _bound(items: Records, budget: int, count: int, per_byte: float, per_item: float) -> float:
    """The worth of the budget and the count at these prices, plus each item's surplus."""
    total = lost = 0.0
    magnitude = per_byte * budget + abs(per_item) * (count + len(items))
    for item in items:
        charge = per_byte * item.memory
        term = max(0.0, item.runtime - charge - per_item) - lost
        lost, total = (total + term - total) - term, total + term
        magnitude += item.runtime + charge
    return per_byte * budget + per_item * count + total + _ROUNDING * magnitude


def guess(instance: Instance, sides: Records, search: Callable[[Instance], Mask]) -> Mask:
    """Guess the best plan from the bound's prices. It is empty if the settled items do not fit.

    Where the bound is tight, the best plan may be far from the greedy one, and the core is slow to
    reach it. The prices settle most items, and a small search among the others fills the budget.
    """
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

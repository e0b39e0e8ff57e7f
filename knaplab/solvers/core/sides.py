"""The next items to try on either side of the break, sorted and grouped only when reached."""

from typing import Any

from knaplab.solvers.support import ratios
from knaplab.solvers.support.compiled import kernel, product_at_least
from knaplab.solvers.support.instance import Integers, Records
from knaplab.solvers.support.states import Ratio


@kernel
def worth_flipping(search: Any, sides: Records, sign: int, item: Any) -> bool:
    """Whether, by the linear and the count bounds, a plan with this item flipped could be best."""
    runtime = search.runtime + sign * item.runtime - search.best - 1
    memory = search.memory + sign * item.memory - search.budget
    if not product_at_least(runtime, search.break_memory, memory, search.break_runtime):
        return False
    for side in sides:
        surplus = item.runtime - side.per_byte * item.memory - side.per_item
        if side.ceiling + min(0.0, sign * surplus) >= search.best + 1:
            return True
    return False


@kernel
def next_kind(search: Any, sides: Records, side: Any, items: Records, spans: Integers) -> None:
    """Move a side on to its nearest run of identical items that is worth flipping, if any."""
    end = -side.sign
    side.copies, side.bundle = 0, 1
    while side.depth:
        side.depth -= 1
        top = ratios.slot(end, side.depth)
        start = stop = spans[top, 0]
        for item in items[start : spans[top, 1]]:
            if worth_flipping(search, sides, side.sign, item):
                ratios.swap(item, items[stop])
                stop += 1
        if start == stop:
            continue
        first, last = ratios.partition(items, start, stop)
        better, worse = (start, first), (last, stop)
        near, far = (better, worse) if side.sign > 0 else (worse, better)
        side.depth = ratios.push(spans, end, side.depth, far[0], far[1])
        if near[0] == near[1]:
            side.start, side.copies = first, last - first
            return
        side.depth = ratios.push(spans, end, side.depth, first, last)
        side.depth = ratios.push(spans, end, side.depth, near[0], near[1])


@kernel
def take_bundle(side: Any, items: Records, step: Any) -> None:
    """Take 1, 2, 4, ... copies at a time: any number of them is a sum of these bundles."""
    item = items[side.start]
    step.start, step.copies = side.start, min(side.bundle, side.copies)
    step.memory = side.sign * step.copies * item.memory
    step.runtime = side.sign * step.copies * item.runtime
    side.start += step.copies
    side.copies -= step.copies
    side.bundle *= 2


@kernel
def is_dominated(sign: int, item: Any, earlier: Records) -> bool:
    """Whether a fathomed step on the same side was at least as good a change as this item.

    A plan could then swap this item for that step, and every plan with that step has a match.
    """
    memory, runtime = sign * item.memory, sign * item.runtime
    for step in earlier:
        if step.fathomed == sign and step.memory <= memory and step.runtime >= runtime:
            return True
    return False


@kernel
def next_ratio(side: Any, items: Records) -> Ratio:
    """The best rate at which a side still trades. An empty one gains nothing, or sheds nothing."""
    if side.copies:
        return items[side.start].memory, items[side.start].runtime
    return (1, 0) if side.sign > 0 else (0, 1)

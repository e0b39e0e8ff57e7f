"""Items ordered by runtime per byte, only as far as needed: quicksort, a partition at a time."""

from typing import Any

import numpy as np

from knaplab.solvers.support.compiled import kernel, product_at_least
from knaplab.solvers.support.instance import Integers, Records

ITEM = np.dtype([("memory", np.int64), ("runtime", np.int64), ("index", np.int64)])


@kernel
def load(items: Records, memory: Integers, runtime: Integers) -> None:
    for index in range(len(items)):
        item = items[index]
        item.memory, item.runtime, item.index = memory[index], runtime[index], index


@kernel
def swap(a: Any, b: Any) -> None:
    a.memory, b.memory = b.memory, a.memory
    a.runtime, b.runtime = b.runtime, a.runtime
    a.index, b.index = b.index, a.index


@kernel
def _scramble(number: int) -> int:
    """A fixed shuffle, in place of a random seed. numba lets only unsigned products wrap."""
    return int(np.int64(np.uint64(number) * np.uint64(0x2545F4914F6CDD1D)))


@kernel
def partition(items: Records, start: int, stop: int) -> tuple[int, int]:
    """Arrange a span as better items, copies of one item, worse items. Return the copies' span.

    Equal ratios are ordered by size, so that identical items meet. The loops do not branch on the
    comparison, which a processor would mispredict half the time.
    """
    pivot = items[start + (_scramble(start + 31 * stop) >> 24) % (stop - start)]
    memory, runtime = pivot.memory, pivot.runtime
    first = start
    for item in items[start:stop]:
        no_worse = product_at_least(item.runtime, memory, runtime, item.memory)
        no_better = product_at_least(runtime, item.memory, item.runtime, memory)
        better = no_worse & ((not no_better) | (item.memory < memory))
        swap(item, items[np.uint64(first)])
        first += better
    last = first
    for item in items[first:stop]:
        if (item.memory == memory) & (item.runtime == runtime):
            swap(item, items[last])
            last += 1
    return first, last


@kernel
def find_break(items: Records, budget: int, spans: Integers) -> tuple[int, int, int]:
    """Put first the best items that fit, and return their count and the numbers of spans.

    The item after them is the break item: the first that greedy filling has no room for. The
    spans set aside are stacked in ``spans``, those before the break from the front and those after
    it from the back, with the nearest on top.
    """
    start, stop, room = 0, len(items), budget
    before = after = np.int64(0)
    while True:
        first, last = partition(items, start, stop)
        better = 0
        for item in items[start:first]:
            better += item.memory
        if better > room:
            after = push(spans, -1, push(spans, -1, after, last, stop), first, last)
            stop = first
            continue
        split = first + min(last - first, (room - better) // items[first].memory)
        before = push(spans, 1, push(spans, 1, before, start, first), first, split)
        if split < last:
            after = push(spans, -1, push(spans, -1, after, last, stop), split, last)
            return split, int(before), int(after)
        start, room = last, room - better - (last - first) * items[first].memory


@kernel
def slot(end: int, depth: Any) -> Any:
    """Where a stack that grows from the front (1) or from the back (-1) keeps an entry."""
    return depth if end > 0 else -1 - depth


@kernel
def push(spans: Integers, end: int, depth: Any, start: int, stop: int) -> Any:
    if start == stop:
        return depth
    spans[slot(end, depth), 0], spans[slot(end, depth), 1] = start, stop
    return depth + 1

"""The greedy solver, and the linear-relaxation bound that the same order gives.

For the bound, and for `core`, items are ordered by runtime per byte only as far as is needed:
quicksort, one partition at a time.
"""

from typing import Any

import numpy as np

from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.integers import Incumbent, Instance, Records
from knaplab.solvers.support.kernels import kernel, product_at_least
from knaplab.units import Integers, Mask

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
    """The index of an entry in a stack that grows from the front (1) or from the back (-1)."""
    return depth if end > 0 else -1 - depth


@kernel
def push(spans: Integers, end: int, depth: Any, start: int, stop: int) -> Any:
    if start == stop:
        return depth
    spans[slot(end, depth), 0], spans[slot(end, depth), 1] = start, stop
    return depth + 1


def solve(instance: Instance, control: Control) -> Incumbent:
    control.require(
        needs.greedy(len(instance.memory)), "greedy", "Raise the cap, or plan fewer items."
    )
    return answer(instance)


def answer(instance: Instance) -> Incumbent:
    return Incumbent(best_plan(instance), linear_bound(instance), "greedy does not search")


def best_plan(instance: Instance) -> Mask:
    """The greedy plan, or the best single item where that saves more."""
    memory, runtime, _ = instance
    plan = topped_up(instance, np.zeros(len(memory), dtype=np.bool_))
    if runtime.max() > runtime.dot(plan):
        plan = topped_up(instance, np.arange(len(memory)) == runtime.argmax())
    return plan


def topped_up(instance: Instance, plan: Mask) -> Mask:
    """Drop the worst items until a plan fits, then add the best that still do."""
    memory, runtime, budget = instance
    order = np.argsort(-(runtime / memory), kind="stable")
    _fill(memory, order, budget - int(memory.dot(plan)), plan)
    return plan


def linear_bound(instance: Instance) -> int:
    """The runtime saved if the break item could be saved in part. No real plan does better."""
    items = np.empty(len(instance.memory), dtype=ITEM)
    memory, runtime, split = _break_totals(items, *instance)
    size, cost, _ = items[split].item()
    return int(runtime + (instance.budget - memory) * cost // size)


@kernel
def _fill(memory: Integers, order: Integers, room: int, plan: Mask) -> None:
    for item in order[::-1]:
        if room < 0 and plan[item]:
            plan[item], room = False, room + memory[item]
    for item in order:
        if memory[item] <= room and not plan[item]:
            plan[item], room = True, room - memory[item]


@kernel
def _break_totals(
    items: Records, memory: Integers, runtime: Integers, budget: int
) -> tuple[int, int, int]:
    load(items, memory, runtime)
    split, _, _ = find_break(items, budget, np.empty((len(items), 2), dtype=np.int64))
    used = saved = 0
    for item in items[:split]:
        used, saved = used + item.memory, saved + item.runtime
    return used, saved, split

"""Hirschberg's divide and conquer: find how two halves best share the budget, then recurse.

A sliding window, one row updated in place, gives a half's best total for every budget, so two rows
serve the whole recursion. Items are sorted by size and dealt alternately to the halves: small items
first keep the window narrow, and the halves are equal work for two threads.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from knaplab.solvers.support import grid, needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.grid import Row
from knaplab.solvers.support.integers import Incumbent, Instance
from knaplab.solvers.support.kernels import inlined, kernel
from knaplab.units import Integers, Mask

_BLOCK = 1024  # Cells that stay in the first-level cache from one item to the next.
_VECTOR_SPAN = 64  # Cells that one pass of a vectorised loop may cover.
_BATCH_CELLS = 2**17  # Cells that a batch of items may span and stay in the second level.


@kernel
def open_row(row: Row, memory: Integers, runtime: Integers) -> None:
    """Give each cell the total of the leading items that fit it with room to spare.

    Those items need never visit the cell, which is what narrows their window.
    """
    stop, total = len(row) - 1, 0
    row[stop] = 0
    for item in range(len(memory)):
        start = max(0, stop - memory[item])
        row[start:stop] = total
        stop, total = start, total + runtime[item]
    row[:stop] = total


@inlined
def _relax_in_place(row: Row, spare: Row, memory: int, runtime: int, start: int, stop: int) -> None:
    """The compiler will not vectorise a loop that reads just ahead of where it writes."""
    if memory >= _VECTOR_SPAN:
        grid.relax(row, row, memory, runtime, start, stop)
        return
    cell, count = row.dtype.type, np.uint64(stop - start)
    gain, here, ahead = cell(runtime), np.uint64(start), np.uint64(start + memory)
    for place in range(count):
        spare[place] = cell(row[ahead + place] + gain)
    for place in range(count):
        row[here + place] = max(row[here + place], spare[place])


@kernel
def slide(
    row: Row, memory: Integers, runtime: Integers, total: int, place: Integers, work: int
) -> bool:
    """Pass the items over an opened row, for about ``work`` cells. Return whether all are done.

    A batch of items crosses the row together, block by block, each one its own size behind the
    one before, so it reads cells that have just been written. ``total`` is the memory of these
    items and of all that share the budget with them. ``place`` holds the batch's first item, the
    memory before it and its front, so that a later call can go on.
    """
    budget, spare = len(row) - 1, np.empty(_BLOCK, row.dtype)
    first, before, front = place[0], place[1], place[2]
    while first < len(memory) and work > 0:
        last, span = first, 0
        while last < min(len(memory), first + 64) and (last < first + 8 or span < _BATCH_CELLS):
            last, span = last + 1, span + memory[last]
        front = max(front, budget - before)
        while front <= budget + span and work > 0:
            lag = 0
            for item in range(first, last):
                lag += memory[item]
                # Outside these cells all items so far fit, or all those to come cannot fill up.
                start = max(front - lag, budget - before - lag, 0)
                stop = min(
                    front - lag + _BLOCK, min(budget - memory[item], total - before - lag) + 1
                )
                if start < stop:
                    _relax_in_place(row, spare, memory[item], runtime[item], start, stop)
                work -= max(stop - start, 16)
            front += _BLOCK
        if front > budget + span:
            first, before, front = last, before + span, 0
    place[0], place[1], place[2] = first, before, front
    return bool(first == len(memory))


@kernel
def profile(row: Row, memory: Integers, runtime: Integers, total: int, place: Integers) -> None:
    """Open a row and slide all the items over it, without a pause."""
    open_row(row, memory, runtime)
    place[:] = 0
    while not slide(row, memory, runtime, total, place, len(row) + _BATCH_CELLS):
        pass


@kernel
def best_split(left: Row, right: Row) -> int:
    """The cells to give the right half: what the left leaves free is what the right may use."""
    budget = len(left) - 1
    best, share = -1, 0
    for free in range(budget + 1):
        together = left[np.uint64(free)] + right[np.uint64(budget - free)]
        if together > best:
            best, share = together, free
    return share


def solve(instance: Instance, control: Control) -> Incumbent:
    return grid.solve_on_grid(instance, control, "hirschberg", 2, plan_of)


def warm_up(everything: bool) -> None:
    """Compile the kernels that only a large problem reaches."""
    one = np.ones(1, dtype=np.int64)
    for row in (np.zeros(2, dtype=np.int32), np.zeros(2, dtype=np.int64)):
        open_row(row, one, one)
        slide(row, one, one, 1, np.zeros(3, dtype=np.int64), 1)
        best_split(row, row)


def plan_of(instance: Instance, control: Control) -> Mask:
    """The best plan on the exact grid."""
    order = np.argsort(instance.memory, kind="stable")
    # Each thread works in its own stretch of the rows, which takes one cell more than its budget.
    rows = np.empty((2, instance.budget + control.threads), dtype=needs.cell_type(instance.runtime))
    for start in range(0, rows.size, grid.BURST):  # Mapping gigabytes takes seconds.
        control.check(0.0)
        rows.reshape(-1)[start : start + grid.BURST] = 0
    plan = np.zeros(len(order), dtype=np.bool_)
    recursion = _Recursion(instance, plan, control)
    recursion.divide(order, instance.budget, rows[0], rows[1], control.threads, 1.0)
    return plan


@dataclass
class _Recursion:
    """The upper levels, kept in Python so that they can report, stop and use threads."""

    instance: Instance
    plan: Mask
    control: Control
    done: float = 0.0
    reporting: Lock = field(default_factory=Lock)

    def _advance(self, share: float) -> None:
        with self.reporting:  # The caller's progress function need not be safe for threads.
            self.done = min(self.done + share, 1.0)
            self.control.check(self.done)

    def divide(
        self, items: Integers, budget: int, left: Row, right: Row, threads: int, share: float
    ) -> None:
        """Plan ``items``, which are ``share`` of all the work."""
        memory, runtime = self.instance.memory[items], self.instance.runtime[items]
        total = int(memory.sum())
        if len(items) * budget <= grid.BURST or not memory[0] <= budget < total:
            self.plan[items] = _conquer(memory, runtime, budget, left, right)
            self._advance(share)
            return

        def profile(half: int) -> None:
            row = (left, right)[half][: budget + 1]
            self._profile(row, memory[half::2].copy(), runtime[half::2].copy(), total, share / 4)

        self._both(profile, threads)
        second = best_split(left[: budget + 1], right[: budget + 1])
        budgets, crews = (budget - second, second), (max(1, threads // 2), threads - threads // 2)

        def recurse(half: int) -> None:
            start = budgets[0] + crews[0] if half and threads > 1 else 0
            part = share / 2 * budgets[half] / budget
            self.divide(
                items[half::2], budgets[half], left[start:], right[start:], crews[half], part
            )

        self._both(recurse, threads)

    def _profile(
        self, row: Row, memory: Integers, runtime: Integers, total: int, share: float
    ) -> None:
        open_row(row, memory, runtime)
        place, finished = np.zeros(3, dtype=np.int64), False
        while not finished:
            first = int(place[0])
            finished = slide(row, memory, runtime, total, place, grid.BURST)
            self._advance(share * (int(place[0]) - first) / len(memory))

    def _both(self, task: Callable[[int], None], threads: int) -> None:
        if threads == 1:
            task(0)
            task(1)
            return
        with ThreadPoolExecutor(1) as pool:
            try:
                other = pool.submit(task, 1)
                task(0)
                other.result()
            except BaseException:
                self.control.expired = True  # Stops the other threads at their next check.
                raise


@kernel
def _conquer(memory: Integers, runtime: Integers, budget: int, left: Row, right: Row) -> Mask:
    """The same recursion to the leaves. A part is every ``stride``-th item from ``first``."""
    plan = np.zeros(len(memory), dtype=np.bool_)
    place = np.zeros(3, dtype=np.int64)
    parts = [(0, 1, budget)]
    while parts:
        first, stride, budget = parts.pop()
        total = memory[first::stride].sum()
        if total <= budget:
            plan[first::stride] = True
        elif memory[first] <= budget:
            second, stride = first + stride, 2 * stride
            one, other = left[: budget + 1], right[: budget + 1]
            profile(one, memory[first::stride], runtime[first::stride], total, place)
            profile(other, memory[second::stride], runtime[second::stride], total, place)
            share = best_split(one, other)
            parts.append((first, stride, budget - share))
            parts.append((second, stride, share))
    return plan

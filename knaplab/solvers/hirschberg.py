"""Hirschberg's divide and conquer: find how two halves best share the budget, then recurse.

Two rows serve the whole recursion. Items are sorted by size and dealt alternately to the halves:
small items first keep the window narrow, and the halves are equal work for two threads.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from threading import Lock

import numpy as np

from knaplab.solvers.support import grid, needs, window
from knaplab.solvers.support.compiled import kernel
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.grid import Row
from knaplab.solvers.support.instance import Answer, Instance, Integers, Mask


def solve(instance: Instance, control: Control) -> Answer:
    return grid.solve_on_grid(instance, control, "hirschberg", 2, plan_of)


def warm_up(everything: bool) -> None:
    """Compile the upper levels, which a small problem never reaches."""
    one = np.ones(1, dtype=np.int64)
    for row in (np.zeros(2, dtype=np.int32), np.zeros(2, dtype=np.int64)):
        window.open_row(row, one, one)
        window.slide(row, one, one, 1, np.zeros(3, dtype=np.int64), 1)
        window.best_split(row, row)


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
        second = window.best_split(left[: budget + 1], right[: budget + 1])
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
        window.open_row(row, memory, runtime)
        place, finished = np.zeros(3, dtype=np.int64), False
        while not finished:
            first = int(place[0])
            finished = window.slide(row, memory, runtime, total, place, grid.BURST)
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
            window.profile(one, memory[first::stride], runtime[first::stride], total, place)
            window.profile(other, memory[second::stride], runtime[second::stride], total, place)
            share = window.best_split(one, other)
            parts.append((first, stride, budget - share))
            parts.append((second, stride, share))
    return plan

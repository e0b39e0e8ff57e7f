"""Other exact ways, tried while the core's states are still few.

Each time the search's work has grown fourfold, they get about as much work as it has had so far.
So they cost a constant factor where none helps, and no clock decides which plan is returned.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from knaplab.solvers.core import coarse, halves, residues, swaps
from knaplab.solvers.core.flips import Flips
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.instance import Instance, Integers, Mask

# Work is counted in states. These are how many of the other ways' steps one state pays for.
_CELLS_PER_STATE, _PAIRS_PER_STATE = 60, 4
_LONG_SEARCH = 2**16  # A shorter one is better off without the ways that run in Python.
_SHORTEST_LIST = 2**12
_LONGEST_LIST = _WIDEST_BEAM = 2**22


class _Allowance(NamedTuple):
    items: Integers
    work: int
    room: int
    control: Control


class Detours:
    """The best plan that they have found, its runtime, and a runtime that no plan exceeds."""

    def __init__(self, instance: Instance, greedy: Mask, rate: tuple[int, int]) -> None:
        self._instance, self._greedy, self._rate = instance, greedy, rate
        self._greedy_runtime = int(instance.runtime.dot(greedy))
        self._room = instance.budget - int(instance.memory.dot(greedy))
        self._has_tried_grid = False
        self.plan, self.runtime = greedy, self._greedy_runtime
        self.ceiling = self._greedy_runtime + self._room * rate[1] // rate[0]

    def attempt(self, is_open: Mask, work: int, room: int, control: Control) -> None:
        """Try to beat the best plan, or to prove that nothing does, within ``room`` bytes.

        ``is_open`` marks the items in which a better plan may differ from the greedy one.
        """
        ways = [self._meet_halves]
        if work >= _LONG_SEARCH:
            ways += [self._bound_residues, self._fill_grid, self._search_beam, self._swap]
        for way in ways:
            if self.runtime < self.ceiling:
                way(_Allowance(np.flatnonzero(is_open), work, room, control))

    def _meet_halves(self, allowed: _Allowance) -> None:
        with allowed.control.clock_stopped():
            _load_halves()
        length = min(max(allowed.work // 4, _SHORTEST_LIST), _LONGEST_LIST)
        length = min(length, allowed.room // halves.BYTES_PER_STATE)
        items, flips = self._flips(allowed.items)
        self._take(items, halves.meet(flips, self._target(), max(2, length)))

    def _search_beam(self, allowed: _Allowance) -> None:
        items, flips = self._flips(allowed.items)
        work = min(allowed.work, allowed.room // 8, _WIDEST_BEAM)
        self._take(items, halves.beam(flips, self._target(), work))

    def _target(self) -> int:
        return self.runtime + 1 - self._greedy_runtime

    def _take(self, items: Integers, found: halves.Found) -> None:
        if found.chosen is not None:
            self._offer_part(items, self._greedy[items] ^ found.chosen)
        self._lower_ceiling(found.ceiling)

    def _bound_residues(self, allowed: _Allowance) -> None:
        self._lower_ceiling(residues.bound(self._flips(allowed.items)[1]))

    def _fill_grid(self, allowed: _Allowance) -> None:
        items, part = allowed.items, self._part(allowed.items)
        grid = coarse.Grid(part)
        is_affordable = grid.cell_updates <= _CELLS_PER_STATE * allowed.work
        if self._has_tried_grid or not is_affordable or grid.bytes > allowed.room:
            return
        self._has_tried_grid = True
        with allowed.control.clock_stopped():
            _load_grid()
        plan, ceiling = grid.solve(allowed.control)
        self._lower_ceiling(ceiling - int(part.runtime.dot(self._greedy[items])))
        if part.memory.dot(plan) <= part.budget:
            self._offer_part(items, plan)

    def _swap(self, allowed: _Allowance) -> None:
        items = np.union1d(allowed.items, np.flatnonzero(self.plan != self._greedy))
        pairs = _PAIRS_PER_STATE * allowed.work
        self._offer_part(items, swaps.climb(self._part(items), self.plan[items], pairs))

    def _flips(self, items: Integers) -> tuple[Integers, Flips]:
        """Some items as flips, and their order there."""
        memory, runtime, _ = self._instance
        sign = np.where(self._greedy[items], -1, 1)
        order = np.lexsort((sign, runtime[items], -memory[items]))
        items, sign = items[order], sign[order]
        return items, Flips(sign * memory[items], sign * runtime[items], self._room, *self._rate)

    def _part(self, items: Integers) -> Instance:
        """Some items as a knapsack, in the budget that the others leave in the greedy plan."""
        memory, runtime = self._instance.memory[items], self._instance.runtime[items]
        return Instance(memory, runtime, self._room + int(memory.dot(self._greedy[items])))

    def _lower_ceiling(self, gain: int | None) -> None:
        """A bound on the open items holds for every plan that beats the best one."""
        if gain is not None:
            self.ceiling = min(self.ceiling, max(self.runtime, self._greedy_runtime + gain))

    def _offer_part(self, items: Integers, part: Mask) -> None:
        plan = self._greedy.copy()
        plan[items] = part
        self.offer(plan)

    def offer(self, plan: Mask) -> None:
        """Keep a plan that fits, if it is the best yet."""
        if (runtime := int(self._instance.runtime.dot(plan))) > self.runtime:
            self.plan, self.runtime = plan, runtime


def warm_up() -> None:
    _load_halves()
    _load_grid()


@cache
def _load_halves() -> None:
    one = np.ones(1, dtype=np.int64)
    halves.meet(Flips(one, one, 1, 1, 1), 1, 2)


@cache
def _load_grid() -> None:
    from knaplab.solvers.support.dispatch import ready

    ready("hirschberg", False)

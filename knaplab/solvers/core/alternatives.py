"""Other exact methods and heuristics, which `core` tries while its search is still small.

Each time the search's work has grown fourfold, they get about as much work as it has had so far.
So they cost a constant factor where none helps, and no clock decides which plan is returned.
"""

from functools import cache
from typing import NamedTuple

import numpy as np

from knaplab.solvers import hirschberg
from knaplab.solvers.core import halves
from knaplab.solvers.core.halves import Flips
from knaplab.solvers.dispatch import ready, solve_open_items
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.integers import Incumbent, Instance, Int64Problem
from knaplab.units import Integers, Mask

# Work is counted in states. These are how many of the other methods' steps one state pays for.
_CELLS_PER_STATE, _PAIRS_PER_STATE = 60, 4
_LONG_SEARCH = 2**16  # A shorter one is better off without the methods that run in Python.
_SHORTEST_LIST = 2**12
_LONGEST_LIST = _WIDEST_BEAM = 2**22
_MOST_PAIRS, _MOST_STEPS = 250_000, 4000


class Grid:
    """The coarsest grid on which the remainders of all the sizes total less than one cell.

    Tensors are multiples of large powers of two, give or take a few bytes. With sizes rounded
    down, every plan that fits still does, so the grid's optimum is a bound, and often a plan.
    """

    def __init__(self, instance: Instance) -> None:
        memory, runtime, budget = instance
        powers = (1 << bits for bits in range(budget.bit_length() - 1, 0, -1))
        unit = next((unit for unit in powers if (memory % unit).sum() < unit), 1)
        self._memory, self._runtime, self.cells = memory // unit, runtime.copy(), budget // unit
        # Read-only, as a problem's columns are, so that one compilation serves.
        self._memory.flags.writeable = self._runtime.flags.writeable = False
        self.cell_updates = len(memory) * self.cells
        self.bytes = 2 * (self.cells + 1) * needs.cell_type(runtime).itemsize

    def solve(self, control: Control) -> tuple[Mask, int]:
        """The best plan for the rounded sizes, and its runtime."""

        def plan(instance: Instance) -> Incumbent:
            return Incumbent(hirschberg.plan_of(instance, control))

        return solve_open_items(Int64Problem(self._memory, self._runtime, self.cells), plan)[:2]


def climb(instance: Instance, plan: Mask, pairs: int) -> Mask:
    """Steepest ascent: add or exchange an item while that gains, within about ``pairs`` moves."""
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


def bound(flips: Flips) -> int | None:
    """Bound the gain by Gomory's group relaxation, modulo a factor that most sizes share.

    If all sizes but a few are multiples of 3, the linear bound counts room that no plan can fill.
    Multiples are taken to be free and unlimited, and every combination of the others is tried.
    """
    sizes = np.abs(flips.memory)
    sizes = sizes[np.diff(sizes, prepend=0) != 0]
    factors = np.gcd(np.gcd(sizes[2:], sizes[1:-1]), sizes[:-2])
    shared, counts = np.unique(factors[factors > 1], return_counts=True)
    commonest = shared[np.argsort(-counts, kind="stable")[:2]].tolist()
    ceilings = [_bound_modulo(flips, factor) for factor in commonest]
    return min((each for each in ceilings if each is not None), default=None)


def _bound_modulo(flips: Flips, factor: int) -> int | None:
    """A loss is the runtime given up against the linear bound, times the break item's size."""
    odd = flips.memory % factor != 0
    losses, steps = {0: 0}, int(odd.sum())
    for memory, runtime in zip(
        flips.memory[odd].tolist(), flips.runtime[odd].tolist(), strict=True
    ):
        steps += len(losses)
        if steps > _MOST_STEPS:
            return None
        loss = memory * flips.cost - runtime * flips.size
        for residue, before in list(losses.items()):
            reached = (residue + memory) % factor
            losses[reached] = min(losses.get(reached, before + loss), before + loss)
    least = min(
        loss + (flips.room - residue) % factor * flips.cost for residue, loss in losses.items()
    )
    return (flips.room * flips.cost - least) // flips.size


class _WorkBudget(NamedTuple):
    items: Integers
    work: int
    room: int
    control: Control


class Alternatives:
    """Runs the other methods, and keeps their best plan, its runtime and an upper bound."""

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
        methods = [self._meet_halves]
        if work >= _LONG_SEARCH:
            methods += [self._bound_residues, self._fill_grid, self._search_beam, self._swap]
        for method in methods:
            if self.runtime < self.ceiling:
                method(_WorkBudget(np.flatnonzero(is_open), work, room, control))

    def _meet_halves(self, allowed: _WorkBudget) -> None:
        with allowed.control.clock_stopped():
            _load_halves()
        length = min(max(allowed.work // 4, _SHORTEST_LIST), _LONGEST_LIST)
        length = min(length, allowed.room // halves.BYTES_PER_STATE)
        items, flips = self._flips(allowed.items)
        self._take(items, halves.meet(flips, self._target(), max(2, length)))

    def _search_beam(self, allowed: _WorkBudget) -> None:
        items, flips = self._flips(allowed.items)
        work = min(allowed.work, allowed.room // 8, _WIDEST_BEAM)
        self._take(items, halves.beam(flips, self._target(), work))

    def _target(self) -> int:
        return self.runtime + 1 - self._greedy_runtime

    def _take(self, items: Integers, found: halves.Found) -> None:
        if found.chosen is not None:
            self._offer_part(items, self._greedy[items] ^ found.chosen)
        self._lower_ceiling(found.ceiling)

    def _bound_residues(self, allowed: _WorkBudget) -> None:
        self._lower_ceiling(bound(self._flips(allowed.items)[1]))

    def _fill_grid(self, allowed: _WorkBudget) -> None:
        items, part = allowed.items, self._part(allowed.items)
        grid = Grid(part)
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

    def _swap(self, allowed: _WorkBudget) -> None:
        items = np.union1d(allowed.items, np.flatnonzero(self.plan != self._greedy))
        pairs = _PAIRS_PER_STATE * allowed.work
        self._offer_part(items, climb(self._part(items), self.plan[items], pairs))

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
    ready("hirschberg", False)

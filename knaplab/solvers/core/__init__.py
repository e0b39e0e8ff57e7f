"""The default solver: exact, with no grid, by dynamic programming on an expanding core.

Start from the greedy plan. Take the nearest undecided item from each side of the break item in
turn, and keep every undominated way to flip those taken so far, until none could beat the best
plan. This module runs that search in bursts, and gives it memory while there is some.

search        the compiled loop
counts        cardinality bounds
alternatives  other exact methods, for when many items share one ratio and bounds prune nothing
halves        one of those: meet in the middle
"""

import numpy as np

from knaplab.solvers import greedy
from knaplab.solvers.core import alternatives, counts, search
from knaplab.solvers.core.alternatives import Alternatives
from knaplab.solvers.core.search import (
    FINISHED,
    FIRST_LENGTH,
    NEEDS_STATES,
    NEEDS_TRAIL,
    SEARCH,
    SIDE,
    STEP,
    WANTS_GUESS,
)
from knaplab.solvers.greedy import ITEM
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import MACHINE_MEMORY, RAM_CAP, TIME_LIMIT, Control, Expired
from knaplab.solvers.support.integers import Incumbent, Instance
from knaplab.solvers.support.states import STATE
from knaplab.units import Mask

_FEW_ITEMS = 500
_TRAIL_BYTES = 12  # An entry, and its new place while the trail is thinned.
_FIRST_PAUSE, _PER_ITEM = 2**12, 16  # States visited before the alternatives are tried.


def solve(instance: Instance, control: Control) -> Incumbent:
    control.require(needs.core(len(instance.memory)), "core", "Raise the cap, or plan fewer items.")
    if len(instance.memory) <= _FEW_ITEMS:
        plan = np.zeros(len(instance.memory), np.bool_)
        if search.solve_if_easy(*instance, _FIRST_PAUSE, plan):
            return Incumbent(plan)
    run = _Driver(instance, control)
    try:
        run.search()
    except Expired:
        return run.cut_short(TIME_LIMIT)
    except MemoryError:
        control.short_of_memory = True
        return run.cut_short(RAM_CAP if run.room == control.ram_cap else MACHINE_MEMORY)
    return Incumbent(run.best_plan())


class _Driver:
    """One search's arrays, and what Python does for it between bursts."""

    def __init__(self, instance: Instance, control: Control) -> None:
        count = len(instance.memory)
        self.instance, self.control = instance, control
        self.held, self.room = needs.core(count), control.ram_cap
        self.searches, self.sides = np.zeros(1, SEARCH), np.zeros(2, SIDE)
        self.items, self.steps = np.empty(count, ITEM), np.empty(count, STEP)
        self.spans, self.greedy = np.empty((count, 2), np.int64), np.zeros(count, np.bool_)
        self.lists = [np.empty(FIRST_LENGTH, STATE), np.empty(FIRST_LENGTH, STATE)]
        self.trail = np.zeros(FIRST_LENGTH, np.int64)
        self.alternatives: Alternatives | None = None
        pause = _FIRST_PAUSE + _PER_ITEM * count
        arrays = self.searches, self.sides, self.items, self.spans
        memory, runtime, budget = instance
        search.begin(memory, runtime, budget, pause, *arrays, self.lists[0], self.greedy)

    def search(self) -> None:
        """Return once the best plan is proved."""
        arrays = self.searches, self.sides, self.items, self.spans, self.steps
        while (
            reason := search.advance(*arrays, self.lists[0], self.lists[1], self.trail)
        ) != FINISHED:
            self.control.check()
            if reason == NEEDS_STATES:
                self._grow_states()
            elif reason == NEEDS_TRAIL:
                self._grow_trail()
            elif reason == WANTS_GUESS:
                self._found().offer(counts.guess(self.instance, self.sides, _small_search))
            elif self["work"] >= self["pause"]:
                self._try_alternatives()
            if self.alternatives:
                self.searches["best"] = max(self["best"], self.alternatives.runtime)
                if self["best"] >= self.alternatives.ceiling:
                    return

    def best_plan(self) -> Mask:
        if self.alternatives and self.alternatives.runtime >= self["best"]:
            return self.alternatives.plan
        plan = self.greedy.copy()
        search.write_best(self.searches, self.items, self.steps, self.trail, plan)
        return plan

    def cut_short(self, reason: str) -> Incumbent:
        """The best plan so far, which is at least greedy's, and a true bound."""
        states = self.lists[self["steps"] % 2]
        bound = search.upper_bound(self.searches, self.sides, self.items, self.steps, states)
        self.lists.clear()  # Room for what follows.
        found = self._found()
        found.offer(greedy.topped_up(self.instance, self.best_plan().copy()))
        found.offer(greedy.best_plan(self.instance))
        return Incumbent(found.plan, max(found.runtime, min(found.ceiling, int(bound))), reason)

    def __getitem__(self, field: str) -> int:
        return int(self.searches[field][0])

    def _found(self) -> Alternatives:
        if self.alternatives is None:
            rate = self["break_memory"], self["break_runtime"]
            self.alternatives = Alternatives(self.instance, self.greedy, rate)
        return self.alternatives

    def _try_alternatives(self) -> None:
        work, is_open = self["work"], np.empty(len(self.items), np.bool_)
        self.searches["pause"] = 4 * work
        search.mark_open(self.searches, self.sides, self.items, is_open)
        spare = self._room_for(self.held + 64 * work + 2**19) - self.held
        self._found().offer(self.best_plan())
        self._found().attempt(is_open, work, spare, self.control)

    def _grow_states(self) -> None:
        states, spare = self["states"], 1 - self["steps"] % 2
        self.held -= self.lists[spare].nbytes
        self.lists[spare] = np.empty(0, STATE)
        # Short lists grow in long strides. Long ones would use up the cap with empty room.
        wanted = 2 * states + min(4 * states, 2**20 + states // 4)
        self.lists[spare] = np.empty(self._length(2 * states, wanted, STATE.itemsize), STATE)
        self.held += self.lists[spare].nbytes

    def _grow_trail(self) -> None:
        used = self["trail"]
        least = 2 * used + self["states"]
        longer = np.empty(self._length(least, min(2 * least, 2**31), _TRAIL_BYTES), np.int64)
        longer[:used] = self.trail[:used]
        self.held += _TRAIL_BYTES * (len(longer) - len(self.trail))
        self.trail = longer

    def _length(self, least: int, wanted: int, each: int) -> int:
        """As many entries as wanted, or as there is room for."""
        length = min(wanted, (self._room_for(self.held + wanted * each) - self.held) // each)
        if length < least:
            raise MemoryError
        return length

    def _room_for(self, wanted: int) -> int:
        self.room = self.control.room_to_search(wanted, self.held)
        return self.room


def _small_search(instance: Instance) -> Mask:
    return solve(instance, Control(ram_cap=2**20)).is_saved


def warm_up(everything: bool) -> None:
    """Compile the kernels that a short search never calls."""
    run = _Driver(Instance(np.array([4, 2, 3]), np.array([10, 7, 8]), 5), Control())
    run.search()
    run.best_plan()
    arrays = np.zeros(1, SEARCH), np.zeros(2, SIDE), np.empty(0, ITEM)
    search.mark_open(*arrays, np.empty(0, np.bool_))
    if everything:
        search.upper_bound(*arrays, np.empty(0, STEP), np.empty(0, STATE))
        alternatives.warm_up()

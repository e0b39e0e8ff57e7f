"""Run the search in bursts, give it memory while there is some, and read off the answer."""

import numpy as np

from knaplab.solvers.core import marginal, search
from knaplab.solvers.core.layout import (
    FINISHED,
    NEEDS_STATES,
    NEEDS_TRAIL,
    PAUSED,
    SEARCH,
    SIDE,
    STEP,
    WANTS_GUESS,
)
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.instance import Answer, Instance, Mask
from knaplab.solvers.support.ratios import ITEM
from knaplab.solvers.support.states import STATE

_FIRST_LENGTH = 2048
_TRAIL_BYTES = 12  # An entry, and its new place while the trail is thinned.


def solve(instance: Instance, control: Control) -> Answer:
    count, held = len(instance.memory), needs.core(len(instance.memory))
    control.require(held, "core", "Raise the cap, or plan fewer items.")
    searches, sides = np.zeros(1, SEARCH), np.zeros(2, SIDE)
    items, steps = np.empty(count, ITEM), np.empty(count, STEP)
    spans, plan = np.empty((count, 2), np.int64), np.zeros(count, np.bool_)
    lists = [np.empty(_FIRST_LENGTH, STATE), np.empty(_FIRST_LENGTH, STATE)]
    trail = np.zeros(_FIRST_LENGTH, np.int64)

    def grown(least: int, wanted: int, each: int) -> int:
        """As many entries as wanted, or as there is room for."""
        length = min(wanted, (control.room(held + wanted * each, held) - held) // each)
        if length < least:
            raise MemoryError
        return length

    guess, guessed, reason = plan, -1, PAUSED
    search.begin(*instance, searches, sides, items, spans, lists[0], plan)
    try:
        while (
            reason := search.advance(
                searches, sides, items, spans, steps, lists[0], lists[1], trail
            )
        ) != FINISHED and control.may_continue():
            states = int(searches["states"][0])
            if reason == NEEDS_STATES:
                spare = 1 - int(searches["steps"][0]) % 2
                held -= lists[spare].nbytes
                lists[spare] = np.empty(0, STATE)
                # Short lists grow in long strides. Long ones would use up the cap with empty room.
                wanted = 2 * states + min(4 * states, 2**20 + states // 4)
                lists[spare] = np.empty(grown(2 * states, wanted, STATE.itemsize), STATE)
                held += lists[spare].nbytes
            elif reason == NEEDS_TRAIL:
                used = int(searches["trail"][0])
                least = 2 * used + states
                longer = np.empty(grown(least, min(2 * least, 2**31), _TRAIL_BYTES), np.int64)
                longer[:used] = trail[:used]
                held += _TRAIL_BYTES * (len(longer) - len(trail))
                trail = longer
            elif reason == WANTS_GUESS:
                guess = marginal.guess(instance, sides, _small_search)
                guessed = int(instance.runtime.dot(guess))
                searches["best"] = max(guessed, searches["best"][0])
    except MemoryError:
        control.short_of_memory = True

    search.write_best(searches, items, steps, trail, plan)
    if guessed >= 0 and guessed == searches["best"][0]:
        plan = guess
    if reason == FINISHED:
        return Answer(plan)
    now = dict(zip(SEARCH.names or (), searches[0].item(), strict=True))
    room = now["budget"] - now["memory"]
    linear = now["runtime"] + room * now["break_runtime"] // now["break_memory"]
    hope = search.highest_hope(searches, sides, items, steps, lists[now["steps"] % 2])
    return Answer(plan, max(now["best"], min(linear, int(hope))))


def _small_search(instance: Instance) -> Mask:
    return solve(instance, Control(ram_cap=2**20)).is_saved


def warm_up() -> None:
    """Compile the one kernel that a finished search never calls."""
    search.highest_hope(
        np.zeros(1, SEARCH),
        np.zeros(2, SIDE),
        np.empty(0, ITEM),
        np.empty(0, STEP),
        np.empty(0, STATE),
    )

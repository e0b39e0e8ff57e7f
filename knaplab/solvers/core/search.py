"""The expanding core's loop.

Invariant: if any plan beats the best so far, then one of the best such plans is a listed state
plus flips of items that are still waiting on a side.
"""

from typing import Any

import numpy as np

from knaplab.solvers.core import counts
from knaplab.solvers.core.layout import (
    FINISHED,
    FIRST_LENGTH,
    NEEDS_STATES,
    NEEDS_TRAIL,
    PAUSED,
    SEARCH,
    SIDE,
    STEP,
    WANTS_GUESS,
)
from knaplab.solvers.core.sides import (
    is_dominated,
    next_kind,
    next_ratio,
    take_bundle,
    worth_flipping,
)
from knaplab.solvers.support import ratios
from knaplab.solvers.support.compiled import kernel
from knaplab.solvers.support.instance import Integers, Mask, Records
from knaplab.solvers.support.ratios import ITEM
from knaplab.solvers.support.states import (
    BURST,
    STATE,
    WORD_BITS,
    close_word,
    decisions,
    forget,
    last_within,
    merge,
)


@kernel
def begin(
    memory: Integers,
    runtime: Integers,
    budget: int,
    pause: int,
    searches: Records,
    sides: Records,
    items: Records,
    spans: Integers,
    states: Records,
    plan: Mask,
) -> None:
    """Make the greedy plan the only state, and the best so far."""
    search = searches[0]
    ratios.load(items, memory, runtime)
    search.split, sides[0].depth, sides[1].depth = ratios.find_break(items, budget, spans)
    for item in items[: search.split]:
        plan[item.index] = True
        search.memory += item.memory
        search.runtime += item.runtime
    search.break_memory = items[search.split].memory
    search.break_runtime = items[search.split].runtime
    search.budget, search.best, search.partner = budget, search.runtime, -1
    search.pause = pause
    search.states, search.trail, search.turn, search.review = 1, 1, 1, 2 * len(items) + 256
    states[0].memory, states[0].runtime, states[0].history = search.memory, search.runtime, 0
    sides[0].sign, sides[1].sign = -1, 1
    sides[0].ceiling = sides[1].ceiling = np.inf
    for side in sides:
        next_kind(search, sides, side, items, spans)


@kernel
def advance(
    searches: Records,
    sides: Records,
    items: Records,
    spans: Integers,
    steps: Records,
    even: Records,
    odd: Records,
    trail: Integers,
) -> int:
    """Search on, and say why it stopped. The states are in ``even`` after an even step count."""
    search = searches[0]
    pause = min(search.work + BURST, search.pause)
    while search.states and (search.merging or sides[0].copies or sides[1].copies):
        states, spare = (odd, even) if search.steps % 2 else (even, odd)
        states = states[: search.states]
        if max(sides[0].ceiling, sides[1].ceiling) < search.best + 1:
            break
        if search.work >= pause:
            return PAUSED
        if search.merging:
            _merge_step(search, sides, items, spans, steps[search.steps], states, spare)
            continue
        if search.work >= search.review:
            if sides[0].ceiling < np.inf and not search.guessed:
                search.guessed = 1
                return WANTS_GUESS
            _review(search, sides, items, spans, states)
            continue

        side = sides[search.turn if sides[search.turn].copies else 1 - search.turn]
        item = items[side.start]
        recent = steps[max(0, search.steps - len(states)) : search.steps]
        if not worth_flipping(search, sides, side.sign, item) or is_dominated(
            side.sign, item, recent
        ):
            next_kind(search, sides, side, items, spans)
            search.work += len(recent) // 4 + 1
            continue

        if len(spare) < 2 * len(states):
            return NEEDS_STATES
        if search.steps and search.steps % WORD_BITS == 0:
            if search.trail + len(states) > len(trail):
                search.trail = forget(states, search, trail[: search.trail])
                if 2 * search.trail + len(states) > len(trail):
                    return NEEDS_TRAIL
            search.trail = close_word(states, trail, search.trail)
        _open_step(search, sides, side, items, spans, steps[search.steps], states)
    return FINISHED


@kernel
def solve_if_easy(memory: Integers, runtime: Integers, budget: int, work: int, plan: Mask) -> bool:
    """The whole search in one call, if it needs nothing from Python, which would take longer."""
    searches, sides = np.zeros(1, SEARCH), np.zeros(2, SIDE)
    items, steps = np.empty(len(memory), ITEM), np.empty(len(memory), STEP)
    spans, trail = np.empty((len(memory), 2), np.int64), np.empty(FIRST_LENGTH, np.int64)
    even, odd, trail[0] = np.empty(FIRST_LENGTH, STATE), np.empty(FIRST_LENGTH, STATE), 0
    begin(memory, runtime, budget, work, searches, sides, items, spans, even, plan)
    if advance(searches, sides, items, spans, steps, even, odd, trail) != FINISHED:
        return False
    write_best(searches, items, steps, trail, plan)
    return True


@kernel
def _open_step(
    search: Any,
    sides: Records,
    side: Any,
    items: Records,
    spans: Integers,
    step: Any,
    states: Records,
) -> None:
    """Bring one more bundle into the core."""
    take_bundle(side, items, step)
    if _improves(search, states, step.memory, step.runtime):
        search.history |= 1 << search.steps % WORD_BITS
        search.best_steps, search.partner = search.steps + 1, -1
    step.more = side.copies > 0
    if not step.more:
        next_kind(search, sides, side, items, spans)
    search.merging = side.sign


@kernel
def _merge_step(
    search: Any,
    sides: Records,
    items: Records,
    spans: Integers,
    step: Any,
    states: Records,
    spare: Records,
) -> None:
    """List the states with and without that bundle, for a burst at most."""
    gain, loss = next_ratio(sides[1], items), next_ratio(sides[0], items)
    change, target = (step.memory, step.runtime), search.best + 1
    search.work += min(len(states), BURST // 2) + 8
    if not merge(states, spare, search, change, search.steps, search.budget, target, gain, loss):
        return
    side = sides[1 if search.merging > 0 else 0]
    step.fathomed = 0 if search.marks >> search.steps % WORD_BITS & 1 else side.sign
    if step.more and step.fathomed:  # More of the same would fare no better.
        next_kind(search, sides, side, items, spans)
    search.states, search.steps = search.written, search.steps + 1
    search.merging, search.turn = 0, side.sign < 0


@kernel
def _improves(search: Any, states: Records, memory: int, runtime: int) -> bool:
    """If some state with this change is the best plan yet, note that state."""
    state = states[last_within(states, search.budget - memory)]
    if state.memory + memory > search.budget or state.runtime + runtime <= search.best:
        return False
    search.best, search.history = state.runtime + runtime, state.history
    return True


@kernel
def _review(search: Any, sides: Records, items: Records, spans: Integers, states: Records) -> None:
    """Each time the work doubles, pair every waiting item with its best state.

    This finds the optimum long before the core would reach it. A search that goes on even so is
    worth the count bounds.
    """
    for side in sides:
        for depth in range(side.depth):
            span = spans[ratios.slot(-side.sign, depth)]
            for item in items[span[0] : span[1]]:
                if _improves(search, states, side.sign * item.memory, side.sign * item.runtime):
                    search.best_steps, search.partner = search.steps, item.index
    if search.work > 4 * len(items) + 1024 and sides[0].ceiling == np.inf:
        for side in sides:
            counts.tighten(search, side, items)
    search.review = 2 * search.work


@kernel
def write_best(
    searches: Records, items: Records, steps: Records, trail: Integers, plan: Mask
) -> None:
    """Turn the greedy plan into the best one found."""
    search = searches[0]
    taken = decisions(search.history, search.best_steps, trail)
    for number in range(len(taken)):
        step = steps[number]
        for item in items[step.start : step.start + taken[number] * step.copies]:
            plan[item.index] = not plan[item.index]
    if search.partner >= 0:
        plan[search.partner] = not plan[search.partner]


@kernel
def mark_open(searches: Records, sides: Records, items: Records, is_open: Mask) -> None:
    """Mark the items that a better plan might flip. The bounds fix the others where they are."""
    search = searches[0]
    for place in range(len(items)):
        sign = -1 if place < search.split else 1
        is_open[items[place].index] = worth_flipping(search, sides, sign, items[place])


@kernel
def upper_bound(
    searches: Records, sides: Records, items: Records, steps: Records, states: Records
) -> float:
    """A runtime that no plan still in the search exceeds, with room for rounding."""
    search = searches[0]
    gain, loss = next_ratio(sides[1], items), next_ratio(sides[0], items)
    if search.merging > 0:  # The bundle under way is still to be decided.
        gain = steps[search.steps].memory, steps[search.steps].runtime
    elif search.merging < 0:
        loss = -steps[search.steps].memory, -steps[search.steps].runtime
    bound = 0.0
    for state in states[: search.states]:
        size, cost = gain if state.memory <= search.budget else loss
        if size:
            change = (search.budget - state.memory) / size * cost
            bound = max(bound, state.runtime + change + 1e-14 * (state.runtime + abs(change)))
    return float(min(bound, max(sides[0].ceiling, sides[1].ceiling)))

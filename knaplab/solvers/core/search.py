"""The expanding core's compiled loop.

Invariant: if any plan beats the best so far, then one of the best such plans is a listed state
plus flips of items that are still waiting on a side of the break item. Those are sorted only when
they are reached. A search lives in plain arrays, so that it can pause for the clock or for memory.
"""

from typing import Any

import numpy as np

from knaplab.solvers import greedy
from knaplab.solvers.core import counts
from knaplab.solvers.greedy import ITEM
from knaplab.solvers.support.integers import Records
from knaplab.solvers.support.kernels import kernel, product_at_least
from knaplab.solvers.support.states import (
    BURST,
    CURSOR,
    STATE,
    WORD_BITS,
    Ratio,
    close_word,
    decisions,
    forget,
    last_within,
    merge,
)
from knaplab.units import Integers, Mask


def _integers(names: str) -> list[tuple[str, type[np.int64]]]:
    return [(name, np.int64) for name in names.split()]


SEARCH = np.dtype(
    _integers("budget split")  # The greedy plan saves the items before `split`,
    + _integers("memory runtime")  # with these totals,
    + _integers("break_memory break_runtime")  # and has no room for this one.
    + _integers("best history best_steps partner")  # The best plan: a state, and one item or -1.
    + _integers("merging")  # The sign of the side whose step is under way, or 0.
    + CURSOR
    + _integers("guessed")  # Whether the count bounds' prices have been tried for a plan.
    + _integers("states steps trail")  # Lengths in use.
    + _integers("turn work review")  # The side to take from; states visited; when to look wider.
    + _integers("pause")  # The work at which to hand back to Python.
)

# Side 0 holds saved items that might be dropped, and side 1 the others, which might be added.
SIDE = np.dtype(
    _integers("sign depth")  # -1 or 1; the spans on its stack.
    + _integers("start copies bundle")  # What is left of its current kind; the next bundle's size.
    # A bound on the plans with at most `split` items (side 0), or with more (side 1).
    + [(name, np.float64) for name in ("ceiling", "per_byte", "per_item")]
)

# A bundle of copies, and whether more of its kind are left.
# It is fathomed if every state with it was dominated, or pruned by its bound.
STEP = np.dtype(_integers("start copies memory runtime more fathomed"))

FIRST_LENGTH = 2048  # Of the two lists of states, and of the trail.

FINISHED, PAUSED, NEEDS_STATES, NEEDS_TRAIL, WANTS_GUESS = range(5)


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
        top = greedy.slot(end, side.depth)
        start = stop = spans[top, 0]
        for item in items[start : spans[top, 1]]:
            if worth_flipping(search, sides, side.sign, item):
                greedy.swap(item, items[stop])
                stop += 1
        if start == stop:
            continue
        first, last = greedy.partition(items, start, stop)
        better, worse = (start, first), (last, stop)
        near, far = (better, worse) if side.sign > 0 else (worse, better)
        side.depth = greedy.push(spans, end, side.depth, far[0], far[1])
        if near[0] == near[1]:
            side.start, side.copies = first, last - first
            return
        side.depth = greedy.push(spans, end, side.depth, first, last)
        side.depth = greedy.push(spans, end, side.depth, near[0], near[1])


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
    greedy.load(items, memory, runtime)
    search.split, sides[0].depth, sides[1].depth = greedy.find_break(items, budget, spans)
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
    """Run a short search in one call, to save Python's overhead. Return whether it finished."""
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
            span = spans[greedy.slot(-side.sign, depth)]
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

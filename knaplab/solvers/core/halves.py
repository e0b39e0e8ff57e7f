"""Meet in the middle (Horowitz and Sahni): list the large flips and the small ones, then pair them.

A flip changes one item of the greedy plan. Two lists of L states cover L * L plans. The large
flips come first, so that states which the rest cannot bring back to the budget are pruned early.
"""

from typing import NamedTuple

import numpy as np

from knaplab.solvers.support import states
from knaplab.solvers.support.kernels import kernel, product_at_least
from knaplab.units import Integers, Mask

_MOST_BUNDLES, _NARROWEST_BEAM = 160, 256
_LINKS_PER_STATE = 8
BYTES_PER_STATE = 3 * 16 + 4 * _LINKS_PER_STATE


class Flips(NamedTuple):
    """Choose changes of memory that total at most ``room``, for the most runtime.

    A flip drops a saved item, and then both of its numbers are negative, or adds another. They
    come largest first. None trades at a better rate than the break item's ``cost`` for ``size``.
    """

    memory: Integers
    runtime: Integers
    room: int
    size: int
    cost: int


class Found(NamedTuple):
    """The flips of a plan that fits, if any, and a gain that no plan exceeds, if one is known."""

    chosen: Mask | None = None
    ceiling: int | None = None


def meet(flips: Flips, target: int, length: int) -> Found:
    """Look for a gain of at least ``target``, with lists of at most ``length`` states."""
    copies = states.bundles(flips.memory, flips.runtime)
    if len(copies) > _MOST_BUNDLES:
        return Found()
    return _run(flips, copies, target, length, _LINKS_PER_STATE * length, thin=False)


def beam(flips: Flips, target: int, work: int) -> Found:
    """A heuristic: one list takes in every flip, and is thinned whenever it is full."""
    copies = states.bundles(flips.memory, flips.runtime)
    length = work // max(1, len(copies))
    if length < _NARROWEST_BEAM:
        return Found()
    return _run(flips, copies, target, length, length * (len(copies) + 1), thin=True)


def _run(
    flips: Flips, bundles: list[int], target: int, length: int, links: int, *, thin: bool
) -> Found:
    copies = np.array(bundles, dtype=np.int64)
    first = copies.cumsum() - copies
    changes = np.column_stack([flips.memory[first] * copies, flips.runtime[first] * copies])
    order = np.argsort(-np.abs(changes[:, 0]), kind="stable")
    lists, taken = np.empty((3, length, 2), np.int64), np.zeros(len(copies), np.bool_)
    rules = (flips.room, flips.size, flips.cost)
    gain, proved = _search(
        changes[order], rules, target, thin, lists, np.empty(links, np.int32), taken
    )
    taken[order] = taken.copy()
    return Found(taken.repeat(copies) if gain >= target else None, gain if proved else None)


@kernel
def _search(
    changes: Integers,
    rules: tuple[int, int, int],
    target: int,
    thin: bool,
    lists: Integers,
    links: Integers,
    taken: Mask,
) -> tuple[int, bool]:
    """Grow one list from the large end until it is full, then the other from the small end.

    Invariant: a better plan is a state of each list, plus flips that neither has taken in yet.
    Return the best gain, which is below ``target`` if none was found, and whether it is proved.
    """
    count, best = len(changes), target - 1
    starts = np.zeros(count, dtype=np.int64)  # Where each flip's links begin.
    low = high = used = 0  # The least and the most memory that the other flips can add.
    for flip in range(count):
        low, high = low + min(changes[flip, 0], 0), high + max(changes[flip, 0], 0)
    lists[:, 0] = 0
    large, small, spare = lists[0], lists[1], lists[2]
    larges = smalls = 1
    front, back = 0, count

    share = len(links) if thin else len(links) // 2
    while front < back and larges and 2 * larges <= min(len(spare), share - used):
        size = changes[front, 0]
        low, high = low - min(size, 0), high - max(size, 0)
        starts[front] = used
        larges = _merge(large[:larges], spare, links[used:], changes[front], rules, low, high, best)
        large, spare, front = spare, large, front + 1
        for state in range(larges - 1, -1, -1):
            if large[state, 0] <= rules[0]:
                if large[state, 1] > best:
                    best = large[state, 1]
                    _walk_back(links, starts, state, front - 1, -1, taken)
                break
        if thin and 2 * larges > len(spare):
            larges = _thin(large[:larges], links[used:], len(spare) // 2)
        used += larges
    if thin or not larges:
        return best, not thin

    low, high = low + large[0, 0], high + large[larges - 1, 0]
    while front < back and smalls and 2 * smalls <= min(len(spare), len(links) - used):
        back -= 1
        size = changes[back, 0]
        low, high = low - min(size, 0), high - max(size, 0)
        starts[back] = used
        smalls = _merge(small[:smalls], spare, links[used:], changes[back], rules, low, high, best)
        small, spare, used = spare, small, used + smalls

    partner, pair = smalls - 1, (-1, -1)
    for state in range(larges):
        while partner >= 0 and large[state, 0] + small[partner, 0] > rules[0]:
            partner -= 1
        if partner >= 0 and large[state, 1] + small[partner, 1] > best:
            best, pair = large[state, 1] + small[partner, 1], (state, partner)
    if pair[0] >= 0:
        _walk_back(links, starts, pair[0], front - 1, -1, taken)
        _walk_back(links, starts, pair[1], back, 1, taken)
    return best, front == back or not smalls


@kernel
def _merge(
    old: Integers,
    new: Integers,
    links: Integers,
    change: Integers,
    rules: tuple[int, int, int],
    low: int,
    high: int,
    best: int,
) -> int:
    """List the states with and without a change that could beat ``best``. Return their number.

    A state's link is twice its parent's place, plus one if it took the change.
    """
    room, size, cost = rules
    count, plain, changed, written, top = len(old), 0, 0, 0, -(2**63)
    for _ in range(2 * count):
        one, other = np.uint64(min(plain, count - 1)), np.uint64(min(changed, count - 1))
        memory, runtime = old[other, 0] + change[0], old[other, 1] + change[1]
        is_first = old[one, 0] < memory or (old[one, 0] == memory and old[one, 1] >= runtime)
        if plain < count and (changed == count or is_first):
            memory, runtime, link = old[one, 0], old[one, 1], 2 * plain
            plain += 1
        else:
            link = 2 * changed + 1
            changed += 1
        if runtime > top and memory + low <= room:
            top = runtime
            if product_at_least(min(room - memory, high), cost, best + 1 - runtime, size):
                out = np.uint64(written)
                new[out, 0], new[out, 1], links[out] = memory, runtime, link
                written += 1
    return written


@kernel
def _thin(listed: Integers, links: Integers, kept: int) -> int:
    """Keep this many states, evenly spaced from the first to the last."""
    for place in range(kept):
        source = place * (len(listed) - 1) // (kept - 1)
        listed[place, 0], listed[place, 1] = listed[source, 0], listed[source, 1]
        links[place] = links[source]
    return kept


@kernel
def _walk_back(
    links: Integers, starts: Integers, state: int, flip: int, direction: int, taken: Mask
) -> None:
    """Follow a state's links from its last flip to the end at which its list began."""
    while 0 <= flip < len(taken):
        link = links[starts[flip] + state]
        taken[flip], state, flip = link & 1, link >> 1, flip + direction

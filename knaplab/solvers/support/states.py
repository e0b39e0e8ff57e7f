"""Lists of undominated partial plans, and how each remembers its decisions.

This is Nemhauser and Ullmann's dynamic programming by reaching: in a list both memory and runtime
strictly rise. As in Pisinger's minimal algorithm, a state keeps only a word of recent decisions.
The low 32 bits of its ``history`` are that word, and the high bits point into the *trail*, at the
history that it had when the word before was full. The trail's first entry is the root.
"""

import itertools
from typing import Any

import numpy as np

from knaplab.solvers.support.integers import Records
from knaplab.solvers.support.kernels import kernel, product_at_least
from knaplab.units import Integers, Mask

STATE = np.dtype([("memory", np.int64), ("runtime", np.int64), ("history", np.int64)])
# A merge's place in each of its two inputs and in its output, the most runtime seen, and the
# union of the histories written.
CURSOR = [(name, np.int64) for name in ("plain", "changed", "written", "top", "marks")]
WORD_BITS = 32
BURST = 2**22  # States visited between looks at the clock and at Ctrl-C.
Ratio = tuple[int, int]  # Memory and runtime.


@kernel
def merge(
    old: Records,
    new: Records,
    cursor: Any,
    change: Ratio,
    step: int,
    budget: int,
    target: int,
    gain: Ratio,
    loss: Ratio,
) -> bool:
    """Write to ``new`` the states with and without a change that could still reach ``target``.

    A state's upper bound is Dantzig's: spare budget fills at the ratio ``gain`` at best, and an
    excess is shed at the ratio ``loss`` at least. A long merge pauses, to go on from ``cursor`` at
    the next call. Return whether it is complete.
    """
    count, bit, one = np.uint64(len(old)), 1 << step % WORD_BITS, np.uint64(1)
    if cursor.plain == cursor.changed == 0:
        cursor.written, cursor.top, cursor.marks = 0, -1, 0
    plain, changed = np.uint64(cursor.plain), np.uint64(cursor.changed)
    written, top, marks = np.uint64(cursor.written), cursor.top, cursor.marks
    left = 2 * len(old) - cursor.plain - cursor.changed
    for _ in range(min(left, BURST)):
        state, other = old[min(plain, count - one)], old[min(changed, count - one)]
        memory, runtime = other.memory + change[0], other.runtime + change[1]
        if plain < count and (
            changed == count
            or state.memory < memory
            or (state.memory == memory and state.runtime >= runtime)
        ):
            memory, runtime, history = state.memory, state.runtime, state.history
            plain += one
        else:
            history = other.history | bit
            changed += one
        if runtime > top:
            top = runtime
            size, cost = gain if memory <= budget else loss
            if product_at_least(runtime - target, size, memory - budget, cost):
                out = new[written]
                out.memory, out.runtime, out.history = memory, runtime, history
                written += one
                marks |= history
    cursor.plain, cursor.changed = plain, changed
    if left <= BURST:
        cursor.plain = cursor.changed = 0
    cursor.written, cursor.top, cursor.marks = written, top, marks
    return bool(left <= BURST)


@kernel
def last_within(states: Records, memory: int) -> int:
    """The best state of at most this memory, or the first if there is none."""
    low, length = 0, len(states)
    while length > 1:
        half = length >> 1
        low += half * (states[np.uint64(low + half)].memory <= memory)
        length -= half
    return low


@kernel
def close_word(states: Records, trail: Integers, length: int) -> int:
    """Move each state's history to the trail, and return the trail's new length."""
    for state in states:
        trail[length], state.history = state.history, length << WORD_BITS
        length += 1
    return length


@kernel
def forget(states: Records, kept: Any, trail: Integers) -> int:
    """Drop the decisions that no state, nor ``kept``, still needs. Return the new length."""
    moved = np.zeros(len(trail), dtype=np.int32)
    moved[0] = moved[kept.history >> WORD_BITS] = 1
    for state in states:
        moved[state.history >> WORD_BITS] = 1
    for entry in range(len(trail) - 1, 0, -1):
        moved[trail[entry] >> WORD_BITS] |= moved[entry]
    length = 0
    for entry in range(len(trail)):
        if moved[entry]:
            moved[entry] = length
            trail[length] = _relinked(trail[entry], moved)
            length += 1
    for state in states:
        state.history = _relinked(state.history, moved)
    kept.history = _relinked(kept.history, moved)
    return length


@kernel
def _relinked(history: int, moved: Any) -> int:
    return int(np.int64(moved[history >> WORD_BITS])) << WORD_BITS | history & (1 << WORD_BITS) - 1


@kernel
def decisions(history: int, steps: int, trail: Integers) -> Mask:
    """Which of the first ``steps`` changes a state has."""
    taken = np.empty(steps, dtype=np.bool_)
    for step in range(steps - 1, -1, -1):
        taken[step] = history >> step % WORD_BITS & 1
        if step % WORD_BITS == 0:
            history = trail[history >> WORD_BITS]
    return taken


def bundles(memory: Integers, runtime: Integers) -> list[int]:
    """Cut each run of identical items into 1, 2, 4, ... copies: any count is a sum of those."""
    differs = (memory[1:] != memory[:-1]) | (runtime[1:] != runtime[:-1])
    edges = [0, *(differs.nonzero()[0] + 1).tolist(), len(memory)]
    copies = []
    for start, stop in itertools.pairwise(edges):
        left, bundle = stop - start, 1
        while left:
            copies.append(min(bundle, left))
            left, bundle = left - copies[-1], 2 * bundle
    return copies

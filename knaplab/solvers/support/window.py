"""The sliding window: one row, updated in place, gives the items' best total for every budget."""

import numpy as np

from knaplab.solvers.support import grid
from knaplab.solvers.support.compiled import inlined, kernel
from knaplab.solvers.support.grid import Row
from knaplab.solvers.support.instance import Integers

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

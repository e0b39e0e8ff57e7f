"""The baseline: fill the whole table of items by cells, then walk back through it."""

import numpy as np

from knaplab.solvers.support import grid, needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.grid import Row
from knaplab.solvers.support.integers import Incumbent, Instance
from knaplab.solvers.support.kernels import kernel
from knaplab.units import Integers, Mask

_BLOCK_CELLS = 2**21


def solve(instance: Instance, control: Control) -> Incumbent:
    return grid.solve_on_grid(instance, control, "dp", len(instance.memory) + 1, _plan)


def _plan(instance: Instance, control: Control) -> Mask:
    memory, runtime, budget = instance
    width, cell = budget + 1, needs.cell_type(instance.runtime)
    height = max(1, _BLOCK_CELLS // width)
    # The table grows a block of rows at a time, so that its climb can be watched.
    blocks, above = [], np.zeros(width, dtype=cell)
    for first in range(0, len(memory), height):
        rows = slice(first, first + height)
        block = np.empty((len(memory[rows]), width), dtype=cell)
        for start in range(0, width, grid.BURST):  # Only a block of one row needs several bursts.
            control.check((first + start / width) / len(memory))
            _fill(block, above, memory[rows], runtime[rows], start, min(width, start + grid.BURST))
        blocks.append((rows, above, block))
        above = block[-1]

    plan, free = np.zeros(len(memory), dtype=np.bool_), 0
    for rows, above, block in reversed(blocks):
        free = _backtrack(block, above, memory[rows], free, plan[rows])
    return plan


@kernel
def _fill(
    block: Row, above: Row, memory: Integers, runtime: Integers, start: int, stop: int
) -> None:
    for item in range(len(memory)):
        row = block[item]
        fits = max(start, min(stop, len(row) - memory[item]))
        grid.relax(row, above, memory[item], runtime[item], start, fits)
        for free in range(np.uint64(fits), np.uint64(stop)):
            row[free] = above[free]
        above = row


@kernel
def _backtrack(block: Row, above: Row, memory: Integers, free: int, plan: Mask) -> int:
    """An item is saved only if its row beats the one above, so ties go to earlier items."""
    for item in range(len(memory) - 1, -1, -1):
        without = block[item - 1, free] if item else above[free]
        if block[item, free] > without:
            plan[item] = True
            free += memory[item]
    return free

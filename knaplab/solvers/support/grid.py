"""What `dp` and `hirschberg` share: the grid of cells, and the update of one row.

A row is indexed by the cells left free: ``row[free]`` is the most runtime that the items so far
can save with at least ``free`` cells unused. An update then reads only ahead of where it writes,
so it runs forwards, in place, on whole vectors.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knaplab.solvers import greedy
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.integers import Incumbent, Instance
from knaplab.solvers.support.kernels import inlined
from knaplab.units import INT64_MAX, Mask

Row = NDArray[Any]

BURST = 2**25  # Cell updates between looks at the clock and at Ctrl-C.


def solve_on_grid(
    instance: Instance,
    control: Control,
    name: str,
    rows: int,
    algorithm: Callable[[Instance, Control], Mask],
) -> Incumbent:
    """Run an algorithm that keeps ``rows`` rows, on the exact grid or on ``control.cells``."""
    memory, runtime, budget = instance
    cells = min(budget, control.cells or budget)
    column = rows * needs.cell_type(runtime).itemsize
    needed = column * (cells + 1)
    if needed > (room := control.room(needed)):
        fitting = room // column - 1
        coarser = (
            f"Pass cells={fitting} or fewer for a coarser grid, or use" if fitting > 0 else "Use"
        )
        other = "'core' or 'hirschberg'" if rows > 2 else "'core'"
        control.require(needed, name, f"{coarser} the solver {other}.")
    if needed > INT64_MAX:
        raise MemoryError
    if cells == budget:
        return Incumbent(algorithm(instance, control))
    # Sizes round up, so whatever fits the grid fits the budget.
    wide = memory.astype(object) if budget * cells > INT64_MAX else memory
    coarse = Instance((-(-wide * cells // budget)).astype(np.int64), runtime, cells)
    reason = f"sizes were rounded up to a grid of {cells:,} cells"
    return Incumbent(algorithm(coarse, control), greedy.linear_bound(instance), reason)


# Only inlined can the compiler see that an update in place is safe to vectorise.
@inlined
def relax(new: Row, old: Row, memory: int, runtime: int, start: int, stop: int) -> None:
    """Let each cell from ``start`` to ``stop`` do without one more item, or save it."""
    cell = new.dtype.type
    gain, shift = cell(runtime), np.uint64(memory)
    # Unsigned indices spare the test for a negative one, which would stop vectorisation.
    for free in range(np.uint64(start), np.uint64(stop)):
        new[free] = max(old[free], cell(old[free + shift] + gain))

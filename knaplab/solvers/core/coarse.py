"""The grid, for states that have become dense in it, or for sizes that nearly lie on a coarse one.

Tensors are multiples of large powers of two, give or take a few bytes. With sizes rounded *down*
to such a grid every plan that fits still does, so its optimum is a bound, and is often a plan.
"""

from knaplab.solvers import hirschberg
from knaplab.solvers.support import needs
from knaplab.solvers.support.control import Control
from knaplab.solvers.support.instance import Answer, Instance, Mask
from knaplab.solvers.support.integers import Int64Problem
from knaplab.solvers.support.presolve import solve_open_items


class Grid:
    """The coarsest grid on which the remainders of all the sizes total less than one cell."""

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

        def plan(instance: Instance) -> Answer:
            return Answer(hirschberg.plan_of(instance, control))

        return solve_open_items(Int64Problem(self._memory, self._runtime, self.cells), plan)[:2]

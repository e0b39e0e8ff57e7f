"""The memory that each algorithm will ask for, worked out without loading any of them."""

from typing import Any, NamedTuple

import numpy as np

from knaplab.problem import Problem
from knaplab.solvers.support import integers
from knaplab.solvers.support.instance import Integers


class Shape(NamedTuple):
    """The table that a problem makes, once the items that need no decision are gone."""

    items: int
    cells: int
    cell_bytes: int

    def bytes_for(self, solver: str) -> int:
        """Exact for the rows of `dp` and `hirschberg`; a rough floor for the others."""
        if not self.items:
            return 0
        row = (self.cells + 1) * self.cell_bytes
        by_count = {"ilp": ilp, "greedy": greedy, "core": core}
        if solver in by_count:
            return by_count[solver](self.items)
        return row * {"dp": self.items + 1, "hirschberg": 2}[solver]


def shape(problem: Problem, cells: int | None = None) -> Shape:
    scaled = integers.to_int64(problem, integers.budget_digits(problem), sizes_up=False)
    in_doubt = (scaled.runtime > 0) & (scaled.memory > 0) & (scaled.memory <= scaled.budget)
    memory, runtime = scaled.memory[in_doubt], scaled.runtime[in_doubt]
    if memory.sum() <= scaled.budget:
        return Shape(0, 0, 4)
    exact = scaled.budget // int(np.gcd.reduce(memory))
    width = cell_type(runtime // np.gcd.reduce(runtime)).itemsize
    return Shape(len(memory), min(exact, cells or exact), width)


def cell_type(runtime: Integers) -> np.dtype[Any]:
    """Cells are 32 bits wide where the totals allow: half the memory, and twice the speed."""
    return np.dtype(np.int32 if runtime.sum() < 2**31 else np.int64)


def greedy(items: int) -> int:
    return 72 * items


def ilp(items: int) -> int:
    return 2**20 + 1000 * items


def core(items: int) -> int:
    return 2**17 + 136 * items

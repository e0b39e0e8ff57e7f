"""The memory that each algorithm will ask for, worked out without loading any of them."""

from typing import Any, NamedTuple

import numpy as np

from knaplab.problem import Problem
from knaplab.solvers.support import integers
from knaplab.solvers.support.instance import Integers


class Shape(NamedTuple):
    """The table that a problem makes.

    Our solvers first drop the items that need no decision. PyTorch's keep all, in float32 cells.
    """

    items: int
    cells: int
    cell_bytes: int
    all_items: int
    torch_row_bytes: int

    @property
    def row_bytes(self) -> int:
        return (self.cells + 1) * self.cell_bytes


def shape(problem: Problem, cells: int | None = None) -> Shape:
    exact = integers.to_int64(problem, integers.budget_digits(problem), sizes_up=False)
    in_doubt = (exact.runtime > 0) & (exact.memory > 0) & (exact.memory <= exact.budget)
    memory, runtime = exact.memory[in_doubt], exact.runtime[in_doubt]
    torch_row = 4 * int(problem.budget / cell_size(problem, cells) + 1)
    if memory.sum() <= exact.budget:
        return Shape(0, 0, 4, len(problem), torch_row)
    finest = exact.budget // int(np.gcd.reduce(memory))
    width = cell_type(runtime // np.gcd.reduce(runtime)).itemsize
    return Shape(len(memory), min(finest, cells or finest), width, len(problem), torch_row)


def cell_size(problem: Problem, cells: int | None) -> float:
    """The memory in one cell of a grid over all the items. ``cells`` divide the budget."""
    sizes = problem._exact_memory
    finest = max(1, int(np.gcd.reduce(sizes.digits))) / sizes.scale
    return finest if cells is None else max(finest, problem.budget / cells)


def cell_type(runtime: Integers) -> np.dtype[Any]:
    """Cells are 32 bits wide where the totals allow: half the memory, and twice the speed."""
    return np.dtype(np.int32 if runtime.sum() < 2**31 else np.int64)


def greedy(items: int) -> int:
    return 72 * items


def ilp(items: int) -> int:
    return 2**20 + 1000 * items


def core(items: int) -> int:
    return 2**17 + 136 * items

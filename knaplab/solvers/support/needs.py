"""The memory that each solver needs, and the size of its grid, without loading numba."""

import math
from typing import Any, NamedTuple

import numpy as np

from knaplab.problem import Problem
from knaplab.solvers.support import integers
from knaplab.units import INT64_MAX, Integers

TORCH_CELLS = 10_000  # PyTorch's two DPs make this many cells of each 1.0 of memory.


class TableShape(NamedTuple):
    """The size of a problem's DP table.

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


def shape(problem: Problem, cells: int | None = None) -> TableShape:
    exact = integers.to_int64(problem, integers.budget_digits(problem), sizes_up=False)
    in_doubt = (exact.runtime > 0) & (exact.memory > 0) & (exact.memory <= exact.budget)
    memory, runtime = exact.memory[in_doubt], exact.runtime[in_doubt]
    torch_row = 4 * (torch_cells(problem, cells) + 1)
    if memory.sum() <= exact.budget:
        return TableShape(0, 0, 4, len(problem), torch_row)
    finest = exact.budget // int(np.gcd.reduce(memory))
    width = cell_type(runtime // np.gcd.reduce(runtime)).itemsize
    return TableShape(len(memory), min(finest, cells or finest), width, len(problem), torch_row)


def exact_cells(problem: Problem) -> int:
    """The cells in the budget on a grid that rounds no size."""
    return max(1, math.ceil(min(problem.budget / _finest_cell(problem), INT64_MAX // 2)))


def torch_unit(problem: Problem, cells: int | None) -> float:
    """The memory that is scaled to 1.0 for a solver with PyTorch's signature.

    As in torch.compile, it is the total of which the budget is a share, but never so little that a
    cell is finer than the numbers. With ``cells``, it puts that many cells in the budget.
    """
    sizes = problem._exact_memory
    if cells is not None:
        return TORCH_CELLS * max(_finest_cell(problem), problem.budget / cells)
    total = sizes.total() / sizes.scale
    common = math.gcd(int(np.gcd.reduce(sizes.digits)), integers.budget_digits(problem)) or 1
    return problem.full_memory or max(total, problem.budget, TORCH_CELLS * common / sizes.scale)


def torch_cells(problem: Problem, cells: int | None = None) -> int:
    """The cells that PyTorch's grid then has in the budget."""
    return max(1, round(TORCH_CELLS * (problem.budget / torch_unit(problem, cells))))


def cells_in_compile(problem: Problem) -> int:
    """Inside torch.compile the grid spans ``full_memory``, so a budget gets only its share."""
    share = problem.budget / problem.full_memory if problem.full_memory else 1
    return max(1, round(TORCH_CELLS * min(share, 1)))


def _finest_cell(problem: Problem) -> float:
    sizes = problem._exact_memory
    return max(1, int(np.gcd.reduce(sizes.digits))) / sizes.scale


def cell_type(runtime: Integers) -> np.dtype[Any]:
    """Cells are 32 bits wide where the totals allow: half the memory, and twice the speed."""
    return np.dtype(np.int32 if runtime.sum() < 2**31 else np.int64)


def greedy(items: int) -> int:
    return 72 * items


def ilp(items: int) -> int:
    return 2**20 + 1000 * items


def core(items: int) -> int:
    return 2**17 + 136 * items

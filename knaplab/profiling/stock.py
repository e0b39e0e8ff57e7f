"""PyTorch's own four solvers, called unchanged on one of our problems."""

import importlib.util
from collections.abc import Callable
from functools import cache

import numpy as np

from knaplab.problem import Problem
from knaplab.solvers.support import needs
from knaplab.solvers.support.instance import Mask
from knaplab.solvers.table import TABLE

TORCH_CELLS = 10_000  # Its two DPs make this many cells of each 1.0 of memory.


@cache
def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def prepare(problem: Problem, solver: str, cells: int | None) -> Callable[[], Mask]:
    """Convert the input now, so that the call that is returned is PyTorch's work alone."""
    # The lab's one use of PyTorch's private API: it races these with no planner installed.
    from torch._functorch._activation_checkpointing import knapsack

    function = getattr(knapsack, TABLE[solver].torch_function)
    one = TORCH_CELLS * needs.cell_size(problem, cells)
    memory, runtime = (problem.memory / one).tolist(), problem.runtime.astype(float).tolist()

    def call() -> Mask:
        _, saved, _ = function(memory, runtime, problem.budget / one)
        is_saved = np.zeros(len(problem), dtype=np.bool_)
        is_saved[saved] = True
        return is_saved

    return call


def cells_in_compile(problem: Problem) -> int:
    """Inside torch.compile the grid spans ``full_memory``, so a budget gets only its share."""
    share = problem.budget / problem.full_memory if problem.full_memory else 1
    return max(1, round(TORCH_CELLS * min(share, 1)))


def available_solvers() -> tuple[str, ...]:
    """Ours, and PyTorch's if it is installed."""
    return tuple(name for name, row in TABLE.items() if has_torch() or not row.torch_function)

"""PyTorch's own four solvers, called unchanged on one of our problems."""

import importlib.util
import math
from collections.abc import Callable
from functools import cache

import numpy as np

from knaplab.problem import Problem
from knaplab.solvers.support import needs
from knaplab.solvers.support.instance import Mask

_FUNCTIONS = {
    "torch-dp": "dp_knapsack",
    "torch-hirschberg": "dp_knapsack_sliding_hirschberg",
    "torch-ilp": "ilp_knapsack",
    "torch-greedy": "greedy_knapsack",
}
TORCH_SOLVERS = tuple(_FUNCTIONS)
INSTALL_TORCH = 'pip install "torch>=2.13,<2.15"'
TORCH_CELLS = 10_000  # Its two DPs make this many cells of each 1.0 of memory.


@cache
def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def prepare(problem: Problem, solver: str, cells: int | None) -> Callable[[], Mask]:
    """Convert the input now, so that the call that is returned is PyTorch's work alone."""
    # The lab's one use of PyTorch's private API: it races these with no planner installed.
    from torch._functorch._activation_checkpointing import knapsack

    function = getattr(knapsack, _FUNCTIONS[solver])
    one = TORCH_CELLS * cell_size(problem, cells)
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


def cell_size(problem: Problem, cells: int | None) -> float:
    """The memory in one cell. As for our solvers, ``cells`` divide the budget."""
    sizes = problem._exact_memory
    exact = max(1, math.gcd(*sizes.digits.tolist())) / sizes.scale
    if cells is None:
        return exact
    return max(exact, problem.budget / cells)


def bytes_needed(problem: Problem, solver: str, cells: int | None) -> int:
    """An estimate: float32 cells, in a table or in five rows. The others match ours."""
    rows = {"torch-dp": len(problem) + 1, "torch-hirschberg": 5}.get(solver)
    if rows is None:
        return needs.shape(problem).bytes_for(solver.removeprefix("torch-"))
    return int(4 * rows * (problem.budget / cell_size(problem, cells) + 1))

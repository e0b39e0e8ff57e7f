"""Every use of PyTorch's private API."""

from collections.abc import Callable

from torch._functorch._activation_checkpointing import knapsack

StockSolver = Callable[[list[float], list[float], float], tuple[float, list[int], list[int]]]


def stock_solver(name: str) -> StockSolver:
    """Return PyTorch's own "dp", "hirschberg", "ilp" or "greedy" function, unchanged."""
    solvers: dict[str, StockSolver] = {
        "dp": knapsack.dp_knapsack,
        "hirschberg": knapsack.dp_knapsack_sliding_hirschberg,
        "ilp": knapsack.ilp_knapsack,
        "greedy": knapsack.greedy_knapsack,
    }
    if name not in solvers:
        raise ValueError(f"PyTorch has no solver {name!r}: choose from {', '.join(solvers)}.")
    return solvers[name]

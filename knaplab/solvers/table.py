"""One row for each solver. Everything else asks this table, and never reads a solver's name."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from knaplab.solvers.support import needs
from knaplab.solvers.support.needs import Shape


@dataclass(frozen=True, eq=False)
class SolverInfo:
    """What the rest of knaplab knows about a solver.

    Attributes
    ----------
    name
        What callers pass. For one of ours, also its module in this package.
    label, method, colour
        For pages and charts.
    memory
        The bytes that it needs: exact for a grid, and otherwise the least that it starts with.
        It is None for a user's function.
    uses_grid
        Its time and memory grow with the cells, and it has no plan until it has finished.
    keeps_table
        Its memory grows with the items too.
    function
        For a solver that is not ours: the function, or "module:name" to import it when needed.
    in_torch_form
        The function takes ``(memory, runtime, max_memory)``, and not a `Problem`.
    """

    name: str
    label: str
    method: str
    colour: str
    memory: Callable[[Shape], int] | None = None
    uses_grid: bool = False
    keeps_table: bool = False
    uses_threads: bool = False
    function: Callable[..., Any] | str | None = None
    in_torch_form: bool = False

    def bytes_for(self, shape: Shape) -> int | None:
        """`memory`, or 0 where our presolve leaves nothing to decide."""
        if self.memory is None:
            return None
        return self.memory(shape) if shape.items or self.function else 0


_UNCHANGED = "PyTorch's own function, called unchanged"
# The lab's one use of PyTorch's private API: it races these with no planner installed.
_PYTORCH = "torch._functorch._activation_checkpointing.knapsack"

# The colours are Okabe and Ito's colour-blind safe set. PyTorch's take a shade of ours.
_ROWS = (
    SolverInfo(
        "dp",
        "Full table",
        "The full table of items by cells, then a backtrack",
        "#D55E00",
        lambda shape: (shape.items + 1) * shape.row_bytes,
        uses_grid=True,
        keeps_table=True,
    ),
    SolverInfo(
        "hirschberg",
        "Sliding window + Hirschberg",
        "Two sliding rows, with divide and conquer",
        "#0072B2",
        lambda shape: 2 * shape.row_bytes,
        uses_grid=True,
        uses_threads=True,
    ),
    SolverInfo(
        "ilp",
        "Integer programming",
        "SciPy's integer programming solver",
        "#CC79A7",
        lambda shape: needs.ilp(shape.items),
    ),
    SolverInfo(
        "greedy",
        "Best ratio first",
        "Best runtime per byte first: quick, but not exact",
        "#E69F00",
        lambda shape: needs.greedy(shape.items),
    ),
    SolverInfo(
        "core",
        "Expanding core",
        "The default: exact to the byte, with no grid",
        "#009E73",
        lambda shape: needs.core(shape.items),
    ),
    SolverInfo(
        "torch-dp",
        "PyTorch's full table",
        _UNCHANGED,
        "#9C5B3C",
        lambda shape: (shape.all_items + 1) * shape.torch_row_bytes,
        uses_grid=True,
        keeps_table=True,
        function=f"{_PYTORCH}:dp_knapsack",
        in_torch_form=True,
    ),
    SolverInfo(
        "torch-hirschberg",
        "PyTorch's Hirschberg",
        _UNCHANGED,
        "#56B4E9",
        lambda shape: 5 * shape.torch_row_bytes,
        uses_grid=True,
        function=f"{_PYTORCH}:dp_knapsack_sliding_hirschberg",
        in_torch_form=True,
    ),
    SolverInfo(
        "torch-ilp",
        "PyTorch's integer programming",
        _UNCHANGED,
        "#8E6BB8",
        lambda shape: needs.ilp(shape.all_items),
        function=f"{_PYTORCH}:ilp_knapsack",
        in_torch_form=True,
    ),
    SolverInfo(
        "torch-greedy",
        "PyTorch's best ratio first",
        _UNCHANGED,
        "#A09A2C",
        lambda shape: needs.greedy(shape.all_items),
        function=f"{_PYTORCH}:greedy_knapsack",
        in_torch_form=True,
    ),
)

TABLE = {row.name: row for row in _ROWS}
SOLVERS = tuple(row.name for row in _ROWS if not row.function)
TORCH_SOLVERS = tuple(row.name for row in _ROWS if row.function)

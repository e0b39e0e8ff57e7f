"""The registry of solvers: one row for each, which the rest of knaplab consults.

A user's function is described by a row of the same kind, from `solver_info`.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from knaplab.errors import TORCH, InvalidProblem, require, shortfall
from knaplab.solvers.forms import FORMS, PYTORCHS, TAKES_A_PROBLEM, Form, form_of
from knaplab.solvers.support import needs
from knaplab.solvers.support.needs import TableShape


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
    form
        How the function is called.
    """

    name: str
    label: str
    method: str
    colour: str
    memory: Callable[[TableShape], int] | None = None
    uses_grid: bool = False
    keeps_table: bool = False
    uses_threads: bool = False
    function: Callable[..., Any] | str | None = None
    form: Form = TAKES_A_PROBLEM

    def bytes_for(self, shape: TableShape) -> int | None:
        """The bytes that it needs for a table's shape: 0 if presolving leaves nothing to decide."""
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
        form=PYTORCHS,
    ),
    SolverInfo(
        "torch-hirschberg",
        "PyTorch's Hirschberg",
        _UNCHANGED,
        "#56B4E9",
        lambda shape: 5 * shape.torch_row_bytes,
        uses_grid=True,
        function=f"{_PYTORCH}:dp_knapsack_sliding_hirschberg",
        form=PYTORCHS,
    ),
    SolverInfo(
        "torch-ilp",
        "PyTorch's integer programming",
        _UNCHANGED,
        "#8E6BB8",
        lambda shape: needs.ilp(shape.all_items),
        function=f"{_PYTORCH}:ilp_knapsack",
        form=PYTORCHS,
    ),
    SolverInfo(
        "torch-greedy",
        "PyTorch's best ratio first",
        _UNCHANGED,
        "#A09A2C",
        lambda shape: needs.greedy(shape.all_items),
        function=f"{_PYTORCH}:greedy_knapsack",
        form=PYTORCHS,
    ),
)

TABLE = {row.name: row for row in _ROWS}
SOLVERS = tuple(row.name for row in _ROWS if not row.function)
TORCH_SOLVERS = tuple(row.name for row in _ROWS if row.function)

Solver = str | Callable[..., Any] | SolverInfo


@cache
def has_torch() -> bool:
    return not shortfall(TORCH)


def available_solvers() -> tuple[str, ...]:
    """The names of our solvers, and of PyTorch's if it is installed."""
    return tuple(name for name, row in TABLE.items() if has_torch() or not row.function)


def solver_info(solver: object) -> SolverInfo:
    """Look up a name, or describe a function."""
    if isinstance(solver, SolverInfo):
        return solver
    if isinstance(solver, str) and solver in TABLE:
        if TABLE[solver].function and not has_torch():
            require(solver, TORCH)
        return TABLE[solver]
    if not callable(solver):
        raise InvalidProblem(
            f"solver is {solver!r:.60}: choose from {', '.join(TABLE)}, or give {FORMS}."
        )
    name = _own_name(solver)
    return SolverInfo(
        f"{name} (yours)" if name in TABLE else name,
        "Your function",
        (inspect.getdoc(solver) or "Your function").splitlines()[0],
        colour="",
        function=solver,
        form=form_of(solver, name),
    )


def solver_infos(solvers: Solver | Iterable[Solver]) -> tuple[SolverInfo, ...]:
    """Describe one solver or several. A mapping names them, and equal names are numbered."""
    if isinstance(solvers, Mapping):
        solvers = [_renamed(solver_info(solver), name) for name, solver in solvers.items()]
    given = [solvers] if isinstance(solvers, str) or not isinstance(solvers, Iterable) else solvers
    found: dict[str, SolverInfo] = {}
    for info in map(solver_info, given):
        if info.name in found and info.name in TABLE:
            raise InvalidProblem(f"solvers has {info.name} twice: give each solver once.")
        name, number = info.name, 1
        while name in found:
            number += 1
            name = f"{info.name} ({number})"
        found[name] = info if number == 1 else replace(info, name=name)
    if not found:
        raise InvalidProblem("solvers is empty: give at least one name or function.")
    return tuple(found.values())


def _renamed(info: SolverInfo, name: object) -> SolverInfo:
    if info.name in TABLE and name == info.name:
        return info
    if info.name in TABLE or name in TABLE or not isinstance(name, str) or not name or "," in name:
        raise InvalidProblem(
            f"solvers calls {info.name} {name!r:.60}: a built-in solver keeps its name, and a "
            "function needs a new one, as text without commas."
        )
    return replace(info, name=name)


def _own_name(function: Callable[..., Any]) -> str:
    inner = getattr(function, "func", function)  # What a functools.partial calls.
    return str(getattr(inner, "__name__", type(inner).__name__)).strip("<>")

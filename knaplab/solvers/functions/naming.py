"""From what a caller gives as a solver, a name or a function, to a row like the table's."""

import importlib.util
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from knaplab.errors import INSTALL_TORCH, InvalidProblem
from knaplab.solvers.table import TABLE, SolverInfo

Solver = str | Callable[..., Any] | SolverInfo

_FORMS = "a function of (problem), or of (memory, runtime, max_memory)"


@cache
def has_torch() -> bool:
    return importlib.util.find_spec("torch") is not None


def available_solvers() -> tuple[str, ...]:
    """Ours, and PyTorch's if it is installed."""
    return tuple(name for name, row in TABLE.items() if has_torch() or not row.function)


def solver_info(solver: object) -> SolverInfo:
    """Look up a name, or describe a function."""
    if isinstance(solver, SolverInfo):
        return solver
    if isinstance(solver, str) and solver in TABLE:
        if TABLE[solver].function and not has_torch():
            raise ImportError(f"{solver} needs PyTorch: {INSTALL_TORCH}")
        return TABLE[solver]
    if not callable(solver):
        raise InvalidProblem(
            f"solver is {solver!r:.60}: choose from {', '.join(TABLE)}, or give {_FORMS}."
        )
    name = _own_name(solver)
    in_torch_form = not _takes(solver, 1)
    if in_torch_form and not _takes(solver, 3):
        takes = ", ".join(inspect.signature(solver).parameters)
        raise InvalidProblem(f"The solver {name} takes ({takes}): give {_FORMS}.")
    return SolverInfo(
        f"{name} (yours)" if name in TABLE else name,
        "Your function",
        (inspect.getdoc(solver) or "Your function").splitlines()[0],
        colour="",
        function=solver,
        in_torch_form=in_torch_form,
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


def _takes(function: Callable[..., Any], arguments: int) -> bool:
    try:
        inspect.signature(function).bind(*range(arguments))
    except TypeError:
        return False
    except ValueError:  # Compiled code may have no signature.
        return True
    return True

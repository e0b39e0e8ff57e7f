"""Solvers named as FILE.py:FUNCTION, and the newest version of a function that was edited."""

import linecache
import sys
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.solvers.functions.naming import solver_info
from knaplab.solvers.table import SolverInfo

SERVED = "KNAPLAB_SOLVERS"  # How the server tells its kernels of `--solver`: a JSON list.

_loaded: dict[str, Path] = {}  # The modules made here, and their files.
_functions: list[tuple[object, Path, str]] = []


def split_target(target: str) -> tuple[Path, str]:
    """The file, as an absolute path, and the function's name."""
    file, _, name = target.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise InvalidProblem(f"{target!r} is not FILE.py:FUNCTION, such as mine.py:solve.")
    return Path(file).expanduser().absolute(), name


def load(target: str) -> Callable[..., Any]:
    """Run a file as it is now, like a module beside its neighbours, and return its function."""
    path, name = split_target(target)
    if not path.is_file():
        raise InvalidProblem(f"There is no file {str(path)!r}.")
    is_free = path.stem not in sys.modules or _loaded.get(path.stem) == path
    module = ModuleType(path.stem if is_free else f"{path.stem}_{abs(hash(path))}")
    module.__file__ = str(path)
    sys.modules[module.__name__], _loaded[module.__name__] = module, path
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    linecache.checkcache(str(path))
    try:  # Not an import, whose cache can miss an edit made within a second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        lines = [n for frame, n in traceback.walk_tb(error.__traceback__) if _is_in(frame, module)]
        where = f" on line {lines[-1]}" if lines else ""
        raise InvalidProblem(
            f"{path.name} raised {type(error).__name__}{where} as it loaded: {error}"
        ) from None
    function: Callable[..., Any] | None = getattr(module, name, None)
    if not callable(function):
        raise InvalidProblem(f"{path.name} has no function {name!r}.")
    _functions.append((function, path, name))
    return function


def origin_of(function: object) -> tuple[Path, str] | None:
    """The file and the name under which `load` returned a function, if it did."""
    return next(((path, name) for each, path, name in _functions if each is function), None)


def following_edits(info: SolverInfo) -> Callable[[], SolverInfo]:
    """Return a way to get a solver as it is by then, after its file changed or its cell ran again.

    Any other solver, such as a closure or an older version that was kept, stays as it is.
    """
    origin, name = origin_of(info.function), getattr(info.function, "__name__", "")
    notebook = vars(sys.modules["__main__"])
    is_in_notebook = callable(info.function) and notebook.get(name) is info.function

    def newest() -> SolverInfo:
        if origin:
            return replace(solver_info(load(f"{origin[0]}:{origin[1]}")), name=info.name)
        if is_in_notebook and callable(notebook.get(name)):
            return replace(solver_info(notebook[name]), name=info.name)
        return info

    return newest


def _is_in(frame: Any, module: ModuleType) -> bool:
    return frame.f_globals is vars(module)

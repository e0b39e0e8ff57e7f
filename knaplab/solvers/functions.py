"""Users' solver functions: load one from FILE.py:FUNCTION, call it, and validate its result."""

import linecache
import pkgutil
import reprlib
import sys
import traceback
from collections.abc import Callable, Iterator, Set
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import InvalidPlan, InvalidProblem
from knaplab.problem import Problem, Solution
from knaplab.solvers.registry import SolverInfo, solver_info
from knaplab.solvers.support import integers, needs
from knaplab.solvers.support.control import Control
from knaplab.units import Mask, as_array, format_share

_A_PLAN = "the items to save, as their numbers from 0 or as a mask"
SERVED = "KNAPLAB_SOLVERS"  # How the server tells its kernels of `--solver`: a JSON list.

_loaded: dict[str, Path] = {}  # The modules made here, and their files.
_functions: list[tuple[object, Path, str]] = []


def loaded(function: Any) -> Callable[..., Any]:
    """The ``function`` of a `SolverInfo`, imported if it is given by name."""
    found: Callable[..., Any] = (
        pkgutil.resolve_name(function) if isinstance(function, str) else function
    )
    return found


def proof_control() -> Control:
    """The limits under which `core` looks for a bound to judge other solvers' plans by."""
    return Control(time_limit=1.0, ram_cap=10**9)


def miniature(problem: Problem) -> Problem:
    """A three-item problem of the same types, so that a warm-up compiles what will be needed."""
    labels: dict[str, Any] = {
        field: ["a", "b", "c"] for field in ("names", "ops", "modules") if getattr(problem, field)
    }
    return replace(
        problem,
        memory=np.array([4, 2, 3], problem.memory.dtype),
        runtime=np.array([10, 7, 8], problem.runtime.dtype),
        budget=5 if isinstance(problem.budget, int) else 5.5,
        random=(),
        full_memory=problem.full_memory and 10,
        **labels,
    )


class FunctionCall:
    """A function with its arguments prepared, so that only the function's own work is timed."""

    def __init__(
        self, function: Callable[..., Any], in_torch_form: bool, problem: Problem, cells: int | None
    ) -> None:
        self._function, self._in_torch_form, self._problem = function, in_torch_form, problem
        self._arguments: tuple[Any, ...] = (problem,)
        if in_torch_form:
            one = float(needs.torch_unit(problem, cells))
            runtime = problem.runtime.astype(float).tolist()
            self._arguments = (problem.memory / one).tolist(), runtime, problem.budget / one

    def __call__(self) -> object:
        returned = self._function(*self._arguments)
        return _drained(returned, self._problem)

    def plan_in(self, returned: Any, writes_bits: bool | None = None) -> Mask:
        """Turn its result into a mask, or raise `InvalidPlan` with a phrase to follow its name.

        ``writes_bits`` is whether it answered a `miniature` with 0s and 1s, if that is known.
        """
        try:
            plan = (
                self._from_triple(returned)
                if self._in_torch_form
                else self._from_items(returned, writes_bits)
            )
        except InvalidPlan as fault:
            raise InvalidPlan(f"returned {reprlib.repr(returned)}, {fault}") from None
        plan.flags.writeable = False
        return plan

    def _from_triple(self, returned: Any) -> Mask:
        if not (isinstance(returned, tuple | list) and len(returned) == 3):
            raise InvalidPlan("but PyTorch's form returns (value, saved, recomputed)")
        wanted = "(value, saved, recomputed), with two lists of item numbers"
        saved, recomputed = (
            _mask_of(_column(_drained(part, self._problem), wanted), len(self._problem))
            for part in returned[1:]
        )
        if (both := saved & recomputed).any():
            raise InvalidPlan(f"which both saves and recomputes item {both.argmax()}")
        return saved

    def _from_items(self, returned: Any, writes_bits: bool | None) -> Mask:
        column = _column(returned.is_saved if isinstance(returned, Solution) else returned, _A_PLAN)
        items = len(self._problem)
        # Three or more 0s and 1s are a mask. With fewer items, [0] or [0, 1] could be either.
        if is_bits(column, items):
            if items <= 2 and not column.all() and writes_bits is None:
                with suppress(Exception):
                    trial = FunctionCall(self._function, False, miniature(self._problem), None)
                    writes_bits = is_bits(trial(), 3)
            if items > 2 or column.all() or writes_bits:
                column = column.astype(np.bool_)
        return _mask_of(column, items)


def overspending(problem: Problem, plan: Mask) -> str:
    """Say that a plan is over budget. The figures are exact, as the excess may be one byte."""
    memory, budget = integers.totals(problem, plan)[0], problem.budget
    share = f" by {format_share(memory / budget - 1)}" if 0 < budget < memory else ""
    return f"went over budget{share}: its plan takes {memory:,}, and the budget is {budget:,}"


def _column(returned: Any, wanted: str) -> NDArray[Any]:
    with suppress(ValueError, TypeError, AttributeError):
        column = as_array(list(returned) if isinstance(returned, Set) else returned)
        if column.ndim == 1 and column.dtype.kind in "biuf":
            return column
    raise InvalidPlan(f"which is not a plan: return {wanted}")


def is_bits(returned: object, items: int) -> bool:
    """Whether it is the number 0 or 1 for each item."""
    with suppress(InvalidPlan):
        column = _column(returned, _A_PLAN)
        return column.dtype != np.bool_ and len(column) == items and set(column.tolist()) <= {0, 1}
    return False


def _drained(returned: object, problem: Problem) -> object:
    """Run a generator now, while it is timed. It is cut off one entry past the longest plan."""
    return list(islice(returned, len(problem) + 1)) if isinstance(returned, Iterator) else returned


def _mask_of(column: NDArray[Any], items: int) -> Mask:
    if column.dtype == np.bool_:
        if len(column) != items:
            raise InvalidPlan(f"which is a mask of length {len(column):,} for {items:,} items")
        return np.array(column)
    if (unknown := ~np.isin(column, np.arange(items))).any():
        known = f"they are numbered 0 to {items - 1:,}" if items else "the problem has none"
        raise InvalidPlan(f"but there is no item {column[unknown.argmax()]}: {known}")
    counts = np.bincount(column.astype(np.int64), minlength=items)
    if (counts > 1).any():
        raise InvalidPlan(f"which has item {counts.argmax()} more than once")
    return counts.astype(np.bool_)


def split_target(target: str) -> tuple[Path, str]:
    """The file, as an absolute path, and the function's name."""
    file, _, name = target.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise InvalidProblem(f"{target!r} is not FILE.py:FUNCTION, such as mine.py:solve.")
    return Path(file).expanduser().absolute(), name


def load(target: str) -> Callable[..., Any]:
    """Execute a file afresh, with its folder on the path, and return the named function."""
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
        frames = traceback.walk_tb(error.__traceback__)
        lines = [line for frame, line in frames if frame.f_globals is vars(module)]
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
    """Return a getter for a solver's newest version, after its file or notebook cell has changed.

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


def plan_of(problem: Problem, info: SolverInfo, cells: int | None) -> Mask:
    """Call a function in this process, and return its plan, within the budget or not."""
    call = FunctionCall(loaded(info.function), info.in_torch_form, problem, cells)
    returned = call()
    try:
        return call.plan_in(returned)
    except InvalidPlan as fault:
        raise InvalidPlan(f"{info.name} {fault}.") from None

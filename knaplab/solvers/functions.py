"""Users' solver functions: load one from FILE.py:FUNCTION, and call it."""

import linecache
import math
import pkgutil
import reprlib
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from knaplab.errors import InvalidPlan, InvalidProblem, PlanWarning
from knaplab.problem import Problem
from knaplab.solvers import answers
from knaplab.solvers.forms import Form, Role
from knaplab.solvers.registry import SolverInfo, solver_info
from knaplab.solvers.support import integers, needs
from knaplab.solvers.support.control import Control
from knaplab.units import Mask, format_share, is_same_total

MISCOUNTED = "returned a value of"
SERVED = "KNAPLAB_SOLVERS"  # How the server tells its kernels of `--solver`: a JSON list.

_PLAIN_CAPACITY = 10_000  # Up to this, a textbook's solver gets the problem's own numbers.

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
        self, function: Callable[..., Any], form: Form, problem: Problem, cells: int | None
    ) -> None:
        self._function, self._form, self._problem = function, form, problem
        self._arguments: tuple[Any, ...] = (problem,)
        self._keywords: dict[str, Any] = {}
        if form.is_pytorchs:
            one = float(needs.torch_unit(problem, cells))
            runtime = problem.runtime.astype(float).tolist()
            self._arguments = (problem.memory / one).tolist(), runtime, problem.budget / one
        elif form.is_textbook:
            given = _whole_numbers(problem, _column_type(function), cells)
            self._arguments = tuple(given[role] for _, role in form.roles[: form.by_position])
            self._keywords = {name: given[role] for name, role in form.roles[form.by_position :]}

    def __call__(self) -> object:
        returned = self._function(*self._arguments, **self._keywords)
        if isinstance(returned, tuple | list) and len(returned) <= 3:
            parts = [_drained(part, self._problem) for part in returned]
            return tuple(parts) if isinstance(returned, tuple) else parts
        return _drained(returned, self._problem)

    def answer_in(self, returned: Any, writes_bits: bool | None = None) -> answers.FunctionAnswer:
        """Read its result, or raise `InvalidPlan` with a phrase to follow its name.

        ``writes_bits`` is whether it answered a `miniature` with 0s and 1s, if that is known.
        """

        def tried_for_bits() -> bool:
            if writes_bits is None:
                with suppress(Exception):
                    trial = FunctionCall(self._function, self._form, miniature(self._problem), None)
                    return answers.is_bits(trial(), 3)
            return bool(writes_bits)

        try:
            answer = answers.read(returned, self._form, self._problem, tried_for_bits)
        except InvalidPlan as fault:
            raise InvalidPlan(f"returned {reprlib.repr(returned)}, {fault}") from None
        if answer.plan is not None:
            answer.plan.flags.writeable = False
        return answer


def _column_type(function: object) -> Callable[[list[int]], Any]:
    """Lists, except that functools.cache cannot take one, nor numba an empty one."""
    if hasattr(function, "py_func"):
        return partial(np.array, dtype=np.int64)
    return tuple if hasattr(function, "cache_info") else list


def _whole_numbers(
    problem: Problem, column: Callable[[list[int]], Any], cells: int | None
) -> dict[Role, Any]:
    """A textbook's arguments. A large capacity is made as small as it can be with no rounding.

    Only ``cells`` rounds: the sizes go up, so that a plan which fits the grid fits the budget.
    """
    weights, capacity = problem._exact_memory.digits.tolist(), integers.budget_digits(problem)
    if cells and cells < min(capacity, needs.exact_cells(problem)):
        weights, capacity = [-(-weight * cells // capacity) for weight in weights], cells
    elif capacity > _PLAIN_CAPACITY:
        unit = math.gcd(*weights) or 1
        weights = [weight // unit for weight in weights]
        capacity = min(capacity // unit, sum(weights))
    return {
        Role.WEIGHTS: column(weights),
        Role.VALUES: column(problem._exact_runtime.digits.tolist()),
        Role.CAPACITY: capacity,
        Role.COUNT: len(problem),
    }


def question_after(form: Form, failure: str) -> str:
    """The form's question, if this is how a textbook's solver fails in PyTorch's form."""
    raised = failure.startswith(("raised TypeError", "raised IndexError"))
    return form.question if raised or answers.NOT_A_TRIPLE in failure else ""


def overspending(problem: Problem, plan: Mask) -> str:
    """Say that a plan is over budget. The figures are exact, as the excess may be one byte."""
    memory, budget = integers.totals(problem, plan)[0], problem.budget
    share = f" by {format_share(memory / budget - 1)}" if 0 < budget < memory else ""
    return f"went over budget{share}: its plan takes {memory:,}, and the budget is {budget:,}"


def _drained(returned: object, problem: Problem) -> object:
    """Run a generator now, while it is timed. It is cut off one entry past the longest plan."""
    return list(islice(returned, len(problem) + 1)) if isinstance(returned, Iterator) else returned


def split_target(target: str) -> tuple[Path, str]:
    """The file, as an absolute path, and the function's name."""
    file, _, name = target.rpartition(":")
    if not (file.endswith(".py") and name.isidentifier()):
        raise InvalidProblem(
            f"{target!r} is not FILE.py:FUNCTION, such as mine.py:solve. For a method, first name "
            "it in the file: solve = Solver().solve."
        )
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
    call = FunctionCall(loaded(info.function), info.form, problem, cells)
    try:
        returned = call()
    except Exception as error:
        failure = f"raised {type(error).__name__}: {error}"
        if question := question_after(info.form, failure):
            raise InvalidProblem(f"{info.name} {failure}. {question}") from error
        raise
    try:
        plan, value = call.answer_in(returned)
    except InvalidPlan as fault:
        if question := question_after(info.form, str(fault)):
            raise InvalidProblem(f"{info.name} {fault}. {question}") from None
        raise InvalidPlan(f"{info.name} {fault}.") from None
    if plan is None:
        raise InvalidPlan(f"{info.name} {value_alone(value)}")
    if mismatch := miscount(problem, plan, value):
        warnings.warn(f"{info.name} {mismatch}", PlanWarning, stacklevel=4)
    return plan


def miscount(problem: Problem, plan: Mask, value: float | None) -> str:
    """Say that a function's value is not the total of its items, if it is not."""
    if value is None or is_same_total(value, saved := integers.totals(problem, plan)[1]):
        return ""
    return (
        f"{MISCOUNTED} {value:,}, but the items that it gave spare {saved:,} "
        "(they must be item numbers from 0, and not weights)"
    )


def value_alone(value: object) -> str:
    """Say why a value cannot serve where a plan is needed."""
    return (
        f"returned {value}, which is a value and not a plan: return (value, items). "
        "Only check, race, sweep and measure can judge a value alone."
    )

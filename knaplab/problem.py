"""`Problem` and `Solution`, and the checks that turn a caller's input into read-only columns."""

import html
import math
import numbers
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, fields, replace
from datetime import timedelta
from enum import StrEnum
from fractions import Fraction
from functools import cached_property, singledispatch
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import InvalidProblem
from knaplab.units import (
    INT64_MAX,
    Decimals,
    as_array,
    as_fraction,
    format_runtime,
    format_share,
    format_size,
    is_number,
    parse_size,
    to_decimals,
    unwrapped,
)

if TYPE_CHECKING:
    import pandas
    import plotly.graph_objects

Names = tuple[str, ...] | None


def number_column(values: Any, field: str, names: Names, *, signed: bool) -> NDArray[Any]:
    """Copy finite numbers into a read-only array: int64 for integers, else float64."""
    if hasattr(values, "__array__"):
        values = as_array(values)
        if values.ndim != 1:
            raise InvalidProblem(f"{field} has shape {values.shape}: give one number per item.")
        if np.any(masked := getattr(values, "mask", False)):
            where = _where(field, int(np.argmax(masked)), names)
            raise InvalidProblem(f"{where} is masked: fill it in, or leave that item out.")
        values = np.asarray(values)
    kind = values.dtype.kind if isinstance(values, np.ndarray) else None
    column: NDArray[Any]
    if kind == "i":
        column = values.astype(np.int64)
    elif kind == "f":
        column = _widened(values)
    else:
        column = _from_objects(as_list(values, field), field, names)

    wrong = ~np.isfinite(column) if signed else ~np.isfinite(column) | (column < 0)
    if wrong.any():
        index = int(wrong.argmax())
        advice = "give a finite number" + ("" if signed else ", zero or more")
        raise InvalidProblem(f"{_where(field, index, names)} is {column[index]}: {advice}.")
    column.flags.writeable = False
    return column


def text_column(values: Iterable[str] | None, field: str) -> Names:
    """Copy an optional column of text into a tuple."""
    if values is None:
        return None
    column = as_list(values, field)
    if set(map(type, column)) <= {str}:
        return tuple(column)
    for index, value in enumerate(column):
        if not isinstance(value, str):
            raise InvalidProblem(f"{field}[{index}] is {value!r:.60}: give text.")
    return tuple(map(str, column))


def check_descriptions(about: object, **texts: object) -> None:
    for field, text in texts.items():
        if not isinstance(text, str):
            raise InvalidProblem(f"{field} is {text!r:.60}: give text.")
    if not (
        isinstance(about, Mapping) and all(isinstance(t, str) for t in (*about, *about.values()))
    ):
        raise InvalidProblem(f"about is {about!r:.60}: give a mapping from text to text.")


def index_column(values: Iterable[int], field: str, items: int) -> tuple[int, ...]:
    """Sort item indices, and refuse any that names no item."""
    listed = list(values) if isinstance(values, Set) else as_list(values, field)
    column = list(map(unwrapped, listed))
    for value in column:
        if not is_whole(value) or not 0 <= value < items:
            raise InvalidProblem(f"{field} holds {value!r:.60}: give item indices below {items}.")
    return tuple(sorted(set(map(int, column))))


def whole_number(value: object, field: str, low: int, high: int = INT64_MAX) -> int:
    """Check an option such as a count or a seed. ``1e4`` counts as whole."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, numbers.Integral) and is_whole(value) and low <= int(value) <= high:
        return int(value)
    span = f"of at least {low:,}" if high == INT64_MAX else f"from {low:,} to {high:,}"
    raise InvalidProblem(f"{field} is {value!r:.60}: give a whole number {span}.")


def is_whole(value: object) -> bool:
    return isinstance(value, numbers.Integral) and is_number(value)


def as_list(values: Any, field: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | Set) or not isinstance(values, Iterable):
        raise InvalidProblem(f"{field} is a {type(values).__name__}: give a list, in item order.")
    return list(values)


def _widened(values: Any) -> NDArray[np.float64]:
    """Convert to float64. Fractions go through text, so that float32's 0.1 stays 0.1."""
    wide: NDArray[np.float64] = values.astype(np.float64)
    if values.itemsize == 8:
        return wide
    return np.where(np.floor(wide) == wide, wide, values.astype(str).astype(np.float64))


def _from_objects(values: list[Any], field: str, names: Names) -> NDArray[Any]:
    kinds = set(map(type, values))
    if kinds <= {int} and max(map(abs, values), default=0) <= INT64_MAX:
        return np.array(values, dtype=np.int64)
    if kinds == {float}:
        return np.array(values, dtype=np.float64)

    values = list(map(unwrapped, values))
    for index, value in enumerate(values):
        if not is_number(value):
            advice = "give a number"
            if isinstance(value, timedelta | np.timedelta64):
                advice += ", such as the duration divided by np.timedelta64(1, 'ms')"
            raise InvalidProblem(f"{_where(field, index, names)} is {value!r:.60}: {advice}.")
        if isinstance(value, numbers.Rational) and abs(int(value.numerator)) > INT64_MAX:
            raise InvalidProblem(
                f"{_where(field, index, names)} is beyond 64-bit integers: use a larger unit."
            )
    if all(isinstance(value, numbers.Integral) for value in values):
        return np.array([int(value) for value in values], dtype=np.int64)

    floats = [float(_widened(v) if isinstance(v, np.floating) else v) for v in values]
    for index, (value, nearest) in enumerate(zip(values, floats, strict=True)):
        if abs(nearest) >= 2**53 and is_whole(value) and int(nearest) != int(value):
            raise InvalidProblem(
                f"{_where(field, index, names)} is {value}, which a column with decimals would "
                f"round: make all of {field} whole numbers."
            )
    return np.array(floats, dtype=np.float64)


def _where(field: str, index: int, names: Names) -> str:
    name = f" ({names[index]!r:.60})" if names and index < len(names) else ""
    return f"{field}[{index}]{name}"


class ReadOnlyDict(dict[str, str]):
    """An immutable dict that, unlike `types.MappingProxyType`, can be copied and pickled."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("This mapping is read-only: change a copy made with dict().")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadOnlyDict, (dict(self),)


class Summarised(ABC):
    """A result that prints its summary as a line in a terminal, and as a table in a notebook."""

    @abstractmethod
    def _summary(self) -> dict[str, str]: ...

    def __repr__(self) -> str:
        facts = "; ".join(f"{key}: {value}" for key, value in self._summary().items())
        return f"<{type(self).__name__} {facts}>"

    def _repr_html_(self) -> str:
        summary = self._summary()
        head = "".join(f"<th>{key}</th>" for key in summary)
        cells = "".join(f"<td>{html.escape(value)}</td>" for value in summary.values())
        return (
            f'<table class="tex2jax_ignore mathjax_ignore"><tr><th></th>{head}</tr>'
            f"<tr><th>{type(self).__name__}</th>{cells}</tr></table>"
        )


@singledispatch
def chart_of(result: object) -> dict[str, Any]:
    """A result's chart. Charts are made in a higher layer, whose modules register them here."""
    raise NotImplementedError


def as_plotly(chart: dict[str, Any]) -> "plotly.graph_objects.Figure":
    from plotly.graph_objects import Figure

    return Figure(chart).update_layout(template="none", paper_bgcolor="white")


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Problem(Summarised):
    """Items to save or recompute, and the memory that the saved ones may take.

    Parameters
    ----------
    memory
        What saving each item costs, in bytes or any other one unit.
    runtime
        What recomputing each item costs.
    budget
        A number, a size such as "2 GiB", or a percentage: of ``full_memory`` where there is one,
        else of all the items.
    names, ops, modules
        Each item's name, operator and module path.
    random
        Indices of random operations, which a training run must not redraw. It is only a label:
        `solve` treats them like any item, and `knaplab.pytorch` always saves them.
    full_memory
        The bytes that PyTorch's ``activation_memory_budget=1`` stands for.
    knapsack_used_up_to
        The share of ``full_memory`` above which PyTorch does not call its knapsack.
    title, runtime_unit, about
        For display: a name, a unit such as "FLOPs" or "s", and where the problem came from.
    """

    memory: NDArray[Any]
    runtime: NDArray[Any]
    budget: int | float
    names: tuple[str, ...] | None
    ops: tuple[str, ...] | None
    modules: tuple[str, ...] | None
    random: tuple[int, ...]
    full_memory: int | float | None
    knapsack_used_up_to: float | None
    title: str
    runtime_unit: str
    about: Mapping[str, str]
    if TYPE_CHECKING:  # As fields, they would break `dataclasses.replace`.
        _exact_memory: Decimals
        _exact_runtime: Decimals

    def __init__(
        self,
        memory: Iterable[float],
        runtime: Iterable[float],
        budget: float | str,
        names: Iterable[str] | None = None,
        *,
        ops: Iterable[str] | None = None,
        modules: Iterable[str] | None = None,
        random: Iterable[int] = (),
        full_memory: float | None = None,
        knapsack_used_up_to: float | None = None,
        title: str = "",
        runtime_unit: str = "",
        about: Mapping[str, str] | None = None,
    ) -> None:
        labels = text_column(names, "names")
        sizes = number_column(memory, "memory", labels, signed=False)
        costs = number_column(runtime, "runtime", labels, signed=True)
        columns = {
            "memory": sizes,
            "runtime": costs,
            "names": labels,
            "ops": text_column(ops, "ops"),
            "modules": text_column(modules, "modules"),
        }
        for field, column in columns.items():
            if column is not None and len(column) != len(sizes):
                raise InvalidProblem(
                    f"{field} has {len(column)} entries but memory has {len(sizes)}: "
                    "give one for each item."
                )
        check_descriptions({} if about is None else about, title=title, runtime_unit=runtime_unit)
        if (share := knapsack_used_up_to) is not None and not (
            isinstance(share, int | float) and 0 <= share <= 1
        ):
            raise InvalidProblem(f"knapsack_used_up_to is {share!r:.60}: give a share from 0 to 1.")
        vars(self).update(
            columns,
            random=index_column(random, "random", len(sizes)),
            full_memory=None if full_memory is None else parse_size(full_memory, "full_memory"),
            knapsack_used_up_to=knapsack_used_up_to,
            title=title,
            runtime_unit=runtime_unit,
            about=ReadOnlyDict(about or {}),
            _exact_memory=to_decimals(sizes),
            _exact_runtime=to_decimals(costs),
        )
        vars(self)["budget"] = self._parse_budget(budget)

    def with_budget(self, budget: float | str) -> "Problem":
        """Return the same items under another budget: a number, "2 GiB" or "30%"."""
        return self._described(budget=self._parse_budget(budget))

    def to_pandas(self) -> "pandas.DataFrame":
        """A row for each item, indexed by its number. Labels that it lacks have no column."""
        import pandas

        items = pandas.RangeIndex(len(self), name="item")
        columns = {
            "name": self.names,
            "operator": self.ops,
            "module": self.modules,
            "memory": self.memory,
            "runtime": self.runtime,
            "random": items.isin(self.random) if self.random else None,
        }
        return pandas.DataFrame({k: v for k, v in columns.items() if v is not None}, items)

    @property
    def warning(self) -> str:
        """What a capture found that makes these numbers misleading, if anything."""
        return self.about.get("warning", "")

    def _parse_budget(self, budget: float | str) -> int | float:
        if not (isinstance(budget, str) and "%" in budget):
            return parse_size(budget, "budget", whole=Fraction(0))
        sizes = self._exact_memory
        whole = Fraction(sizes.total(), sizes.scale)
        if self.full_memory is not None:
            whole = as_fraction(self.full_memory)
        exact = as_fraction(parse_size(budget, "budget", whole=Fraction(1))) * whole
        if sizes.scale == 1:
            return math.floor(exact)
        # Round up, or "100%" could fall just short of all the items.
        nearest = float(exact)
        return nearest if as_fraction(nearest) >= exact else math.nextafter(nearest, math.inf)

    def _described(self, **descriptions: Any) -> "Problem":
        """A copy with some fields replaced, unchecked. They must not affect the items."""
        other = object.__new__(Problem)
        vars(other).update(vars(self), **descriptions)
        return other

    def _arguments(self) -> dict[str, Any]:
        """The constructor's arguments for an equal problem."""
        public = {f.name: getattr(self, f.name) for f in fields(self)}
        return public | {"about": dict(self.about)}

    def __len__(self) -> int:
        return len(self.memory)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Problem):
            return NotImplemented
        return self is other or all(
            np.array_equal(mine, theirs) if isinstance(mine, np.ndarray) else mine == theirs
            for mine, theirs in zip(
                self._arguments().values(), other._arguments().values(), strict=True
            )
        )

    def __hash__(self) -> int:
        return hash((len(self), self.budget, self.title))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild_problem, (self._arguments(),)

    def _summary(self) -> dict[str, str]:
        sizes = self._exact_memory
        return {
            **({"title": self.title} if self.title else {}),
            "items": f"{len(self):,}",
            "memory": format_size(sizes.value(sizes.total())),
            "budget": format_size(self.budget),
            **({"warning": self.warning} if self.warning else {}),
        }


class Status(StrEnum):
    """Whether a plan is proved to be the best, or only known to fit."""

    OPTIMAL = "optimal"
    FEASIBLE = "feasible"


@dataclass(frozen=True, eq=False, repr=False)
class Solution(Summarised):
    """A plan that fits its problem's budget.

    Attributes
    ----------
    is_saved
        The plan, as a read-only mask over the items.
    memory, runtime_saved
        Totals of the saved items, from the problem's own numbers.
    bound
        No plan within the budget saves more runtime than this.
    reason
        Why the plan is not proved the best. It is empty for an optimal one.
    """

    problem: Problem
    solver: str
    is_saved: NDArray[np.bool_]
    memory: int | float
    runtime_saved: int | float
    status: Status
    bound: int | float
    reason: str = ""

    def __post_init__(self) -> None:
        self.is_saved.flags.writeable = False

    @cached_property
    def saved(self) -> tuple[int, ...]:
        """Indices of the saved items, ascending."""
        return tuple(self.is_saved.nonzero()[0].tolist())

    @cached_property
    def recomputed(self) -> tuple[int, ...]:
        """Indices of the recomputed items, ascending."""
        return tuple((~self.is_saved).nonzero()[0].tolist())

    @property
    def gap(self) -> float:
        """The largest share of the best runtime that this plan may be missing."""
        return (self.bound - self.runtime_saved) / self.bound if self.bound else 0.0

    def to_pandas(self) -> "pandas.DataFrame":
        """The problem's rows, with the plan in the column "saved"."""
        return self.problem.to_pandas().assign(saved=self.is_saved.copy())

    def plot(self) -> "plotly.graph_objects.Figure":
        """The Race tab's chart of a plan: by name for a few items, and by kind for a model."""
        return as_plotly(chart_of(self))

    def _with_plan(self, is_saved: NDArray[np.bool_]) -> "Solution":
        """A copy with another plan, unchecked. It must fit, and spare exactly as much."""
        sizes = self.problem._exact_memory
        return replace(self, is_saved=is_saved, memory=sizes.value(sizes.total(is_saved)))

    def _key(self) -> tuple[Any, ...]:
        return self.problem, self.solver, self.is_saved.tobytes(), self.status, self.bound

    def __eq__(self, other: object) -> bool:
        return self._key() == other._key() if isinstance(other, Solution) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._key())

    def __reduce__(self) -> tuple[Any, ...]:
        return Solution, tuple(getattr(self, field.name) for field in fields(self))

    def _summary(self) -> dict[str, str]:
        proved = self.status is Status.OPTIMAL
        return {
            "solver": self.solver,
            "status": "optimal" if proved else f"feasible, gap {format_share(self.gap)}",
            "saved": f"{np.count_nonzero(self.is_saved):,} of {len(self.problem):,} items",
            "memory": f"{format_size(self.memory)} of {format_size(self.problem.budget)}",
            "runtime saved": format_runtime(self.runtime_saved, self.problem.runtime_unit),
            **({"unproved because": self.reason} if self.reason else {}),
            **({"warning": self.problem.warning} if self.problem.warning else {}),
        }


def checked_problem(problem: object) -> Problem:
    """Refuse what is not a `Problem`, and say how to get one from it."""
    if isinstance(problem, Problem):
        return problem
    advice = ""
    if isinstance(problem, str | os.PathLike):
        advice = ', such as knaplab.read(path, budget="30%") or knaplab.example(name)'
    elif hasattr(problem, "problems"):
        advice = ", such as each of its .problems"
    elif hasattr(problem, "problem"):
        advice = ", such as its .problem"
    elif callable(problem) or (isinstance(problem, list) and any(map(callable, problem))):
        advice = " first, and the solvers after it"
    elif isinstance(problem, list | tuple):
        advice = ": one of the list, or knaplab.Problem(memory, runtime, budget)"
    raise InvalidProblem(f"problem is a {type(problem).__name__}: give a knaplab.Problem{advice}.")


def _rebuild_problem(arguments: dict[str, Any]) -> Problem:
    return Problem(**arguments)

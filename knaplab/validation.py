"""Checks that turn what a caller passed into a problem's read-only columns."""

import numbers
from collections.abc import Iterable, Mapping, Set
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from knaplab.decimals import INT64_MAX
from knaplab.errors import InvalidProblem
from knaplab.units import as_array, is_number, unwrapped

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
    """Whole values stay exact. The others go through text, so that float32's 0.1 stays 0.1."""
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

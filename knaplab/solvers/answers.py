"""Read what a solver function returned: a plan, a value, or both."""

from collections.abc import Callable, Set
from contextlib import suppress
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import InvalidPlan
from knaplab.problem import Problem, Solution
from knaplab.solvers.forms import Form
from knaplab.units import Mask, as_array, as_fraction, as_number, is_number, unwrapped

NOT_A_TRIPLE = "but PyTorch's form returns (value, saved, recomputed)"

_A_PLAN = "the items to save (their numbers from 0, or a mask), or (value, items), or a value"
_LARGEST_VALUE = 1e200
_FLOAT_ERROR = Fraction(1, 10**12)  # Of a sum of floats, as a share.


class FunctionAnswer(NamedTuple):
    """A function's plan, and the runtime that it claims to save. One of them may be missing."""

    plan: Mask | None
    value: int | float | None = None


def read(
    returned: Any, form: Form, problem: Problem, writes_bits: Callable[[], bool]
) -> FunctionAnswer:
    """Read a result, or raise `InvalidPlan` with a phrase to follow it.

    ``writes_bits`` says whether the function answers larger problems with 0s and 1s.
    """
    if form.is_pytorchs or (form.is_textbook and _is_triple(returned)):
        return FunctionAnswer(_from_triple(returned, len(problem)))
    value, items = _split(returned)
    claimed = None if value is None else _in_own_unit(value, form, problem)
    if items is None and value is not None:
        return FunctionAnswer(None, claimed)
    column = _column(items.is_saved if isinstance(items, Solution) else items, _A_PLAN)
    # Three or more 0s and 1s are a mask. With fewer items, [0] or [0, 1] could be either.
    if is_bits(column, len(problem)) and (len(problem) > 2 or column.all() or writes_bits()):
        column = column.astype(np.bool_)
    return FunctionAnswer(_mask_of(column, len(problem)), claimed)


def is_bits(returned: object, items: int) -> bool:
    """Whether its plan is the number 0 or 1 for each item."""
    with suppress(InvalidPlan):
        column = _column(_split(returned)[1], _A_PLAN)
        return column.dtype != np.bool_ and len(column) == items and set(column.tolist()) <= {0, 1}
    return False


def _is_value(part: object) -> bool:
    number = unwrapped(part)
    return is_number(number) and abs(number) < _LARGEST_VALUE


def _split(returned: Any) -> tuple[Any, Any]:
    """The value and the items, in whichever order they came. One that is missing is None."""
    if _is_value(returned):
        return unwrapped(returned), None
    if isinstance(returned, tuple | list) and len(returned) == 2:
        for value, items in (returned, returned[::-1]):
            if _is_value(value) and not np.isscalar(unwrapped(items)):
                return unwrapped(value), items
    return None, returned


def _in_own_unit(value: Any, form: Form, problem: Problem) -> int | float:
    """A value as the problem counts runtime, without the last digits that floats add to a sum."""
    scale = problem._exact_runtime.scale
    digits = as_fraction(value) * (1 if form.is_textbook else scale)
    if abs(digits - round(digits)) <= abs(digits) * _FLOAT_ERROR:
        digits = Fraction(round(digits))
    return as_number(digits / scale)


def _is_triple(returned: object) -> bool:
    return (
        isinstance(returned, tuple | list)
        and len(returned) == 3
        and not any(np.isscalar(unwrapped(part)) for part in returned[1:])
    )


def _from_triple(returned: Any, items: int) -> Mask:
    if not _is_triple(returned):
        raise InvalidPlan(NOT_A_TRIPLE)
    wanted = "(value, saved, recomputed), with two lists of item numbers"
    saved, recomputed = (_mask_of(_column(part, wanted), items) for part in returned[1:])
    if (both := saved & recomputed).any():
        raise InvalidPlan(f"which both saves and recomputes item {both.argmax()}")
    return saved


def _column(returned: Any, wanted: str) -> NDArray[Any]:
    with suppress(ValueError, TypeError, AttributeError):
        column = as_array(list(returned) if isinstance(returned, Set) else returned)
        if column.ndim == 1 and column.dtype.kind in "biuf":
            return column
    raise InvalidPlan(f"which is not a plan: return {wanted}")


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

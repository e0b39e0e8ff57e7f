"""Columns of numbers as exact integers: see `as_fraction` for what a float stands for."""

from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.units import as_fraction, as_number

INT64_MAX = 2**63 - 1
_FLOAT_DIGITS = 15  # No two decimals this short share a float.


class Decimals(NamedTuple):
    """Value ``i`` is exactly ``digits[i] / scale``.

    ``digits`` is int64 where any sum of them fits, and holds Python ints otherwise.
    """

    digits: NDArray[Any]
    scale: int

    def total(self, chosen: NDArray[np.bool_] | None = None) -> int:
        """Sum the digits, or those that a mask selects."""
        return int(self.digits.sum() if chosen is None else self.digits.dot(chosen))

    def value(self, digits: int) -> int | float:
        """Turn a sum of digits back into the column's own unit."""
        return digits if self.scale == 1 else as_number(Fraction(digits, self.scale))


def to_decimals(values: NDArray[Any]) -> Decimals:
    """Turn an int64 or float64 column into integers, losing nothing."""
    digits, scale = (values, 1) if values.dtype.kind == "i" else _float_digits(values)
    # Float sums are a quick screen: only totals near the limit need exact arithmetic.
    if digits.dtype == object or np.abs(digits, dtype=np.float64).sum() > INT64_MAX / 2:
        digits = digits.astype(object)
        if np.abs(digits).sum() <= INT64_MAX:
            digits = digits.astype(np.int64)
    digits.flags.writeable = False
    return Decimals(digits, scale)


def _float_digits(values: NDArray[np.float64]) -> tuple[NDArray[Any], int]:
    largest = float(np.abs(values).max(initial=0))
    for places in range(_FLOAT_DIGITS + 1):
        scale = 10**places
        if largest * scale >= 10**_FLOAT_DIGITS:
            break
        digits = np.rint(values * scale)
        if np.array_equal(digits / scale, values):
            return digits.astype(np.int64), scale
    ratios = [as_fraction(value).as_integer_ratio() for value in values.tolist()]
    scale = 1
    for denominator in {denominator for _, denominator in ratios}:
        while scale % denominator:
            scale *= 10
    return np.array([top * (scale // bottom) for top, bottom in ratios], dtype=object), scale

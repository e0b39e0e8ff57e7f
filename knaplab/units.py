"""Numbers: parsing and formatting sizes and times, and holding columns as exact integers."""

import math
import numbers
import re
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import InvalidProblem

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]

INT64_MAX = 2**63 - 1
_FLOAT_DIGITS = 15  # No two decimals this short share a float.
BYTE_UNITS = {
    **dict.fromkeys(("b", "byte", "bytes"), 1),
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgtp", start=1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgtp", start=1)},
}

# One group such as "1,234" is left out: it is a thousand in English and a fraction in German.
_QUANTITY = re.compile(
    r"(?P<number>[-+]?(?:\d{1,3}(?:,\d{3}){2,9}|\d[\d_]{0,40}\.?\d{0,40}|\.\d{1,40})"
    r"(?:e[-+]?\d{1,3})?)\s*(?P<unit>[a-z]*|%)",
    re.ASCII,
)


def as_fraction(number: Any) -> Fraction:
    """Return a whole number exactly, and any other as the decimal that it prints as."""
    whole = int(number)
    return Fraction(whole) if whole == number else Fraction(str(number))


def as_number(exact: Fraction) -> int | float:
    """Return an int where the value is whole, and the nearest float otherwise."""
    return int(exact) if exact.denominator == 1 else float(exact)


def is_same_total(first: float, second: float) -> bool:
    """Whether two totals are equal, allowing for the rounding in a sum of floats."""
    if isinstance(first, int) and isinstance(second, int):
        return first == second
    return math.isclose(first, second, rel_tol=1e-12)


def unwrapped(value: Any) -> Any:
    """The number inside an array or a tensor of no dimensions. Anything else stays as it is."""
    if getattr(value, "ndim", None) != 0:
        return value
    return as_array(value)[()]


def as_array(values: Any) -> NDArray[Any]:
    try:
        array: NDArray[Any] = np.asanyarray(values)  # Not asarray, which would drop a mask.
        return array
    except (RuntimeError, TypeError):  # A tensor with a gradient, on a GPU, or of bfloat16.
        return np.asarray(values.tolist())


def is_number(value: object) -> bool:
    """Whether it is a real number. A bool or a NumPy duration is not, though both are integers."""
    return isinstance(value, numbers.Real | Decimal) and not isinstance(
        value, bool | np.timedelta64
    )


def parse_size(size: Any, field: str, *, whole: Fraction | None = None) -> int | float:
    """Read a size that is a number, text such as "2 GiB", or a percentage of ``whole``."""
    size = unwrapped(size)
    if isinstance(size, str):
        exact = _parse_text(size, field, whole)
    elif not is_number(size):
        raise InvalidProblem(f"{field} is {size!r}: give a number, or a size such as '2 GiB'.")
    elif isinstance(size, numbers.Integral) or math.isfinite(size):
        exact = as_fraction(size)
    else:
        raise InvalidProblem(f"{field} is {size}: give a finite number.")
    if exact < 0:
        raise InvalidProblem(f"{field} is {size}: it cannot be negative.")
    if exact > 10**308:
        raise InvalidProblem(f"{field} is too large: give a number below 1e308.")
    return as_number(exact)


def _parse_text(text: str, field: str, whole: Fraction | None) -> Fraction:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if match:
        number, unit = Fraction(Decimal(match["number"].replace(",", ""))), match["unit"]
        if not unit:
            return number
        if factor := BYTE_UNITS.get(unit) or BYTE_UNITS.get(f"{unit}b"):  # "64G" is "64 GB".
            return Fraction(math.floor(number * factor))
        if unit == "%" and whole is not None:
            return number * whole / 100
    if "," in text:
        raise InvalidProblem(f"{field} is {text[:60]!r}: a comma is ambiguous, so write 1234.5.")
    forms = "'640 MB', '1.5 GiB'" + (", '30%'" if whole is not None else "")
    raise InvalidProblem(f"{field} is {text[:60]!r}: write it as {forms} or a number like 3800000.")


def _three_digits(value: float, step: int, units: tuple[str, ...]) -> str:
    power = 0
    while abs(value) >= 999.5 and power < len(units) - 1:
        value, power = value / step, power + 1
    return f"{value:.3g} {units[power]}".strip()


def format_size(size: float) -> str:
    """Write bytes to three digits, in decimal units: "640 MB"."""
    return _three_digits(size, 1000, ("B", "kB", "MB", "GB", "TB", "PB", "EB"))


def format_peak(peak: int) -> str:
    """Round up to three digits, so that the plan fits if the text is typed as a limit."""
    return format_size(round_up(peak, digits=3))


def round_up(size: int, *, digits: int) -> int:
    power: int = 10 ** max(len(str(size)) - digits, 0)
    return -(-size // power) * power


def format_count(count: float) -> str:
    """Write a large number to three digits: "3.8 M"."""
    return _three_digits(count, 1000, ("", *"kMGTPE"))


def format_seconds(seconds: float) -> str:
    """Write a duration to three digits: "1.25 ms"."""
    if seconds >= 999.5:
        return f"{seconds:,.0f} s"
    return _three_digits(seconds * 1e6, 1000, ("µs", "ms", "s")) if seconds else "0 s"


def format_runtime(runtime: float, unit: str = "") -> str:
    """Write a recompute cost in its problem's unit: "4.3 TFLOPs", "3 ms" or a bare number."""
    if unit == "FLOPs":
        return _three_digits(runtime, 1000, tuple(f"{p}FLOPs" for p in ("", *"kMGTPE")))
    if unit == "s":
        return format_seconds(runtime)
    number = f"{runtime:,}" if isinstance(runtime, int) else f"{runtime:,.12g}"
    return f"{number} {unit}".strip()


def format_share(share: float) -> str:
    """Write a share as a percentage that never rounds a real difference down to 0%."""
    if 0 < share < 1e-5:
        return "<0.001%"
    return f"{100 * share:,.0f}%" if share >= 0.0995 else f"{100 * share:.2g}%"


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

"""Parse and format the text of dials. Each error names the field as the page labels it."""

import math
import re
from decimal import Decimal

from knaplab.errors import InvalidProblem
from knaplab.peak.catalogue import Card, card_of
from knaplab.problem import Problem
from knaplab.units import format_size, parse_size

SIZE_UNITS = ("B", "kB", "MB", "GB", "KiB", "MiB", "GiB")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[, ]\d{3})+(?![\d,])")
_LEAST_WITH_NO_UNIT = 1000  # Whoever types 80 means gigabytes or megabytes, not bytes.
_LEAST_BARE_CAP = 10**6


def count(text: str, label: str, low: int, high: int) -> int:
    """A whole number, as "2000", "2,000" or "2e3"."""
    number = _number(_ungrouped(text))
    if not (low <= number <= high and number.is_integer()):
        raise InvalidProblem(
            f"{label} is {text!r:.40}: give a whole number from {low:,} to {high:,}."
        )
    return int(number)


def share(text: str, label: str) -> float:
    if not 0 <= (number := _number(text)) < 1:
        raise InvalidProblem(f"{label} is {text!r:.40}: give at least 0 and less than 1.")
    return number


def seconds(text: str) -> float:
    number = _number(_ungrouped(text).strip().removesuffix("s"))
    if not 0 < number <= 86_400:
        raise InvalidProblem(f"Time limit is {text!r:.40}: give seconds, above 0 and up to 86,400.")
    return number


def size(text: str, label: str) -> int | float:
    return parse_size(_ungrouped(text), label)


def ram_cap(text: str) -> int:
    cap = int(size(text, "Solver RAM cap"))
    if not cap or (cap < _LEAST_BARE_CAP and not has_unit(text)):
        advice = "a unit" if cap else "a size above 0"
        raise InvalidProblem(f"Solver RAM cap is {text!r:.40}: give {advice}, such as '640 MB'.")
    return cap


def with_budget(problem: Problem, text: str) -> Problem:
    """Apply a typed budget. Where sizes are whole bytes, a bare 0.3 is 30%, as in PyTorch."""
    if _is_share(problem, text):
        text = _as_percent(text)
    try:
        return problem.with_budget(_ungrouped(text))
    except InvalidProblem as error:
        raise InvalidProblem(f"RAM {error}") from None


def same_budget(text: str, old: Problem | None, new: Problem | None, unit: str) -> str:
    """Rewrite a bare budget so that it keeps its meaning when its file is read in another way.

    ``unit`` is one that the file's bare sizes have just been given.
    """
    if math.isnan(_number(_ungrouped(text))):
        return text
    if _is_share(old, text):
        return text if _is_share(new, text) else _as_percent(text)
    return size_in(text, unit, new) if unit or old is not None else text


def size_in(number: str, unit: str, problem: Problem | None) -> str:
    """A size in ``unit``. With none it stays bare, unless that would make it a share."""
    return f"{number.strip()} {unit or 'B'}" if unit or _is_share(problem, number) else number


def unit_between(number: float, size: float) -> str:
    """The unit above a byte in which ``number`` is ``size``, or nothing if there is none."""
    sizes = {unit: number * parse_size(f"1 {unit}", "size") for unit in SIZE_UNITS[1:]}
    return next((unit for unit in sizes if math.isclose(sizes[unit], size, rel_tol=1e-3)), "")


def _is_share(problem: Problem | None, text: str) -> bool:
    return problem is not None and is_in_bytes(problem) and "." in text and 0 < _number(text) <= 1


def _as_percent(text: str) -> str:
    return f"{Decimal(text.strip()).scaleb(2):f}%"


def is_in_bytes(problem: Problem) -> bool:
    return problem._exact_memory.scale == 1


def size_text(size: float) -> str:
    """A size as briefly as it can be written without changing it."""
    brief = format_size(size)
    if parse_size(brief, "size") == size:
        return brief
    return f"{size:,}" if isinstance(size, int) else str(size)


def some_solvers(solvers: tuple[str, ...]) -> tuple[str, ...]:
    if not solvers:
        raise InvalidProblem("No solver is chosen: tick at least one.")
    return solvers


def _ungrouped(text: str) -> str:
    """Remove thousands separators, as in "3,800". A comma is never a decimal point here."""
    grouped = _GROUPED.match(text.strip())
    return re.sub("[, ]", "", grouped[0]) + text.strip()[grouped.end() :] if grouped else text


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def read_limit(text: str) -> int:
    limit = int(size(text, "Peak limit"))
    if limit < _LEAST_WITH_NO_UNIT and not has_unit(text):
        raise InvalidProblem(f"Peak limit is {text!r:.40}: give a unit, such as '6 GB'.")
    return limit


def read_card(text: str, label: str) -> Card:
    """A card's name or a size, which may group its thousands as in every other field."""
    is_grouped = re.match(r"\s*\d{1,3}[, ]\d", text)
    return card_of(size(text, label) if is_grouped else text, label)


def has_unit(text: str) -> bool:
    return text.strip()[-1:].isalpha()

"""Numbers and units as people write them: either decimal mark, grouped thousands, "1.5 GB".

A column is joined into one string, so that a million cells take a few passes of a pattern.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import InvalidProblem
from knaplab.formats.problems import Draft
from knaplab.units import BYTE_UNITS, INT64_MAX

Numbers = NDArray[Any] | list[int | float]
UNSAVED = "(a formula)"  # Stands in a workbook's cell for a result that was never saved.

_LOOKALIKES = {
    **{wide: wide - 0xFEE0 for wide in range(0xFF01, 0xFF5F)},
    **dict.fromkeys(map(ord, "\u00a0\u2009\u202f\u3000"), ord(" ")),
    ord("’"): ord("'"),
    ord("−"): ord("-"),
}


def _number(decimal: str, group: str) -> str:
    """The pattern of a number. Groups are of three digits, or of two in the Indian way."""
    grouped = "|".join(rf"[1-9]\d?\d?(?:{mark}\d\d\d)++" for mark in (group, " ", "'", "_"))
    indian = rf"[1-9]\d?(?:{group}\d\d(?={group}))++{group}\d\d\d"
    fraction = r"(?:,\d++)?" if decimal == "," else r"(?:\.\d*+)?"
    plain = rf"(?:\d++{fraction}|{decimal}\d++)(?:[eE][-+]?\d{{1,3}})?"
    return rf"[-+]?(?:{plain}|(?:{grouped}|{indian}){fraction})"


_END = r" *+[a-zA-Zµμ]*+$"
_POINT, _COMMA = _number(r"\.", ",") + _END, _number(",", r"\.") + _END
_FLAGS = re.MULTILINE | re.ASCII
_NUMBER = re.compile(f"{_POINT}|{_COMMA}", re.ASCII)
_NOT_A_NUMBER = re.compile(f"^(?!{_POINT}|{_COMMA})", _FLAGS)
_ONLY_POINT = re.compile(f"^(?=.*[.,])(?!{_COMMA})", _FLAGS)
_ONLY_COMMA = re.compile(f"^(?=.*[.,])(?!{_POINT})", _FLAGS)
_DIGITS_AND_UNIT = re.compile(r"^([-+.\d]++(?:[eE][-+]?\d++)?)(.*)$", _FLAGS)
_TO_PYTHON = {".": str.maketrans("", "", ", '_"), ",": str.maketrans(",", ".", ". '_")}
_SIZE_UNITS = "B, kB, MB, GB, KiB, MiB or GiB"
_LONGEST_CELL = 100
_EXACT = Context(prec=2 * _LONGEST_CELL)
_UNCLEAR_SIZE = re.compile(
    r"[kmgt]i?o?|[a-z]{0,4}bits?|thousands?|[mb]illions?"
    r"|[x×]?(?:1[0,.']*0s?|(?:10\^|2\^|1e)\d+)",
    re.IGNORECASE,
)
_BYTES = {
    **BYTE_UNITS,
    **{
        f"{prefix}{word}": step**power
        for step, prefixes in (
            (1000, "kmgt"),
            (1000, ("kilo", "mega", "giga", "tera")),
            (1024, ("kibi", "mebi", "gibi", "tebi")),
        )
        for power, prefix in enumerate(prefixes, start=1)
        for word in ("byte", "bytes")
    },
}


class Unit(NamedTuple):
    """A unit's usual spelling, what it measures, and its size in the smallest unit of that."""

    symbol: str
    measures: str
    factor: int

    @property
    def role(self) -> str:
        return "memory" if self.measures == "bytes" else "runtime"


def _spellings(unit: Unit, *others: str) -> dict[str, Unit]:
    return dict.fromkeys((unit.symbol.casefold(), *others), unit)


_UNITS = {
    **{name: Unit(name, "bytes", factor) for name, factor in _BYTES.items()},
    **_spellings(Unit("ns", "time", 1), "nsec", "nanoseconds"),
    **_spellings(Unit("µs", "time", 10**3), "us", "usec", "microseconds"),
    **_spellings(Unit("ms", "time", 10**6), "msec", "millis", "milliseconds"),
    **_spellings(Unit("s", "time", 10**9), "sec", "secs", "second", "seconds"),
    **_spellings(Unit("min", "time", 60 * 10**9), "mins", "minutes"),
    **{
        f"{prefix.lower()}{word}": Unit(f"{prefix}FLOPs", "FLOPs", 1000**power)
        for power, prefix in enumerate(("", *"kMGTP"))
        for word in ("flop", "flops")
    },
}


def find_unit(text: str) -> Unit | None:
    """Look up a unit, in any letter case."""
    return _UNITS.get(text.casefold())


def is_unclear_size(text: str) -> bool:
    """Whether this is a scale such as "M", "Gbit" or "x1000", which must not pass for bytes."""
    return bool(_UNCLEAR_SIZE.fullmatch(text))


@dataclass
class Column:
    """Cells, with what a message needs to point at one. ``place`` is the word for their rows."""

    cells: Sequence[str]
    lines: Sequence[int]
    label: str
    unit: str = ""
    place: str = "line"
    counts_frees: bool = False  # A profiler gives memory that was freed as a negative size.

    @cached_property
    def text(self) -> str:
        """The cells, one to a line."""
        text = "\n".join([cell.strip().replace("\n", "\r") for cell in self.cells])
        return text if text.isascii() else text.translate(_LOOKALIKES)

    def first(self, pattern: re.Pattern[str]) -> "_Cell | None":
        """The first cell that matches."""
        match = pattern.search(self.text) if self.cells else None
        return _Cell(self, self.text.count("\n", 0, match.start())) if match else None


class _Cell(NamedTuple):
    column: Column
    row: int

    @property
    def text(self) -> str:
        return self.column.cells[self.row].strip()

    @property
    def where(self) -> str:
        return f"{self.column.place} {self.column.lines[self.row]}"

    def error(self, fault: str) -> InvalidProblem:
        what = repr(self.text[:40]) if self.text else "the cell"
        return InvalidProblem(
            f"{self.where.capitalize()}, column {self.column.label}: {what} {fault}."
        )


def is_number(cell: str) -> bool:
    """Whether a cell is a number in some notation, with or without a unit."""
    if cell == UNSAVED:
        return True
    return len(cell) <= _LONGEST_CELL and bool(_NUMBER.match(cell.strip().translate(_LOOKALIKES)))


def parse_columns(memory: Column, runtime: Column, *, delimiter: str = ",") -> Draft:
    """Read memory as bytes, and runtime in the unit that the file gives it."""
    notes: list[str] = []
    for column in (memory, runtime):
        _check_cells(column)
    mark = _decimal_mark(memory, runtime, delimiter, notes)
    sizes = _sizes(memory, mark, notes)
    costs, unit = _costs(runtime, mark, notes)
    return Draft({"memory": sizes, "runtime": costs, "runtime_unit": unit}, notes)


def _check_cells(column: Column) -> None:
    if max(map(len, column.cells), default=0) > _LONGEST_CELL:
        row = next(i for i, cell in enumerate(column.cells) if len(cell) > _LONGEST_CELL)
        raise _Cell(column, row).error("is too long for a number: write one such as 1234.5")
    if cell := column.first(_NOT_A_NUMBER):
        if not cell.text:
            raise cell.error("is empty: give a number, or delete the row")
        raise cell.error("is not a number: write one such as 1234.5, or delete the row")


def _decimal_mark(memory: Column, runtime: Column, delimiter: str, notes: list[str]) -> str:
    """Find the decimal mark from the cells that can be read in only one way."""

    def first(pattern: re.Pattern[str]) -> _Cell | None:
        marked = (c for c in (memory, runtime) if "." in c.text or "," in c.text)
        return next(filter(None, (column.first(pattern) for column in marked)), None)

    point, comma = first(_ONLY_POINT), first(_ONLY_COMMA)
    if point and comma:
        raise comma.error(
            f"needs a decimal comma, but {point.text!r} on {point.where} needs a decimal "
            "point: write all numbers in one way"
        )
    if point or comma:
        return "." if point else ","

    # Semicolons come from places where 1.234 is often a thousand.
    if cell := first(re.compile("[.,]" if delimiter == ";" else ",")):
        whole, decimal = re.sub("[.,]", "", cell.text), cell.text.replace(",", ".")
        raise cell.error(
            "may have a decimal mark or a thousands separator, and no other number tells which: "
            f"write {whole}, or {re.sub(r'(?<=[.]...)', '0', decimal)}"
        )
    if delimiter != "," and (cell := first(re.compile(r"\."))):
        notes.append(f"Took the point in {cell.text!r} ({cell.where}) for a decimal point.")
    return "."


def _split(column: Column, mark: str) -> tuple[list[str], list[str]]:
    """Return each cell's number as Python writes it, and each cell's unit."""
    text = column.text.translate(_TO_PYTHON[mark])
    if re.search(r"[^-+.\d\neE]|[eE]$|[eE][eE]", text, _FLAGS):
        pairs = _DIGITS_AND_UNIT.findall(text)
        return [digits for digits, _ in pairs], [unit for _, unit in pairs]
    return text.split(), [""] * len(column.cells)


def _units(
    column: Column, digits: list[str], written: list[str], measures: tuple[str, ...], examples: str
) -> dict[str, Unit]:
    """Look up the units that the cells use. "" stands for the header's, where it has one."""
    units = {}
    for text in dict.fromkeys(["", *written]):
        unit = find_unit(text or column.unit)
        if unit and unit.measures in measures:
            units[text] = unit
        elif text:
            cell = _Cell(column, written.index(text))
            raise cell.error(f"has a unit that does not fit this column: use {examples}")
    if units and "" not in units:
        for row, text in enumerate(written):
            if not text and float(digits[row]):
                raise _Cell(column, row).error(
                    "has no unit, though other cells do: add one to it, or to the header"
                )
    return units


def _sizes(column: Column, mark: str, notes: list[str]) -> Numbers:
    digits, written = _split(column, mark)
    units = _units(column, digits, written, ("bytes",), _SIZE_UNITS)
    if column.unit and not units:
        is_mass = column.unit in ("g", "t") and "weight" in column.label.casefold()
        if is_unclear_size(column.unit) and not is_mass:
            raise InvalidProblem(
                f"The header, column {column.label}: the unit {column.unit!r} is unclear: "
                f"write {_SIZE_UNITS}."
            )
        notes.append(f"{column.unit!r} is not a unit of bytes, so memory is taken as written.")
    if cell := column.first(re.compile(r"^-[0.,]*+[1-9]", _FLAGS)):
        if not column.counts_frees:
            raise cell.error("is negative: give a memory of zero or more")
        digits = ["0" if each.startswith("-") else each for each in digits]
        notes.append("Negative sizes (memory that was freed) count as 0.")
    return _scale(column, digits, written, {k: Decimal(u.factor) for k, u in units.items()})


def _costs(column: Column, mark: str, notes: list[str]) -> tuple[Numbers, str]:
    digits, written = _split(column, mark)
    units = _units(column, digits, written, ("time", "FLOPs"), "ns, us, ms, s or FLOPs")
    if not units:
        return _scale(column, digits, written, {}), column.unit
    counts = Counter(written)
    # Minutes come last, as a sixtieth has no exact decimal.
    target = units[max(units, key=lambda k: (units[k].symbol != "min", k == "", counts[k]))]
    for text, unit in units.items():
        if counts[text] and unit.measures != target.measures:
            cell = _Cell(column, written.index(text))
            raise cell.error(f"does not convert to {target.symbol}: use one kind of unit")
    if len(set(units.values())) > 1:
        notes.append(f"Converted every runtime to {target.symbol}.")
    factors = {text: _EXACT.divide(unit.factor, target.factor) for text, unit in units.items()}
    return _scale(column, digits, written, factors), target.symbol


def _scale(
    column: Column, digits: list[str], written: list[str], factors: dict[str, Decimal]
) -> Numbers:
    """Multiply each number by its unit's factor, exactly."""
    if all(factor == 1 for factor in factors.values()):
        floats = np.fromiter(map(float, digits), np.float64, len(digits))
        if np.abs(floats).max(initial=0) < 2**53:
            return floats if (floats % 1).any() else floats.astype(np.int64)

    numbers: list[int | float] = []
    for row, (text, unit) in enumerate(zip(digits, written, strict=True)):
        exact = _EXACT.multiply(Decimal(text), factors.get(unit, 1))
        if abs(exact) >= 2**53 and exact == Decimal(text) and "e" in text.lower():
            exact = Decimal(float(text))  # A float was printed, and it stands for its own integer.
        if -INT64_MAX <= exact <= INT64_MAX:
            numbers.append(whole if (whole := int(exact)) == exact else float(exact))
        elif text.lstrip("+-").isdigit() or math.isinf(exact):
            raise _Cell(column, row).error("is beyond 64-bit numbers: use a larger unit")
        else:
            numbers.append(float(exact))
    return numbers

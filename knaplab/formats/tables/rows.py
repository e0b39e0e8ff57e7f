"""The table reader's input: rows of text cells, split from delimited text or given by a workbook.

The `csv` module will not do. When lenient it lets a stray quote swallow whole rows, when strict it
refuses a space after a quote, and either way it hides whether spaces were inside the quotes.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.formats.files import MAX_COLUMNS, line_breaks
from knaplab.formats.tables.notation import find_unit, is_number

SPACES = " "
# The comma is late because it also turns up inside the cells of the others.
DELIMITERS = ("\t", ";", "|", ",", SPACES)
_CHOOSABLE = ("memory", "runtime", "name", "operator", "module")

_LINE = re.compile(r"((?:[^\S\r\n]*+[\r\n]++)*+)([^\r\n]*+)")
_WORD = re.compile(r'"([^"]*+)"(?!\S)|(\S++(?: [(\[][^()\[\]]{1,20}[)\]](?!\S))?)')
_NO_CONTENT = re.compile(r'(?:[\s,;|"]|[-=+:_]{3,}+)*+|\s*+```\w*+\s*+|"?sep=.{0,20}|\x1a')
_MARKDOWN_RULE = re.compile(r"\s*+\|?+(?: *+:?+-++:?+ *+\|)++(?: *+:?+-++:?+)?+\s*+")
_UNSPLIT_NUMBERS = re.compile(r"(?:[\t;|,]|\d\s)\s*+[-+.]?\d")
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^\s|\s\Z')
_FORMULA = r"\s*+[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r]"
# Not "sum" or "mean", which are also PyTorch operators.
_TOTAL = (
    r"\s*+(?:(?:grand |sub-? ?)?totals?|totale|totaal|total général|gesamt(?:summe|ergebnis)?|summe"
    r"|итого|всего|合计|总计|合計|합계|average)(?:[\s:(]|\Z)"
)
_IS_TOTAL = re.compile(_TOTAL, re.IGNORECASE)
_NEEDS_GUARD = re.compile(f"'*+(?:{_FORMULA}|{_TOTAL})", re.IGNORECASE)


class Row(NamedTuple):
    """Cells, and the first and last line that they are on."""

    line: int
    last_line: int
    cells: list[str]


def split_rows(text: str, delimiter: str) -> Iterator[Row]:
    """Yield each row that holds more than separators, without the spaces around its cells."""
    cell = _cell_pattern(delimiter)
    position, line = 0, 1
    while position < len(text) and (match := _LINE.match(text, position)):
        gap, content = match.groups()
        line += 1 if gap in ("\n", "\r\n") else line_breaks(gap)
        first, position = line, match.end()
        if delimiter == SPACES:
            words = zip(range(MAX_COLUMNS + 1), _WORD.finditer(content), strict=False)
            cells = [word[2] or word[1] for _, word in words]
        elif '"' in content:
            cells, position = _split_quoted(text, match.start(2), cell, line)
            content = text[match.start(2) : position]
            line += line_breaks(content)
        else:
            cells = [part.strip() for part in content.split(delimiter, MAX_COLUMNS)]
        if len(cells) > MAX_COLUMNS:
            raise InvalidProblem(
                f"Line {first} is over the limit of {MAX_COLUMNS:,} columns: "
                "give each item a row of its own."
            )
        if not (_NO_CONTENT.fullmatch(content) or _MARKDOWN_RULE.fullmatch(content)):
            yield Row(first, line, cells)


def join_rows(rows: Iterable[Sequence[str]]) -> str:
    """Write rows as comma-separated text."""
    return "".join(",".join(map(_quote, cells)) + "\r\n" for cells in rows)


def _quote(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"' if _NEEDS_QUOTES.search(cell) else cell


def _cell_pattern(delimiter: str) -> re.Pattern[str]:
    mark = re.escape(delimiter)
    pad, rest = rf"[^\S\r\n{mark}]*+", rf"[^\r\n{mark}]*+"
    quoted = r'"(?P<quoted>(?:[^"]++|"")*+)"' + pad
    # Plain text may start with a quoted word, as in: "Big" model.
    plain = rf'(?P<plain>(?:"[^"\r\n{mark}]*+"(?!")|(?!")){rest})'
    return re.compile(rf"{pad}(?:{quoted}|{plain})(?:(?P<more>{mark})|(?![^\r\n]))")


def _split_quoted(
    text: str, position: int, cell: re.Pattern[str], line: int
) -> tuple[list[str], int]:
    cells: list[str] = []
    while match := cell.match(text, position):
        quoted, plain, more = match.groups()
        cells.append(plain.strip() if quoted is None else quoted.replace('""', '"'))
        position = match.end()
        if not more or len(cells) > MAX_COLUMNS:
            return cells, position
    raise InvalidProblem(
        f"Line {line}, column {len(cells) + 1}: a quote opens and is not closed at the cell's "
        "end: close it, or copy the file again if it was cut short."
    )


def guard(name: str) -> str:
    """Prefix an apostrophe to a name that would be taken for a formula, or for a row of totals."""
    return f"'{name}" if _NEEDS_GUARD.match(name) else name


def unguard(cell: str) -> str:
    """Undo `guard`."""
    return cell[1:] if cell.startswith("'") and _NEEDS_GUARD.match(cell) else cell


def is_total(cell: str) -> bool:
    return bool(_IS_TOTAL.match(cell))


def is_section(row: Row) -> bool:
    """Whether a row is only a name, such as "Forward pass", and no item that failed to split."""
    if row.cells.count("") != len(row.cells) - 1:
        return False
    name = max(row.cells)
    return not (is_number(name) or _UNSPLIT_NUMBERS.search(name))


@dataclass(frozen=True)
class Table:
    """A table's rows, whatever kind of file they come from.

    Attributes
    ----------
    rows
        Splits the file with one of ``delimiters``. Cells that are already apart ignore it.
    place
        What messages call a row: "line", "row" or "record". A JSON table's keys are row 0.
    text
        The file, where the rows are lines of text.
    """

    rows: Callable[[str], Iterator[Row]]
    delimiters: tuple[str, ...] = (",",)
    place: str = "line"
    text: str = ""
    notes: Sequence[str] = ()
    budget: object = None


def delimited(text: str) -> Table:
    return Table(lambda delimiter: split_rows(text, delimiter), DELIMITERS, text=text)


@dataclass(frozen=True)
class Choices:
    """The caller's own choice of columns by name, and of the units of bare numbers.

    ``way`` is how the user makes such a choice, which errors point to.
    """

    columns: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    way: Literal["arguments", "menus", "none"] = "arguments"

    def way_to_choose(self, role: str) -> str:
        """The end of an error's advice, which says how to choose a column."""
        return {
            "arguments": f", or choose one with columns={{'{role}': ...}} or --{role}-column",
            "menus": f", or choose one in the {role.title()} column menu",
            "none": "",
        }[self.way]

    def __post_init__(self) -> None:
        for option, keys in (("columns", _CHOOSABLE), ("units", _CHOOSABLE[:2])):
            given = getattr(self, option)
            if not isinstance(given, Mapping) or not all(
                key in keys and isinstance(text, str) for key, text in given.items()
            ):
                raise InvalidProblem(
                    f"{option} is {given!r:.80}: give a dict of text, with keys among "
                    f"{', '.join(keys)}."
                )
        for role, text in self.units.items():
            unit = find_unit(text)
            if not unit or unit.role != role:
                examples = "MB or MiB" if role == "memory" else "ms or GFLOPs"
                raise InvalidProblem(
                    f"The {role} unit is {text!r:.40}: give one such as {examples}."
                )

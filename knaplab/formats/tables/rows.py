"""Delimited text into rows of cells, and back.

The `csv` module will not do. When lenient it lets a stray quote swallow whole rows, when strict it
refuses a space after a quote, and either way it hides whether spaces were inside the quotes.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.formats.limits import MAX_COLUMNS
from knaplab.formats.text import line_breaks

SPACES = " "
# The comma is late because it also turns up inside the cells of the others.
DELIMITERS = ("\t", ";", "|", ",", SPACES)

_LINE = re.compile(r"((?:[^\S\r\n]*+[\r\n]++)*+)([^\r\n]*+)")
_WORD = re.compile(r'"([^"]*+)"(?!\S)|(\S++(?: [(\[][^()\[\]]{1,20}[)\]](?!\S))?)')
_NO_CONTENT = re.compile(r'(?:[\s,;|"]|[-=+:_]{3,}+)*+|\s*+```\w*+\s*+|"?sep=.{0,20}|\x1a')
_MARKDOWN_RULE = re.compile(r"\s*+\|?+(?: *+:?+-++:?+ *+\|)++(?: *+:?+-++:?+)?+\s*+")
_NEEDS_QUOTES = re.compile(r'[",;|\t\r\n]|^\s|\s\Z')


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

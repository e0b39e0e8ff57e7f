"""Tables that programs print in fixed columns: `torch.profiler`'s, and a pandas data frame."""

import itertools
import re
from collections.abc import Iterator

from knaplab.errors import InvalidProblem
from knaplab.formats.limits import MAX_COLUMNS, check_lines
from knaplab.formats.tables.rows import Row
from knaplab.formats.tables.source import Table

_RULED_HEADER = re.compile(r"^(-{3,}+(?: ++-{3,}+)++) *+\n[^\n]++\n\1 *+$", re.MULTILINE)
_FRAME_START = re.compile(r"\n*+(?P<header> {2,}+[^\t\n;|]++)\n\S")
_FRAME_SHAPE = re.compile(r"\[\d+ rows x \d+ columns\]")
_PROFILED_SIZE = re.compile(r"(-?)(\d{1,9}(?:\.\d{1,9})?) ([KMGT]?)[Bb]")
_SEARCHED = 100_000


def printed_table(text: str) -> Table | None:
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if ruled := _RULED_HEADER.search(text, 0, _SEARCHED):
        check_lines(text, spare=100)
        return _ruled(text, ruled)
    if _FRAME_START.match(text):
        check_lines(text, spare=3)
        return _frame(text)
    return None


def _ruled(text: str, ruled: re.Match[str]) -> Table:
    """The header lies between two rules, whose dashes mark the columns. A third ends the table."""
    rule, first = ruled[1], text.count("\n", 0, ruled.start()) + 2
    starts = [dashes.start() for dashes in re.finditer("-+", rule)][:MAX_COLUMNS]
    _, header, _, *lines = (line.rstrip() for line in text[ruled.start() :].split("\n"))
    end = lines.index(rule) if rule in lines else len(lines)
    if rule in lines[end + 1 :]:
        raise InvalidProblem("The file holds more than one table: keep the one that you want.")
    is_profile = "Self CPU" in header
    if is_profile and end == len(lines):
        raise InvalidProblem("The profiler's table has no closing rule: copy all of it again.")

    def rows(_: str) -> Iterator[Row]:
        yield Row(first, first, _cut(header, starts))
        for number, line in enumerate(lines[:end], start=first + 2):
            if line:
                cells = _cut(line, starts)
                yield Row(number, number, list(map(_profiled, cells)) if is_profile else cells)

    note = (
        "Read as a torch.profiler table: its KB and MB are powers of 1,024, and '--' and "
        "negative sizes (memory that was freed) count as 0."
    )
    return Table(rows, notes=[note] if is_profile else [])


def _profiled(cell: str) -> str:
    if size := _PROFILED_SIZE.fullmatch(cell):
        sign, number, prefix = size.groups()
        return "0 B" if sign else f"{round(float(number) * 1024 ** ' KMGT'.index(prefix or ' '))} B"
    return "0" if cell == "--" else cell


def _frame(text: str) -> Table | None:
    """Cells are aligned to the right, after an index that has no heading in the first line."""
    numbered = [(number, line.rstrip()) for number, line in enumerate(text.split("\n"), start=1)]
    (top, header), *body = (row for row in numbered if row[1] and not _FRAME_SHAPE.match(row[1]))
    indent, index_name = len(header) - len(header.lstrip()), ""
    if body and len(body[0][1]) < indent:  # A named index has its heading on the second line.
        (_, index_name), *body = body
    lines = [line for _, line in body]
    if header.endswith("\\") or any("..." in line.split() for line in (header, *lines)):
        raise InvalidProblem(
            "pandas cut this printed frame short: print frame.to_string(), or save it as CSV."
        )
    if not lines or any(len(line) != len(header) for line in lines):
        return None
    gaps = (at for at in range(min(indent, 500)) if all(line[at] == " " for line in lines))
    words = itertools.islice(re.finditer(r"\S+", header), MAX_COLUMNS)
    ends = [word.end() for word in words if all(_ends_at(line, word.end()) for line in lines)]
    if (index_end := next(gaps, None)) is None or len(ends) < 2:
        return None
    starts = [0, index_end, *ends[:-1]]
    names = _cut(header, starts)
    is_count = all(line[:index_end].strip().isdecimal() for line in lines)
    names[0] = index_name or ("index" if is_count or "name" in names else "name")

    def rows(_: str) -> Iterator[Row]:
        yield Row(top, top, names)
        yield from (Row(number, number, _cut(line, starts)) for number, line in body)

    return Table(rows)


def _ends_at(line: str, end: int) -> bool:
    return line[end - 1] != " " and line[end : end + 1] in ("", " ")


def _cut(line: str, starts: list[int]) -> list[str]:
    return [line[start:stop].strip() for start, stop in itertools.pairwise([*starts, len(line)])]

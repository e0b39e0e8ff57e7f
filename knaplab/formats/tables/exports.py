"""Tables that other programs export, as rows.

They are printed in fixed columns (`torch.profiler`'s table, a pandas data frame), or are JSON that
is not ours: records, columns, and the layouts that pandas writes.
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.formats.files import MAX_COLUMNS, MAX_JSON_VALUES, check_items, check_lines
from knaplab.formats.problems import listing
from knaplab.formats.tables.header import Header
from knaplab.formats.tables.rows import Choices, Row, Table

_RULED_HEADER = re.compile(r"^(-{3,}+(?: ++-{3,}+)++) *+\n[^\n]++\n\1 *+$", re.MULTILINE)
_FRAME_START = re.compile(r"\n*+(?P<header> {2,}+[^\t\n;|]++)\n\S")
_FRAME_SHAPE = re.compile(r"\[\d+ rows x \d+ columns\]")
_PROFILED_SIZE = re.compile(r"(-?)(\d{1,9}(?:\.\d{1,9})?) ([KMGT]?)[Bb]")
_SEARCHED = 100_000
_BUDGET_KEYS = ("budget", "capacity", "capacities", "max_memory")
_FIRST_OF_LINES = re.compile(r"\s*+\{[^\r\n]*\}[ \t]*+[\r\n]\s*+\{")
_END_OF_RECORD = re.compile(r"\}(?=[ \t]*+[\r\n]\s*+\{)")

Columns = dict[str, Sequence[Any]]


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


def as_one_document(text: str) -> str:
    """Turn JSON Lines into a list on the same lines. Any other JSON stays as it is."""
    return f"[{_END_OF_RECORD.sub('},', text)}]" if _FIRST_OF_LINES.match(text) else text


def json_table(document: Any, choices: Choices) -> Table:
    fields = dict(document) if isinstance(document, dict) else {"": document}
    budget = next((_only(fields.pop(key)) for key in list(fields) if _is_budget(key, fields)), None)
    lists = {key: value for key, value in fields.items() if isinstance(value, list | dict)}
    left_out = [key for key in fields if key not in lists]
    columns = _columns(lists, choices, left_out)
    if not any(len(cells) for key, cells in columns.items() if key):
        raise InvalidProblem(
            "This JSON is not a knaplab file or a table: give a list of records, or the lists "
            '"memory" and "runtime".'
        )
    (first, count), *others = ((key, len(cells)) for key, cells in columns.items())
    check_items(count)
    for key, length in others:
        if length != count:
            raise InvalidProblem(
                f"{key[:60]!r} has {length:,} entries but {first[:60]!r} has {count:,}: "
                "give one for each item."
            )

    def rows(_: str) -> Iterator[Row]:
        yield Row(0, 0, list(columns))
        for number, values in enumerate(zip(*columns.values(), strict=True), start=1):
            yield Row(number, number, list(map(_cell, values)))

    notes = [f"Fields left out: {listing(left_out)}."] if left_out else []
    return Table(rows, place="record", notes=notes, budget=budget)


def _columns(lists: dict[str, Any], choices: Choices, left_out: list[str]) -> Columns:
    if isinstance(lists.get("columns"), list) and _all(lists.get("data"), list):  # pandas' "split"
        return _of_rows([lists["columns"], *lists["data"]])
    records = [key for key, value in lists.items() if _all(value, dict)]
    if len(records) == 1:
        left_out += [key for key in lists if key not in (*records, "schema")]
        return _of_records(lists[records[0]])
    if len(lists) == 1 and _all(rows := next(iter(lists.values())), list):
        return _of_rows(rows)
    if not _all(list(lists.values()), dict):
        left_out += [key for key, value in lists.items() if isinstance(value, dict)]
        return {key: _flat(key, value) for key, value in lists.items() if isinstance(value, list)}
    # A mapping of mappings is either columns by row label, as pandas writes them, or the reverse.
    inner = list(next(iter(lists.values())))
    if _roles(list(lists), choices) >= _roles(inner, choices):
        labels = list(dict.fromkeys(label for column in lists.values() for label in column))
        _check_cells(len(labels), len(lists))
        columns: Columns = {key: [*map(column.get, labels)] for key, column in lists.items()}
    else:
        labels, columns = list(lists), _of_records(list(lists.values()))
    is_named = "name" in map(str.casefold, columns) or all(map(str.isdecimal, labels))
    return columns if is_named else columns | {"name": labels}


def _of_records(records: list[dict[str, Any]]) -> Columns:
    keys = dict.fromkeys(key for record in records for key in record)
    _check_cells(len(records), len(keys))
    return {key: [record.get(key) for record in records] for key in keys}


def _of_rows(rows: list[list[Any]]) -> Columns:
    head, *body = rows
    for number, row in enumerate(body, start=1):
        if len(row) != len(head):
            raise InvalidProblem(f"Record {number} has {len(row)} values for {len(head)} columns.")
    if len({*map(_cell, head)}) < len(head):
        raise InvalidProblem("The first list must name the columns, each of them once.")
    return {_cell(name): [row[place] for row in body] for place, name in enumerate(head)}


def _check_cells(rows: int, columns: int) -> None:
    if columns > MAX_COLUMNS or rows * columns > MAX_JSON_VALUES:
        raise InvalidProblem(
            f"The records make a table of {rows:,} by {columns:,}, which is over the limit: "
            "give every record the same few keys."
        )


def _roles(keys: list[str], choices: Choices) -> int:
    return Header(Row(0, 0, keys[:100]), ",", choices).likeness[0] if keys else 0


def _all(values: Any, kind: type) -> bool:
    return isinstance(values, list) and bool(values) and all(isinstance(v, kind) for v in values)


def _is_budget(key: str, fields: dict[str, Any]) -> bool:
    return key.casefold() in _BUDGET_KEYS and not isinstance(_only(fields[key]), list | dict)


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _flat(key: str, values: list[Any]) -> list[Any]:
    """OR-Tools nests its weights, with a list for each constraint."""
    if _all(values, list) and key.casefold() == "weights":
        if len(values) > 1:
            raise InvalidProblem(f"{key!r} has {len(values)} constraints: knaplab solves for one.")
        return list(values[0])
    return values


def _cell(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)

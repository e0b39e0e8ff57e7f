"""JSON that is not ours, as rows: records, columns, and the layouts that pandas writes."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.formats.draft import listing
from knaplab.formats.limits import MAX_COLUMNS, MAX_JSON_VALUES, check_items
from knaplab.formats.tables.header import Header
from knaplab.formats.tables.rows import Row
from knaplab.formats.tables.source import Choices, Table

_BUDGET_KEYS = ("budget", "capacity", "capacities", "max_memory")
_FIRST_OF_LINES = re.compile(r"\s*+\{[^\r\n]*\}[ \t]*+[\r\n]\s*+\{")
_END_OF_RECORD = re.compile(r"\}(?=[ \t]*+[\r\n]\s*+\{)")

Columns = dict[str, Sequence[Any]]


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

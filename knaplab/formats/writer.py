"""The one writer: problems, solutions, runs and checkpoint plans, as JSON or CSV."""

import os
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.formats.documents import dump_document
from knaplab.formats.files import write_atomically
from knaplab.formats.problems import problem_fields, solution_fields
from knaplab.formats.tables.header import parse_heading
from knaplab.formats.tables.rows import guard, join_rows
from knaplab.problem import Problem, Solution

# How to write a list of one class as "json" or "csv". Runs and checkpoint plans are defined in
# layers above this one, so the modules that know their files add them here.
ENCODERS: dict[type, Callable[[list[Any], str], bytes]] = {}


def write(thing: object, path: str | os.PathLike[str]) -> None:
    """Write JSON or CSV, as `knaplab.write` does. A failure leaves an older file whole."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".json", ".csv"):
        raise InvalidProblem(
            f"Cannot write {Path(path).name!r}: end the name in .json or .csv, or, to give "
            "knaplab.write runs for a report, in .html."
        )
    write_atomically(path, dumps(thing, suffix[1:]))


def dumps(thing: object, format: str = "json") -> bytes:
    """Return the bytes that `write` would put in a "json" or "csv" file."""
    if format not in ("json", "csv"):
        raise InvalidProblem(f"format is {format!r:.60}: give 'json' or 'csv'.")
    if isinstance(thing, Problem):
        fields = problem_fields(thing)
        return dump_document("problem", fields) if format == "json" else csv_bytes(_items(fields))
    if isinstance(thing, Solution):
        fields = problem_fields(thing.problem)
        if format == "json":
            return dump_document("solution", solution_fields(thing) | {"problem": fields})
        plan = ("saved" if saved else "recomputed" for saved in thing.is_saved.tolist())
        return csv_bytes(_items(fields) | {"plan": plan})

    things = list(thing) if isinstance(thing, Iterable) else [thing]
    if not things:
        raise InvalidProblem("There is nothing to write: give at least one run or problem.")
    for kind, encode in {Problem: _encode_problems, **ENCODERS}.items():
        if all(isinstance(each, kind) for each in things):
            return encode(things, format)
    brief = f"a {type(thing).__name__}" if "\n" in repr(thing) else f"{thing!r:.60}"
    raise InvalidProblem(
        f"Cannot write {brief}: give a problem, a solution, a plan, runs, or a list of problems."
    )


def _encode_problems(problems: list[Any], format: str) -> bytes:
    if format == "json":
        return dump_document("problems", {"problems": [*map(problem_fields, problems)]})
    if len(problems) > 1:
        raise InvalidProblem(f"A CSV file holds one problem, not {len(problems)}: write JSON.")
    return dumps(problems[0], format)


def _items(fields: dict[str, Any]) -> dict[str, Iterable[Any]]:
    """The CSV columns for a problem's fields."""
    unit, random = fields["runtime_unit"], set(fields["random"])
    items, runtime = range(len(fields["memory"])), f"runtime ({unit})"
    if not unit or parse_heading(runtime).words != ("runtime",):
        runtime = "runtime"
    columns = {
        "index": items,
        "name": fields["names"],
        "operator": fields["ops"],
        "module": fields["modules"],
        "memory": fields["memory"],
        runtime: fields["runtime"],
        "random": ["yes" if item in random else "no" for item in items] if random else None,
    }
    return {heading: cells for heading, cells in columns.items() if cells is not None}


def csv_bytes(columns: Mapping[str, Iterable[Any]]) -> bytes:
    """Return a CSV file with these columns, in which no cell runs as a formula."""
    rows = zip(*(map(_cell, cells) for cells in columns.values()), strict=True)
    text = join_rows(chain([list(map(guard, columns))], rows))
    try:
        # Excel takes a file without a byte-order mark to be in the system's code page.
        return text.encode("ascii" if text.isascii() else "utf-8-sig")
    except UnicodeEncodeError as error:
        raise InvalidProblem(
            f"A name holds {error.object[error.start]!r}, which is not valid Unicode: "
            "rename it, or write JSON."
        ) from None


def _cell(value: object) -> str:
    if isinstance(value, str):
        return guard(value)
    return "" if value is None else str(value)

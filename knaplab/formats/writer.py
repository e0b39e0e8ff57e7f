"""Problems, plans and runs out, as JSON or CSV."""

import os
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from knaplab.errors import InvalidProblem
from knaplab.experiments.run import Run
from knaplab.experiments.runs_file import NO_ITEMS, Outline, runs_fields, runs_table
from knaplab.formats.documents import seal
from knaplab.formats.files import write_atomically
from knaplab.formats.problems import problem_fields, solution_fields
from knaplab.formats.tables.header import parse_heading
from knaplab.formats.tables.rows import guard, join_rows
from knaplab.problem import Problem, Solution


@runtime_checkable
class Sealable(Protocol):
    """Something of the planner's that knows its own JSON."""

    def _sealed(self) -> bytes: ...


Writable = Sealable | Problem | Solution | Run | Sequence[Problem] | Sequence[Run]


def write(thing: Writable, path: str | os.PathLike[str]) -> None:
    """Write JSON or CSV, as `knaplab.write` does. A failure leaves an older file whole."""
    write_atomically(Path(path).expanduser(), dumps(thing, format_of(path)))


def format_of(path: str | os.PathLike[str]) -> str:
    """Return "json" or "csv", as a file's name asks."""
    suffix = Path(path).suffix.lower()
    if suffix not in (".json", ".csv"):
        raise InvalidProblem(
            f"Cannot write {Path(path).name!r}: end the name in .json or .csv, or, to give "
            "knaplab.write runs for a report, in .html."
        )
    return suffix[1:]


def dumps(thing: Writable, format: str = "json") -> bytes:
    """Return the bytes that `write` would put in a "json" or "csv" file."""
    if format not in ("json", "csv"):
        raise InvalidProblem(f"format is {format!r:.60}: give 'json' or 'csv'.")
    as_json = format == "json"
    if isinstance(thing, Sealable):
        if not as_json:
            raise InvalidProblem("A checkpoint plan has no CSV form: end the name in .json.")
        return thing._sealed()
    if isinstance(thing, Outline):
        raise InvalidProblem(NO_ITEMS)
    if isinstance(thing, Problem):
        return seal("problem", problem_fields(thing)) if as_json else _csv(_items_table(thing))
    if isinstance(thing, Solution):
        if as_json:
            problem = problem_fields(thing.problem)
            return seal("solution", solution_fields(thing) | {"problem": problem})
        plan = ("saved" if saved else "recomputed" for saved in thing.is_saved.tolist())
        return _csv(_items_table(thing.problem) | {"plan": plan})

    things: list[Any] = list(thing) if isinstance(thing, Iterable) else [thing]
    if not things:
        raise InvalidProblem("There is nothing to write: give at least one run or problem.")
    if all(isinstance(each, Run) for each in things):
        return seal("runs", runs_fields(things)) if as_json else _csv(runs_table(things))
    if not all(isinstance(each, Problem) for each in things):
        raise InvalidProblem(
            f"Cannot write {_brief(thing)}: give a problem, a solution, a run, "
            "or a list of runs or of problems."
        )
    if as_json:
        return seal("problems", {"problems": [problem_fields(each) for each in things]})
    if len(things) > 1:
        raise InvalidProblem(f"A CSV file holds one problem, not {len(things)}: write JSON.")
    return dumps(things[0], format)


def _brief(thing: object) -> str:
    return f"a {type(thing).__name__}" if "\n" in repr(thing) else f"{thing!r:.60}"


def _items_table(problem: Problem) -> dict[str, Iterable[Any]]:
    unit, random = problem.runtime_unit, set(problem.random)
    items, runtime = range(len(problem)), f"runtime ({unit})"
    if not unit or parse_heading(runtime).words != ("runtime",):
        runtime = "runtime"
    columns = {
        "index": items,
        "name": problem.names,
        "operator": problem.ops,
        "module": problem.modules,
        "memory": problem.memory.tolist(),
        runtime: problem.runtime.tolist(),
        "random": ["yes" if item in random else "no" for item in items] if random else None,
    }
    return {heading: cells for heading, cells in columns.items() if cells is not None}


def _csv(columns: Mapping[str, Iterable[Any]]) -> bytes:
    rows = zip(*(map(_cell, cells) for cells in columns.values()), strict=True)
    text = join_rows(chain([list(map(guard, columns))], rows))
    try:
        # Excel takes a file without the mark for the system's old code page.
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

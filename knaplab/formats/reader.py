"""The one reader: it tells a file's format from its content."""

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from knaplab.errors import InvalidProblem
from knaplab.formats.benchmarks import find_benchmarks
from knaplab.formats.documents import parse_json
from knaplab.formats.files import check_items, check_size, decode, naming, read_bytes
from knaplab.formats.problems import Entry, find_problems, listing
from knaplab.formats.tables import workbook
from knaplab.formats.tables.exports import as_one_document, json_table, printed_table
from knaplab.formats.tables.rows import Choices, Table, delimited
from knaplab.formats.tables.table import Layout, layout_of, parse_table
from knaplab.formats.torch_trace import find_graphs, is_artifact, parse_artifact
from knaplab.problem import Problem

# A bracket alone is not enough: a table's title may start with "[draft]".
_JSON_START = re.compile(r'\s*+(?:\{|\[\s*+(?:[\[\]{"]|[-\d.]++\s*+,|\Z))')
_JSON_AFTER_A_LINE = re.compile(r"\s*+(?:```|//|/\*|#)[^\r\n]*+\s*+\{")
_CHROME_TRACE = re.compile(r'"traceEvents"\s*+:\s*+\[|\A\s*+\[\s*+\{[^\]]*?"ph"\s*+:\s*+"\w"')


@dataclass
class _TableEntry(Entry):
    table: Table


def read(
    path: str | os.PathLike[str],
    *,
    budget: float | str | None = None,
    instance: str | int | None = None,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
) -> Problem:
    """Read a problem from JSON, a table, a workbook, a benchmark file or a PyTorch trace.

    Parameters
    ----------
    path
        The file. Its content decides the format, not its extension.
    budget
        A number, "2 GiB" or "30%". It replaces the file's budget, and a table needs it.
    instance
        Which problem of a file that holds several: its name, or its position from 1.
    columns
        A table's columns by their headings, such as ``{"memory": "Self CPU Mem"}``. The keys are
        "memory", "runtime", "name", "operator" and "module".
    units
        The units of a table's bare numbers, such as ``{"memory": "MB", "runtime": "ms"}``. A unit
        in the header or in a cell wins.

    Returns
    -------
    Problem
        ``about["notes"]`` says what was left out or assumed, if anything was.

    Raises
    ------
    InvalidProblem
        If the file is wrong, ambiguous or over a limit. The message says where, and how to fix it.
    """
    data, name = read_bytes(path), Path(path).name
    return loads(data, name=name, budget=budget, instance=instance, columns=columns, units=units)


def loads(
    data: bytes,
    *,
    name: str = "",
    budget: float | str | None = None,
    default_budget: float | str | None = None,
    instance: str | int | None = None,
    columns: Mapping[str, str] | None = None,
    units: Mapping[str, str] | None = None,
) -> Problem:
    """Read a problem from a file's bytes, as `read` does.

    Parameters
    ----------
    name
        The file's name, for messages and as the title of a problem that has none of its own.
    budget
        Replaces the file's budget.
    default_budget
        Used only if the file has no budget.
    instance
        One of `instance_names`, or a position from 1.
    """
    with naming(name):
        choices = Choices({} if columns is None else columns, {} if units is None else units)
    return parse(data, name, choices, instance, budget, default_budget)


def parse(
    data: bytes,
    name: str,
    choices: Choices,
    instance: str | int | None = None,
    budget: float | str | None = None,
    default_budget: float | str | None = None,
) -> Problem:
    """`loads`, for a caller that has its `Choices` already."""
    with naming(name):
        instances, notes = _find_instances(data, Path(name).name, choices)
        entry = _pick(instances, instance)
        if (choices.columns or choices.units) and not isinstance(entry, _TableEntry):
            raise InvalidProblem("Columns and units can be chosen in a table, and this is not one.")
        draft = entry.parse()
        arguments, notes = draft.arguments, notes + draft.notes
        check_items(len(arguments["memory"]))
        budgets = (budget, arguments.get("budget"), default_budget)
        arguments["budget"] = next((each for each in budgets if each is not None), None)
        if arguments["budget"] is None:
            raise InvalidProblem(
                "The file has no budget: give one such as '2 GiB' or '30%', "
                "with budget= or --budget."
            )
        if notes and isinstance(about := arguments.get("about", {}), dict):
            arguments["about"] = about | {"notes": "\n".join(notes)}
        return Problem(**arguments)


def instance_names(data: bytes) -> tuple[str, ...]:
    """Return the names that ``instance=`` takes, or none where the file holds one problem."""
    instances, _ = _find_instances(data, "", Choices())
    return _distinct(each.name for each in instances) if len(instances) > 1 else ()


def table_layout(
    data: bytes, instance: str | None = None, columns: Mapping[str, str] | None = None
) -> Layout | None:
    """Return a table's headings and which would be read, or None for any other file."""
    with suppress(InvalidProblem):
        choices = Choices(columns or {})
        entry = _pick(_find_instances(data, "", choices)[0], instance)
        return layout_of(entry.table, choices) if isinstance(entry, _TableEntry) else None
    return None


def _find_instances(data: bytes, title: str, choices: Choices) -> tuple[list[Entry], list[str]]:
    def entry(table: Table, name: str = "") -> Entry:
        return _TableEntry(name, partial(parse_table, table, title, choices), table)

    check_size(len(data))
    data = bytes(data)
    if workbook.is_zip(data):
        sheets = workbook.sheets(data)
        tables = [name for name, sheet in sheets.items() if _has_header(sheet)] or list(sheets)
        others = [name for name in sheets if name not in tables]
        notes = [f"Sheets left out: {listing(others)}."] if others else []
        return [entry(sheets[name], name) for name in tables], notes
    text, notes = decode(data)
    if not text or text.isspace():
        raise InvalidProblem("The file is empty: save or copy it again.")
    if _JSON_START.match(text):
        if _CHROME_TRACE.search(text, 0, 100_000):
            raise InvalidProblem(
                "This is a Chrome trace, which lists events and not items: save the profiler's "
                "key_averages().table() as text, from a run with profile_memory=True."
            )
        document = parse_json(as_one_document(text))
        if is_artifact(document):
            return [Entry("", lambda: parse_artifact(document, title))], notes
        # A table may have a column called "format" too, but that is a list or an object.
        if isinstance(document, dict) and isinstance(document.get("format"), str):
            return find_problems(document), notes
        return [entry(json_table(document, choices))], notes
    if _JSON_AFTER_A_LINE.match(text):
        raise InvalidProblem("Line 1: JSON allows no comment or code fence: delete it.")
    found = find_graphs(text) or find_benchmarks(text, title)
    return found or [entry(printed_table(text) or delimited(text))], notes


def _has_header(sheet: Table) -> bool:
    """Whether a sheet is a table. The caller's choices are ignored, so instance names are fixed."""
    with suppress(InvalidProblem):
        return len(layout_of(sheet, Choices()).headings) > 1
    return False


def _pick(instances: list[Entry], wanted: str | int | None) -> Entry:
    if wanted is None and len(instances) == 1:
        return instances[0]
    names = _distinct(each.name for each in instances)
    if wanted in names:
        return instances[names.index(wanted)]
    if re.fullmatch("[0-9]{1,9}", str(wanted)) and 1 <= int(str(wanted)) <= len(names):
        return instances[int(str(wanted)) - 1]
    if len(names) == 1:
        raise InvalidProblem(
            f"The file holds one problem, and no instance {wanted!r:.60}: leave the instance out."
        )
    missing = "" if wanted is None else f", and none is {wanted!r:.60}"
    raise InvalidProblem(
        f"The file holds {len(names):,} problems{missing}: pick one with instance= or --instance, "
        f"by position from 1 or by name ({listing(names)})."
    )


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    """Tell repeated names apart by their position: "block", "block (2)"."""
    taken: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        while name in taken:
            name = f"{name} ({position})"
        taken[name] = None
    return tuple(taken)

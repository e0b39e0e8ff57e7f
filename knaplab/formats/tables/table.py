"""A table with a row for each item, read as a problem."""

import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.formats.files import check_lines
from knaplab.formats.problems import Draft, listing
from knaplab.formats.tables.header import NUMBER_WORDS, Header, find_header, parse_heading
from knaplab.formats.tables.notation import UNSAVED, Column, find_unit, is_number, parse_columns
from knaplab.formats.tables.rows import SPACES, Choices, Row, Table, is_section, is_total, unguard

_NAME_HEADINGS = (
    *("name", "item", "op name", "item name", "node", "node name", "layer", "op"),
    *("operation", "operation name", "layer name", "tensor", "tensor name", "activation"),
)
_YES_OR_NO = {"yes": True, "true": True, "no": False, "false": False, "": False}
_PROFILED_MEMORY = re.compile(r"(?:self )?(?:cpu|cuda|xpu|device) (?:mem|memory usage)")
_MAYBE_TOTAL = re.compile(r"(?:sum|total|all|overall|Σ)\b", re.IGNORECASE)


@dataclass
class _Body:
    """The cells of the columns that we read, and the first and last rows in full."""

    columns: dict[str, list[str]]
    lines: "array[int]"
    first: Row
    last: Row


class Layout(NamedTuple):
    """A table's headings, and those that would be read as its columns.

    ``memory_unit`` is the one that the header states. Bare sizes have none, there or in the cells.
    """

    headings: list[str]
    memory: str | None
    runtime: str | None
    memory_unit: str
    name: str | None
    has_bare_sizes: bool


def layout_of(table: Table, choices: Choices) -> Layout:
    """Look at the header alone, so that a table with doubtful columns has a layout too."""
    header = find_header(table, choices)
    memory, runtime = (header.candidates(role) for role in NUMBER_WORDS)
    stated = first = ""
    if len(memory) == 1:
        stated, first = header.stated_unit(memory[0]), header.first_unit(memory[0])
    unit = stated if _is_unit_of(stated, "memory") else ""
    name = next(iter(header.chosen("name")), _name_column(header))
    return Layout(
        list(dict.fromkeys(filter(None, header.cells))),
        header.cells[memory[0]] if len(memory) == 1 else None,
        header.cells[runtime[0]] if len(runtime) == 1 else None,
        unit,
        None if name is None else header.cells[name],
        not (unit or first),
    )


def parse_table(table: Table, title: str, choices: Choices) -> Draft:
    """Read a table. A line above its header replaces ``title``."""
    header = find_header(table, choices)
    check_lines(table.text, spare=header.row.last_line)
    places = _find_columns(header)
    rows = table.rows(header.delimiter)
    notes: list[str] = []
    title = _read_preamble(rows, header, notes) or title
    if table.place != "record":
        rows = _without_sections(rows, header, notes)
    first = next(rows, None)
    if first and first.cells == header.units:
        notes.append(f"Read {table.place} {first.line} as the columns' units.")
        first = next(rows, None)
    units = _find_units(header, places, notes)
    if first is None:
        raise InvalidProblem(
            f"{header.at(header.row)}: the header has no rows under it: add one for each item."
        )
    body = _read_body(first, rows, header, places, notes)
    if len(body.last.cells) < _width(header) and not table.text.endswith(("\n", "\r")):
        raise _too_few_cells(body.last, header)
    _check_formulas(body, header, places)
    _check_for_second_table(body, header)

    labels = {role: header.label(places[role]) for role in NUMBER_WORDS}
    memory, runtime = (
        Column(body.columns.pop(role), body.lines, labels[role], units[role], table.place)
        for role in NUMBER_WORDS
    )
    words = " ".join(header.headings[places["memory"]].words)
    memory.counts_frees = bool(_PROFILED_MEMORY.fullmatch(words))
    draft = parse_columns(memory, runtime, delimiter=header.delimiter)
    _check_for_sums(draft, body, header, places)
    marks = [_YES_OR_NO.get(cell.casefold()) for cell in body.columns.pop("random", ())]
    if None in marks:
        del places["random"]
    else:
        draft.arguments["random"] = [index for index, mark in enumerate(marks) if mark]
    for field, cells in body.columns.items():
        draft.arguments[field] = list(map(unguard, cells))
    draft.arguments |= {"title": title, "budget": table.budget}
    draft.notes = [*table.notes, *draft.notes, *notes, *_notes_on_columns(header, places)]
    return draft


def _name_column(header: Header) -> int | None:
    """A heading that we know, or else a first column of text that has no other use."""
    numbers = [place for role in NUMBER_WORDS for place in header.candidates(role)]
    for name in _NAME_HEADINGS:  # "Activations (MB)" holds no names.
        known = header.named(name)
        if known is not None and known not in numbers and not find_unit(header.stated_unit(known)):
            return known
    others = [*numbers, *(header.named(name) for name in ("operator", "module", "random"))]
    others += [place for role in header.choices.columns for place in header.chosen(role)]
    first = "".join(header.below[:1])
    return 0 if first and not is_number(first) and 0 not in others else None


def _find_columns(header: Header) -> dict[str, int]:
    if header.named("solver") is not None and header.named("outcome") is not None:
        raise InvalidProblem("This is a table of runs: give one with a row for each item.")
    numbers = {role: header.column(role) for role in NUMBER_WORDS}
    names, ops = _name_column(header), header.named("operator", "op")
    others = {
        "names": names,
        "ops": None if ops == names else ops,
        "modules": header.named("module"),
        "random": header.named("random"),
    }
    for field, role in (("names", "name"), ("ops", "operator"), ("modules", "module")):
        if role in header.choices.columns:
            others[field] = header.column(role)
    if (
        numbers["memory"] == numbers["runtime"]
        and len(header.chosen("memory") + header.chosen("runtime")) < 2
    ):
        raise InvalidProblem(
            f"Column {header.label(numbers['memory'])} would be both the memory and the runtime: "
            "choose both columns."
        )
    return numbers | {field: place for field, place in others.items() if place is not None}


def _read_preamble(rows: Iterator[Row], header: Header, notes: list[str]) -> str:
    """Consume the rows down to the header, and return the title among them."""
    title, above = "", []
    for row in rows:
        if row.line >= header.row.line:
            break
        if header.describes(row):
            raise InvalidProblem(
                f"{header.at(row)} looks like an item, but the header is on {header.place} "
                f"{header.row.line}: move the header to the top, or delete the {header.place}."
            )
        cells = list(filter(None, row.cells))
        if not title and (len(cells) == 1 or header.delimiter == SPACES):
            title = " ".join(cells).lstrip("# ")[:200]
        else:
            above.append(f"{header.delimiter.strip()} ".join(cells))
    if above:
        notes.append(f"Left out above the header: {listing(above, 3)}.")
    return title


def _is_unit_of(text: str, role: str) -> bool:
    unit = find_unit(text)
    return unit is not None and unit.role == role


def _find_units(header: Header, places: dict[str, int], notes: list[str]) -> dict[str, str]:
    """The header's units. The caller's are for the columns that state none."""
    units = {role: header.stated_unit(places[role]) for role in NUMBER_WORDS}
    for role, chosen in header.choices.units.items():
        if not _is_unit_of(units[role], role):
            units[role] = chosen
        elif find_unit(chosen) != find_unit(units[role]):
            notes.append(f"The header gives the {role} in {units[role]}, so {chosen} was not used.")
    # Our own CSV is headed "runtime (cycles)" for any unit. Elsewhere only a known one is a unit.
    is_ours = header.cells[places["runtime"]].startswith("runtime (")
    if units["runtime"] and not (is_ours or find_unit(units["runtime"])):
        notes.append(f"{units['runtime']!r} is not a known unit, so runtime is taken as written.")
        units["runtime"] = ""
    return units


def _without_sections(rows: Iterator[Row], header: Header, notes: list[str]) -> Iterator[Row]:
    """Leave out the rows that only name a section. The last row heads nothing, so it stays."""
    names = []
    for row, following in pairwise(chain(rows, [None])):
        assert row is not None
        if following and is_section(row) and row.cells != header.units:
            names.append(max(row.cells))
        else:
            yield row
    if names:
        notes.append(f"Left out as section headings, with no numbers: {listing(names)}.")


def _check_formulas(body: _Body, header: Header, places: dict[str, int]) -> None:
    for field, cells in body.columns.items():
        if UNSAVED in cells:
            raise InvalidProblem(
                f"Row {body.lines[cells.index(UNSAVED)]}, column {header.label(places[field])}: "
                "the formula has no saved value: open the workbook in a spreadsheet program, "
                "recalculate and save it, or write numbers in place of the formulas."
            )


def _check_for_second_table(body: _Body, header: Header) -> None:
    """Deleting its header, as for any row of words, would make items of a summary above it."""
    worded = (i for i, cell in enumerate(body.columns["memory"]) if cell[:1].isalpha())
    if (index := next(worded, None)) is None:
        return
    if {parse_heading(body.columns[role][index]).role for role in NUMBER_WORDS} == {*NUMBER_WORDS}:
        raise InvalidProblem(
            f"{header.place.capitalize()} {body.lines[index]} is the header of a second table: "
            "keep only the table of items."
        )


def _read_body(
    first: Row, rows: Iterator[Row], header: Header, places: dict[str, int], notes: list[str]
) -> _Body:
    body = _Body({field: [] for field in places}, array("q"), first, first)
    takers = [(body.columns[field].append, place) for field, place in places.items()]
    width, needed, name = _width(header), max(places.values()) + 1, places.get("names", 0)
    remarks: dict[str, Row] = {}
    for row in chain([first], rows):
        cells = header.align(row.cells)
        if is_total(cells[0]) or (0 < name < len(cells) and is_total(cells[name])):
            raise _totals_error(header.at(row), "put an apostrophe before its name")
        if len(cells) < width:
            if len(cells) < needed or header.delimiter == SPACES:
                raise _too_few_cells(row, header)
            remarks.setdefault("has fewer cells than the header", row)
        elif any(cells[width:]):
            raise InvalidProblem(
                f"{header.at(row)}, column {width + 1}: the row has more cells than the header has "
                f"names: put quotes around a cell that holds {header.delimiter!r}, "
                "or name the column."
            )
        if cells == header.cells:
            raise InvalidProblem(f"{header.at(row)} repeats the header: delete it.")
        if row.last_line > row.line:
            remarks.setdefault("has a quoted cell that runs on to the next line", row)
        for take, place in takers:
            take(cells[place])
        body.lines.append(row.line)
    body.last = row
    notes += [f"{header.at(row)} {remark}." for remark, row in remarks.items()]
    return body


def _width(header: Header) -> int:
    return max(place for place, cell in enumerate(header.cells) if cell) + 1


def _too_few_cells(row: Row, header: Header) -> InvalidProblem:
    return InvalidProblem(
        f"{header.at(row)}, column {header.label(len(header.align(row.cells)))}: the row ends "
        "before this column: complete or delete it, or copy the file again if it was cut short."
    )


def _totals_error(where: str, advice: str) -> InvalidProblem:
    return InvalidProblem(
        f"{where} looks like a row of totals: delete it, or {advice} if it is an item."
    )


def _check_for_sums(draft: Draft, body: _Body, header: Header, places: dict[str, int]) -> None:
    """Catch a first or last row that is the sum of the others, but is not called "Total"."""
    numbers = np.array([draft.arguments[role] for role in NUMBER_WORDS], np.float64)
    # Scaled, so that no sum overflows.
    numbers /= np.abs(numbers).max(axis=1, keepdims=True).clip(min=1)
    for index, row in ((-1, body.last), (0, body.first)):
        own, others = numbers[:, index], np.delete(numbers, index, axis=1)
        parts = np.count_nonzero(others.any(axis=0))
        # A spreadsheet adds before it rounds, so a total may be a little off.
        if parts < 2 or not own.all() or not np.allclose(others.sum(axis=1), own, 0.005, 0):
            continue
        taken = (places["memory"], places["runtime"])
        labels = [c for i, c in enumerate(header.align(row.cells)) if c and i not in taken]
        if len(labels) == 1 and _MAYBE_TOTAL.match(labels[0]):
            raise _totals_error(header.at(row), "rename it")
        if not labels and ("names" in places or parts > 2):
            raise _totals_error(header.at(row), "give it a name")
        draft.notes.append(f"{header.at(row)} is the sum of the others, but was read as an item.")


def _notes_on_columns(header: Header, places: dict[str, int]) -> list[str]:
    notes = [
        f"Read column {header.label(places[role])} as the {role}."
        for role in NUMBER_WORDS
        if not header.headings[places[role]].is_exact and role not in header.choices.columns
    ]
    if (
        "names" in places
        and "name" not in header.choices.columns
        and places["names"] not in map(header.named, _NAME_HEADINGS)
    ):
        notes.append(f"Read column {header.label(places['names'])} as the names.")
    used = {*places.values(), header.named("index")}
    unused = [cell for place, cell in enumerate(header.cells) if cell and place not in used]
    return [*notes, f"Columns left out: {listing(unused)}."] if unused else notes

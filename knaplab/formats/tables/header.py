"""Finding a table's delimiter and header, and what each column holds."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from typing import NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.formats.files import MAX_COLUMNS
from knaplab.formats.problems import listing
from knaplab.formats.tables.notation import find_unit, is_number, is_unclear_size
from knaplab.formats.tables.rows import SPACES, Choices, Row, Table, is_section

NUMBER_WORDS = {
    "memory": ("memory", "size", "bytes", "weight", "mem"),
    "runtime": ("runtime", "time", "flops", "value", "profit", "duration", "latency"),
}
_ROLES = {
    spelling: role
    for role, words in NUMBER_WORDS.items()
    for word in words
    for spelling in (word, f"{word}s")
}
_NO_COSTS = {("batch", "size"), ("start", "time"), ("end", "time"), ("finish", "time")}
# Words that say that a column is the very number that we want, or that it is another memory.
_OWN_WORDS = {
    "memory": {"activation", "activations", "act", "acts"},
    "runtime": {"recompute", "recomputation", "forward", "fwd"},
}
_OTHER_MEMORY = re.compile(r"\b(?:weight|param(?:eter)?|grad(?:ient)?|optimizer|peak|budget)s?\b")
_RATE = re.compile(r"/|(?<![a-z])per(?![a-z])", re.IGNORECASE)
_CELL_UNIT = re.compile(r"[^\W\d]*+\Z")
_ROWS_SEARCHED = 100
_LONGEST_HEADING = 100
_BRACKETS = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_ASIDES = re.compile(rf"{_BRACKETS.pattern}|['’]s\b")  # "Op's time" is not in seconds.
_RAISED = re.compile("[⁰¹²³⁴-⁹]+")
_SPLIT_WORD = re.compile(
    r"(?<![a-z])(run|kilo|mega|giga|tera|[kmgt](?!.t))[ _-](time|bytes?|flops?)"
)
_CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z])")


class Heading(NamedTuple):
    """A header cell: its words in lower case, its unit, and the number that it may stand for."""

    words: tuple[str, ...]
    unit: str
    role: str | None

    @property
    def is_exact(self) -> bool:
        """True of "Size (MB)", and false of "Activation size"."""
        return self.role is not None and len(self.words) == 1

    @property
    def is_other_memory(self) -> bool:
        """True of "Weights (MB)" and "Peak memory", which are not what saving an item costs."""
        return bool(_OTHER_MEMORY.search(" ".join(self.words)))

    def says(self, role: str) -> bool:
        """True of "Activations" for the memory, and of "Forward" for the runtime."""
        return not _OWN_WORDS[role].isdisjoint(self.words)


def parse_heading(cell: str) -> Heading:
    """Take apart a heading such as "Memory (MiB)", "time_ms" or "Recompute time in s"."""
    cell = unicodedata.normalize("NFKC", _RAISED.sub(r"^\g<0>", cell[:_LONGEST_HEADING]))
    brackets = [text.strip().removeprefix("in ") for text in _BRACKETS.findall(cell)]
    spaced = _CAMEL_HUMP.sub(" ", _ASIDES.sub(" ", cell)).casefold()
    words = re.findall(r"[^\W_]+", _SPLIT_WORD.sub(r"\1\2", spaced))
    parts = [part for text in brackets for part in re.split(", |[ /]", text)]
    # An unclear scale comes first, so that "(1000 bytes)" is refused and not read as bytes.
    has_unit = any(map(find_unit, parts))
    outside = [
        w for place, w in enumerate(words) if place and not _is_prose(words, place, has_unit)
    ]
    units = [part for part in parts + outside if is_unclear_size(part)]
    # "min" outside brackets is a minimum far more often than minutes.
    units += filter(find_unit, parts + [word for word in words if word != "min"])
    unit = next(iter(units + brackets), "")
    rest = [word for word in words if word not in (unit, "in")]
    roles = {_ROLES[word] for word in rest if word in _ROLES and tuple(rest) not in _NO_COSTS}
    if not roles and unit in words and re.fullmatch(".?(bytes|flops?)", unit):
        return Heading((*rest, unit), unit, "memory" if "bytes" in unit else "runtime")
    return Heading(tuple(rest), unit, roles.pop() if len(roles) == 1 else None)


def _is_prose(words: list[str], place: int, has_unit: bool) -> bool:
    """Whether a word only looks like a scale, as "to" (French for TB) in "Memory to save"."""
    word = words[place]
    if has_unit:
        return len(word) <= 2 or word.removesuffix("s") == "bit"
    return word in ("to", "go") and place < len(words) - 1


@dataclass
class Header:
    """A row that may name a table's columns."""

    row: Row
    delimiter: str
    choices: Choices
    place: str = "line"
    below: list[str] = field(default_factory=list)  # The first item's cells.
    units: list[str] = field(default_factory=list)  # The cells of a row of units under it.

    def __post_init__(self) -> None:
        self.cells = self.row.cells
        if self.delimiter == SPACES and self.cells[0] == "#":
            self.cells = self.cells[1:]
        self.headings = [parse_heading(cell) for cell in self.cells]

    @cached_property
    def likeness(self) -> tuple[int, bool, int]:
        """For ranking: the roles that it names, whether it is delimited, and its exact names."""
        roles = {heading.role for heading in self.headings if heading.role}
        roles |= {role for role in NUMBER_WORDS if self.chosen(role)}
        exact = {heading.role for heading in self.headings if heading.is_exact}
        return len(roles), self.delimiter != SPACES and len(self.cells) > 1, len(exact)

    def has_units_in(self, row: Row) -> bool:
        """Whether the row under it is one such as "MB, ms", and so belongs to it."""
        if any(map(is_number, row.cells)) or sum(map(bool, self.cells)) < 2:
            return False
        units = [find_unit(cell.strip("()[] ")) for cell in row.cells]
        pairs = zip(self.headings, units, strict=False)
        fits = any(unit and unit.role == heading.role for heading, unit in pairs)
        others = [c for c, unit in zip(row.cells, units, strict=True) if c.strip("- ") and not unit]
        return fits or (any(units) and not others)

    @property
    def rank(self) -> tuple[object, ...]:
        """How likely it is the header. A title may say "memory" too, but is over no numbers."""
        pairs = zip(self.cells, self.below, strict=False)
        over = {name for name, cell in pairs if name and not is_number(name) and is_number(cell)}
        is_over_numbers = len(over) >= 2
        return is_over_numbers and self.delimiter != SPACES, is_over_numbers, self.likeness

    def chosen(self, role: str) -> list[int]:
        """The columns with the name that the caller gave for a role."""
        if (name := self.choices.columns.get(role)) is None:
            return []
        same = [i for i, cell in enumerate(self.cells) if cell == name]
        loose = name.strip().casefold()
        return same or [i for i, cell in enumerate(self.cells) if cell.casefold() == loose]

    def candidates(self, role: str) -> list[int]:
        """The columns that may be memory or runtime, of the best kind that there is."""
        if role in self.choices.columns:
            return self.chosen(role)
        measured = {i for i in range(len(self.cells)) if self._role_of_unit(i) == role}
        found = set(self._likeliest(role, measured))
        if not found:
            return []
        found |= {
            i
            for i, heading in enumerate(self.headings)
            if heading.says(role) and self._may_hold(i, role)
        }
        return self._plain_memory(found, measured) if role == "memory" else sorted(found)

    def _plain_memory(self, found: set[int], measured: set[int]) -> list[int]:
        """The one column that is plainly the items' memory, or else all that could be."""
        headings = self.headings
        rivals = found | measured
        named = {i for i, heading in enumerate(headings) if heading.role == "memory"}
        # A bare "size" may be a count, so it gives way, but not to the size of something else.
        if all(headings[i].is_other_memory for i in rivals):
            rivals |= named
        elif not any(headings[i].is_exact for i in found):
            rivals |= {i for i in named if not headings[i].is_exact}
        left = [i for i in rivals if headings[i].says("memory") or not headings[i].is_other_memory]
        if len(left) == 1 and not (heading := headings[left[0]]).is_other_memory:
            is_activations = heading.says("memory") and left[0] in measured
            if is_activations or heading.words == ("memory",):
                return left
        if not left and len(rivals) == 1:  # A lone "weight" is the textbook's word for a size.
            return [i for i in rivals if headings[i].role]
        return sorted(rivals)

    def _likeliest(self, role: str, measured: set[int]) -> list[int]:
        named = [i for i, heading in enumerate(self.headings) if heading.role == role]
        exact = [i for i in named if self.headings[i].is_exact]
        literal = [i for i in exact if self.headings[i].words == (role,)]
        scaled = [
            i
            for i in exact
            if i in measured and self.headings[i].unit not in self.headings[i].words
        ]
        if scaled:
            return sorted({*scaled, *literal})
        # "Size" or "time" alone could be anything, so it gives way to a column with a unit.
        return exact if literal or len(exact) > 1 else sorted(measured) or exact or named

    def _role_of_unit(self, column: int) -> str | None:
        heading = self.headings[column]
        unit = find_unit(self.stated_unit(column)) or find_unit(self.first_unit(column))
        is_rate = _RATE.search(self.cells[column][:_LONGEST_HEADING]) and not heading.role
        if not unit or is_rate or heading.words in (*_NO_COSTS, ()):
            return None
        return unit.role if heading.role in (None, unit.role) else None

    def _may_hold(self, column: int, role: str) -> bool:
        """Whether a column has numbers, with no sign that they are of the other role."""
        sign = self.headings[column].role or self._role_of_unit(column)
        return sign in (None, role) and is_number(_at(self.below, column))

    def stated_unit(self, column: int) -> str:
        """A column's unit, from the row of units or else from its heading."""
        return _at(self.units, column).strip("()[]- ") or self.headings[column].unit

    def first_unit(self, column: int) -> str:
        """The unit in a column's first cell."""
        cell = _at(self.below, column)
        written = _CELL_UNIT.search(cell) if is_number(cell) else None
        return written[0] if written else ""

    def column(self, role: str) -> int:
        """The one column for memory or runtime, or for a role that the caller chose."""
        found = self.candidates(role)
        if len(found) == 1:
            return found[0]
        option = self.choices.way_to_choose(role)
        if found:
            raise InvalidProblem(
                f"{self.at(self.row)}, columns {' and '.join(map(self.label, found[:8]))}: "
                f"{'either' if len(found) == 2 else 'any of them'} could be the {role}: rename or "
                f"delete the others{option}."
            )
        fault = f"is called {self.choices.columns.get(role)!r:.60}: choose one of them"
        if role not in self.choices.columns:
            fault = f"is the {role}: name one {_words(role)}{option}"
        raise InvalidProblem(
            f"{self.at(self.row)}: none of the columns {listing(self.cells, 20)} {fault}."
        )

    def named(self, *names: str) -> int | None:
        """The first column with one of these names, which are in order of preference."""
        plain = [" ".join(heading.words).removesuffix("s") for heading in self.headings]
        return next((plain.index(name) for name in names if name in plain), None)

    def at(self, row: Row) -> str:
        """A row's position, to start a message with: "Line 3", or "Row 3" in a workbook."""
        return f"{self.place.capitalize()} {row.line}" if row.line else "The keys"

    def label(self, column: int) -> str:
        return f"{column + 1} ({self.cells[column][:40]!r})"

    def align(self, cells: list[str]) -> list[str]:
        """Where spaces divide the cells, put "1.5" and "GB" together again."""
        if self.delimiter != SPACES or len(cells) <= len(self.cells):
            return cells
        joined = cells[:1]
        for cell in cells[1:]:
            if find_unit(cell) and is_number(f"{joined[-1]} {cell}"):
                joined[-1] += f" {cell}"
            else:
                joined.append(cell)
        return joined

    def describes(self, row: Row) -> bool:
        """Whether a row has numbers under both a memory and a runtime heading."""
        cells = self.align(row.cells)
        return all(
            any(i < len(cells) and is_number(cells[i]) for i in self.candidates(role))
            for role in NUMBER_WORDS
        )


def find_header(table: Table, choices: Choices) -> Header:
    """Find the first row that names both numbers and has numbers under it.

    Failing that, return the likeliest row, so that the error can say what is wrong with it.
    """
    likely: list[Header] = []
    faults: list[InvalidProblem] = []
    for delimiter in table.delimiters:
        # A title's words can pass for a header, so they never beat a delimited one.
        if delimiter == SPACES and any(
            header.likeness[:2] == (2, True) and any(map(is_number, header.below))
            for header in likely
        ):
            break
        above = None
        for row in _first_rows(table, delimiter, faults):
            header = Header(row, delimiter, choices, table.place)
            # "bytes, flops" is a header of its own.
            if above and not above.units and header.likeness[0] < 2 and above.has_units_in(row):
                above.units = row.cells
                continue
            likely.append(header)
            if above and is_section(row):
                continue
            if above:
                above.below = above.align(row.cells)
                if above.describes(row):
                    return above
            above = header
    best = max(likely, key=lambda header: header.rank, default=None)
    if best and best.likeness[0] and (best.likeness[0] == 2 or not faults):
        return best
    if faults:
        raise faults[-1]
    if best and any(map(is_number, best.below)) and not any(map(is_number, best.cells)):
        return best  # Its columns have other names, which the caller can choose from.
    raise InvalidProblem(
        f"{likely[0].at(likely[0].row) if likely else 'Line 1'}: found no header. A table needs a "
        f"row that names a column {_words('memory')}, and another {_words('runtime')}."
    )


def _first_rows(table: Table, delimiter: str, faults: list[InvalidProblem]) -> Iterator[Row]:
    cells = 0
    try:
        for row in islice(table.rows(delimiter), _ROWS_SEARCHED):
            yield row
            cells += len(row.cells)
            if cells > 2 * MAX_COLUMNS:
                break
    except InvalidProblem as fault:
        # Quotes look unclosed under the wrong delimiter, so only the usual one is believed.
        if delimiter == ",":
            faults.append(fault)


def _at(cells: list[str], column: int) -> str:
    return cells[column] if column < len(cells) else ""


def _words(role: str) -> str:
    *others, last = NUMBER_WORDS[role]
    return f"{', '.join(others)} or {last}"

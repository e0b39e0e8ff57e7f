"""What the table reader is given: rows of text cells, whatever file they came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from knaplab.errors import InvalidProblem
from knaplab.formats.tables.measures import find_unit
from knaplab.formats.tables.rows import DELIMITERS, Row, split_rows

_CHOOSABLE = ("memory", "runtime", "name", "operator", "module")


@dataclass(frozen=True)
class Table:
    """Rows, and what to call them.

    Attributes
    ----------
    rows
        Splits the file with one of ``delimiters``. Cells that are already apart ignore it.
    place
        What messages call a row's number.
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
        """Words that follow a piece of advice."""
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
            if not unit or (unit.measures == "bytes") != (role == "memory"):
                examples = "MB or MiB" if role == "memory" else "ms or GFLOPs"
                raise InvalidProblem(
                    f"The {role} unit is {text!r:.40}: give one such as {examples}."
                )

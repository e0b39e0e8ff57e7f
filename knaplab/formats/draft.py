"""What each format hands to the reader."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from knaplab.formats.tables.source import Table


@dataclass
class Draft:
    """A problem before its budget is settled.

    Attributes
    ----------
    arguments
        Keyword arguments for `Problem`, perhaps without a budget.
    notes
        Sentences on what was left out or assumed.
    """

    arguments: dict[str, Any]
    notes: list[str] = field(default_factory=list)


class Entry(NamedTuple):
    """One of a file's problems, which is parsed only if it is picked."""

    name: str
    parse: Callable[[], Draft]
    table: Table | None = None


def listing(names: Sequence[str], most: int = 6) -> str:
    """Quote the first few of some names, for a message."""
    shown = ", ".join(f"{name[:60]!r}" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """Tell repeated names apart by their position: "block", "block (2)"."""
    taken: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        while name in taken:
            name = f"{name} ({position})"
        taken[name] = None
    return tuple(taken)

"""What was uploaded on any of the lab's tabs, for the others to offer too."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from knaplab.formats.tables.table import Layout
from knaplab.problem import Problem
from knaplab.results.experiment import Experiment

ROLES = ("memory", "runtime", "name")


@dataclass(frozen=True, eq=False)
class File:
    """An upload, and the user's choices of how to read it."""

    name: str
    data: bytes
    instance: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.name}, {self.instance}" if self.instance else self.name

    def link(self) -> dict[str, str]:
        """Its label and the choices, for an address."""
        unit = {"unit": self.units["memory"]} if self.units else {}
        return {"file": self.label} | {f"{k}_column": v for k, v in self.columns.items()} | unit

    def as_linked(self, link: Mapping[str, str]) -> "File":
        """With a link's choices, if the link is for a file of this name."""
        label = link.get("file", "")
        if label != self.name and not label.startswith(f"{self.name}, "):
            return self
        return replace(
            self,
            instance=label[len(self.name) + 2 :] or None,
            columns={role: link[f"{role}_column"] for role in ROLES if f"{role}_column" in link},
            units={"memory": link["unit"]} if "unit" in link else {},
        )


class Reading(NamedTuple):
    """What there is to choose about a file, and its problem if it could be read."""

    file: File
    instances: tuple[str, ...]
    layout: Layout | None
    problem: Problem | None = None


@dataclass(eq=False)
class Shelf:
    """``readings`` go by their files' labels. Each experiment comes with the name of its file."""

    readings: dict[str, Reading] = field(default_factory=dict)
    experiments: list[tuple[str, Experiment]] = field(default_factory=list)
    watchers: list[Callable[[], object]] = field(default_factory=list)
    is_shared: bool = False

    @property
    def problems(self) -> dict[str, Problem]:
        return {k: each.problem for k, each in self.readings.items() if each.problem is not None}

    def announce(self) -> None:
        for watcher in self.watchers:
            watcher()

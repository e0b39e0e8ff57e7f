"""A state whose problem may be a bundled model or the user's own file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from traitlets import Unicode

from knaplab import formats
from knaplab.formats.reader import parse, table_layout
from knaplab.formats.stored_runs import holds_runs
from knaplab.formats.tables.source import Choices
from knaplab.formats.tables.table import Layout
from knaplab.instances import example, example_names
from knaplab.problem import Problem
from knaplab.ui.shared import fields
from knaplab.ui.shared.state import OWN, State

_SHELVED = "file:"  # Before the name of a file on the shelf.


@dataclass(frozen=True, eq=False)
class File:
    """An upload, and the user's choices of how to read it."""

    name: str
    data: bytes
    instance: str | None = None
    columns: dict[str, str] = field(default_factory=dict)
    units: dict[str, str] = field(default_factory=dict)
    upload: object = field(default_factory=object)  # The same through all choices.


class SourceState(State):
    """Each source keeps the budget that was typed for it: one's bytes mean nothing to another.

    ``file`` is the last upload that there is anything to choose about, whether or not it was read.
    """

    SUBJECT = "source"

    source = Unicode()
    budget_text = Unicode()

    def __init__(self) -> None:
        super().__init__()
        self.own: Problem | None = None
        self.file: File | None = None
        self.is_file_read = False
        self.instances: tuple[str, ...] = ()
        self.layout: Layout | None = None
        self._budgets: dict[str, str] = {}
        self._budget_of = self._own_name = self._untyped_budget = ""
        self._next: File | None = None
        self._reading = False

    def sources(self) -> list[tuple[str, str]]:
        """Labels and keys for the menu."""
        models = [(example(name).title or name, name) for name in example_names()]
        if self.own is not None:
            models.append((self.own.title[:60] or "Your problem", OWN))
        return models + [
            (name[:60], _SHELVED + name)
            for name, problem in self.shelf.problems.items()
            if problem is not self.own or self.source == _SHELVED + name
        ]

    @property
    def is_users(self) -> bool:
        """Whether the source is a problem of the user's, given here or on another tab."""
        return self.source == OWN or self.source.startswith(_SHELVED)

    def look_at_shelf(self) -> None:
        if self.missing.get("file") in self.shelf.problems:
            self.turn(source=_SHELVED + self.missing["file"], budget_text=self.budget_text)
        elif self.source.startswith(_SHELVED):  # Its file may have been uploaded again.
            self.turn()
        super().look_at_shelf()

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        return self.sources() if dial == "source" else ()

    def chosen_problem(self) -> Problem:
        """The user's own problem or the bundled model, as ``source`` says."""
        if self.source.startswith(_SHELVED):
            return self.shelf.problems[self.source.removeprefix(_SHELVED)]
        return self.own if self.source == OWN and self.own is not None else example(self.source)

    def link(self) -> dict[str, str]:
        """A link names an upload, so that it cannot be taken for another."""
        name = self._own_name if self.source == OWN else self.source.removeprefix(_SHELVED)
        own = {"source": OWN, "file": name} if self.is_users and not self.missing else {}
        return super().link() | own | ({"source": OWN} if "file" in self.missing else {})

    def restore(self, link: Mapping[str, str]) -> list[str]:
        if link.get("source") == OWN and link.get("file", self._own_name) != self._own_name:
            link = {**link, "source": _SHELVED + link["file"]}
        return super().restore(link)

    def budget_group(self) -> tuple[str, str]:
        """What the source shares its budget with, and that budget until one is typed."""
        return self.source, _own_budget(self.chosen_problem()) if self.is_users else "30%"

    def turn(self, **dials: Any) -> None:
        self.set_quietly(**dials)
        if self.missing:  # The link's budget is for its file alone.
            self._budget_of = ""
            super().turn()
            return
        group, opening = self.budget_group()
        if group != self._budget_of and "budget_text" not in dials:
            self.set_quietly(budget_text=self._budgets.get(group, opening))
        self._budget_of, self._budgets[group] = group, self.budget_text
        super().turn()

    def prepare(self, problem: Problem) -> None:
        """Do the slow work that a new problem needs, or raise `ValueError` if it cannot serve."""

    def adopt(self, problem: Problem, name: str = "") -> None:
        """Switch to the user's own problem, under its own budget if it has one.

        A budget that was typed for a file of the same name stays, and so does a waiting link's.
        """
        typed = self._budgets.get(OWN, self._untyped_budget)
        is_kept = bool(name) and name == self._own_name and typed != self._untyped_budget
        self.own, self._own_name, self._untyped_budget = problem, name, _own_budget(problem)
        budget = typed if is_kept else self._untyped_budget
        self.turn(source=OWN, budget_text=self.budget_text if self.missing else budget)

    def upload(self, name: str, data: bytes) -> None:
        """Read a file in the background. If that fails, the problem stays as it was."""
        if holds_runs(data):
            self.open_runs(name, data)
        else:
            # A file that was edited and uploaded again is read as it was before.
            last = self.file if self.file and self.file.name == name else File(name, data)
            self._read(replace(last, data=data, upload=object()))

    def choose_instance(self, instance: str) -> None:
        self._read_again(instance=instance, columns={}, units={})

    def choose_column(self, role: str, heading: str) -> None:
        self._read_again(columns=(self._latest().columns | {role: heading}))

    def choose_unit(self, unit: str) -> None:
        self._read_again(units={"memory": unit} if unit else {})

    def _latest(self) -> File:
        file = self._next or self.file
        assert file is not None
        return file

    def _read_again(self, **choices: Any) -> None:
        """A choice made while the file is being read waits for that to end."""
        file = replace(self._latest(), **choices)
        if self._reading:
            self._next = file
        else:
            self._read(file)

    def _read(self, file: File) -> None:
        self.check_idle(file.name)
        last, problems = self.file, list[Problem]()
        is_again = last is not None and last.upload is file.upload

        def read() -> None:
            names = self.instances if is_again else formats.instance_names(file.data)
            instance = file.instance if file.instance in names else next(iter(names), None)
            chosen = replace(file, instance=instance)
            layout = table_layout(file.data, chosen.instance, file.columns)
            if names or layout:
                self.file, self.instances, self.layout, self.is_file_read = (
                    chosen,
                    names,
                    layout,
                    False,
                )
            choices = Choices(file.columns, file.units, "menus") if layout else Choices()
            problems.append(parse(file.data, file.name, choices, instance, default_budget=0))
            self.prepare(problems[0])
            self.file, self.instances, self.layout, self.is_file_read = chosen, names, layout, True

        def use() -> None:
            instance = self.file and self.file.instance
            name = f"{file.name}, {instance}" if instance else file.name
            self.adopt(problems[0], name)
            self.shelf.problems[name] = problems[0]
            self.shelf.announce()

        self.start(read, after=use)
        if self.task:
            self._reading = True
            self.task.add_done_callback(self._read_next)

    def _read_next(self, _: object) -> None:
        file, self._next, self._reading = self._next, None, False
        if file:
            with self.reporting():
                self._read(file)


def _own_budget(problem: Problem) -> str:
    return fields.size_text(problem.budget) if problem.budget else "30%"

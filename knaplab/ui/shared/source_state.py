"""The base of the states whose problem is a bundled model or an upload."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from traitlets import Unicode

from knaplab import formats
from knaplab.experiments.runs_file import holds_runs
from knaplab.formats.examples import example, example_names
from knaplab.formats.reader import parse, table_layout
from knaplab.formats.tables.rows import Choices
from knaplab.problem import Problem
from knaplab.ui.shared import fields
from knaplab.ui.shared.panel_state import OWN, ROLES, PanelState, ParsedFile, UploadedFile

_UPLOADED = "file:"  # The prefix of a source that is a shared upload.


class SourceState(PanelState):
    """Keeps a separate budget for each source, since their sizes differ.

    The source `OWN` is the problem last given to this tab. A file is also among the shared uploads.
    """

    SUBJECT = "source"
    SUBJECT_DETAILS = ("file", "unit", *(f"{role}_column" for role in ROLES))

    source = Unicode()
    budget_text = Unicode()

    def __init__(self) -> None:
        super().__init__()
        self.own: Problem | None = None
        self._own_label = self._budget_of = self._last_source = ""
        self._budgets: dict[str, str] = {}
        self._refused: ParsedFile | None = None
        self._next: UploadedFile | None = None
        self._is_reading = False

    def sources(self) -> list[tuple[str, str]]:
        """Labels and keys for the menu."""
        listed = [(example(name).title or name, name) for name in example_names()]
        if self.own is not None:
            listed.append(((self._own_label or self.own.title)[:60] or "Your problem", OWN))
        uploaded = ((label, _UPLOADED + label) for label in self.uploads.files)
        return listed + [
            (label[:60], key)
            for label, key in uploaded
            if label != self._own_label or key == self.source
        ]

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        return self.sources() if dial == "source" else ()

    @property
    def is_users(self) -> bool:
        """Whether the source is the user's own problem, from this tab or another."""
        return self.source == OWN or self.source.startswith(_UPLOADED)

    @property
    def _label(self) -> str:
        """The label of the source's file, or nothing if the source is not a file."""
        if self.source == OWN:
            return self._own_label
        return self.source.removeprefix(_UPLOADED) if self.is_users else ""

    @property
    def parsed(self) -> ParsedFile | None:
        """The file that the column menus edit: one that was just refused, or else the source."""
        return self._refused or (None if self.missing else self.uploads.files.get(self._label))

    def chosen_problem(self) -> Problem:
        """The user's own problem or the bundled model, as ``source`` says."""
        if self._label:
            return self.uploads.problems[self._label]
        return self.own if self.source == OWN and self.own is not None else example(self.source)

    def on_uploads_changed(self) -> None:
        if (label := self.missing.get("file", "")) in self.uploads.files:
            self.turn(source=_UPLOADED + label, budget_text=self.budget_text)
        elif self._label:  # Its file may have been uploaded again, or read in another way.
            self.turn()
        super().on_uploads_changed()

    def link(self) -> dict[str, str]:
        """A link includes an upload's name, so that another file is not used in its place."""
        if self.missing:
            return super().link() | ({"source": OWN} if "file" in self.missing else {})
        file = self.uploads.files[self._label].file.link() if self._label else {}
        return super().link() | ({"source": OWN} | file if self.is_users else {})

    def restore(self, link: Mapping[str, str]) -> list[str]:
        if link.get("source") == OWN and link.get("file", self._own_label) != self._own_label:
            link = {**link, "source": _UPLOADED + link["file"]}
        return super().restore(link)

    def budget_group(self) -> tuple[str, str]:
        """The key under which the source's budget is remembered, and its default budget."""
        group = _UPLOADED + self._label if self._label else self.source
        return group, _own_budget(self.chosen_problem()) if self.is_users else "30%"

    def turn(self, **dials: Any) -> None:
        self.set_quietly(**dials)
        if self.source != self._last_source:
            self._refused, self._last_source = None, self.source
        if self.missing:  # The link's budget is for its file alone.
            self._budget_of = ""
        else:
            group, initial = self.budget_group()
            if group != self._budget_of and "budget_text" not in dials:
                self.set_quietly(budget_text=self._budgets.get(group, initial))
            self._budget_of, self._budgets[group] = group, self.budget_text
        super().turn()

    def prepare(self, problem: Problem) -> None:
        """Do a new problem's slow set-up, or raise `ValueError` if the tab cannot use it."""

    def adopt(self, problem: Problem, label: str = "", budget: str = "") -> None:
        """Switch to the user's own problem, by default under its own budget if it has one."""
        self.own, self._own_label, self._refused = problem, label, None
        self.turn(source=OWN, budget_text=budget or _own_budget(problem))

    def upload(self, name: str, data: bytes) -> None:
        """Read a file in the background. If that fails, the problem stays as it was.

        A file with the name of an earlier upload keeps that one's column choices.
        """
        if holds_runs(data):
            self.open_runs(name, data)
            return
        known = filter(None, [self.parsed, *reversed(self.uploads.files.values())])
        namesakes = (each.file for each in known if each.file.name == name)
        last = next(namesakes, UploadedFile(name, data))
        self._read(replace(last, data=data).as_linked(self.missing))

    def choose_instance(self, instance: str) -> None:
        file = replace(self._latest(), instance=instance, columns={}, units={})
        last = self.uploads.files.get(file.label)
        self._read_again(replace(last.file, data=file.data) if last else file)

    def choose_column(self, role: str, heading: str) -> None:
        file = self._latest()
        self._read_again(replace(file, columns=file.columns | {role: heading}))

    def choose_unit(self, unit: str) -> None:
        self._read_again(replace(self._latest(), units={"memory": unit} if unit else {}))

    def _latest(self) -> UploadedFile:
        assert self.parsed is not None
        return self._next or self.parsed.file

    def _read_again(self, file: UploadedFile) -> None:
        """A choice made while the file is being read waits for that to end."""
        if self._is_reading:
            self._next = file
        else:
            self._read(file)

    def _read(self, file: UploadedFile) -> None:
        self.check_idle(file.name)
        last = self.parsed

        def read() -> tuple[ParsedFile, Problem]:
            is_again = last and last.file.data is file.data
            names = last.instances if last and is_again else formats.instance_names(file.data)
            instance = file.instance if file.instance in names else next(iter(names), None)
            layout = table_layout(file.data, instance, file.columns)
            parsed = ParsedFile(replace(file, instance=instance), names, layout)
            choices = Choices(file.columns, file.units, "menus") if layout else Choices()
            try:
                problem = parse(file.data, file.name, choices, instance, default_budget=0)
                self.prepare(problem)
            except ValueError:
                self._refused = parsed if names or layout else None
                raise
            return parsed, problem

        self.start(read, after=lambda found: self._store(*found))
        if self.task:
            self._is_reading = True
            self.task.add_done_callback(self._read_next)

    def _store(self, parsed: ParsedFile, problem: Problem) -> None:
        """Store and select a parsed file. Keep a budget that was typed or linked for it."""
        label = parsed.file.label
        typed, before = self._budgets.get(_UPLOADED + label, ""), self.uploads.problems.get(label)
        is_typed = before is not None and typed != _own_budget(before)
        self.uploads.files.pop(label, None)  # The latest goes last.
        self.uploads.files[label] = parsed._replace(problem=problem)
        self.adopt(problem, label, self.budget_text if self.missing else typed * is_typed)
        self.uploads.announce()

    def _read_next(self, _: object) -> None:
        file, self._next, self._is_reading = self._next, None, False
        if file:
            with self.reporting():
                self._read(file)


def _own_budget(problem: Problem) -> str:
    return fields.size_text(problem.budget) if problem.budget else "30%"

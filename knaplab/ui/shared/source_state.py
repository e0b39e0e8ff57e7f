"""The base of the states whose problem is a bundled model or an upload."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from traitlets import Unicode

from knaplab.errors import InvalidProblem
from knaplab.experiments.runs_file import holds_runs
from knaplab.formats.examples import example, example_names
from knaplab.problem import Problem
from knaplab.ui.shared import fields
from knaplab.ui.shared.panel_state import OWN, ROLES, PanelState, ParsedFile, UploadedFile
from knaplab.ui.shared.uploads import read_upload

_UPLOADED = "file:"  # The prefix of a source that is a shared upload.


class _Budget(NamedTuple):
    """A source's budget, its default, and the reading of the file that it was meant for.

    ``number`` is what the user typed, if ``text`` is that with the unit of the file's sizes added.
    """

    text: str
    initial: str
    parsed: ParsedFile | None
    number: str = ""

    def recalled(self, initial: str, new: ParsedFile | None) -> "_Budget":
        """The same budget, for a new reading."""
        old, text, number = self.parsed, self.text, self.number
        if text == self.initial:
            text = initial
        elif old and new and not number:
            text = fields.same_budget(text, old.problem, new.problem, _gained_unit(old, new))
            number = self.text.strip() if text.startswith(f"{self.text.strip()} ") else ""
        elif number and new and new.layout and new.layout.has_bare_sizes:
            text = fields.size_in(number, new.file.units.get("memory", ""), new.problem)
        return _Budget(text, initial, new, "" if text == number else number)


def _gained_unit(old: ParsedFile, new: ParsedFile) -> str:
    """The unit that bare sizes have just been given, in the menu or in a corrected file."""
    if not (old.layout and new.layout and old.layout.has_bare_sizes) or old.file.units:
        return ""
    if new.layout.has_bare_sizes:
        return new.file.units.get("memory", "")
    if old.problem is None or new.problem is None:
        return ""
    before, after = (each.memory.sum(dtype=float) for each in (old.problem, new.problem))
    return fields.unit_between(before, after)


class SourceState(PanelState):
    """Keeps a separate budget for each source, since their sizes differ.

    The source `OWN` is the problem last given to this tab. A file is also among the shared uploads.

    A file that was ``refused`` stands in the source's place as an invalid dial, so that nothing
    runs on other data. Uploads and choices wait for any work that is running.
    """

    SUBJECT = "source"
    SUBJECT_DETAILS = ("file", "unit", *(f"{role}_column" for role in ROLES))

    source = Unicode()
    budget_text = Unicode()

    def __init__(self) -> None:
        super().__init__()
        self.own: Problem | None = None
        self.refused: ParsedFile | None = None
        self._own_label = self._last_source = ""
        self._budgets: dict[str, _Budget] = {}
        self._budget_of: tuple[str, UploadedFile | None] | None = None
        self._waiting: dict[str, UploadedFile] = {}  # By name, until each has been read.
        self._reading: UploadedFile | None = None
        self._after_reading: Callable[[], None] | None = None
        self.awaited = ""  # The waiting file that is to become the source.
        self._budget_before = ""  # The budget's text when that wait began.
        self.observe(lambda _: self._read_next(), "running")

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
        return self.refused or (None if self.missing else self.uploads.files.get(self._label))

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
        file = self.parsed.file.link() if self.parsed else {}
        return super().link() | ({"source": OWN} | file if file or self.is_users else {})

    def restore(self, link: Mapping[str, str]) -> list[str]:
        if link.get("source") == OWN and link.get("file", self._own_label) != self._own_label:
            link = {**link, "source": _UPLOADED + link["file"]}
        return super().restore(link)

    def budget_group(self) -> tuple[str, str]:
        """The key under which the source's budget is remembered, and its default budget."""
        group = _UPLOADED + self._label if self._label else self.source
        return group, _own_budget(self.chosen_problem()) if self.is_users else "30%"

    def check_subject(self) -> None:
        if self.refused:
            raise InvalidProblem(self.refused.refusal)
        super().check_subject()

    def turn(self, **dials: Any) -> None:
        self.set_quietly(**dials)
        if "source" in dials or self.source != self._last_source:
            self.refused, self.awaited, self._last_source = None, "", self.source
        if self.missing:  # The link's budget is for its file alone.
            self._budget_of = None
        else:
            self._follow_budget(is_given="budget_text" in dials)
        super().turn()

    def _follow_budget(self, *, is_given: bool) -> None:
        """Remember the source's budget, or recall it if the source or its reading has changed."""
        group, initial = self.budget_group()
        if self.refused:
            group, initial = _UPLOADED + self.refused.file.label, "30%"
        now = group, self.parsed.file if self.parsed else None
        last = self._budgets.get(group, _Budget(initial, initial, None))
        if now != self._budget_of and not is_given:
            last = last.recalled(initial, self.parsed)
            self.set_quietly(budget_text=last.text)
        self._budget_of = now
        number = last.number if self.budget_text == last.text else ""
        self._budgets[group] = _Budget(self.budget_text, initial, self.parsed, number)

    def prepare(self, problem: Problem) -> None:
        """Do a new problem's slow set-up, or raise `ValueError` if the tab cannot use it."""

    def adopt(self, problem: Problem) -> None:
        """Switch to the user's own problem, under its own budget if it has one."""
        self.own, self._own_label = problem, ""
        self.turn(source=OWN, budget_text=_own_budget(problem))

    def upload(self, name: str, data: bytes) -> None:
        """Read a file in the background. It then becomes the source.

        A file with the name of an earlier upload keeps the choices that still apply.
        """
        if holds_runs(data):
            self.open_runs(name, data)
            return
        known = filter(None, [self.parsed, *reversed(self.uploads.files.values())])
        namesakes = (each.file for each in known if each.file.name == name)
        last = self._waiting.get(name) or next(namesakes, UploadedFile(name, data))
        self._ask_for(replace(last, data=data).as_linked(self.missing))

    def refuse(self, name: str, reason: str) -> None:
        """Let a file that could not even be received stand in the source's place."""
        self.refused = ParsedFile(UploadedFile(name, b""), (), None, refusal=reason)
        self.awaited = ""
        self.turn()

    def choose_instance(self, instance: str) -> None:
        file = replace(self._latest(), instance=instance, columns={}, units={})
        last = self.uploads.files.get(file.label)
        self._ask_for(replace(last.file, data=file.data) if last else file)

    def choose_column(self, role: str, heading: str) -> None:
        file = self._latest()
        self._ask_for(replace(file, columns=file.columns | {role: heading}))

    def choose_unit(self, unit: str) -> None:
        self._ask_for(replace(self._latest(), units={"memory": unit} if unit else {}))

    def _latest(self) -> UploadedFile:
        assert self.parsed is not None
        return self._waiting.get(self.parsed.file.name, self.parsed.file)

    @property
    def is_held_up(self) -> bool:
        """Whether a file waits for other work to end, such as a race."""
        return bool(self.awaited) and self._reading is None

    def waits_to(self, act: Callable[[], None]) -> bool:
        """If a file is being read, act after that, and return True."""
        self._after_reading = act if self._reading else None
        return self._reading is not None

    def _ask_for(self, file: UploadedFile) -> None:
        if not self.awaited:
            self._budget_before = self.budget_text
        self._waiting[file.name], self.awaited = file, file.name
        self._read_next()
        self.changed()

    def _read_next(self) -> None:
        if self.running:
            return
        if self._reading and self._waiting[self._reading.name] is self._reading:
            del self._waiting[self._reading.name]
        self._reading = next(iter(self._waiting.values()), None)
        with self.reporting():
            if file := self._reading:
                is_linked = bool(self.missing)
                read = partial(read_upload, file, self.parsed, self.prepare, is_linked=is_linked)
                self.start(read, after=self._store)
                return
            self.awaited = ""
            if act := self._after_reading:
                self._after_reading = None
                act()

    def _store(self, parsed: ParsedFile) -> None:
        """Share a file that was read, and show it unless the user has chosen another source."""
        if parsed.problem is not None:
            self.uploads.files.pop(parsed.file.label, None)  # The latest goes last.
            self.uploads.files[parsed.file.label] = parsed
        if parsed.file.name == self.awaited:
            self._select(parsed)
        if parsed.problem is None:
            self.error = parsed.refusal
        else:
            self.uploads.announce()

    def _select(self, parsed: ParsedFile) -> None:
        """A link's budget stays, and so does one that was typed while a new file was read."""
        is_new = self.parsed is None or self.parsed.file.label != parsed.file.label
        is_typed = is_new and self.budget_text != self._budget_before
        dials = {"budget_text": self.budget_text} if self.missing or is_typed else {}
        if parsed.problem is None:
            self.refused = parsed
        else:
            self.own, self._own_label, dials["source"] = parsed.problem, parsed.file.label, OWN
        self.turn(**dials)
        self.awaited, self._budget_before = parsed.file.name, self.budget_text


def _own_budget(problem: Problem) -> str:
    return fields.size_text(problem.budget) if problem.budget else "30%"

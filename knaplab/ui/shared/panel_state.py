"""The base of every tab's state: dials, links, uploads, errors and background work."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

from traitlets import Bool, HasTraits, Int, Unicode

from knaplab.errors import InvalidProblem
from knaplab.experiments.experiment import Experiment, experiments
from knaplab.experiments.runs_file import parse_runs
from knaplab.experiments.warm_process import WarmProcess
from knaplab.formats.files import naming
from knaplab.formats.tables.table import Layout
from knaplab.problem import Problem
from knaplab.solvers.functions import following_edits
from knaplab.solvers.registry import TABLE, Solver, SolverInfo, available_solvers, solver_infos

ROLES = ("memory", "runtime", "name")
OWN = "own"  # The value of the subject dial that stands for the user's own data.

_REFRESH_SECONDS = 0.15
_REST_SECONDS = 0.25
_measuring = threading.Lock()
_warm_process = WarmProcess()  # Keeps the libraries of solver functions loaded between races.


@dataclass(frozen=True, eq=False)
class UploadedFile:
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
        """The file's label and choices, as keys of a link."""
        unit = {"unit": self.units["memory"]} if self.units else {}
        return {"file": self.label} | {f"{k}_column": v for k, v in self.columns.items()} | unit

    def as_linked(self, link: Mapping[str, str]) -> "UploadedFile":
        """Apply a link's choices, if the link is for a file of this name."""
        label = link.get("file", "")
        if label != self.name and not label.startswith(f"{self.name}, "):
            return self
        return replace(
            self,
            instance=label[len(self.name) + 2 :] or None,
            columns={role: link[f"{role}_column"] for role in ROLES if f"{role}_column" in link},
            units={"memory": link["unit"]} if "unit" in link else {},
        )


class ParsedFile(NamedTuple):
    """An upload with its instances and column layout, and its problem if it could be read.

    ``refusal`` says why it could not. ``lost`` are the headings, chosen for an earlier upload of
    this name, that it lacks.
    """

    file: UploadedFile
    instances: tuple[str, ...]
    layout: Layout | None
    problem: Problem | None = None
    refusal: str = ""
    lost: tuple[str, ...] = ()


@dataclass(eq=False)
class SharedUploads:
    """The uploads that tabs share: problem files by label, and experiments with file names."""

    files: dict[str, ParsedFile] = field(default_factory=dict)
    experiments: list[tuple[str, Experiment]] = field(default_factory=list)
    watchers: list[Callable[[], object]] = field(default_factory=list)
    send_to_race: Callable[[Problem], None] | None = None  # Only a dashboard has a Race tab.

    @property
    def problems(self) -> dict[str, Problem]:
        return {k: each.problem for k, each in self.files.items() if each.problem is not None}

    def announce(self) -> None:
        for watcher in self.watchers:
            watcher()


class OfferedSolvers:
    """The solvers that a tab offers. The browser sends only their names, and never code."""

    def __init__(self, solvers: Solver | Iterable[Solver]) -> None:
        given = solver_infos(solvers)
        self.initial = tuple(info.name for info in given)
        self.functions = {info.name: info for info in given if info.name not in TABLE}
        self.rows = TABLE | self.functions
        self._newest = {name: following_edits(info) for name, info in self.functions.items()}

    def choices(self) -> list[tuple[str, str]]:
        return [(name, name) for name in (*available_solvers(), *self.functions)]

    def newest(self, names: Sequence[str]) -> list[SolverInfo]:
        """Look up solvers by name. A function that was edited gives its latest version."""
        return [self._newest[name]() if name in self._newest else TABLE[name] for name in names]


class PanelState(HasTraits):
    """A tab's logic. Observers redraw when ``revision`` changes, always on the event loop.

    Every trait is a *dial*, unless it is tagged ``dial=False``. A dial holds exactly what the user
    typed or chose, and is part of the tab's link.

    While a dial is invalid, ``dial_error`` has the message, and runs and downloads are disabled.
    The same holds until a linked file is uploaded: ``missing`` then has the link's keys for it.
    """

    SUBJECT: ClassVar[str] = ""  # The dial that chooses what all the others are about.
    SUBJECT_DETAILS: ClassVar[tuple[str, ...]] = ()  # Other keys of a link that describe it.
    SHOWS: ClassVar[tuple[str, ...]] = ()  # The kinds of uploaded experiment that the tab shows.

    error = Unicode().tag(dial=False)
    running = Bool(False).tag(dial=False)
    revision = Int().tag(dial=False)

    def __init__(self) -> None:
        super().__init__()
        self.cancel = threading.Event()
        self.task: asyncio.Task[None] | None = None
        self.follow_up: asyncio.Task[None] | None = None
        self._pending: Iterator[bool] | None = None
        self.dials = self.trait_names(dial=None)
        self.dial_error, self._turning = "", False
        self.uploads, self._taken = SharedUploads(watchers=[self.on_uploads_changed]), 0
        self.missing: dict[str, str] = {}
        if self.SUBJECT:
            self.observe(lambda _: self.missing.clear(), self.SUBJECT)
        self.observe(lambda _: None if self._turning else self.turn(), self.dials)

    def read(self) -> None:
        """Parse the dials and compute what depends on them, or raise `ValueError`."""

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        """The labels and values that a menu offers. Empty for any other dial."""
        return ()

    def turn(self, **dials: Any) -> None:
        """Set several dials as one change. That also clears any earlier message."""
        self.set_quietly(**dials)
        self.error, self._pending = "", None
        with self.reporting():
            self.check_subject()
            self.read()
        self.dial_error = self.error
        self.changed()

    def check_subject(self) -> None:
        """Raise `ValueError` if the page lacks what the dials are about."""
        if self.missing:
            name = self.missing.get("file") or self.missing[self.SUBJECT]
            what = "an uploaded file" if name == OWN else f"{name!r:.60}"
            raise InvalidProblem(
                f"This link is for {what}, which this page does not have: a link holds no "
                "uploads. Upload it to go on with the link's dials, or choose something else."
            )

    def set_quietly(self, **dials: Any) -> None:
        turning, self._turning = self._turning, True
        if self.SUBJECT in dials:
            self.missing.clear()
        try:
            for name, value in dials.items():
                self.set_trait(name, value)
        finally:
            self._turning = turning

    def check_dials(self) -> None:
        if self.dial_error:
            raise InvalidProblem(self.dial_error)

    def link(self) -> dict[str, str]:
        """The dials as text, for a URL."""
        return {dial: _as_text(getattr(self, dial)) for dial in self.dials} | self.missing

    def restore(self, link: Mapping[str, str]) -> list[str]:
        """Set the dials from a link. Return the names of those whose values are not on offer."""
        dials, refused = {}, list[str]()
        if self.link().items() <= link.items():  # A reload must not start anything over.
            return refused
        for dial in (each for each in self.dials if each in link):
            text, now = link[dial], getattr(self, dial)
            offered = {_as_text(value): value for _, value in self.choices(dial)}
            offered |= {"yes": True, "no": False} if isinstance(now, bool) else {}
            parts = list(filter(None, text.split(","))) if isinstance(now, tuple) else [text]
            if offered and not offered.keys() >= set(parts):
                refused.append(dial)
            elif isinstance(now, tuple):
                dials[dial] = tuple(dict.fromkeys(parts))
            else:
                dials[dial] = offered.get(text, text)
        if self.SUBJECT in refused:
            refused.remove(self.SUBJECT)
            keys = (self.SUBJECT, *self.SUBJECT_DETAILS)
            self.missing = {key: link[key] for key in keys if key in link}
        self.turn(**dials)
        return refused

    def share(self, uploads: SharedUploads) -> None:
        """Use the same uploads as other tabs."""
        self.uploads, self._taken = uploads, 0
        uploads.watchers.append(self.on_uploads_changed)
        self.on_uploads_changed()

    def on_uploads_changed(self) -> None:
        for file, experiment in self.uploads.experiments[self._taken :]:
            self._taken += 1
            if experiment.kind in self.SHOWS:
                self.take(file, experiment)
        with self.reporting():
            self.changed()

    def take(self, file: str, experiment: Experiment) -> None:
        """Show an experiment that was read from a file."""

    def open_runs(self, name: str, data: bytes) -> None:
        """Read a file of runs in the background, for whichever tabs show their kinds."""

        def read() -> list[Experiment]:
            with naming(name):
                return experiments(parse_runs(data))

        def publish(found: list[Experiment]) -> None:
            self.uploads.experiments += [(name, each) for each in found]
            self.uploads.announce()
            if others := [each.kind for each in found if each.kind not in self.SHOWS]:
                what = "a race" if "race" in others else "runs of many sizes"
                tab = "Race" if "race" in others else "Scaling"
                way = "see the {} tab" if self.uploads.send_to_race else "open it in a {}Panel"
                self.error = f"{name} holds {what}: {way.format(tab)}."

        self.check_idle(name)
        self.start(read, after=publish)

    def check_idle(self, file: str) -> None:
        if self.running:
            raise ValueError(f"{file} was not read: stop the run, or let it finish, first.")

    def changed(self) -> None:
        self.revision += 1

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Show an exception on the page. One raised in a callback is otherwise seen nowhere."""
        try:
            yield
        except (ValueError, MemoryError, ImportError, OSError) as error:
            self.error = str(error) or "There is not enough memory for that."
        except Exception as error:
            logging.getLogger(__name__).exception("A panel failed")
            self.error = f"Something went wrong in knaplab ({type(error).__name__}: {error})."

    def start(
        self,
        work: Callable[[], object],
        *,
        before: Callable[[], object] = lambda: None,
        after: Callable[[Any], object] = lambda _: None,
        measures: bool = False,
    ) -> None:
        """Do ``work`` in a thread, redrawing as it goes. If it succeeds, ``after`` gets its result.

        Nothing starts while other work runs. Only one panel at a time may do work that
        ``measures``, as two would disturb each other's times. Await ``task`` for the end.
        """
        if self.running:
            return
        loop = asyncio.get_running_loop()
        if measures and not _measuring.acquire(blocking=False):
            raise ValueError("Another panel is measuring. Stop it or let it finish first.")
        self.cancel = threading.Event()
        self.error, self.running = self.dial_error, True

        async def follow() -> None:
            try:
                with self.reporting():
                    job = loop.run_in_executor(
                        None, _warm_process.shared()(work) if measures else work
                    )
                    while not (await asyncio.wait([job], timeout=_REFRESH_SECONDS))[0]:
                        with self.reporting():
                            self.changed()
                    after(job.result())
            finally:
                self.cancel.set()
                if measures:
                    _measuring.release()
                self.running = False
                with self.reporting():
                    self.changed()

        self.task = loop.create_task(follow())
        before()
        self.changed()

    def when_dials_rest(self, steps: Iterator[bool]) -> None:
        """Run a slow generator in a thread once the dials rest, and drop it if one moves.

        It yields whether to redraw. Await ``follow_up`` for its end. Scripts run it at once.
        """
        self._pending = steps
        if not has_event_loop():
            list(steps)
        elif self.follow_up is None or self.follow_up.done():
            self.follow_up = asyncio.create_task(self._run_pending())

    async def _run_pending(self) -> None:
        with self.reporting():
            while steps := self._pending:
                await asyncio.sleep(_REST_SECONDS)
                while steps is self._pending:
                    redraw = await asyncio.to_thread(next, steps, None)
                    if redraw:
                        self.changed()
                    elif redraw is None and steps is self._pending:
                        return

    def stop(self) -> None:
        self.cancel.set()
        self.changed()

    @property
    def is_stopping(self) -> bool:
        return self.running and self.cancel.is_set()


def has_event_loop() -> bool:
    """True in a kernel, and False in a plain script."""
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ",".join(value) if isinstance(value, tuple) else str(value)

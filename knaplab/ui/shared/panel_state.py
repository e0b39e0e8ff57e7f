"""What every panel's state shares: faults shown as messages, and work that does not block.

What was uploaded on any of the lab's tabs, for the others to offer too.

The solvers that a tab offers: ours, PyTorch's, and the functions that it was given.
"""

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
from knaplab.formats.files import naming
from knaplab.formats.tables.table import Layout
from knaplab.problem import Problem
from knaplab.solvers.functions import following_edits
from knaplab.solvers.registry import TABLE, Solver, SolverInfo, available_solvers, solver_infos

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


class Roster:
    """A page deals only in these names, so nothing that it sends can become code."""

    def __init__(self, solvers: Solver | Iterable[Solver]) -> None:
        given = solver_infos(solvers)
        self.opening = tuple(info.name for info in given)
        self.functions = {info.name: info for info in given if info.name not in TABLE}
        self.rows = TABLE | self.functions
        self._newest = {name: following_edits(info) for name, info in self.functions.items()}

    def choices(self) -> list[tuple[str, str]]:
        return [(name, name) for name in (*available_solvers(), *self.functions)]

    def newest(self, names: Sequence[str]) -> list[SolverInfo]:
        """The solvers to run now. A function that was edited is the new one."""
        return [self._newest[name]() if name in self._newest else TABLE[name] for name in names]


OWN = "own"  # The subject, when it is the user's own data.

_REFRESH_SECONDS = 0.15
_measuring = threading.Lock()


class PanelState(HasTraits):
    """Observers redraw when ``revision`` changes, always on the kernel's own event loop.

    A *dial* is a trait that holds just what the user typed or chose. `read` works out all that
    follows from the dials. While one is wrong, ``fault`` says why, and nothing may be started or
    downloaded: the old values are not in force. So it is while ``missing`` holds the part of a link
    that names data which this page lacks.
    """

    DIALS: ClassVar[tuple[str, ...]] = ()
    SUBJECT: ClassVar[str] = ""  # The dial that chooses what all the others are about.
    SUBJECT_DETAILS: ClassVar[tuple[str, ...]] = ()  # What else a link may say about it.
    SHOWS: ClassVar[tuple[str, ...]] = ()  # The kinds of experiment that it takes from the shelf.

    error = Unicode()
    running = Bool(False)
    revision = Int()

    def __init__(self) -> None:
        super().__init__()
        self.cancel = threading.Event()
        self.task: asyncio.Task[None] | None = None
        self.fault, self._turning = "", False
        self.shelf, self._taken = Shelf(watchers=[self.look_at_shelf]), 0
        self.missing: dict[str, str] = {}
        if self.SUBJECT:
            self.observe(lambda _: self.missing.clear(), self.SUBJECT)
        if self.DIALS:
            self.observe(lambda _: None if self._turning else self.turn(), list(self.DIALS))

    def read(self) -> None:
        """Work out what follows from the dials, or raise `ValueError`."""

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        """The labels and values of a dial that is a menu, and nothing for any other."""
        return ()

    def turn(self, **dials: Any) -> None:
        """Set several dials as one change. That also clears any earlier message."""
        self.set_quietly(**dials)
        self.error = ""
        with self.reporting():
            if self.missing:
                name = self.missing.get("file") or self.missing[self.SUBJECT]
                what = "an uploaded file" if name == OWN else f"{name!r:.60}"
                raise InvalidProblem(
                    f"This link is for {what}, which this page does not have: a link holds no "
                    "uploads. Upload it to go on with the link's dials, or choose something else."
                )
            self.read()
        self.fault = self.error
        self.changed()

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
        if self.fault:
            raise InvalidProblem(self.fault)

    def link(self) -> dict[str, str]:
        """The dials as text, for an address."""
        return {dial: _as_text(getattr(self, dial)) for dial in self.DIALS} | self.missing

    def restore(self, link: Mapping[str, str]) -> list[str]:
        """Turn the dials as a link says, and return the names of those that cannot be so."""
        dials, refused = {}, list[str]()
        if self.link().items() <= link.items():  # A reload must not start anything over.
            return refused
        for dial in (each for each in self.DIALS if each in link):
            text, now = link[dial], getattr(self, dial)
            offered = {_as_text(value): value for _, value in self.choices(dial)}
            offered |= {"yes": True, "no": False} if isinstance(now, bool) else {}
            parts = list(filter(None, text.split(","))) if isinstance(now, tuple) else [text]
            if offered and not offered.keys() >= set(parts):
                refused.append(dial)
            else:
                dials[dial] = (
                    tuple(dict.fromkeys(parts))
                    if isinstance(now, tuple)
                    else offered.get(text, text)
                )
        if self.SUBJECT in refused:
            refused.remove(self.SUBJECT)
            keys = (self.SUBJECT, *self.SUBJECT_DETAILS)
            self.missing = {key: link[key] for key in keys if key in link}
        self.turn(**dials)
        return refused

    def share(self, shelf: Shelf) -> None:
        """Use the same shelf as other tabs."""
        self.shelf, self._taken = shelf, 0
        shelf.watchers.append(self.look_at_shelf)
        self.look_at_shelf()

    def look_at_shelf(self) -> None:
        for file, experiment in self.shelf.experiments[self._taken :]:
            self._taken += 1
            if experiment.kind in self.SHOWS:
                self.take(file, experiment)
        with self.reporting():
            self.changed()

    def take(self, file: str, experiment: Experiment) -> None:
        """Show an experiment that was read from a file."""

    def open_runs(self, name: str, data: bytes) -> None:
        """Read a file of runs in the background, for whichever tabs show their kinds."""
        self.check_idle(name)
        found: list[Experiment] = []

        def read() -> None:
            with naming(name):
                found.extend(experiments(parse_runs(data)))

        def shelve() -> None:
            self.shelf.experiments += [(name, each) for each in found]
            self.shelf.announce()
            if others := [each.kind for each in found if each.kind not in self.SHOWS]:
                what, tab = (
                    ("a race", "Race") if "race" in others else ("runs of many sizes", "Scaling")
                )
                way = f"see the {tab} tab" if self.shelf.is_shared else f"open it in a {tab}Panel"
                self.error = f"{name} holds {what}: {way}."

        self.start(read, after=shelve)

    def check_idle(self, file: str) -> None:
        if self.running:
            raise ValueError(f"{file} was not read: stop the run, or let it finish, first.")

    def changed(self) -> None:
        self.revision += 1

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Show a fault on the page. Left alone, one in a callback would be seen nowhere."""
        try:
            yield
        except (ValueError, MemoryError, ImportError, OSError) as fault:
            self.error = str(fault) or "There is not enough memory for that."
        except Exception as fault:
            logging.getLogger(__name__).exception("A panel failed")
            self.error = f"Something went wrong in knaplab ({type(fault).__name__}: {fault})."

    def start(
        self,
        work: Callable[[], object],
        *,
        before: Callable[[], object] = lambda: None,
        after: Callable[[], object] = lambda: None,
        measures: bool = False,
    ) -> None:
        """Do ``work`` in a thread, redrawing as it goes. ``after`` runs only if it succeeds.

        Nothing starts while other work runs. Work that ``measures`` also waits its turn among all
        panels, since two at once would disturb each other's times. Await ``task`` for the end.
        """
        if self.running:
            return
        loop = asyncio.get_running_loop()
        if measures and not _measuring.acquire(blocking=False):
            raise ValueError("Another panel is measuring. Stop it or let it finish first.")
        self.cancel = threading.Event()
        self.error, self.running = self.fault, True

        async def follow() -> None:
            try:
                with self.reporting():
                    job = loop.run_in_executor(None, work)
                    while not (await asyncio.wait([job], timeout=_REFRESH_SECONDS))[0]:
                        with self.reporting():
                            self.changed()
                    job.result()
                    after()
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

    def stop(self) -> None:
        self.cancel.set()
        self.changed()

    @property
    def is_stopping(self) -> bool:
        return self.running and self.cancel.is_set()


def _as_text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ",".join(value) if isinstance(value, tuple) else str(value)

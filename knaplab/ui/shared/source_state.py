"""A state whose problem may be a bundled model or the user's own file."""

from collections.abc import Callable

from traitlets import Unicode

from knaplab import formats
from knaplab.instances import example, example_names
from knaplab.problem import Problem
from knaplab.ui.shared.state import State

OWN = "own"


class SourceState(State):
    source = Unicode()
    instance = Unicode()  # Which of an uploaded file's problems is in use.

    def __init__(self) -> None:
        super().__init__()
        self.own: Problem | None = None
        self.instances: tuple[str, ...] = ()
        self.notice = ""
        self._file = ("", b"")
        self._reading, self._wanted = False, ""

    def sources(self) -> list[tuple[str, str]]:
        """Labels and keys for the menu."""
        models = [(example(name).title or name, name) for name in example_names()]
        if self.own is not None:
            models.append((self.own.title[:60] or "Your problem", OWN))
        return models

    def chosen_problem(self) -> Problem:
        """The user's own problem or the bundled model, as ``source`` says."""
        return self.own if self.source == OWN and self.own is not None else example(self.source)

    def prepare(self, problem: Problem) -> Callable[[], None]:
        """Do the slow work that a new problem needs, and return the step that switches to it."""
        raise NotImplementedError

    def upload(self, name: str, data: bytes, instance: str | None = None) -> None:
        """Read a file in the background. If that fails, everything stays as it was."""
        if self.running:
            raise ValueError(f"{name} was not read: stop the run, or let it finish, first.")
        steps: list[Callable[[], None]] = []

        def read() -> None:
            names = self.instances if instance else formats.instance_names(data)
            chosen = instance or next(iter(names), None)
            problem = formats.loads(data, name=name, default_budget=0, instance=chosen)

            def remember() -> None:
                self.own, self.instances = problem, names
                self._file = (name, data if names else b"")
                self.notice = problem.about.get("notes", "")
                self.instance = self._wanted or chosen or ""

            steps.extend([remember, self.prepare(problem)])

        def choose() -> None:
            self.instance = instance or self.instance

        self.start(read, before=choose, after=lambda: [step() for step in steps])
        if self.task:
            self._reading = True
            self.task.add_done_callback(self._read_next)

    def _read_next(self, _: object) -> None:
        wanted, self._reading, self._wanted = self._wanted, False, ""
        if wanted:
            with self.reporting():
                self.choose_instance(wanted)

    def choose_instance(self, instance: str) -> None:
        """A choice made while the file is being read waits for that to end."""
        if self._reading:
            self.instance = self._wanted = instance
        else:
            self.upload(*self._file, instance)

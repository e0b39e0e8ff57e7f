"""The warm process from which each run of a function gets a clean one."""

import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from threading import Event

from knaplab.experiments.monitor import Worker
from knaplab.experiments.worker import Job, Loaded

SHARED: "ContextVar[WarmProcess | None]" = ContextVar("warm_process", default=None)


class WarmProcess:
    """Keeps a worker that loads functions, and never calls one."""

    def __init__(self) -> None:
        self._worker: Worker | None = None
        self._keys: set[Hashable] = set()
        self._loaded, self._setting = Loaded(), _setting()

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Let the measurements in this block use it, and leave it warm for the next block."""
        if self._setting != _setting():
            self.close()
        self._setting, token = _setting(), SHARED.set(self)
        try:
            yield
        finally:
            SHARED.reset(token)
            self._keys.clear()
            if not self._loaded.has_only_libraries:  # The user may edit the others meanwhile.
                self.close()

    def close(self) -> None:
        if self._worker:
            self._worker.close()
        self._worker = None

    def clean_worker(
        self, job: Job, key: Hashable, cancel: Event, on_poll: Callable[[], object]
    ) -> Worker:
        """A worker for one job, which the caller closes. Jobs of one ``key`` load the same.

        It is a fork if it can be. Otherwise the warm worker itself is given away.
        """
        if not (self._worker and self._worker.is_running()):
            self.close()
            self._worker, self._keys = Worker(cancel, on_poll), set()
        worker = self._worker
        worker.cancel, worker.on_poll = cancel, on_poll
        if key not in self._keys:
            self._loaded = worker.load(job)
            self._keys.add(key)
        if self._loaded.survives_fork and (fork := worker.fork()):
            return fork
        self._worker = None
        return worker


def _setting() -> object:
    """What a new process would inherit."""
    return Path().stat().st_ino, dict(os.environ)

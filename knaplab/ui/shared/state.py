"""What every panel's state shares: faults shown as messages, and work that does not block."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from traitlets import Bool, HasTraits, Int, Unicode

_REFRESH_SECONDS = 0.1
_measuring = threading.Lock()


class State(HasTraits):
    """Observers redraw when ``revision`` changes, always on the kernel's own event loop."""

    error = Unicode()
    running = Bool(False)
    revision = Int()

    def __init__(self) -> None:
        super().__init__()
        self.cancel = threading.Event()
        self.task: asyncio.Task[None] | None = None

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
        self.error, self.running = "", True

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

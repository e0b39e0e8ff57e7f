"""Threads that share a model take turns in its blocks, as a second pass turns their state back."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class Turns:
    """A lock for one model. Its owner is the thread of the forward pass, whichever one runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner: threading.Thread | None = None
        self._holder: int | None = None  # On a GPU, the backward pass has a thread of its own.
        self._threads: set[threading.Thread] = set()

    @contextmanager
    def taken(self, thread: threading.Thread) -> Iterator[None]:
        if self._owner is thread or self._holder == threading.get_ident():
            yield
            return
        with self._lock:
            try:
                self._owner, self._holder = thread, threading.get_ident()
                self._threads = {each for each in self._threads if each.is_alive()} | {thread}
                yield
            finally:
                self._owner = self._holder = None

    @property
    def are_shared(self) -> bool:
        return len(self._threads) > 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()

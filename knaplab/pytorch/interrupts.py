"""Hold Ctrl-C back while a model is being changed, and raise it where that is safe.

Python drops an exception that falls in a finalizer, and one in a clean-up leaves that half done.
"""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_waiting = threading.Event()


@contextmanager
def deferred() -> Iterator[None]:
    """A second Ctrl-C is raised at once. A program's own handler of the signal is left alone."""
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    _waiting.clear()
    try:
        signal.signal(signal.SIGINT, _hold)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if _waiting.is_set():
            _waiting.clear()
            raise KeyboardInterrupt from None


def poll() -> None:
    """Raise a Ctrl-C that is being held back."""
    if _waiting.is_set() and _is_main_thread():
        raise KeyboardInterrupt


def _hold(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _waiting.set()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

"""A progress bar for work that turns out to be long, in a terminal or a notebook."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

_SECONDS_BEFORE_PROGRESS = 3.0
_planning: ContextVar[Any] = ContextVar("planning", default=None)


def is_in_notebook() -> bool:
    return "ipykernel" in type(sys.stderr).__module__


def progress_bar(layout: str, *, is_wanted: bool = True, **options: Any) -> Any:
    """A tqdm bar that appears after some seconds, and leaves nothing behind."""
    from tqdm import tqdm

    if not (is_wanted and sys.stderr):  # With no `disable` of ours, TQDM_DISABLE applies.
        options["disable"] = True
    file = _NotebookLine() if is_in_notebook() else None
    return tqdm(
        bar_format=layout,
        delay=_SECONDS_BEFORE_PROGRESS,
        mininterval=0.5,
        leave=False,
        file=file,
        **options,
    )


@contextmanager
def planning(seconds: float = math.inf, *, is_wanted: bool = True) -> Iterator[None]:
    """Show what `report` is told meanwhile. After ``seconds``, `report` raises."""
    with progress_bar(
        "knaplab is planning: {desc}, {elapsed}", is_wanted=is_wanted, miniters=0
    ) as bar:
        token = _planning.set((bar, seconds, time.monotonic() + seconds))
        try:
            yield
        finally:
            _planning.reset(token)


def report(activity: str = "") -> None:
    """Say that planning goes on, and with what if that is new."""
    if (current := _planning.get()) is None:
        return
    bar, seconds, deadline = current
    if activity:
        bar.desc = activity
    bar.update(0)
    if time.monotonic() > deadline:
        raise TimeoutError(f"The answer took more than {seconds} s: try a smaller model or length.")


class _NotebookLine:
    """One line of a cell's output, which each write replaces.

    A notebook cannot take back standard error, so a bar there would leave an empty coloured strip.
    """

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        shown = {"text/plain": text.strip()} if text.strip() else {}
        if self._handle:
            self._handle.update(shown, raw=True)
        elif shown:
            self._handle = sys.modules["IPython.display"].display(shown, raw=True, display_id=True)

    def flush(self) -> None:
        """Each write is sent at once."""

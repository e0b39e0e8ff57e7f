"""What a worker printed, and where a function was when it raised, hung or died."""

import os
import re
import tempfile
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from knaplab.experiments.messages import Frame
from knaplab.solvers import functions

END_OF_JOB = b"\x1eknaplab: end of job\n"

_FIRST_LINES, _LAST_LINES, _LINE_BYTES, _MOST_FRAMES = 30, 10, 500, 20
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Transcript:
    """Reads a worker's output as it comes. However much that is, only both ends are kept."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._job_ended, self._is_closed = threading.Event(), False
        self.clear()
        threading.Thread(target=self._read, args=(stream,), daemon=True).start()

    def clear(self) -> None:
        self._first, self._last = list[bytes](), deque[bytes](maxlen=_LAST_LINES)
        self._lines = 0
        self._job_ended.clear()

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for line in iter(partial(stream.readline, _LINE_BYTES), b""):
                if line == END_OF_JOB:
                    self._job_ended.set()
                else:
                    self._lines += 1
                    (self._first if self._lines <= _FIRST_LINES else self._last).append(line)
        self._is_closed = True
        self._job_ended.set()

    def text(self) -> str:
        """The output since `clear`. Call it once the job or the worker has ended."""
        if not self._is_closed:
            self._job_ended.wait(2)  # A process that the function started may hold the pipe open.
        missing = self._lines - _FIRST_LINES - _LAST_LINES
        gap = [f"[{missing:,} lines left out]\n".encode()] if missing > 0 else []
        return b"".join([*self._first, *gap, *self._last]).decode(errors="replace").rstrip()


class StackFile:
    """Where the worker's `faulthandler` writes, which it can do even from inside compiled code."""

    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="knaplab-stack-")
        os.close(descriptor)
        self.remove = weakref.finalize(self, Path(self.path).unlink, missing_ok=True)

    def frames(self) -> tuple[Frame, ...]:
        """The main thread's stack, outermost first, or nothing until it is all there."""
        main = Path(self.path).read_text(errors="replace").rpartition("most recent call first")[2]
        if "_run_module_as_main" not in main and "\n  ...\n" not in main:
            return ()
        found = _DUMPED_FRAME.findall(main)
        return tuple((file, int(line), name) for file, line, name in reversed(found))


def users_traceback(stack: Sequence[Frame], *, was_stopped: bool) -> str:
    """The frames below our call, with their source, which for a notebook only this side has."""
    ours = [n for n, (file, *_) in enumerate(stack) if file == functions.__file__]
    is_whole = any(Path(file).parent == Path(__file__).parent for file, *_ in stack)
    theirs = stack[ours[0] + 1 :] if ours else () if is_whole else stack
    # Folders are left out: a run is sent to other people.
    frames = [
        (Path(file).name, line, name, traceback.FrameSummary(file, line, name).line or "")
        for file, line, name in theirs[-_MOST_FRAMES:]
    ]
    lines = "".join(traceback.format_list(frames)).rstrip()
    return (
        f"\nTraceback{' of where it was stopped' * was_stopped} (most recent call last):\n{lines}"
        if lines
        else ""
    )

"""One worker process, watched from outside: its memory, its clock, its output and its stack."""

import math
import os
import re
import tempfile
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any

from knaplab.experiments import worker
from knaplab.experiments.run import Outcome, Sample
from knaplab.experiments.warming import LoadRecipe
from knaplab.experiments.worker import END_OF_JOB, Finished, Job, Loaded, StackFrame, Started, Tick
from knaplab.solvers import functions
from knaplab.solvers.support import child
from knaplab.solvers.support.child import START_SECONDS, Child, ChildLimits
from knaplab.solvers.support.control import POLICY

OnSample = Callable[[Sample], object]

_MAX_SAMPLES = 1000
_GRACE_SECONDS = 0.5  # For a solver that stops itself to hand over its plan.
_SLACK_BYTES = 4 * 2**20  # The hard cap does not count pages that were reserved before.
_WARM_UP_SLACK_BYTES = 64 * 2**20
_SILENT_SECONDS = 10  # Loading a large library holds the GIL for a while, and so stops the ticks.
_FIRST_LINES, _LAST_LINES, _LINE_BYTES, _MOST_FRAMES = 30, 10, 500, 20
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
# Only what is not ASCII is escaped, so a Windows folder such as \x64 is no escape.
_DUMPED_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u[0-9a-f]{4}|U00(?:0[1-9a-f]|10)[0-9a-f]{4})")


class Worker:
    """A worker process. ``on_poll`` is called many times a second while a job is awaited."""

    def __init__(
        self, cancel: threading.Event, on_poll: Callable[[], object], process: Child | None = None
    ) -> None:
        self.cancel, self.on_poll = cancel, on_poll
        self._child = process or Child(worker.handle, keep_output=True, forks=True)
        self._stack = StackFile()
        self.transcript = Transcript(self._child.output)
        self.is_running, self.is_forked = self._child.is_running, process is not None

    def fork(self) -> "Worker | None":
        """A copy of this worker, if the system can make one that shares no process with it."""
        if child.CAN_FORK and self.is_running() and not self._child.family_bytes():
            with suppress(child.ChildFailed, OSError):
                return Worker(self.cancel, self.on_poll, child.ForkedChild(self._child))
        return None

    def close(self) -> None:
        self._child.close()
        with suppress(OSError):
            self._stack.remove()

    def _ask(self, job: Job, limits: ChildLimits, watch: child.Watcher) -> Any:
        def poll(message: object, size: int) -> None:
            self.on_poll()
            if isinstance(message, worker.Compiling):
                POLICY.on_compile()
            watch(message, size)

        self.transcript.clear()
        if not self.cancel.is_set():
            self._child.send(job._replace(stack_file=self._stack.path))
        return self._child.wait(limits, poll)

    def _prepare(self, job: Job, limits: ChildLimits, watch: child.Watcher) -> Any:
        """The answer to a job that is not measured. If there is none, the worker is ended."""
        try:
            answer = self._ask(job, limits, watch)
        except child.ChildFailed:
            self._child.close()
            return None
        self.transcript.text()  # Waits for its output to end, which keeps that out of the next job.
        return answer

    def load(self, job: Job) -> Loaded:
        """Load a function and what its recipe lists, without calling it."""
        limits = ChildLimits(time.monotonic() + START_SECONDS, cancel=self.cancel)
        return self._prepare(job._replace(step="load"), limits, lambda *_: None) or Loaded()

    def warm_up(self, job: Job, cap: int) -> LoadRecipe | None:
        """Call a function on three items. If it does not get through, the worker is ended.

        Importing and compiling take what they need. Its own code gets a few seconds, and its cap.
        """
        limits = ChildLimits(time.monotonic() + START_SECONDS, cancel=self.cancel)
        seconds_left = min(max(job.control.time_limit or math.inf, 1), 5)
        bytes_left, last_size = cap + _WARM_UP_SLACK_BYTES, 0

        def charge(message: object, size: int) -> None:
            nonlocal seconds_left, bytes_left, last_size
            if isinstance(message, Tick):
                if last_size and not message.is_loading:
                    seconds_left -= worker.TICK_SECONDS
                    bytes_left -= size - last_size
                last_size = size
                limits.deadline = time.monotonic() + _SILENT_SECONDS if seconds_left > 0 else 0
                limits.cap = math.inf if message.is_loading else size + bytes_left

        recipe: LoadRecipe | None = self._prepare(job._replace(step="warm up"), limits, charge)
        return recipe

    def run(self, job: Job, cap: int, history: "History") -> Finished:
        """Sample the worker's memory until it finishes. If it passes a limit, it is ended."""
        limits = ChildLimits(time.monotonic() + START_SECONDS, cancel=self.cancel)
        limit = math.inf if job.control.time_limit is None else job.control.time_limit
        start: Started | None = None
        latest = Sample(0.0, 0, None)
        highs = {-math.inf: 0}  # Each size that was the highest so far, by the clock.
        peak = 0
        idle = self._child.family_bytes()  # Of processes that were started as it loaded.

        def sample(message: object, size: int) -> None:
            nonlocal start, latest, peak
            if isinstance(message, Started):
                start = message
                limits.deadline = start.clock + limit + _GRACE_SECONDS
                limits.cap = start.baseline + idle + cap + _SLACK_BYTES
                history.add(latest)
            elif start:
                progress = message if isinstance(message, float) else latest.progress
                used = max(0, size - start.baseline - idle)
                latest = Sample(time.monotonic() - start.clock, used, progress)
                if used > peak:
                    highs[start.clock + latest.seconds] = peak = used
                history.add(latest)
                # A function does not stop itself, so it is ended once its stack is written.
                if latest.seconds > limit and self._stack.is_overdue() and self._stack.frames():
                    limits.deadline = 0

        try:
            finished: Finished = self._ask(job, limits, sample)
            peak = max(size for clock, size in highs.items() if clock <= finished.clock)
            return finished._replace(peak_bytes=max(peak, finished.peak_bytes))
        except child.Stopped:
            outcome, message = Outcome.CANCELLED, "was stopped"
        except child.OverCap:
            outcome, message = Outcome.OUT_OF_MEMORY, ""
        except child.Overdue:
            stuck = f"did not start: its worker was still loading after {START_SECONDS} s"
            outcome, message = Outcome.TIMED_OUT, "" if start else stuck
        except child.ChildEnded:
            outcome, message = Outcome.TIMED_OUT, ""
            if not self._stack.is_overdue():  # Writing a running stack can itself crash it.
                outcome, message = Outcome.CRASHED, _crash_message(self._child.exit_status())
        except child.ChildFailed as failure:
            outcome, message = Outcome.CRASHED, f"raised {failure}"
        if start:
            peak = max(peak, child.peak_bytes(self._child.pid) - start.baseline)
        self._child.close()
        stack = self._stack.frames() if job.function and start else ()
        return Finished(outcome, latest.seconds, peak, message=message, stack=stack)


def _crash_message(status: int) -> str:
    if status == child.PIPE_LOST:
        return "crashed: it closed the file descriptor on which its worker process answers"
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"crashed: its worker process {how}"


class History:
    """A bounded list of samples. When it is full, every other one goes and the rate halves."""

    def __init__(self, on_sample: OnSample | None) -> None:
        self.samples: list[Sample] = []
        self._on_sample = on_sample
        self._spacing = 0.0

    def add(self, sample: Sample) -> None:
        if self.samples and sample.seconds < self.samples[-1].seconds + self._spacing:
            return
        if len(self.samples) == _MAX_SAMPLES:
            del self.samples[1::2]
            self._spacing = 2 * sample.seconds / _MAX_SAMPLES
        self.samples.append(sample)
        if self._on_sample:
            self._on_sample(sample)

    def close(self, seconds: float, peak: int, complete: bool) -> tuple[Sample, ...]:
        """Add the worker's own final figures, which also cover a run too short to be sampled."""
        if not self.samples:
            return ()
        last = Sample(seconds, peak, 1.0 if complete else self.samples[-1].progress)
        if self._on_sample:
            self._on_sample(last)
        return (*(sample for sample in self.samples if sample.seconds < seconds), last)


class Transcript:
    """Reads a worker's output as it comes, and keeps its first and last lines."""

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
    """The file for the worker's `faulthandler`, which works even inside compiled code."""

    def __init__(self) -> None:
        descriptor, self.path = tempfile.mkstemp(prefix="knaplab-stack-")
        os.close(descriptor)
        self.remove = weakref.finalize(self, Path(self.path).unlink, missing_ok=True)

    def is_overdue(self) -> bool:
        """Whether the time limit passed before any fatal signal came."""
        return Path(self.path).read_bytes().startswith(b"Timeout")

    def frames(self) -> tuple[StackFrame, ...]:
        """The main thread's stack, outermost first, or nothing until it is all there."""
        # The main thread comes last. From Python 3.14, a crash adds a C stack after it.
        threads = Path(self.path).read_text(errors="replace").partition("'s C stack trace")[0]
        main = threads.rpartition("most recent call first")[2]
        if f" in {child.serve.__name__}\n" not in main and "\n  ...\n" not in main:
            return ()
        found = _DUMPED_FRAME.findall(_DUMPED_ESCAPE.sub(lambda m: chr(int(m[1][1:], 16)), main))
        return tuple((file, int(line), name) for file, line, name in reversed(found))


def users_traceback(stack: Sequence[StackFrame], *, was_stopped: bool) -> str:
    """Format the user's frames. This is done here, as a worker lacks a notebook's source."""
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

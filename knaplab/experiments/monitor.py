"""One worker process, watched from outside: its memory, its clock and its output."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event

from knaplab.experiments.messages import TICK_SECONDS, Compiling, Finished, Job, Started, Tick
from knaplab.experiments.run import Outcome, Sample
from knaplab.experiments.transcript import StackFile, Transcript
from knaplab.solvers.support.child import START_SECONDS, Child, ChildEnded, peak_bytes
from knaplab.solvers.support.control import POLICY

OnSample = Callable[[Sample], object]

_POLL_SECONDS = 0.005
_MAX_SAMPLES = 1000
_GRACE_SECONDS = 0.5  # For a solver that stops itself to hand over its plan.
_SLACK_BYTES = 4 * 2**20  # Code pages are resident too, and the hard cap does not count them.
_WARM_UP_SLACK_BYTES = 64 * 2**20
_SILENT_SECONDS = 10  # Loading a large library holds the GIL for a while, and so stops the ticks.


class Worker:
    """``on_poll`` is called many times a second for as long as anything is awaited."""

    def __init__(self, cancel: Event, on_poll: Callable[[], object]) -> None:
        self._cancel, self._on_poll = cancel, on_poll
        self._child = Child("knaplab.experiments.worker", keep_output=True)
        self._stack = StackFile()
        self.transcript = Transcript(self._child.output)
        self.is_running = self._child.is_running

    def close(self) -> None:
        self._child.close()
        with suppress(OSError):
            self._stack.remove()

    def _send(self, job: Job) -> None:
        self.transcript.clear()
        self._child.send(job._replace(stack_file=self._stack.path))

    def _receive(self) -> object:
        self._on_poll()
        reply = self._child.receive(_POLL_SECONDS)
        if isinstance(reply, Compiling):
            POLICY.on_compile()
        return reply

    def warm_up(self, job: Job, cap: int) -> bool:
        """Say whether a function got through three items. If it did not, the worker is ended.

        Importing and compiling take what they need. Its own code gets a few seconds, and its cap.
        """
        self._send(job)
        seconds_left = min(max(job.control.time_limit or math.inf, 1), 5)
        bytes_left, size, is_loading = cap + _WARM_UP_SLACK_BYTES, 0, True
        deadline = time.monotonic() + START_SECONDS
        while min(seconds_left, deadline - time.monotonic()) > 0:
            reply = self._receive()
            if isinstance(reply, Finished):
                self.transcript.text()
                return True
            grown = self._child.resident_bytes() - size
            if isinstance(reply, Tick):
                deadline, is_loading = time.monotonic() + _SILENT_SECONDS, reply.is_loading
                if size and not is_loading:
                    seconds_left, bytes_left = seconds_left - TICK_SECONDS, bytes_left - grown
                size, grown = size + grown, 0
            is_too_large = grown > bytes_left and not is_loading
            if is_too_large or isinstance(reply, Exception) or self._cancel.is_set():
                break
        self._child.close()
        return False

    def run(self, job: Job, cap: int, history: "History") -> Finished:
        """Sample until the worker reports, or until it has to be ended."""
        child = self._child
        if not self._cancel.is_set():
            self._send(job)
        start: Started | None = None
        progress: float | None = None
        seconds, peak, outcome, message = 0.0, 0, None, ""
        limit = math.inf if job.control.time_limit is None else job.control.time_limit
        start_by = time.monotonic() + START_SECONDS
        while outcome is None:
            reply = self._receive()
            if isinstance(reply, Finished):
                return reply
            if isinstance(reply, Started):
                start = reply
                history.add(Sample(0.0, 0, None))
                continue
            if isinstance(reply, float):
                progress = reply
            used = 0
            if start:
                seconds = time.monotonic() - start.clock
                used = child.resident_bytes() - start.baseline
                peak = max(peak, used)
            # A function does not stop itself, so it is ended once it is known where it was.
            is_late = seconds > limit and bool(job.parcel and self._stack.frames())
            if self._cancel.is_set():  # First, as on Windows Ctrl-C can end a starting worker.
                outcome, message = Outcome.CANCELLED, "was stopped"
            elif isinstance(reply, MemoryError) or used > cap + _SLACK_BYTES:
                outcome = Outcome.OUT_OF_MEMORY
            elif isinstance(reply, ChildEnded) and seconds <= limit:
                outcome, message = Outcome.CRASHED, _obituary(child.exit_status())
            elif isinstance(reply, RuntimeError):
                outcome, message = Outcome.CRASHED, f"raised {reply}"
            elif is_late or seconds > limit + _GRACE_SECONDS:
                outcome = Outcome.TIMED_OUT
            elif start:
                history.add(Sample(seconds, max(0, used), progress))
            elif time.monotonic() > start_by:
                outcome = Outcome.TIMED_OUT
                message = f"did not start: its worker was still loading after {START_SECONDS} s"
        if start:
            peak = max(peak, peak_bytes(child.pid) - start.baseline)
        child.close()
        stack = self._stack.frames() if job.parcel and start else ()
        return Finished(outcome, seconds, peak, message=message, stack=stack)


def _obituary(status: int) -> str:
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"crashed: its worker process {how}"


class History:
    """A bounded record of samples: when it is full, every other one goes and the pace halves."""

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
        """End on the worker's own figures, which also cover a run too short to be sampled."""
        if not self.samples:
            return ()
        last = Sample(seconds, peak, 1.0 if complete else self.samples[-1].progress)
        if self._on_sample:
            self._on_sample(last)
        return (*(sample for sample in self.samples if sample.seconds < seconds), last)

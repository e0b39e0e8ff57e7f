"""The measuring side: start a worker, watch its memory and its clock, and name the outcome."""

import math
import time
from collections.abc import Callable
from threading import Event

from knaplab.errors import INSTALL_TORCH
from knaplab.problem import Problem, Solution
from knaplab.profiling import precompile, resident, stock
from knaplab.profiling.messages import Finished, Job, Started
from knaplab.run import Outcome, Run, Sample
from knaplab.solvers import check_request
from knaplab.solvers.support import integers, needs
from knaplab.solvers.support.child import START_SECONDS, Child, ChildEnded
from knaplab.solvers.support.control import Control, available_memory, checked_control
from knaplab.solvers.table import TABLE
from knaplab.units import format_seconds, format_size

OnSample = Callable[[Sample], object]

_POLL_SECONDS = 0.005
_MAX_SAMPLES = 1000
_GRACE_SECONDS = 0.5  # For a solver that stops itself to hand over its plan.
_SLACK_BYTES = 4 * 2**20  # Code pages are resident too, and the hard cap does not count them.


def measure(
    problem: Problem,
    solver: str = "core",
    *,
    ram_cap: float | str | None = None,
    time_limit: float | None = None,
    cells: int | None = None,
    threads: int = 1,
    on_sample: OnSample | None = None,
    cancel: Event | None = None,
) -> Run:
    """Run one solver in a worker process, and measure its time and its real memory.

    The options are those of `solve`, but nothing is refused in advance: a solver that needs too
    much really runs into the cap. With no cap, the machine's free memory is the cap.

    Parameters
    ----------
    solver
        One of ours, or PyTorch's "torch-dp", "torch-hirschberg", "torch-ilp" or "torch-greedy".
    on_sample
        Called with each sample as it is taken.
    cancel
        Set it, from any thread, to end the run.
    """
    control = checked_control(time_limit, ram_cap, cells, threads)
    with Supervisor(cancel) as supervisor:
        return supervisor.measure(problem, solver, control, on_sample)


class Supervisor:
    """Owns one worker at a time, and keeps it between runs where that cannot skew them."""

    def __init__(self, cancel: Event | None = None, *, hard_cap: bool = resident.ON_LINUX) -> None:
        self.cancel = cancel or Event()
        self._hard_cap = hard_cap
        self._worker: Child | None = None

    def __enter__(self) -> "Supervisor":
        return self

    def __exit__(self, *_: object) -> None:
        self._dismiss()

    def _dismiss(self) -> None:
        if self._worker:
            self._worker.close()
            self._worker = None

    def measure(
        self, problem: Problem, solver: str, control: Control, on_sample: OnSample | None = None
    ) -> Run:
        check_request(problem, solver, TABLE)
        info = TABLE[solver]
        if info.torch_function and not stock.has_torch():
            raise ImportError(f"{solver} needs PyTorch: {INSTALL_TORCH}")
        # Totals that are too large are the caller's fault, not a crash of the worker.
        integers.to_int64(problem, integers.budget_digits(problem), sizes_up=False)
        if not (self._worker and self._worker.is_running()):
            self._worker = Child("knaplab.profiling.worker")
        cap = int(min(available_memory(), math.inf if control.ram_cap is None else control.ram_cap))
        numbers = Problem(problem.memory, problem.runtime, problem.budget)
        job = Job(numbers, solver, control, cap if self._hard_cap else None)
        history = _History(on_sample)
        self._worker.send(job)
        try:
            end, message = self._watch(self._worker, job, cap, history)
        finally:
            precompile.set_paused(False)
        # Only on Linux can a worker give back its memory and reset its peak, and even there not
        # after a failed allocation: what the heap then keeps would hide a later run's memory.
        if not self._hard_cap or end.outcome is Outcome.OUT_OF_MEMORY:
            self._dismiss()

        peak = max([0, end.peak_bytes, *(sample.bytes for sample in history.samples)])
        samples = history.close(end.seconds, peak, end.outcome is Outcome.DONE)
        memory = runtime = solution = None
        if end.plan is not None:
            memory, runtime = integers.totals(problem, end.plan)
            if end.proof:
                solution = Solution(problem, solver, end.plan, memory, runtime, *end.proof)
            elif integers.fits(problem, end.plan):
                solution = integers.unproved(problem, solver, end.plan)
        outcome = end.outcome
        if outcome is Outcome.DONE and peak > cap:
            # The hard cap counts new memory only, and not pages that were reserved before.
            outcome = Outcome.OUT_OF_MEMORY
        if outcome is Outcome.OUT_OF_MEMORY:
            message = _shortage(problem, solver, control, cap)
        elif outcome is Outcome.TIMED_OUT and not message:
            message = f"needs more than its time limit of {format_seconds(control.time_limit or 0)}"
        return Run(
            problem,
            solver,
            outcome,
            seconds=end.seconds,
            peak_bytes=peak,
            samples=samples,
            solution=solution,
            memory=memory,
            runtime_saved=runtime,
            message=message,
            ram_cap=control.ram_cap,
            time_limit=control.time_limit,
            cells=control.cells,
            threads=control.threads if info.uses_threads else 1,
        )

    def _watch(
        self, worker: Child, job: Job, cap: int, history: "_History"
    ) -> tuple[Finished, str]:
        """Sample until the worker reports, or until it has to be ended."""
        start: Started | None = None
        progress: float | None = None
        seconds, peak, outcome, message = 0.0, 0, None, ""
        patience = math.inf if job.control.time_limit is None else job.control.time_limit
        if not TABLE[job.solver].torch_function:
            patience += _GRACE_SECONDS
        start_by = time.monotonic() + START_SECONDS
        while outcome is None:
            reply = worker.receive(_POLL_SECONDS)
            if isinstance(reply, Finished):
                return reply, ""
            if isinstance(reply, Started):
                start = reply
                history.add(Sample(0.0, 0, None))
                continue
            if isinstance(reply, float):
                progress = reply
            used = 0
            if start:
                seconds = time.monotonic() - start.clock
                used = worker.resident_bytes() - start.baseline
                peak = max(peak, used)
            if isinstance(reply, MemoryError) or used > cap + _SLACK_BYTES:
                outcome = Outcome.OUT_OF_MEMORY
            elif isinstance(reply, ChildEnded):
                outcome, message = Outcome.CRASHED, _obituary(worker.exit_status())
            elif isinstance(reply, Exception):
                outcome, message = Outcome.CRASHED, str(reply)
            elif self.cancel.is_set():
                outcome, message = Outcome.CANCELLED, "was stopped"
            elif seconds > patience:
                outcome = Outcome.TIMED_OUT
            elif start:
                history.add(Sample(seconds, max(0, used), progress))
            elif time.monotonic() > start_by:
                outcome = Outcome.TIMED_OUT
                message = f"did not start: its worker was still loading after {START_SECONDS} s"
        if start:
            peak = max(peak, resident.peak_bytes(worker.pid) - start.baseline)
        self._dismiss()
        return Finished(outcome, seconds, peak), message


def _shortage(problem: Problem, solver: str, control: Control, cap: int) -> str:
    """Say what a grid solver needed. Its peak says little when an allocation is refused."""
    limit = "its share of this machine's free memory"
    if cap == control.ram_cap:
        limit = f"its RAM cap of {format_size(cap)}"
    needed = TABLE[solver].bytes_for(needs.shape(problem, control.cells))
    if TABLE[solver].uses_grid and needed > cap:
        return f"needs {format_size(needed)}, which is more than {limit}"
    return f"needs more than {limit}"


def _obituary(status: int) -> str:
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"its worker process {how}"


class _History:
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

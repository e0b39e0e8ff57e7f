"""The worker's side of a measurement: warm up, take the baseline, cap itself, solve."""

import dataclasses
import threading
import time

from knaplab.problem import Problem
from knaplab.profiling import precompile, resident, stock
from knaplab.profiling.messages import Finished, Job, Started
from knaplab.run import Outcome
from knaplab.solvers.support.child import Send, serve
from knaplab.solvers.table import TABLE

_WARM_UP = Problem([4, 2, 3], [10, 7, 8], 5)
_REPORT_SECONDS = 0.02
# How allocation failures surface from torch, C++ and the threading module.
_NO_MEMORY = ("allocate memory", "bad_alloc", "can't start new thread")


def handle(job: Job, send: Send) -> Finished:
    problem, solver, control = job.problem, job.solver, job.control
    reported = 0.0

    def report(done: float | None) -> None:
        nonlocal reported
        if done is not None and time.monotonic() > reported + _REPORT_SECONDS:
            reported = time.monotonic()
            send(done)

    control = dataclasses.replace(control, progress=report, supervised=True)
    if TABLE[solver].torch_function:
        stock.prepare(_WARM_UP, solver, None)()
        call = stock.prepare(problem, solver, control.cells)
    else:
        from knaplab.solvers.support import dispatch

        dispatch.ready(solver, True)

    precompile.set_paused(True)  # The supervisor resumes it, however this run ends.
    baseline = resident.take_baseline()
    send(Started(time.monotonic(), baseline))
    plan = proof = None
    try:
        with resident.hard_cap(job.hard_cap):
            began = time.perf_counter()
            if TABLE[solver].torch_function:
                plan = call()
            else:
                solution = dispatch.run(problem, solver, control)
                plan, proof = solution.is_saved, (solution.status, solution.bound, solution.reason)
            seconds = time.perf_counter() - began
    except (MemoryError, RuntimeError) as error:
        seconds = time.perf_counter() - began
        if isinstance(error, RuntimeError) and not any(text in str(error) for text in _NO_MEMORY):
            raise
        control.short_of_memory = True
    peak = resident.peak_bytes() - baseline

    outcome = Outcome.DONE
    if control.short_of_memory:
        outcome = Outcome.OUT_OF_MEMORY
    elif control.expired:
        outcome = Outcome.TIMED_OUT
        if TABLE[solver].uses_grid:  # What it returns then is the greedy plan, not its own.
            plan = proof = None
    return Finished(outcome, seconds, peak, plan, proof)


if __name__ == "__main__":
    threading.stack_size(2**19)  # The hard cap counts a thread's whole stack, used or not.
    serve(handle)

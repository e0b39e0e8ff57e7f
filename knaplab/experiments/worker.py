"""The worker process of a measurement: warm up, take the memory baseline, cap itself, and solve.

The classes here are its messages. Progress is sent as a bare float.
"""

import dataclasses
import faulthandler
import gc
import math
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from knaplab.errors import InvalidPlan
from knaplab.experiments import warming
from knaplab.experiments.run import Outcome
from knaplab.experiments.warming import LoadRecipe
from knaplab.problem import Problem, Status
from knaplab.solvers.answers import is_bits
from knaplab.solvers.function_source import PickledFunction, is_library
from knaplab.solvers.functions import FunctionCall, miniature
from knaplab.solvers.registry import TABLE
from knaplab.solvers.support import child
from knaplab.solvers.support.child import Send
from knaplab.solvers.support.control import POLICY, Control
from knaplab.units import Mask

StackFrame = tuple[str, int, str]  # A file, a line and a function.

TICK_SECONDS = 0.02
END_OF_JOB = b"\x1eknaplab: end of job\n"
# How allocation failures surface from torch, C++ and the threading module.
_NO_MEMORY = ("allocate memory", "bad_alloc", "can't start new thread")
_LOADERS = ("<frozen importlib", str(Path("numba", "core")))
_FILELESS = {"__main__", "__mp_main__", "torch.ops", "torch.classes"}  # Modules, none the user's.
_OWN_THREADS = 2  # The main one, and the one that waits for jobs.

# Both are keyed by the function's pickle.
_uncalled: dict[bytes, Callable[..., Any]] = {}
_kept: dict[bytes, Callable[..., Any]] = {}


class Job(NamedTuple):
    """One solve. A solver that is not built in comes as ``function``."""

    problem: Problem
    solver: str
    control: Control
    hard_cap: int | None
    function: PickledFunction | None = None
    stack_file: str = ""  # Where its stack is written if it hangs or dies.
    step: Literal["load", "warm up", "run"] = "run"
    recipe: LoadRecipe | None = None  # From its warm-up.
    touches_pages: bool = False  # For a fork whose time matters.
    keeps_state: bool = False  # Reuse the function object from the last such job.


class Loaded(NamedTuple):
    """The state of a worker that has loaded a function."""

    survives_fork: bool = False
    has_only_libraries: bool = False


class Tick(NamedTuple):
    """The heartbeat of a warm-up. ``is_loading`` means that it is importing or compiling."""

    is_loading: bool


class Compiling(NamedTuple):
    """A kernel was not in numba's cache, and is being compiled."""


class Started(NamedTuple):
    clock: float
    baseline: int


class Finished(NamedTuple):
    """How a job ended. ``proof`` is a built-in solver's status, bound and reason."""

    outcome: Outcome
    seconds: float
    peak_bytes: int
    plan: Mask | None = None
    proof: tuple[Status, int | float, str] | None = None
    message: str = ""
    stack: tuple[StackFrame, ...] = ()
    has_compiled: bool = False
    clock: float = math.inf  # When a function returned. Reading its plan then takes memory too.
    value: int | float | None = None  # The runtime that a function claims to save.


def handle(job: Job, send: Send) -> Finished | Loaded | LoadRecipe:
    threading.stack_size(2**19)  # The hard cap counts a thread's whole stack, used or not.
    child.end_with_parent()
    # A function may call our solvers, and its warm-up on three items must compile them.
    POLICY.plain_seconds, POLICY.on_compile = 0, lambda: send(Compiling())
    if job.function is None:
        return _run_ours(job, send)
    os.dup2(2, 1)  # The supervisor reads what a function prints.
    try:
        if job.step == "load":
            return _load(job.function, job.recipe)
        return (_run_function if job.step == "run" else _warm_up)(job, job.function, send)
    finally:
        with suppress(OSError):  # The function may have closed it.
            os.write(2, b"\n" + END_OF_JOB)


def _start(send: Send) -> int:
    """Take the baseline, and let the supervisor start its clock."""
    child.pause_background(True)  # The supervisor resumes it, however this run ends.
    baseline = child.take_baseline()
    send(Started(time.monotonic(), baseline))
    return baseline


@cache
def _load_once(solver: str) -> None:
    from knaplab.solvers import dispatch

    dispatch.ready(solver, True)
    gc.collect()
    gc.freeze()


def _run_ours(job: Job, send: Send) -> Finished:
    from knaplab.solvers import dispatch

    reported = 0.0

    def report(done: float | None) -> None:
        nonlocal reported
        if done is not None and time.monotonic() > reported + TICK_SECONDS:
            reported = time.monotonic()
            send(done)

    control = dataclasses.replace(job.control, progress=report, supervised=True)
    _load_once(job.solver)
    baseline = _start(send)
    plan = proof = None
    try:
        with child.hard_cap(job.hard_cap):
            began = time.perf_counter()
            solution = dispatch.run(job.problem, job.solver, control)
            plan, proof = solution.is_saved, (solution.status, solution.bound, solution.reason)
            seconds = time.perf_counter() - began
    except (MemoryError, RuntimeError) as error:
        seconds = time.perf_counter() - began
        if not _is_shortage(error):
            raise
        control.short_of_memory = True
    peak = child.peak_bytes() - baseline

    outcome = Outcome.DONE
    if control.short_of_memory:
        outcome = Outcome.OUT_OF_MEMORY
    elif control.expired:
        outcome = Outcome.TIMED_OUT
        if TABLE[job.solver].uses_grid:  # What it returns then is the greedy plan, not its own.
            plan = proof = None
    return Finished(outcome, seconds, peak, plan, proof)


def _load(sent: PickledFunction, recipe: LoadRecipe | None) -> Loaded:
    with suppress(Exception):  # The run reports it.
        if sent.pickled not in _uncalled:
            warming.forget_numba_pickles()
            _uncalled[sent.pickled] = sent.load()
        if recipe:
            recipe.follow()
    gc.freeze()  # Or each garbage collection would walk all of torch and numba.
    child.end_with_parent(False)  # Linux watches the parent's thread, which this may outlive.
    modules = set(sys.modules) - _FILELESS
    return Loaded(warming.survives_fork(_OWN_THREADS), all(map(is_library, modules)))


def _fresh(sent: PickledFunction) -> Callable[..., Any]:
    """The function in the state in which it was sent."""
    sys.path[:] = sent.search_path
    return _uncalled.pop(sent.pickled) if sent.pickled in _uncalled else sent.load()


def _run_function(job: Job, sent: PickledFunction, send: Send) -> Finished:
    try:
        function = _fresh(sent)
        if job.keeps_state:
            function = _kept.setdefault(sent.pickled, function)
    except Exception as error:
        message = f"could not be loaded in the worker process ({_headline(error)})"
        return Finished(Outcome.CRASHED, 0.0, 0, message=message)
    call, limit = FunctionCall(function, sent.form, job.problem, job.control.cells), None
    if job.control.time_limit is not None:
        limit = min(max(job.control.time_limit, 1e-6), 1e6)
    if job.touches_pages:
        warming.touch_pages()
    with _stack_dumped(job.stack_file, limit) as start_alarm, _compilations() as compilations:
        baseline = _start(send)
        start_alarm()
        try:
            with child.hard_cap(job.hard_cap), _copies_ended():
                began = time.perf_counter()
                returned = call()
                seconds = time.perf_counter() - began
        except BaseException as error:  # Even sys.exit() is only a failure of the function.
            seconds = time.perf_counter() - began
            return _raised(error, seconds, child.peak_bytes() - baseline)
    clock, peak = time.monotonic(), child.peak_bytes() - baseline
    try:
        plan, value = call.answer_in(returned, bool(job.recipe and job.recipe.writes_bits))
    except InvalidPlan as fault:
        return Finished(Outcome.CRASHED, seconds, peak, message=str(fault))
    outcome = Outcome.TIMED_OUT if limit and seconds > limit else Outcome.DONE
    return Finished(
        outcome, seconds, peak, plan, has_compiled=bool(compilations), clock=clock, value=value
    )


@contextmanager
def _copies_ended() -> Iterator[None]:
    """End a process that the function forked when it leaves the function, as a script's would."""
    original, status = os.getpid(), 0
    try:
        yield
    except BaseException as error:
        code = error.code if isinstance(error, SystemExit) else 1
        status = code if isinstance(code, int) else int(code is not None)
        raise
    finally:
        if os.getpid() != original:
            os._exit(status)


@contextmanager
def _compilations() -> Iterator[list[object]]:
    """A list that gains an entry whenever numba compiles."""
    if "numba" not in sys.modules:
        yield []
        return
    from numba.core import event

    with event.install_recorder("numba:compile") as recorder:
        yield recorder.buffer


def _warm_up(job: Job, sent: PickledFunction, send: Send) -> LoadRecipe:
    """Call a function on three items, to learn what it imports and compiles."""
    over, main, writes_bits = threading.Event(), threading.get_ident(), False

    def tick() -> None:
        while not over.wait(TICK_SECONDS):
            frames = traceback.walk_stack(sys._current_frames()[main])
            files = [frame.f_code.co_filename for frame, _ in frames]
            send(Tick(any(loader in file for file in files for loader in _LOADERS)))

    ticker = threading.Thread(target=tick, daemon=True)
    with suppress(BaseException):  # Only the real problem's faults are reported.
        call = FunctionCall(_fresh(sent), sent.form, miniature(job.problem), None)
        send(Tick(is_loading=False))
        ticker.start()
        try:
            with child.hard_cap(job.hard_cap), _copies_ended():
                writes_bits = is_bits(call(), 3)
        finally:
            over.set()
            ticker.join()
    recipe = LoadRecipe.of_this_process(writes_bits)
    gc.freeze()
    return recipe


@contextmanager
def _stack_dumped(path: str, limit: float | None) -> Iterator[Callable[[], None]]:
    """Write the stack on a fatal signal, and ``limit`` seconds after the yielded alarm starts."""
    file = os.open(path, os.O_WRONLY | os.O_TRUNC)
    faulthandler.enable(file)
    try:
        yield lambda: faulthandler.dump_traceback_later(limit, file=file) if limit else None
    finally:
        faulthandler.cancel_dump_traceback_later()
        faulthandler.disable()
        with suppress(OSError):  # The function may have closed it.
            os.close(file)


def _raised(error: BaseException, seconds: float, peak: int) -> Finished:
    frames = traceback.walk_tb(error.__traceback__)
    stack = tuple((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in frames)
    outcome = Outcome.OUT_OF_MEMORY if _is_shortage(error) else Outcome.CRASHED
    return Finished(outcome, seconds, peak, message=f"raised {_headline(error)}", stack=stack)


def _headline(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".removesuffix(": ")[:2000]


def _is_shortage(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | OSError) and any(text in str(error) for text in _NO_MEMORY)
    )

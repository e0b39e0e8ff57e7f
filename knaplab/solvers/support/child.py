"""Child processes: start one, wait for its answers under limits, and measure or cap its memory.

A child answers pickled jobs with a handler function, and ends when its parent does.
"""

import ctypes
import gc
import math
import os
import pickle
import platform
import queue
import signal
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import psutil

Send = Callable[[object], None]
Handler = Callable[[Any, Send], object]
Watcher = Callable[[Any, int], object]

ON_LINUX = sys.platform == "linux"
START_SECONDS = 300  # For a child to load, and to compile on a first run.
_POLL_SECONDS = 0.005
_BACKGROUND = "KNAPLAB_COMPILING"  # Tells a server's descendants which process to pause.


class ChildFailed(Exception):
    """A wait ended with no answer. This class itself means that the handler raised."""


class ChildEnded(ChildFailed):
    """The child exited, or was killed."""


class OverCap(ChildFailed):
    """The child passed the memory cap, or an allocation failed in it."""


class Overdue(ChildFailed):
    """The deadline passed."""


class Stopped(ChildFailed):
    """The caller cancelled the wait."""


@dataclass
class ChildLimits:
    """When to give up a wait: a `time.monotonic` deadline, resident bytes, or an event."""

    deadline: float = math.inf
    cap: float = math.inf
    cancel: threading.Event | None = None


class _Hello(NamedTuple):
    """A child's first message. In a Windows virtual environment, `Popen` knows only a launcher."""

    pid: int


class _Returned(NamedTuple):
    value: Any


class Child:
    """A process that calls ``handler(job, send)`` for each job. It must be a top-level function.

    With ``keep_output``, its standard error goes to ``output``, which the caller must read.
    """

    def __init__(self, handler: Handler, *, keep_output: bool = False) -> None:
        root = Path(__file__).parents[3]
        paths = [str(root), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        # Buffered output would be lost when the child is killed.
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
        if root.name != "site-packages":
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        with _ctrl_c_blocked():
            self._process = subprocess.Popen(
                _command(serve, handler),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if keep_output else None,
                env=environment,
            )
        self.output = cast(IO[bytes], self._process.stderr)
        self.pid, self._parent = self._process.pid, os.getpid()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.close = weakref.finalize(self, _end, self._process, self._jobs, self._parent)
        # Threads do the piping, so that a large job or a slow start never blocks a cancel.
        _start(_write_all, self._jobs, self._process.stdin)
        _start(_read_all, self._process.stdout, self._messages.put)

    def is_running(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def exit_status(self) -> int:
        return self._process.wait()

    def send(self, job: object) -> None:
        self._jobs.put(job)

    def wait(self, limits: ChildLimits, watch: Watcher = lambda *_: None) -> Any:
        """Return the handler's answer to the next job, or raise `ChildFailed`.

        ``watch`` is called every few milliseconds with what the handler has sent meanwhile, or
        None, and the child's resident bytes. It may change ``limits``. After a failure the child
        may still be running, so that it can be inspected: the caller must close it.
        """
        while True:
            message = failure = None
            with suppress(queue.Empty):
                message = self._messages.get(timeout=_POLL_SECONDS)
            if isinstance(message, _Returned):
                return message.value
            if isinstance(message, _Hello):
                self.pid, message = message.pid, None
            elif isinstance(message, ChildFailed):
                failure, message = message, None
            watch(message, size := resident_bytes(self.pid))
            # Cancelling comes first, as on Windows Ctrl-C can also kill a child that is starting.
            if limits.cancel and limits.cancel.is_set():
                raise Stopped
            if size > limits.cap:
                raise OverCap
            if failure:
                raise failure
            if time.monotonic() > limits.deadline:
                raise Overdue


def _command(function: Callable[..., object], *arguments: Callable[..., object]) -> list[str]:
    """The command line that calls a top-level function on other top-level functions."""
    imports = [f"from {each.__module__} import {each.__name__}" for each in (function, *arguments)]
    call = f"{function.__name__}({', '.join(each.__name__ for each in arguments)})"
    # -P: a file in the user's folder must not shadow a module.
    return [sys.executable, "-P", "-c", "; ".join([*imports, call])]


@contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """Block Ctrl-C. A child inherits that during its imports, until `serve` ignores the signal."""
    with ExitStack() as restoring:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            restoring.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def serve(handler: Handler) -> None:
    """The child's main loop: answer each job with what ``handler`` returns or raises."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    sending = threading.Lock()

    def send(message: object) -> None:
        with sending:
            try:
                replies.write(pickle.dumps(message))
                replies.flush()
            except OSError:
                os._exit(0)

    def accept(job: object) -> None:
        if isinstance(job, ChildEnded):
            os._exit(0)
        jobs.put(job)

    # On Windows, a library that loads while a thread is reading descriptor 0 deadlocks.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    send(_Hello(os.getpid()))
    _start(_read_all, requests, accept)
    while True:
        try:
            reply: object = _Returned(handler(jobs.get(), send))
        except MemoryError:
            reply = OverCap()
        except Exception as error:
            reply = ChildFailed(f"{type(error).__name__}: {error}")
        send(reply)


def _start(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


def _read_all(stream: IO[bytes], accept: Send) -> None:
    with stream, suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            accept(pickle.load(stream))
    accept(ChildEnded("its process ended"))


def _write_all(jobs: "queue.SimpleQueue[Any]", stream: IO[bytes]) -> None:
    with suppress(OSError), stream:
        while (job := jobs.get()) is not None:
            pickle.dump(job, stream)
            stream.flush()


def _end(process: "subprocess.Popen[bytes]", jobs: "queue.SimpleQueue[Any]", parent: int) -> None:
    if os.getpid() == parent:  # A forked copy of the parent does not own the child.
        family = []
        with suppress(psutil.Error):
            if process.poll() is None:
                family = psutil.Process(process.pid).children(recursive=True)
        jobs.put(None)  # The child exits on this, so its own children are listed first.
        for member in family:  # Its own children, including the real one behind a launcher.
            with suppress(psutil.Error):
                member.kill()
        process.kill()
        process.wait()


@contextmanager
def in_background(work: Callable[[], object]) -> Iterator[None]:
    """Run a top-level function in a process of low priority, which measurements can pause.

    A server fills numba's cache this way while it waits for its first user.
    """
    quiet = subprocess.DEVNULL
    process = psutil.Popen(_command(work), stdin=quiet, stdout=quiet, stderr=quiet)
    with suppress(psutil.Error):
        process.nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
        os.environ[_BACKGROUND] = f"{process.pid} {process.create_time()}"
    try:
        yield
    finally:
        os.environ.pop(_BACKGROUND, None)
        with suppress(psutil.Error):
            process.kill()
        process.wait()


def pause_background(paused: bool) -> None:
    """Suspend or resume the process of `in_background`, if it is still running."""
    with suppress(KeyError, ValueError, psutil.Error):
        pid, born = os.environ[_BACKGROUND].split()
        process = psutil.Process(int(pid))
        if process.create_time() == float(born):  # Its id may have been reused.
            (process.suspend if paused else process.resume)()


def resident_bytes(pid: int) -> int:
    """A process's memory now, or 0 once it is gone."""
    if platform.system() == "Darwin":
        # Its resident size leaves out compressed pages. The footprint in rusage_info_v0 has them.
        usage = (ctypes.c_uint64 * 12)()
        if ctypes.CDLL(None).proc_pid_rusage(pid, 0, usage) == 0:
            return int(usage[9])
    try:
        return int(psutil.Process(pid).memory_info().rss)
    except psutil.Error:
        return 0


def take_baseline() -> int:
    """Reset the peak, and return it. Free heap is released first, or it would hide later use."""
    gc.collect()
    if ON_LINUX:
        with suppress(AttributeError):  # Only glibc has it.
            ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
    return peak_bytes()


def peak_bytes(pid: int | None = None) -> int:
    """The high-water mark where the system keeps one, and else the present size.

    ``ru_maxrss`` would not do: a child inherits its parent's. A process that is gone has 0.
    """
    try:
        return (_status("VmHWM", pid) if ON_LINUX else 0) or resident_bytes(pid or os.getpid())
    except OSError:
        return 0


@contextmanager
def hard_cap(extra: int | None) -> Iterator[None]:
    """Make allocations beyond ``extra`` more bytes raise MemoryError. Only Linux honours this."""
    if extra is None or sys.platform != "linux" or not _status("VmData"):
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_DATA)
    limit = min([_status("VmData") + extra, *(n for n in before if n != resource.RLIM_INFINITY)])
    resource.setrlimit(resource.RLIMIT_DATA, (limit, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def _status(field: str, pid: int | None = None) -> int:
    for line in Path(f"/proc/{pid or 'self'}/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return 1024 * int(line.split()[1])
    return 0

"""A child process that answers pickled jobs, and ends when its parent does.

A process's resident memory: reading its peak, and capping it.
"""

import contextlib
import ctypes
import gc
import os
import pickle
import platform
import queue
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import psutil

Send = Callable[[object], None]

START_SECONDS = 300  # For a child to load, and to compile on a first run.


class ChildEnded(Exception):
    """The child's output closed: it exited, or it was killed."""


class Child:
    """Runs ``python -m module``, which calls `serve`.

    With ``keep_output``, its standard error goes to ``output``, which the caller must read.
    """

    def __init__(self, module: str, *, keep_output: bool = False) -> None:
        root = Path(__file__).parents[3]
        paths = [str(root), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        # What it prints must not wait in a buffer, to be lost when it is ended.
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
        if root.name != "site-packages":
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        # -P: a file in the user's folder must not stand in for a module.
        with _ctrl_c_blocked():
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if keep_output else None,
                env=environment,
            )
        self.output = cast(IO[bytes], self._process.stderr)
        self.pid = self._process.pid
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.close = weakref.finalize(self, _end, self._process, self._jobs, os.getpid())
        self._parent = os.getpid()
        # Threads do the piping, so that a large job or a slow start never blocks a Stop.
        _start(_write_all, self._jobs, self._process.stdin)
        _start(_read_all, self._process.stdout, partial(_accept, weakref.ref(self), self._replies))

    def is_running(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def exit_status(self) -> int:
        return self._process.wait()

    def send(self, job: object) -> None:
        self._jobs.put(job)

    def receive(self, seconds: float | None) -> Any:
        """The next reply, `ChildEnded` once there can be no more, or None after the wait."""
        try:
            return self._replies.get(timeout=seconds)
        except queue.Empty:
            return None

    def resident_bytes(self) -> int:
        return resident_bytes(self.pid)


@contextlib.contextmanager
def _ctrl_c_blocked() -> Iterator[None]:
    """A child inherits this, which covers its imports, until `serve` ignores Ctrl-C itself."""
    with contextlib.ExitStack() as restoring:
        if sys.platform != "win32":
            before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            restoring.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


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


class _Hello(NamedTuple):
    """A child's first reply. In a Windows virtual environment, `Popen` knows only its launcher."""

    pid: int


def _accept(owner: "weakref.ref[Child]", replies: "queue.SimpleQueue[Any]", reply: object) -> None:
    if not isinstance(reply, _Hello):
        replies.put(reply)
    elif child := owner():
        child.pid = reply.pid


def serve(handle: Callable[[Any, Send], object]) -> None:
    """In the child: reply to each job with what ``handle`` returns or raises."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
    sending = threading.Lock()

    def send(reply: object) -> None:
        with sending:
            try:
                replies.write(pickle.dumps(reply))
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
            reply = handle(jobs.get(), send)
        except MemoryError:
            reply = MemoryError()
        except Exception as error:
            reply = RuntimeError(f"{type(error).__name__}: {error}")
        send(reply)


def _start(target: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=target, args=arguments, daemon=True).start()


def _read_all(stream: IO[bytes], accept: Send) -> None:
    with stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            accept(pickle.load(stream))
    accept(ChildEnded("its process ended"))


def _write_all(jobs: "queue.SimpleQueue[Any]", stream: IO[bytes]) -> None:
    with contextlib.suppress(OSError), stream:
        while (job := jobs.get()) is not None:
            pickle.dump(job, stream)
            stream.flush()


def _end(process: "subprocess.Popen[bytes]", jobs: "queue.SimpleQueue[Any]", parent: int) -> None:
    if os.getpid() == parent:  # A forked copy of the parent does not own the child.
        family = []
        with contextlib.suppress(psutil.Error):
            if process.poll() is None:
                family = psutil.Process(process.pid).children(recursive=True)
        jobs.put(None)  # Only now: the child exits on this, and its own would be orphans.
        for member in family:  # What it started, and the real child where it is a launcher.
            with contextlib.suppress(psutil.Error):
                member.kill()
        process.kill()
        process.wait()


ON_LINUX = sys.platform == "linux"


def take_baseline() -> int:
    """Return freed memory to the system, where it cannot hide a later run's, and reset the peak."""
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

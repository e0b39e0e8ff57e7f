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
import socket
import subprocess
import sys
import threading
import time
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

import psutil

from knaplab.solvers.support.family import ProcessFamily, is_alive

Send = Callable[[object], None]
Handler = Callable[[Any, Send], object]
Watcher = Callable[[Any, int], object]

ON_LINUX, ON_WINDOWS = sys.platform == "linux", sys.platform == "win32"
CAN_FORK = ON_LINUX  # The system libraries of macOS do not survive a fork.
PIPE_LOST = 86  # The exit status of a child that can no longer answer.
START_SECONDS = 300  # For a child to load, and to compile on a first run.
_POLL_SECONDS = 0.005
_ANSWER_SECONDS = 10  # For what takes a child no work.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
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


class _Returned(NamedTuple):
    value: Any


class _Fork(NamedTuple):
    """Asks a child to fork. The three streams for the fork wait on the socket ``channel``."""

    channel: int


class _Reap(NamedTuple):
    """Asks a child for the exit status of its fork."""

    pid: int


class Child:
    """A process that calls ``handler(job, send)`` for each job. It must be a top-level function.

    With ``keep_output``, its standard error goes to ``output``, which the caller must read.
    With ``forks``, it can be the parent of a `ForkedChild`.
    """

    def __init__(self, handler: Handler, *, keep_output: bool = False, forks: bool = False) -> None:
        root = Path(__file__).parents[3]
        paths = [str(root), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
        # Buffered output would be lost when the child is killed.
        environment |= {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8:backslashreplace"}
        if root.name != "site-packages":
            environment["PYTHONPATH"] = os.pathsep.join(paths)
        family = ProcessFamily(f"KNAPLAB_CHILD_{uuid.uuid4().hex.upper()}")
        self.sockets = list(socket.socketpair()) if forks and CAN_FORK else []
        with _ctrl_c_blocked():
            process = _python(
                (serve, handler),
                environment | {family.mark: "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE if keep_output else None,
                pass_fds=[end.fileno() for end in self.sockets[1:]],
            )
        self._adopt(process, family)

    def _adopt(self, process: "Process", family: ProcessFamily) -> None:
        self._process, self.family = process, family
        family.descends_from(process.pid)
        self.output = cast(IO[bytes], self._process.stderr)
        self.pid, self._parent = self._process.pid, os.getpid()
        self._jobs: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.close = weakref.finalize(
            self, _end, process, family, self._jobs, self.sockets, self._parent
        )
        # Threads do the piping, so that a large job or a slow start never blocks a cancel.
        _start(_write_all, self._jobs, self._process.stdin)
        self._reader = _start(_read_all, self._process.stdout, self._messages.put)

    def is_running(self) -> bool:
        return self._parent == os.getpid() and self._process.poll() is None

    def exit_status(self) -> int:
        return self._process.wait()

    def family_bytes(self) -> int:
        """The memory of the processes that it started, without pages that they share with it."""
        total = 0
        for member in self.family.members():
            with suppress(psutil.Error):
                parent, own = psutil.Process(member.ppid()).memory_info(), member.memory_full_info()
                # Between vfork and exec, a process shows all of its parent's memory as its own.
                if not (ON_LINUX and (own.vms, own.shared) == (parent.vms, parent.shared)):
                    total += min(own.uss, own.rss)
        return total

    def send(self, job: object) -> None:
        self._jobs.put(job)

    def wait(self, limits: ChildLimits, watch: Watcher = lambda *_: None) -> Any:
        """Return the handler's answer to the next job, or raise `ChildFailed`.

        ``watch`` is called every few milliseconds with what the handler has sent meanwhile, or
        None, and the resident bytes of the child and its family. It may change ``limits``. After a
        failure the child may still be running, for inspection: the caller must close it.
        """
        has_ended = False
        while True:
            # Its pipe cannot tell: the child may have closed that, or its own children hold it.
            if not has_ended and (has_ended := self._process.poll() is not None):
                self.family.end()
                self._reader.join(1)  # Its last messages come first.
                self._messages.put(ChildEnded("its process ended"))
            message = failure = None
            with suppress(queue.Empty):
                message = self._messages.get(timeout=_POLL_SECONDS)
            if isinstance(message, _Returned):
                return message.value
            if isinstance(message, ChildFailed):
                failure, message = message, None
            watch(message, size := resident_bytes(self.pid) + self.family_bytes())
            # Cancelling comes first, as on Windows Ctrl-C can also kill a child that is starting.
            if limits.cancel and limits.cancel.is_set():
                raise Stopped
            if size > limits.cap:
                raise OverCap
            if failure:
                raise failure
            if time.monotonic() > limits.deadline and self._process.poll() is None:
                raise Overdue

    def ask(self, job: object) -> Any:
        """The answer to a job that takes no time. A child that gives none is closed."""
        self.send(job)
        try:
            return self.wait(ChildLimits(time.monotonic() + _ANSWER_SECONDS))
        except BaseException:
            self.close()
            raise


class ForkedChild(Child):
    """A copy of an idle child, with its handler and all that it has loaded. Its output is kept.

    Close it before the next is made, as any new process below ``parent`` counts as its family.
    """

    def __init__(self, parent: Child) -> None:
        self.sockets, family = [], ProcessFamily(parent.family.mark)
        family.descends_from(parent.pid)  # Orphans pass to it.
        self._adopt(_ForkedProcess(parent), family)


class _ForkedProcess:
    """What `Popen` is to a new process, for one that a child forks."""

    def __init__(self, parent: Child) -> None:
        self._parent, self._status = parent, cast(int | None, None)
        jobs, replies, output = os.pipe(), os.pipe(), os.pipe()
        theirs = jobs[0], replies[1], output[1]
        socket.send_fds(parent.sockets[0], [b"."], theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self.stdin = os.fdopen(jobs[1], "wb")
        self.stdout, self.stderr = os.fdopen(replies[0], "rb"), os.fdopen(output[0], "rb")
        self.pid: int = parent.ask(_Fork(parent.sockets[1].fileno()))
        self._handle = psutil.Process(self.pid)

    def poll(self) -> int | None:
        return None if is_alive(self._handle) else self.wait()

    def wait(self) -> int:
        if self._status is None:
            self._status = -signal.SIGKILL  # What it gets if its parent has gone.
            with suppress(ChildFailed):
                self._status = self._parent.ask(_Reap(self.pid))
        return self._status

    def kill(self) -> None:
        with suppress(psutil.Error):
            self._handle.kill()


Process = subprocess.Popen[bytes] | _ForkedProcess


def _python(
    functions: Sequence[Callable[..., object]], environment: dict[str, str], **options: Any
) -> subprocess.Popen[bytes]:
    """A new Python process that calls the first of these top-level functions on the others."""
    imports = [f"from {each.__module__} import {each.__name__}" for each in functions]
    first, *others = (each.__name__ for each in functions)
    code = "; ".join([*imports, f"{first}({', '.join(others)})"])
    python = sys.executable
    if ON_WINDOWS and (real := getattr(sys, "_base_executable", python)) != python:
        # A virtual environment's python.exe only starts the real one, so the wrong process would
        # be measured, paused and waited for. This is how multiprocessing gets around it.
        python, environment = real, environment | {"__PYVENV_LAUNCHER__": python}
    # -P: a file in the user's folder must not shadow a module.
    return subprocess.Popen([python, "-P", "-c", code], env=environment, **options)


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
    sending, pid, pipe = threading.Lock(), os.getpid(), os.fstat(replies.fileno())

    def send(message: object) -> None:
        if os.getpid() != pid:  # The handler has forked, and only the original may speak.
            return
        with sending:
            try:
                if not os.path.samestat(pipe, os.fstat(replies.fileno())):
                    raise BrokenPipeError  # It was closed, and another file has its number.
                replies.write(pickle.dumps(message))
                replies.flush()
            except OSError:
                os._exit(PIPE_LOST)

    def listen() -> None:
        _read_all(requests, jobs.put)
        for member in psutil.Process().children(recursive=True):  # Its parent may be gone.
            with suppress(psutil.Error):
                member.kill()
        os._exit(PIPE_LOST)

    def answer(job: object) -> object:
        if isinstance(job, _Fork):
            return _fork(handler, job.channel, (requests.fileno(), replies.fileno()))
        return _reap(job.pid) if isinstance(job, _Reap) else handler(job, send)

    # On Windows, a library that loads while a thread is reading descriptor 0 deadlocks.
    requests = os.fdopen(os.dup(0), "rb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _start(listen)
    while True:
        try:
            reply: object = _Returned(answer(jobs.get()))
        except MemoryError:
            reply = OverCap()
        except Exception as error:
            reply = ChildFailed(f"{type(error).__name__}: {error}")
        send(reply)


def _fork(handler: Handler, channel: int, inherited: tuple[int, int]) -> int:
    """Start a copy of this process that serves the streams waiting on ``channel``."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with socket.socket(fileno=os.dup(channel)) as connection:
        _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    # Python warns of the thread that waits for jobs, whose lock the copy never takes.
    with warnings.catch_warnings(action="ignore"):
        pid = os.fork()
    if pid == 0:
        try:
            end_with_parent()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
            for descriptor in (channel, *inherited, *streams):
                os.close(descriptor)
            serve(handler)
        finally:
            os._exit(1)
    for stream in streams:
        os.close(stream)
    return pid


def _reap(pid: int) -> int:
    _, status = os.waitpid(pid, 0)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:  # The orphans of its forks.
            pass
    return os.waitstatus_to_exitcode(status)


def end_with_parent(wanted: bool = True) -> None:
    """Have Linux end this process with its parent. Code that holds the GIL would not notice."""
    if ON_LINUX:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL if wanted else 0)


def _start(target: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=target, args=arguments, daemon=True)
    thread.start()
    return thread


def _read_all(stream: IO[bytes], accept: Send) -> None:
    with stream, suppress(Exception):  # Damaged data can raise anything.
        while True:
            accept(pickle.load(stream))


def _write_all(jobs: "queue.SimpleQueue[Any]", stream: IO[bytes]) -> None:
    with suppress(OSError), stream:
        while (job := jobs.get()) is not None:
            pickle.dump(job, stream)
            stream.flush()


def _end(
    process: Process,
    family: ProcessFamily,
    jobs: "queue.SimpleQueue[Any]",
    sockets: list[socket.socket],
    parent: int,
) -> None:
    if os.getpid() == parent:  # A forked copy of the parent does not own the child.
        family.members()  # They are easier to find while it lives.
        process.kill()
        family.end()
        jobs.put(None)
        process.wait()
        for end in sockets:
            end.close()


@contextmanager
def in_background(work: Callable[[], object]) -> Iterator[None]:
    """Run a top-level function in a process of low priority, which measurements can pause.

    A server fills numba's cache this way while it waits for its first user.
    """
    quiet = subprocess.DEVNULL
    process = _python([work], dict(os.environ), stdin=quiet, stdout=quiet, stderr=quiet)
    with suppress(psutil.Error):
        handle = psutil.Process(process.pid)
        os.environ[_BACKGROUND] = f"{handle.pid} {handle.create_time()}"
        handle.nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
    try:
        yield
    finally:
        os.environ.pop(_BACKGROUND, None)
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
    """A process's memory now, without its `file_bytes`, or 0 once it is gone."""
    if platform.system() == "Darwin":
        # Its resident size leaves out compressed pages. The footprint in rusage_info_v0 has them.
        usage = (ctypes.c_uint64 * 12)()
        if ctypes.CDLL(None).proc_pid_rusage(pid, 0, usage) == 0:
            return int(usage[9])
    try:
        return int(psutil.Process(pid).memory_info().rss) - file_bytes(pid)
    except (psutil.Error, OSError):
        return 0


def file_bytes(pid: int | None = None) -> int:
    """The resident pages of code and other files. A fork has to map them all again."""
    return _status("RssFile", pid) if ON_LINUX else 0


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
        mark = _status("VmHWM", pid) if ON_LINUX else 0
        return mark - file_bytes(pid) if mark else resident_bytes(pid or os.getpid())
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
    _lift_in_forks(before)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


@cache
def _lift_in_forks(limits: tuple[int, int]) -> None:
    """A fork's MemoryError might be swallowed, so only the watcher caps it, and reports that."""
    import resource

    os.register_at_fork(after_in_child=lambda: resource.setrlimit(resource.RLIMIT_DATA, limits))


def _status(field: str, pid: int | None = None) -> int:
    for line in Path(f"/proc/{pid or 'self'}/status").read_text().splitlines():
        if line.startswith(f"{field}:"):
            return 1024 * int(line.split()[1])
    return 0

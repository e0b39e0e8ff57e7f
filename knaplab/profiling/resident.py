"""A process's resident memory: reading its peak, and capping it."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from knaplab.solvers.support.child import resident_bytes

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

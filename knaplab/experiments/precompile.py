"""Compile the solvers while a server waits for its first user, but never during a measurement."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_VARIABLE = "KNAPLAB_COMPILING"  # The compiling process, for the server's kernels to find.


@contextmanager
def in_background(module: str) -> Iterator[None]:
    """Run a module that fills numba's cache in another process, at a low priority."""
    command = [sys.executable, "-P", "-m", module]
    quiet = subprocess.DEVNULL
    process = psutil.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
    with suppress(psutil.Error):
        process.nice(getattr(psutil, "IDLE_PRIORITY_CLASS", 19))
        os.environ[_VARIABLE] = f"{process.pid} {process.create_time()}"
    try:
        yield
    finally:
        os.environ.pop(_VARIABLE, None)
        with suppress(psutil.Error):
            process.kill()
        process.wait()


def set_paused(paused: bool) -> None:
    """Suspend or resume that process, if it is still at work."""
    with suppress(KeyError, ValueError, psutil.Error):
        pid, born = os.environ[_VARIABLE].split()
        process = psutil.Process(int(pid))
        if process.create_time() == float(born):  # Its number may have been used again.
            (process.suspend if paused else process.resume)()

"""The versions and hardware that a measurement depends on."""

import os
import platform
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil

from knaplab.problem import ReadOnlyDict

_PACKAGES = ("knaplab", "numpy", "numba", "scipy", "torch")


@cache
def environment() -> Mapping[str, str]:
    """Describe this installation and machine, without importing the packages or naming the host."""
    facts = {
        **{package: _version(package) for package in _PACKAGES},
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "processor": _processor(),
        "cores": str(_cores()),
        "ram_bytes": str(psutil.virtual_memory().total),
    }
    return ReadOnlyDict(facts)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    # On Linux, platform.processor() gives no more than the architecture.
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text(errors="replace").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _cores() -> int:
    """The logical cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1

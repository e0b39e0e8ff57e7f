"""The limits on one solve (time, memory and threads), and the policy on when to compile.

This module loads no numba.
"""

import math
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.problem import whole_number
from knaplab.progress import is_in_notebook
from knaplab.units import format_size, parse_size

Progress = Callable[[float | None], object]

TIME_LIMIT = "the time limit passed"
RAM_CAP = "the solver reached its RAM cap"
MACHINE_MEMORY = "the solver reached its share of this machine's free memory"

_ALWAYS_AVAILABLE = 32 * 2**20  # Asking the system would take longer than a small solve.


class Expired(Exception):
    """The time limit passed in an algorithm that has no plan of its own yet."""


@dataclass(slots=True)
class Control:
    """Validated options, and the state that an algorithm consults between bursts of work.

    ``supervised`` means that another process enforces the limits. An algorithm then allocates
    without checking first, so that its running out of memory can be measured.
    """

    time_limit: float | None = None
    ram_cap: int | None = None
    cells: int | None = None
    threads: int = 1
    progress: Progress | None = None
    supervised: bool = False
    deadline: float = math.inf
    expired: bool = False
    short_of_memory: bool = False

    def start(self) -> None:
        if self.time_limit is not None:
            self.deadline = time.monotonic() + self.time_limit

    def may_continue(self, done: float | None = None) -> bool:
        """Report progress, and say whether there is time left."""
        if self.progress:
            self.progress(done)
        self.expired |= time.monotonic() >= self.deadline
        return not self.expired

    def check(self, done: float | None = None) -> None:
        if not self.may_continue(done):
            raise Expired

    def room(self, wanted: float = math.inf, held: int = 0) -> int:
        """Bytes that the solve may use in all, given that it already holds ``held``."""
        machine = _ALWAYS_AVAILABLE if wanted <= _ALWAYS_AVAILABLE else available_memory() + held
        return machine if self.ram_cap is None else min(machine, self.ram_cap)

    def room_to_search(self, wanted: int, held: int) -> int:
        """`room` for a search that would take all it can: with no cap, half of what is free."""
        if self.ram_cap is None and wanted > _ALWAYS_AVAILABLE:
            return (available_memory() + held) // 2
        return self.room(wanted, held)

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Leave loading and compiling out of the time limit."""
        began = time.monotonic()
        yield
        self.deadline += time.monotonic() - began

    def require(self, needed: int, solver: str, advice: str) -> None:
        """Refuse, before allocating, work that cannot fit."""
        if not self.supervised and needed > (room := self.room(needed)):
            limit = "its RAM cap is" if room == self.ram_cap else "this machine has room for"
            raise OutOfMemory(
                f"{solver} needs {format_size(needed)}, but {limit} {format_size(room)}. {advice}"
            )


def checked_control(
    time_limit: float | None, ram_cap: float | str | None, cells: int | None, threads: int
) -> Control:
    """Build a `Control` from a caller's options, or name the one that is wrong."""
    if time_limit is not None and (
        isinstance(time_limit, bool | str) or not hasattr(time_limit, "real") or not time_limit >= 0
    ):
        raise InvalidProblem(f"time_limit is {time_limit!r}: give seconds, zero or more.")
    return Control(
        None if time_limit is None or time_limit > 1e12 else float(time_limit),
        None if ram_cap is None else int(parse_size(ram_cap, "ram_cap")),
        None if cells is None else whole_number(cells, "cells", 1),
        1 if threads == 1 else whole_number(threads, "threads", 1, 256),
    )


def available_memory() -> int:
    """Bytes that this process can still take, on its machine and in its container."""
    import psutil

    # A tenth stays free, so that a solve at the limit does not set off the system's killer.
    return int(0.9 * min(psutil.virtual_memory().available, container_room()))


def container_room(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float:
    """Bytes left under the tightest limit of this process's control groups, version 1 or 2."""
    room = math.inf
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, limit, used, idle = root, "max", "current", "inactive_file"
        elif "memory" in controllers.split(","):
            top = root / "memory"
            limit, used, idle = "limit_in_bytes", "usage_in_bytes", "total_inactive_file"
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (top / part for part in (own, *own.parents)):
            ceiling = _read(folder / f"memory.{limit}").strip()
            if ceiling.isdigit():
                statistics = dict(map(str.split, _read(folder / "memory.stat").splitlines()))
                # Idle file cache is given back on demand.
                taken = int(_read(folder / f"memory.{used}") or 0) - int(statistics.get(idle, 0))
                room = min(room, max(0, int(ceiling) - taken))
    return room


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


@cache
def say_compiling() -> None:
    """Announce compilation once, and only in a terminal or a notebook."""
    if sys.stderr and (sys.stderr.isatty() or is_in_notebook()):
        from tqdm import tqdm

        notice = "knaplab: compiling a solver. This takes some seconds, and is kept for next time."
        tqdm.write(notice, file=sys.stderr)


@dataclass
class Policy:
    """Small problems run as plain Python until that has taken ``plain_seconds`` in all."""

    plain_seconds: float = 3.0
    on_compile: Callable[[], object] = say_compiling


POLICY = Policy()

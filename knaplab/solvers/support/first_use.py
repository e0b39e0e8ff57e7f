"""What this process does where a kernel has never been compiled. It loads no numba."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache


@cache
def say_compiling() -> None:
    """Once, and only to a person: a script's standard error stays clean."""
    if sys.stderr and (sys.stderr.isatty() or "ipykernel" in type(sys.stderr).__module__):
        from tqdm import tqdm

        notice = "knaplab: compiling a solver. This takes some seconds, and is kept for next time."
        tqdm.write(notice, file=sys.stderr)


@dataclass
class Policy:
    """After ``plain_seconds`` of solving small problems uncompiled, compiling is worth its cost."""

    plain_seconds: float = 3.0
    on_compile: Callable[[], object] = say_compiling


POLICY = Policy()

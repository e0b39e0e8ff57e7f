"""Run kernels as the plain Python that they are, which gives the same plan with no compiling."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal

import numpy as np
from numba.core import event

from knaplab.solvers.support.first_use import POLICY

# What a call does in place of compiling.
_instead: ContextVar[Literal["stop", "run"] | None] = ContextVar("instead", default=None)


class _WouldCompile(BaseException):
    """No Exception, because numba would take one for a fault in the kernel."""


def needs_compiling(load: Callable[[], object]) -> bool:
    """Call ``load`` for as long as its kernels come from the disk."""
    token = _instead.set("stop")
    try:
        load()
    except _WouldCompile:
        return True
    finally:
        _instead.reset(token)
    return False


@contextmanager
def plain_python() -> Iterator[None]:
    token, began = _instead.set("run"), time.monotonic()
    try:
        with np.errstate(all="ignore"):  # Compiled integers wrap in silence too.
            yield
    finally:
        _instead.reset(token)
        POLICY.plain_seconds -= time.monotonic() - began


def allow_plain_python(compiled: Any) -> None:
    """numba calls what this method returns, whenever it has no code for a call's types."""
    compile_for, plain = compiled._compile_for_args, partial(_call, compiled.py_func)
    compiled._compile_for_args = lambda *given: (
        plain if _instead.get() == "run" else compile_for(*given)
    )


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    result = function(*map(_as_compiled, arguments))
    return tuple(map(_as_returned, result)) if isinstance(result, tuple) else _as_returned(result)


def _as_compiled(value: Any) -> Any:
    """In a kernel, integers have 64 bits and a record's fields are attributes."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        return value.view((np.record, value.dtype))
    return np.int64(value) if type(value) is int else value


def _as_returned(value: Any) -> Any:
    """Callers count on Python's integers, which do not wrap."""
    return int(value) if isinstance(value, np.integer) else value


class _Listener(event.Listener):
    def on_start(self, compiling: Any) -> None:
        if str(compiling.data["dispatcher"].py_func.__module__).startswith("knaplab."):
            if _instead.get() == "stop":
                raise _WouldCompile
            POLICY.on_compile()

    def on_end(self, compiling: Any) -> None:
        pass


event.register("numba:compile", _Listener())

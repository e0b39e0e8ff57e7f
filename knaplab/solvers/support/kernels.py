"""Compiling hot loops with numba, caching them on disk, and 128-bit products for them.

Under `plain_python` a kernel that is not compiled runs as Python, which gives the same plan.
"""

import hashlib
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import event
from numba.core.caching import FunctionCache
from numba.extending import lower_builtin, type_callable

from knaplab.solvers.support.control import POLICY

Function = TypeVar("Function", bound=Callable[..., Any])

_IMPORT = re.compile(r"^from (knaplab[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_NumbaCache: Any = FunctionCache  # It has no annotations.
# What a call does in place of compiling.
_instead: ContextVar[Literal["stop", "run"] | None] = ContextVar("instead", default=None)


class _WouldCompile(BaseException):
    """Not an `Exception`, which numba would report as an error in the kernel."""


def needs_compiling(load: Callable[[], object]) -> bool:
    """Call ``load``, but stop and return True if one of its kernels is not in the disk cache."""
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
    """Hook numba's private `_compile_for_args`, whose result it calls for new argument types."""
    compile_for, plain = compiled._compile_for_args, partial(_call, compiled.py_func)
    compiled._compile_for_args = lambda *given: (
        plain if _instead.get() == "run" else compile_for(*given)
    )


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    result = function(*map(_as_compiled, arguments))
    return tuple(map(_as_returned, result)) if isinstance(result, tuple) else _as_returned(result)


def _as_compiled(value: Any) -> Any:
    """Make an argument behave as in numba: 64-bit integers, and fields as attributes."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        return value.view((np.record, value.dtype))
    return np.int64(value) if type(value) is int else value


def _as_returned(value: Any) -> Any:
    """Return Python's integers, as numba does. Callers rely on their not wrapping."""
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


class _ForgivingCache(_NumbaCache):  # type: ignore[misc]
    """A cache only saves time, so a damaged or unwritable one must not fail a solve."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:
            with suppress(OSError):
                self.flush()  # An empty index, so that the next save replaces the damaged file.
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


def kernel(function: Function) -> Function:
    """Compile on first use, keep the result on disk, and release the GIL while it runs."""
    # numba checks only a kernel's own file, so a change to one that it uses would go unnoticed.
    function.__qualname__ += "_" + fingerprint(function.__module__)
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError):  # Neither the install folder nor the user's cache is writable.
        compiled._cache = _ForgivingCache(function)
    allow_plain_python(compiled)
    return cast(Function, compiled)


def inlined(function: Function) -> Function:
    """A part of other kernels, compiled into each one that calls it."""
    compiled = numba.njit(function, inline="always")
    allow_plain_python(compiled)
    return cast(Function, compiled)


@cache
def fingerprint(module: str, root: Path = Path(__file__).parents[3]) -> str:
    """Hash a module's source, and that of our modules that it imports, directly or not."""
    sources: dict[str, bytes] = {}
    waiting = [module]
    while waiting:
        if (name := waiting.pop()) not in sources:
            sources[name], imported = _read(root.joinpath(*name.split(".")).with_suffix(".py"))
            waiting += imported
    return hashlib.sha256(b"".join(sources[name] for name in sorted(sources))).hexdigest()[:8]


@cache
def _read(path: Path) -> tuple[bytes, list[str]]:
    """A file's source, and the names that its imports may stand for."""
    source = path.read_bytes() if path.is_file() else b""
    imported = []
    for package, names in _IMPORT.findall(source.decode()):
        imported += [package, *(f"{package}.{name}" for name in re.findall(r"\w+", names))]
    return source, imported


def product_at_least(a: int, b: int, c: int, d: int) -> bool:
    """Whether ``a * b >= c * d``. Bytes times FLOPs overflow int64, so kernels use 128 bits."""
    return int(a) * int(b) >= int(c) * int(d)


def _in_128_bits(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    a, b, c, d = (builder.sext(argument, ir.IntType(128)) for argument in arguments)
    return builder.icmp_signed(">=", builder.mul(a, b), builder.mul(c, d))


_FACTORS = [numba.int64] * 4
type_callable(product_at_least)(lambda _: lambda a, b, c, d: numba.boolean(*_FACTORS))
lower_builtin(product_at_least, *_FACTORS)(_in_128_bits)

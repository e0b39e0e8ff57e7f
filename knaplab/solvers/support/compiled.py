"""How hot loops are compiled, and the one wide-integer operation that they need."""

import hashlib
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core.caching import FunctionCache
from numba.extending import lower_builtin, type_callable

from knaplab.solvers.support.uncompiled import allow_plain_python

Function = TypeVar("Function", bound=Callable[..., Any])

_IMPORT = re.compile(r"^from (knaplab[\w.]*) import (\([^)]*\)|.*)", re.MULTILINE)
_NumbaCache: Any = FunctionCache  # It has no annotations.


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
    """Hash a module's source, and that of every module of ours that it imports in the end."""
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
    """Bytes times FLOPs is far past 2**63, so a kernel does this in 128 bits."""
    return int(a) * int(b) >= int(c) * int(d)


def _in_128_bits(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    a, b, c, d = (builder.sext(argument, ir.IntType(128)) for argument in arguments)
    return builder.icmp_signed(">=", builder.mul(a, b), builder.mul(c, d))


_FACTORS = [numba.int64] * 4
type_callable(product_at_least)(lambda _: lambda a, b, c, d: numba.boolean(*_FACTORS))
lower_builtin(product_at_least, *_FACTORS)(_in_128_bits)

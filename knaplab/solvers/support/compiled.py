"""How hot loops are compiled, and the one wide-integer operation that they need."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])


def kernel(function: Function) -> Function:
    """Compile on first use, keep the result on disk, and release the GIL while it runs."""
    # numba checks only a kernel's own file, so a change to one that it calls would go unnoticed.
    function.__qualname__ += "_" + _fingerprint(function.__module__.rpartition(".")[0])
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy"}
    try:
        return cast(Function, numba.njit(function, cache=True, **options))
    except RuntimeError:  # Neither the install folder nor the user's cache folder is writable.
        return cast(Function, numba.njit(function, **options))


def inlined(function: Function) -> Function:
    """A part of other kernels, compiled into each one that calls it."""
    return cast(Function, numba.njit(function, inline="always"))


@cache
def _fingerprint(package: str) -> str:
    """Hash the files with kernels in a package and in the packages around it."""
    digest, folder = hashlib.sha256(), Path(__file__).parents[3]
    for part in package.split("."):
        folder /= part
        for source in map(Path.read_bytes, sorted(folder.glob("*.py"))):
            if any(mark in source for mark in (b"@kernel", b"@inlined", b"numba")):
                digest.update(source)
    return digest.hexdigest()[:8]


def _product_at_least(context: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        a, b, c, d = (builder.sext(argument, ir.IntType(128)) for argument in arguments)
        return builder.icmp_signed(">=", builder.mul(a, b), builder.mul(c, d))

    return numba.boolean(*[numba.int64] * 4), generate


# a * b >= c * d in 128 bits, for use in kernels: bytes times FLOPs is far past 2**63.
product_at_least = cast(Callable[[int, int, int, int], bool], intrinsic(_product_at_least))

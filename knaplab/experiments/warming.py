"""Making a process warm for a function that it has never called.

A call leaves caches, threads and other state behind, which would change the next call's time. So
the warm-up runs in a process that is thrown away, and only its imports and compiling are repeated.
"""

import ctypes
import gc
import importlib
import io
import mmap
import os
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_MADV_POPULATE_READ, _MADV_POPULATE_WRITE = 22, 23
_MOST_DATA, _MOST_CODE = 2**27, 2**24  # A run uses little of a larger mapping.


class LoadRecipe(NamedTuple):
    """What a warm-up loaded, and whether the function answered it with 0s and 1s.

    ``signatures`` are pickled, so that the supervisor need not import numba to hold them.
    """

    modules: list[str]
    search_path: list[str]
    environment: dict[str, str]
    signatures: dict[str, list[bytes]]
    solvers: list[str]
    writes_bits: bool

    @classmethod
    def of_this_process(cls, writes_bits: bool) -> "LoadRecipe":
        signatures = _numba_signatures() if "numba" in sys.modules else {}
        solvers = list(getattr(sys.modules.get("knaplab.solvers.dispatch"), "loaded", ()))
        return cls(list(sys.modules), sys.path, dict(os.environ), signatures, solvers, writes_bits)

    def follow(self) -> None:
        """Load the same here. What fails is left to the run, which will report it."""
        environment = dict(os.environ)
        sys.path[:] = self.search_path
        os.environ.update(self.environment)  # A function may set options before it imports.
        for module in self.modules:
            if module not in sys.modules:
                with suppress(Exception):
                    importlib.import_module(module)
        for solver in self.solvers:
            sys.modules["knaplab.solvers.dispatch"].ready(solver, False)
        if self.signatures and "numba" in sys.modules:
            for _ in range(2):  # A jitclass gets its methods' wrappers as the first pass compiles.
                _compile(self.signatures)
        os.environ.clear()
        os.environ.update(environment)


def _numba_objects() -> tuple[list[tuple[str, Any]], dict[str, Any]]:
    """All of numba's functions, and the types of those and of jitclasses, with their names.

    The names hold in another process, where a pickled copy of such a type would be a new type.
    """
    from numba.core.registry import CPUDispatcher
    from numba.core.types import ClassInstanceType
    from numba.np.ufunc.dufunc import DUFunc

    functions, types = [], dict[str, Any]()
    gc.unfreeze()  # Frozen objects are not searched.
    for each in gc.get_referrers(CPUDispatcher, DUFunc, ClassInstanceType):
        if type(each) is ClassInstanceType:
            types[each.classname] = each
        elif type(each) in (CPUDispatcher, DUFunc):
            code = getattr(each, "_dispatcher", each).py_func.__code__
            name = f"{code.co_filename}:{code.co_firstlineno}:{code.co_name}:{code.co_names}"
            functions.append((name, each))
            types[name] = getattr(each, "_type", None)
    return functions, types


def _numba_signatures() -> dict[str, list[bytes]]:
    functions, types = _numba_objects()
    names = {id(each): name for name, each in types.items() if each is not None}

    class Pickler(pickle.Pickler):
        def persistent_id(self, thing: object) -> str | None:
            return names.get(id(thing))

    signatures: dict[str, list[bytes]] = {}
    for name, function in functions:
        for signature in getattr(function, "_dispatcher", function).overloads:
            with suppress(Exception):
                Pickler(stream := io.BytesIO()).dump(signature)
                signatures.setdefault(name, []).append(stream.getvalue())
    return signatures


def _compile(signatures: dict[str, list[bytes]]) -> None:
    functions, types = _numba_objects()

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: str) -> Any:
            return types[name]

    for name, function in functions:
        compile_for = getattr(function, "add", None) or function.compile  # `vectorize` has `add`.
        for signature in signatures.get(name, ()):
            with suppress(Exception):
                compile_for(Unpickler(io.BytesIO(signature)).load())


def forget_numba_pickles() -> None:
    """Stop numba from reusing a function that it unpickled before, whose globals may be stale."""
    if dispatcher := sys.modules.get("numba.core.dispatcher"):
        dispatcher.Dispatcher._memo.clear()


def survives_fork(own_threads: int) -> bool:
    """Whether what is loaded would work in a fork, which has none of this process's threads."""
    has_pool = getattr(sys.modules.get("numba.np.ufunc.parallel"), "_is_initialized", False)
    return threading.active_count() <= own_threads and not has_pool


def touch_pages() -> None:
    """Take a fork's page faults now. They would make a short run many times slower.

    A fork starts with no code mapped, and copies each page of data when it first writes to it.
    """
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int
    with suppress(OSError), Path("/proc/self/pagemap").open("rb", buffering=0) as pagemap:
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, access, _, _, inode, *_ = line.split()
            start, end = (int(address, 16) for address in span.split(b"-"))
            if access == b"rw-p" and end - start <= _MOST_DATA:
                # Only pages that are present: filling the others would hide their later use.
                pagemap.seek(start // mmap.PAGESIZE * 8)
                entries = np.frombuffer(pagemap.read((end - start) // mmap.PAGESIZE * 8), np.int64)
                edges = np.flatnonzero(np.diff(entries < 0, prepend=False, append=False))
                for first, last in (start + edges * mmap.PAGESIZE).reshape(-1, 2).tolist():
                    madvise(first, last - first, _MADV_POPULATE_WRITE)
            elif inode != b"0" and end - start <= _MOST_CODE:
                madvise(start, end - start, _MADV_POPULATE_READ)

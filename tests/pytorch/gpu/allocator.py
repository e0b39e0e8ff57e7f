"""Build and install allocator.cpp, which counts the CPU's tensors as CUDA's allocator would.

It shares no code with knaplab's recorder or with the profiler, so it checks both.
"""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest
import torch

SOURCE = Path(__file__).with_suffix(".cpp")
TORCH = Path(torch.__file__).parent


class Count(ctypes.Structure):
    _fields_ = (("current", ctypes.c_int64), ("peak", ctypes.c_int64))


class Ledger(ctypes.Structure):
    """The allocator's own numbers. It may reserve ``room`` bytes, and ignores ``host_size``."""

    _fields_ = (
        *((name, Count) for name in ("requested", "allocated", "reserved")),
        *((name, ctypes.c_int64) for name in ("room", "refusals", "host_size")),
    )


@cache
def _library():
    digest = hashlib.sha256(SOURCE.read_bytes() + f"{TORCH} {torch.__version__}".encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "knaplab-tests"
    path = folder / f"allocator-{digest.hexdigest()[:16]}.so"
    if not path.exists():
        _build(path)
    library = ctypes.CDLL(str(path))
    library.install.restype = ctypes.POINTER(Ledger)
    return library


def _build(path):
    if not (compiler := shutil.which("g++") or shutil.which("clang++")):
        pytest.skip("The stand-in GPU needs g++ or clang++")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Two workers may build at once.
        built = Path(folder) / path.name
        abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
        flags = ["-std=c++20", "-O1", "-shared", "-fPIC", abi, f"-I{TORCH}/include"]
        linking = [f"-L{TORCH}/lib", f"-Wl,-rpath,{TORCH}/lib", "-lc10"]
        subprocess.run([compiler, *flags, SOURCE, *linking, "-o", built], check=True)
        built.replace(path)


@contextmanager
def counting():
    """Count the tensors that are made from now on. Yields the `Ledger`, with no room yet."""
    generator_state = torch.get_rng_state().nbytes  # A GPU's process keeps those on the host.
    ledger = _library().install().contents
    ledger.host_size = generator_state
    try:
        yield ledger
    finally:
        _library().uninstall()


@contextmanager
def uncounted():
    """What this thread allocates in here is not the GPU's: a kernel's registers, or the host's."""
    _library().pause_counting(1)
    try:
        yield
    finally:
        _library().pause_counting(-1)

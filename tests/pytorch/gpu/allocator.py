"""Install allocator.cpp, which counts the CPU's tensors as CUDA's allocator would.

It shares no code with knaplab's recorder or with the profiler, so it checks both.
"""

import ctypes
from contextlib import contextmanager
from functools import cache

import torch

from tests.pytorch.gpu.compiling import compiled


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
    library = ctypes.CDLL(compiled("allocator.cpp"))
    library.install.restype = ctypes.POINTER(Ledger)
    return library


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

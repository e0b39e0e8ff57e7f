"""Run backward passes on a thread of their own, as autograd does for a GPU.

That thread gets PyTorch's thread-local state, such as autocast, modes and hooks, but not Python's.
"""

import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
from torch.autograd import Variable

from tests.pytorch.gpu.compiling import compiled


@cache
def _library():
    library = ctypes.PyDLL(compiled("backward_thread.cpp"))
    library.capture.restype, library.adopt.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return library


class _Engine:
    def __init__(self, engine, executor):
        self._engine, self._executor = engine, executor
        self._thread = executor.submit(threading.get_ident).result()

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        if threading.get_ident() == self._thread or not torch._C._is_multithreading_enabled():
            return self._engine.run_backward(*args, **kwargs)
        # The executor holds its arguments and results for a while, so tensors go through a list.
        box = [(_library().capture(), args, kwargs)]
        self._executor.submit(self._run, box).result()
        if isinstance(box[0], BaseException):
            raise box.pop()
        return box.pop()

    def _run(self, box):
        state, args, kwargs = box.pop()
        own = _library().capture()
        _library().adopt(state)
        try:
            box.append(self._engine.run_backward(*args, **kwargs))
        except BaseException as error:
            box.append(error)
        finally:
            _library().adopt(own)


@contextmanager
def installed():
    with (
        ThreadPoolExecutor(1, "autograd") as executor,
        patch.object(Variable, "_execution_engine", _Engine(Variable._execution_engine, executor)),
    ):
        yield

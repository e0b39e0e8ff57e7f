"""Pin the random numbers by which a model may decide what to run, as layer drop does."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
from torch import Tensor

from knaplab.pytorch.private.tensors import named_arguments

HIGH, LOW = 0.999, 0.001
_MOST_AT_ONCE, _MOST_DRAWS = 256, 2048
_UNIFORM = ("rand", "rand_like", "uniform_", "bernoulli", "bernoulli_")
_FUNCTIONS = (
    (random, "random"),
    (random, "uniform"),
    (np.random, "random"),
    (np.random, "rand"),
    (np.random, "uniform"),
)


class Endless(Exception):
    """The model draws until it gets another number than the pinned one."""


class Draws:
    """Every small uniform draw falls at the share ``at`` of its range. None leaves it to chance."""

    def __init__(self, at: float | None) -> None:
        self._at, self._thread = at, threading.get_ident()
        self.count = 0

    def pin(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Overwrite the result of one of PyTorch's operators, if it is such a draw."""
        name = operator.overloadpacket.__name__
        if self._at is None or name not in _UNIFORM or type(result) is not Tensor:
            return
        if result.ndim <= 1 and result.numel() <= _MOST_AT_ONCE:
            named = named_arguments(operator, args, kwargs)
            value = self._between(named.get("from", 0), named.get("to", 1))
            result.fill_(round(value) if name.startswith("bernoulli") else value)

    @contextmanager
    def pinning_python(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name in _FUNCTIONS:
                pinned = partial(self._call, getattr(module, name), name == "uniform")
                stack.enter_context(patch.object(module, name, pinned))
            yield

    def _call(self, draw: Callable[..., Any], has_range: bool, *args: Any, **kwargs: Any) -> Any:
        result = draw(*args, **kwargs)
        is_pinned = self._at is not None and threading.get_ident() == self._thread
        if is_pinned and isinstance(result, float) and not kwargs:
            return self._between(*(args[:2] if has_range else ()))
        return result

    def _between(self, low: float = 0, high: float = 1) -> float:
        self.count += 1
        if self.count > _MOST_DRAWS:
            raise Endless
        return low + (high - low) * (self._at or 0)

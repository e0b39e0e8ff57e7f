"""Chunks: the head returns logits that are not computed yet."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from knaplab.pytorch.plain.fingerprints import Schedule
from knaplab.pytorch.plain.formula import Formula, HeadCall
from knaplab.pytorch.plain.logits import deferred
from knaplab.pytorch.plain.pieces import DRAWS, Part, obstacle_in
from knaplab.pytorch.plain.tiles import runs_plainly
from knaplab.pytorch.plain.turns import Turns


class InChunks:
    """Puts off a model's head, as the ``around`` of a `Patch`. A chunk has ``size`` rows.

    ``tell`` is given a sentence if the head has to run whole. For ``on_read``, see `HeadCall`.
    """

    def __init__(
        self,
        model: nn.Module,
        path: str,
        size: int,
        turns: Turns,
        verify_every: int,
        tell: Callable[[str], object],
        on_read: Callable[[str, int], object],
    ) -> None:
        self._model, self._path, self._size, self._turns = model, path, size, turns
        self._schedule, self._tell, self._on_read = Schedule(verify_every), tell, on_read

    def __call__(self, head: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if runs_plainly(head):
            return forward(*args, **kwargs)
        obstacle = obstacle_in(head, args, kwargs)
        if not obstacle and not args[0].numel():
            return forward(*args)
        if not obstacle and (formula := self._formula(head, forward, *args)):
            return deferred(formula, *args)
        self._tell(f"{self._path!r} runs without chunks, because it {obstacle or DRAWS}")
        return forward(*args, **kwargs)

    def _formula(self, head: nn.Module, forward: Any, hidden: torch.Tensor) -> Formula | None:
        names = self._path.split(".")
        around = [self._model.get_submodule(".".join(names[:n])) for n in range(len(names) + 1)]
        owners = [module for module in reversed(around) if hasattr(module, "unshard")]
        with self._turns.taken(threading.current_thread()), torch.no_grad():
            part = Part(self._path, head, forward, hidden, self._turns, owners)
            row = hidden[(0,) * (hidden.ndim - 1)][None].clone()
            sample = part.first_pass(lambda: part(row, slice(0, 1), {}))
        if sample is None:
            return None
        call = HeadCall(part, row, self._size, self._schedule, self._on_read)
        dtypes = {each.dtype for each in (sample, hidden, *part.weights)}
        return Formula(call, sample, has_float16=torch.float16 in dtypes)

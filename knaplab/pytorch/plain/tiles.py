"""Tiles: parts of a block that treat rows separately run a few rows at a time."""

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn

from knaplab.pytorch.plain.fingerprints import Schedule
from knaplab.pytorch.plain.patch import Patch
from knaplab.pytorch.plain.pieces import DRAWS, Part, Pieces, obstacle_in
from knaplab.pytorch.plain.turns import Turns


def runs_plainly(module: nn.Module) -> bool:
    """Without gradients, under the compiler, and in DataParallel's replicas."""
    is_replica = getattr(module, "_is_replica", False)
    return not torch.is_grad_enabled() or torch.compiler.is_compiling() or is_replica


class InTiles:
    """Runs some ``parts`` of one block in ``count`` tiles each, as the ``around`` of a `Patch`.

    ``tell`` is given a sentence if a part has to run whole.
    """

    def __init__(
        self,
        path: str,
        parts: Sequence[str],
        count: int,
        turns: Turns,
        verify_every: int,
        tell: Callable[[str], object],
    ) -> None:
        self._path, self._count, self._turns, self._tell = path, count, turns, tell
        self._schedules = {name: Schedule(verify_every) for name in parts}

    def __call__(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if runs_plainly(block):
            return forward(*args, **kwargs)
        with self._turns.taken(threading.current_thread()), ExitStack() as stack:
            for name in self._schedules:
                around = partial(self._run, name)
                if name:
                    stack.callback(Patch(block.get_submodule(name), around).remove)
                else:
                    forward = partial(around, block, forward)
            return forward(*args, **kwargs)

    def _run(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if runs_plainly(module):
            return forward(*args, **kwargs)
        path, obstacle = f"{self._path}.{name}".rstrip("."), obstacle_in(module, args, kwargs)
        if not obstacle:
            (rows,) = args
            part = Part(path, module, forward, rows, self._turns)
            size = max(1, -(-rows.shape[:-1].numel() // self._count))
            pieces = Pieces(part, part, part.weights, size)
            if (values := part.first_pass(lambda: pieces(rows, self._schedules[name]))) is not None:
                return values
        self._tell(f"{path!r} runs without tiles, because it {obstacle or DRAWS}")
        return forward(*args, **kwargs)

"""The memory that an operation holds only while it runs, which no graph shows."""

from typing import Any

import torch
from torch import Tensor, fx

from knaplab.pytorch import internals
from knaplab.pytorch.graphs.nodes import is_random, outputs_of
from knaplab.pytorch.measuring import device_of, keeping_random_state, peak_of


class Workspaces:
    """Finds a node's workspace by running it on zeros, once for each operator and layout."""

    def __init__(self) -> None:
        self._peaks: dict[str, int] = {}

    def __call__(self, node: fx.Node) -> int:
        """The bytes that a node allocates beyond the results that are used."""
        values = (result.meta.get("val") for result in outputs_of([node]))
        results = [value for value in values if isinstance(value, Tensor)]
        if not results or not _runs_on_zeros(node):
            return 0
        key = repr(
            (node.target, fx.map_arg((node.args, node.kwargs), lambda a: _layout(a.meta["val"])))
        )
        if key not in self._peaks:
            self._peaks[key] = _peak_on_zeros(node, device_of(results))
        return max(self._peaks[key] - sum(r.untyped_storage().nbytes() for r in results), 0)


def _runs_on_zeros(node: fx.Node) -> bool:
    # Zeros are no distribution to draw from, and on CUDA a failed check ends the process.
    draws = is_random(node) and not any(w in str(node.target) for w in ("dropout", "attention"))
    values = [arg.meta.get("val") for arg in node.all_input_nodes]
    return (
        internals.is_operator(node)
        and not draws
        and all(isinstance(value, Tensor) for value in values)
    )


def _layout(tensor: Tensor) -> str:
    return str((tensor.shape, tensor.stride(), tensor.dtype, tensor.device))


def _peak_on_zeros(node: fx.Node, device: torch.device) -> int:
    operator: Any = node.target
    with (
        internals.real_tensors(),
        keeping_random_state(device),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: _zeros(arg.meta["val"]))
        try:
            return peak_of(lambda: operator(*args, **kwargs), device)
        except RuntimeError:  # Such as a singular matrix. The rehearsal still sees its workspace.
            return 0


def _zeros(like: Tensor) -> Tensor:
    """Zeros with a fake tensor's layout. Zero is a valid index into anything."""
    last = sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    storage = torch.zeros(max(last + 1, 0), dtype=like.dtype, device=like.device)
    return storage.as_strided(like.shape, like.stride())

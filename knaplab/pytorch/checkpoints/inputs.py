"""What a plan is made for: a batch and its loss, their shapes, the model and autocast."""

import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem
from knaplab.pytorch.checkpoints.blocks import class_name
from knaplab.pytorch.outputs import loss_of
from knaplab.pytorch.private.tensors import tensors_in


@dataclass(frozen=True)
class Batch:
    """A model's arguments, and the loss to compute from its output."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[..., Tensor] | None = None

    @classmethod
    def of(cls, batch: Any, loss: Callable[..., Tensor] | None = None) -> "Batch":
        if loss is not None and not callable(loss):
            raise InvalidProblem(f"loss is {loss!r:.60}: give a function of the model's output.")
        if isinstance(batch, Mapping):
            return cls((), dict(batch), loss)
        if not isinstance(batch, Tensor | tuple | list):
            raise InvalidProblem(
                f"batch is a {type(batch).__name__}: give the largest batch as a tensor, "
                "a tuple of arguments or a dict of keyword arguments."
            )
        return cls((batch,) if isinstance(batch, Tensor) else tuple(batch), {}, loss)

    def loss_of(self, output: Any) -> Tensor:
        """A function with two parameters is also given the batch, as the model was."""
        if self.loss is None:
            return loss_of(output)
        parameters = inspect.signature(getattr(self.loss, "forward", self.loss)).parameters.values()
        needed = [
            each
            for each in parameters
            if each.default is each.empty and each.kind < each.VAR_POSITIONAL
        ]
        batch = self.kwargs or (self.args[0] if len(self.args) == 1 else self.args)
        return loss_of(self.loss(output, batch) if len(needed) > 1 else self.loss(output))


def shapes_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor among some arguments, by its position or keyword."""
    shapes = {}
    for name, value in (*enumerate(args), *kwargs.items()):
        for number, tensor in enumerate(
            [value] if isinstance(value, Tensor) else tensors_in(value)
        ):
            if tensor.ndim:
                shapes[f"{name}[{number}]" if number else str(name)] = tuple(tensor.shape)
    return shapes


def digest_of(model: nn.Module) -> str:
    """Of the modules' paths and classes, and of the settings that change what they save."""
    lines = [f"{path} {class_name(module)}" for path, module in model.named_modules()]
    lines.append(str(getattr(getattr(model, "config", None), "_attn_implementation", "")))
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:16]


def autocast_of(device: torch.device) -> str:
    kind = "cpu" if device.type == "meta" else device.type
    return (
        str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        if torch.is_autocast_enabled(kind)
        else ""
    )

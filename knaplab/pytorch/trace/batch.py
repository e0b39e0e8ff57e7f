"""A batch and its loss: how the model is called in the step that is traced."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem
from knaplab.problem import whole_number
from knaplab.pytorch.gpu_kernels import GpuKernels
from knaplab.pytorch.huggingface import packed_positions, padding_masks, with_every_token
from knaplab.pytorch.measuring import loss_of
from knaplab.pytorch.private.eager import map_tensors

T = TypeVar("T")

_IGNORED = -100  # The label that PyTorch's losses skip.


@dataclass(frozen=True)
class Batch:
    """A model's arguments, and the loss to compute from its output.

    Attributes
    ----------
    passes
        The forward passes before the backward pass.
    keeps_mode
        Whether a model in evaluation mode is traced in it. Otherwise it is switched to training
        mode, since ``from_pretrained`` returns models in evaluation mode.
    others, other_bytes
        Other models that the step runs, and the bytes that it keeps on the device beside the model.
    with_mask
        Whether rows may be padded or packed, if the arguments allow that.
    as_gpu
        For a model that is not on a GPU, the kernels of one.
    logs_values
        Whether a float that is read outside the model is only logged, so a trace may invent it.
    """

    logs_values: ClassVar[bool] = False

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    loss: Callable[..., Tensor] | None = None
    passes: int = 1
    keeps_mode: bool = False
    others: tuple[nn.Module, ...] = ()
    other_bytes: int = 0
    with_mask: bool = True
    as_gpu: GpuKernels | None = None

    @classmethod
    def of(cls, batch: Any, loss: Callable[..., Tensor] | None = None, passes: int = 1) -> "Batch":
        passes = whole_number(passes, "passes", 1)
        if loss is not None and not callable(loss):
            raise InvalidProblem(f"loss is {loss!r:.60}: give a function of the model's output.")
        if isinstance(batch, Mapping):
            return cls((), dict(batch), loss, passes)
        if not isinstance(batch, Tensor | tuple | list):
            raise InvalidProblem(
                f"batch is a {type(batch).__name__}: give the largest batch as a tensor, "
                "a tuple of arguments or a dict of keyword arguments."
            )
        return cls((batch,) if isinstance(batch, Tensor) else tuple(batch), {}, loss, passes)

    @property
    def traced_passes(self) -> int:
        """The number of forward passes that its traces have had."""
        return self.passes

    @property
    def has_own_loss(self) -> bool:
        """Whether the step goes on after the model returns, as `loss=` or a trainer says."""
        return self.loss is not None or self.logs_values

    @property
    def may_be_padded(self) -> bool:
        has_positions = packed_positions(self.kwargs) is not None
        return self.with_mask and (has_positions or bool(padding_masks(self.kwargs)))

    def worst_case(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, with every token unmasked and labelled: a model may skip the others."""
        kwargs = with_every_token(self.kwargs, with_mask=self.with_mask)
        return map_tensors(_labelled, self.args), map_tensors(_labelled, kwargs)

    def settings(self) -> dict[str, str]:
        """Further settings for the step's signature."""
        return {}

    def undoing(self, run: Callable[[], T]) -> T:
        """Call ``run``, and undo what the step changes outside the model."""
        return run()

    def loss_of(self, output: Any) -> Tensor:
        """Compute the loss. A function with two parameters is also given the batch."""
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

    def forward(self, model: nn.Module) -> tuple[list[Any], Tensor]:
        """The output of each forward pass, and the sum of their losses."""
        outputs, losses = [], []
        for _ in range(self.passes):
            outputs.append(model(*self.args, **self.kwargs))
            losses.append(self.loss_of(outputs[-1]))
        return outputs, sum(losses[1:], losses[0])


def _labelled(tensor: Tensor) -> Tensor:
    is_dense = tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)
    if is_dense and tensor.dtype in (torch.int32, torch.int64) and (tensor == _IGNORED).any():
        return tensor.masked_fill(tensor == _IGNORED, 0)
    return tensor

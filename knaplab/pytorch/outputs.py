"""A model's output as something to differentiate."""

from collections.abc import Mapping
from typing import Any

import torch

from knaplab.errors import InvalidProblem
from knaplab.pytorch.private.tensors import tensors_in


def loss_of(output: Any) -> torch.Tensor:
    """Return the output's own loss, or else the sum of its tensors that need gradients."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    parts = [part for part in tensors_in(output if own is None else own) if part.requires_grad]
    if not parts:
        raise InvalidProblem(
            "Nothing that the model returned needs a gradient, so there is no backward pass. "
            "Return a loss, a tensor or a Hugging Face output, with gradients enabled."
        )
    first, *others = (part.sum() if part.ndim else part for part in parts)
    return sum(others, first)

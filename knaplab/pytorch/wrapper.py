"""What `compile` returns in a model's place."""

from collections.abc import Callable
from typing import Any

from torch import nn


class Wrapper(nn.Module):
    """Call it like the model, whose attributes it passes on.

    Attributes
    ----------
    model
        The original, which shares its parameters. Save and load this one's ``state_dict``.
    """

    def __init__(self, model: Callable[..., Any]) -> None:
        super().__init__()
        self.model = model
        self.training = getattr(model, "training", True)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model":
                raise
            return getattr(self.model, name)

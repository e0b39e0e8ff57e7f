"""What `compile` returns in a model's place."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch import nn


class Wrapper(nn.Module):
    """Call it like the model, whose attributes it passes on.

    Attributes
    ----------
    model
        The original, which shares its parameters. Save this one's ``state_dict``. The wrapper loads
        its keys as well as its own.
    """

    def __init__(self, model: Callable[..., Any], *settings: Any) -> None:
        """``settings`` are the subclass's other arguments, from which a copy is made."""
        super().__init__()
        self.model, self._settings = model, settings
        self.training = getattr(model, "training", True)
        # Trainers read the signature, to learn which columns of their data the model takes.
        forward = self.forward = functools.partial(type(self).forward, self)
        with suppress(TypeError, ValueError):
            vars(forward)["__signature__"] = inspect.signature(getattr(model, "forward", model))

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        """A copy wraps a copy of the model, and compiles anew."""
        return type(self), (self.model, *self._settings)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """Take the model's own keys too, which lack this wrapper's "model."."""
        own = self.model.state_dict() if isinstance(self.model, nn.Module) else {}
        bare, wrapped = (
            sum(f"{prefix}{infix}{key}" in state for key in own) for infix in ("", "model.")
        )
        if bare > wrapped:
            mine = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
            state |= {
                f"{prefix}model.{key.removeprefix(prefix)}": each for key, each in mine.items()
            }
        super()._load_from_state_dict(state, prefix, *others)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name == "model":
                raise
            return getattr(self.model, name)

"""Shorten a model to one layer of each kind, so that a trace takes no longer for a deep one."""

from typing import Any

from torch import nn


class Stack:
    """A model's list of layers, if it has one as long as its configuration says.

    Attributes
    ----------
    samples, layers
        The number of the first layer and of one of each kind after it, and for every layer the
        position among those of the one that stands for it, from 1.
    """

    def __init__(self, model: Any) -> None:
        self._text = model.config.get_text_config()
        count = (
            0 if model.config.is_encoder_decoder else getattr(self._text, "num_hidden_layers", 0)
        )
        lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count > 1]
        empty = nn.ModuleList()
        self.modules = max(
            lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=empty
        )
        self._types = getattr(self._text, "layer_types", None)
        kinds = [
            (n > 0, self._types and self._types[n], _kind(m)) for n, m in enumerate(self.modules)
        ]
        distinct = list(dict.fromkeys(kinds))
        self.samples = [kinds.index(kind) for kind in distinct]
        self.layers = tuple(1 + distinct.index(kind) for kind in kinds)

    def keep(self, numbers: list[int]) -> None:
        """Leave only some layers, in the model and in its configuration."""
        kept = [self.modules[number] for number in numbers]
        del self.modules[:]
        self.modules.extend(kept)
        self._text.num_hidden_layers = len(kept)
        if self._types:
            self._text.layer_types = [self._types[number] for number in numbers]


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    """Its modules, their shapes, and which of their plain settings are on."""
    switches = [
        (name, bool(value))
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | None) and not name.endswith(("idx", "index", "_id"))
    ]
    return (*map(type, layer.modules()), *(p.shape for p in layer.parameters()), *switches)

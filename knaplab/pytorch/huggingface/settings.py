"""The settings and arguments of Hugging Face's models that change a step's memory."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

REPLACED = "Hugging Face's own gradient checkpointing was on, and this plan replaces it."

_OWN = "gradient_checkpointing"
_INDIFFERENT = ("num_items_in_batch", "return_dict", "use_cache")
_DEFAULT_IN_CONFIG = ("output_attentions", "output_hidden_states", "output_router_logits")


def own_checkpointing(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules in which the library's own checkpointing is on."""
    return [module for module in modules if vars(module).get(_OWN) is True]


def switch_own_checkpointing(modules: Iterable[nn.Module], *, on: bool) -> None:
    for module in modules:
        setattr(module, _OWN, on)


def attention_of(model: nn.Module) -> str:
    return str(getattr(getattr(model, "config", None), "_attn_implementation", ""))


def as_they_count(model: nn.Module, arguments: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with those that the config supplies and without those that are free."""
    config = getattr(model, "config", None)
    if not hasattr(config, "_attn_implementation"):
        return arguments
    counted = {name: value for name, value in arguments.items() if name not in _INDIFFERENT}
    for name in _DEFAULT_IN_CONFIG:
        given = counted.get(name)
        counted[name] = (getattr(config, name, None) if given is None else given) or None
    return counted


def with_padding(kwargs: dict[str, Any]) -> dict[str, Any]:
    """transformers drops a mask that hides nothing. A later, padded batch needs more memory."""
    padded = dict(kwargs)
    for name, mask in kwargs.items():
        if name.endswith("attention_mask") and isinstance(mask, Tensor) and mask.ndim == 2:
            padded[name] = torch.ones_like(mask, device="cpu") if mask.is_meta else mask.clone()
            if mask.shape[1] > 1:
                padded[name][0, -1] = 0
    return padded

"""Hugging Face's key-value caches. A second pass would write to one twice."""

import inspect
from typing import Any

import torch
from torch import nn


def holds_cache(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))


def skip_caches(model: nn.Module) -> list[Any]:
    """Have a model make no cache in a training step. Return the hooks that see to it."""
    return [
        module.register_forward_pre_hook(_without_cache, with_kwargs=True)
        for module in model.modules()
        if hasattr(module, "base_model_prefix")
        and "use_cache" in inspect.signature(module.forward).parameters
    ]


def _without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    trains = torch.is_grad_enabled() and (module.training or kwargs.get("labels") is not None)
    return (args, kwargs | {"use_cache": False}) if trains else None

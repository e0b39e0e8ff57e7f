"""The tensors in modules and in nested arguments, and what an operator's schema says."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def leaves_in(tree: Any) -> list[Any]:
    """All that nested tuples, lists, dicts and Hugging Face outputs hold."""
    return tree_leaves(tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Copy a nested structure with each tensor replaced."""
    return tree_map_only(torch.Tensor, function, tree)


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a module keeps its parameters, buffers and other attributes."""
    return [module._parameters, module._buffers, vars(module)]


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """The model inside `torch.compile`'s wrapper, whose own backend would win over ours."""
    return getattr(model, "_orig_mod", model)


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The dicts in which a module keeps its forward hooks."""
    return [module._forward_pre_hooks, module._forward_hooks]


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The arguments that a call of an operator spells out, by name."""
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


@cache
def written_arguments(operator: Any) -> list[str]:
    """The names of the arguments that an operator writes to."""
    arguments = operator._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None

"""The tensors in modules and in nested arguments, and what an operator's schema says.

What autograd's engine is doing at this moment, and whether DataParallel made a module.

How FSDP2 is set to run a model.

The CPU's allocations, as PyTorch's profiler sees them.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch
from torch import nn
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


def running_backward() -> int | None:
    """The number of the backward pass that this thread is in."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)


class Sharding(NamedTuple):
    """See `Loop`. ``dtype`` is the one that weights are gathered in, where a policy names one."""

    shards: int
    is_unsynced: bool
    stays_gathered: bool
    dtype: torch.dtype | None


def sharding_of(modules: list[nn.Module], blocks: Sequence[str] = ()) -> Sharding:
    """``modules`` are a model's, the model first.

    Weights outside its ``blocks`` count as gathered in any case, as accelerate keeps a head's.
    """
    states = [getattr(type(module), "_get_fsdp_state", _no_state)(module) for module in modules]
    groups = [
        (group, module)
        for state, module in zip(states, modules, strict=True)
        if state
        for group in state._fsdp_param_groups
    ]
    dtypes = (group.mp_policy.param_dtype for group, _ in groups)
    gathered = [module for group, module in groups if not _reshards(group)]
    gathered = [module for module in gathered if module is not modules[0]]
    in_blocks = _modules_in(modules[0], blocks) if gathered else set()
    return Sharding(
        max((getattr(group.mesh_info, "shard_mesh_size", 1) for group, _ in groups), default=1),
        any(not group.reduce_grads for group, _ in groups),
        any(not in_blocks.isdisjoint(module.modules()) for module in gathered),
        next(filter(None, dtypes), None),
    )


def _modules_in(model: nn.Module, blocks: Sequence[str]) -> set[nn.Module]:
    named = dict(model.named_modules())
    return {module for path in blocks if path in named for module in named[path].modules()}


def _reshards(group: Any) -> bool:
    return bool(group.reshard_after_backward and group.post_forward_mesh_info == group.mesh_info)


def _no_state(_: nn.Module) -> None:
    return None


def is_profiling() -> bool:
    """Whether a profiler is running. Only one can."""
    return bool(torch._C._autograd._profiler_enabled())


def cpu_allocations(run: Callable[[], object]) -> list[int]:
    """The bytes of each allocation (positive) and release (negative) in a call, in order."""
    # The newer profiler writes to stderr each time that it starts and stops.
    profiler, autograd = torch._C._profiler, cast(Any, torch._C._autograd)
    only_memory = False, True, False, False, False
    autograd._enable_profiler_legacy(
        profiler.ProfilerConfig(
            profiler.ProfilerState.CPU, *only_memory, profiler._ExperimentalConfig()
        )
    )
    try:
        run()
    finally:
        threads = autograd._disable_profiler_legacy()
    events = [e for thread in threads for e in thread if e.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]

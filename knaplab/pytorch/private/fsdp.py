"""How FSDP2 is set to run a model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn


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

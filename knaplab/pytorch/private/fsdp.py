"""How FSDP2 is set to run a model."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn


class Sharding(NamedTuple):
    """See `Loop`. ``dtype`` is the one that weights are gathered in, where a policy names one."""

    shards: int
    is_unsynced: bool
    stays_gathered: bool
    dtype: torch.dtype | None


def sharding_of(modules: Iterable[nn.Module]) -> Sharding:
    """``modules`` are a model's, the model first. Its own weights stay gathered in any case."""
    states = [getattr(type(module), "_get_fsdp_state", _no_state)(module) for module in modules]
    groups = [
        (group, state is states[0])
        for state in filter(None, states)
        for group in state._fsdp_param_groups
    ]
    dtypes = (group.mp_policy.param_dtype for group, _ in groups)
    return Sharding(
        max((getattr(group.mesh_info, "shard_mesh_size", 1) for group, _ in groups), default=1),
        any(not group.reduce_grads for group, _ in groups),
        any(not (is_root or _reshards(group)) for group, is_root in groups),
        next(filter(None, dtypes), None),
    )


def _reshards(group: Any) -> bool:
    return bool(group.reshard_after_backward and group.post_forward_mesh_info == group.mesh_info)


def _no_state(_: nn.Module) -> None:
    return None

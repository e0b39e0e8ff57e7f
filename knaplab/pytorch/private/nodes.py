"""What the partitioner knows about a node of a traced graph."""

from typing import Any

import torch
from torch._functorch import config
from torch._functorch.partitioners import _size_of, estimate_runtime, must_recompute
from torch.fx import Node

from knaplab.pytorch.private.tensors import named_arguments


def size_of(node: Node) -> int:
    """The bytes of a node's outputs."""
    return int(_size_of(node))


def runtime_of(node: Node) -> float:
    """What PyTorch believes that recomputing a node costs, in `runtime_unit`."""
    # PyTorch calls a solver with dispatch modes off. There the FLOP counter sees nothing, and the
    # operation would really run, on tensors that have no data.
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):
        return estimate_runtime(node)


def runtime_unit() -> str:
    """The unit of the runtime estimator in use, where it is known."""
    estimator = config.activation_memory_budget_runtime_estimator
    return "FLOPs" if estimator == "flops" else "ms" if estimator == "profile" else ""


def arguments_of(node: Node) -> dict[str, Any]:
    """The arguments that an operator's node spells out, by name."""
    return named_arguments(node.target, node.args, node.kwargs)


def is_checkpointed(node: Node) -> bool:
    """Whether the user's own checkpoint covers a node. PyTorch replays its random state."""
    return must_recompute(node)


def is_operator(node: Node) -> bool:
    """Whether a node calls one of PyTorch's own operators, and not a collective or custom one."""
    target = node.target
    return isinstance(target, torch._ops.OpOverload) and target.namespace in ("aten", "prims")


def is_alias(node: Node) -> bool:
    """Whether a node's result shares the storage of its first argument."""
    target = node.target
    if not isinstance(target, torch._ops.OpOverload):
        return False
    returns = target._schema.returns
    return target is torch.ops.aten._unsafe_view.default or bool(returns and returns[0].alias_info)


def is_mutation(node: Node) -> bool:
    """Whether a node writes to its first argument."""
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable

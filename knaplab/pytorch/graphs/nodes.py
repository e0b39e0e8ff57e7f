"""What a node of a traced graph is: where it came from, and whether it is random or costly."""

import operator
import re
from collections.abc import Iterable

import torch
from torch.fx import GraphModule, Node

from knaplab.pytorch.private.nodes import (
    arguments_of,
    is_checkpointed,
    runtime_of,
    runtime_unit,
    size_of,
)
from knaplab.pytorch.private.partitioner import JointGraph

_COSTLY_NAME = re.compile(r"attention|conv(?!ert)|(mm|mv|dot)$|rnn|lstm|gru|fft|linalg_(?!vector)")
_OWN_NAMESPACES = {"aten", "prims", "inductor", "_c10d_functional", "c10d_functional"}


def module_path(node: Node) -> str:
    """The innermost module that made a node, as `named_modules` spells it: "layers.0.mlp"."""
    stack = node.meta.get("nn_module_stack")
    if not stack:
        return ""
    # A module that a library keeps in a global, such as a rotary embedding, belongs to its caller.
    sources = [source for source, _ in stack.values()]
    source = ([s for s in sources if "G['__import" not in s] or sources)[-1]
    # The source is a Python expression, such as L['self']._modules['layers'][0].mlp
    # Behind a decorator, the root is L['args'][0].
    path = re.sub(r"getattr\(|\bL\['args'\]\[\d+\]|\b[LG]\['\w+'\]|\._modules\b", "", source)
    return ".".join(re.findall(r"[\w-]+", path))


def is_random(node: Node) -> bool:
    """Whether running a node again would give other numbers."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return any(is_random(inner) for body in _bodies(node) for inner in body.graph.nodes)
    # Attention and recurrent kernels carry the tag even when their dropout is off.
    arguments = arguments_of(node)
    if "attention" in str(node.target):
        return bool(arguments.get("dropout_p", 0))
    return bool(arguments.get("dropout", True)) and arguments.get("train") is not False


def _bodies(node: Node) -> list[GraphModule]:
    """The subgraphs that a higher-order operation such as `torch.cond` runs."""
    owner = node.graph.owning_module
    names = [str(source.target) for source in node.all_input_nodes if source.op == "get_attr"]
    return [body for name in names if isinstance(body := getattr(owner, name, None), GraphModule)]


def random_nodes(graph: JointGraph) -> list[Node]:
    """The nodes to save so that the backward pass draws nothing anew."""
    return [
        _smallest_form(node)
        for node in graph.forward
        if is_random(node) and graph.feeds_backward(node) and not is_checkpointed(node)
    ]


def _smallest_form(draw: Node) -> Node:
    """Uniform numbers that only become a dropout mask are saved as the mask, a quarter the size."""
    user = next(iter(draw.users))
    is_mask = (
        len(draw.users) == 1
        and user.all_input_nodes == [draw]
        and torch.Tag.pointwise in getattr(user.target, "tags", ())
        and not is_checkpointed(user)
        and size_of(user) < size_of(draw)
    )
    return user if is_mask else draw


def outputs_of(nodes: Iterable[Node]) -> list[Node]:
    """The nodes, with each that returns a tuple replaced by its elements, which can be saved."""
    outputs: list[Node] = []
    for node in nodes:
        if isinstance(node.meta.get("val"), tuple | list):
            outputs += outputs_of(user for user in node.users if user.target is operator.getitem)
        else:
            outputs.append(node)
    return list(dict.fromkeys(outputs))


def unpriced_ops(graph: JointGraph) -> list[str]:
    """The costly or custom operations of the forward pass that PyTorch prices at 1 FLOP."""
    if runtime_unit() != "FLOPs":
        return []
    suspects = {
        str(node.target): node
        for node in graph.forward
        if hasattr(node.target, "tags") and _looks_costly(str(node.target))
    }
    return [op for op, node in suspects.items() if runtime_of(node) <= 1]


def _looks_costly(op: str) -> bool:
    namespace, name, *_ = op.split(".")
    return namespace not in _OWN_NAMESPACES or bool(_COSTLY_NAME.search(name))

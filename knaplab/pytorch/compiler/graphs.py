"""The graphs that `torch.compile` makes of a model: tracing them, and each one's knapsack."""

import operator
import re
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.fx import GraphModule, Node

from knaplab.errors import InvalidProblem
from knaplab.problem import Problem
from knaplab.pytorch import stand_ins
from knaplab.pytorch.gpu_kernels import with_gpu_kernels
from knaplab.pytorch.private.dynamo import Backend, PlannedBackend, forgetting_shapes
from knaplab.pytorch.private.eager import named_arguments, tensors_in
from knaplab.pytorch.private.partitioner import (
    Chooser,
    JointGraph,
    is_checkpointed,
    runtime_of,
    runtime_unit,
    size_of,
)
from knaplab.pytorch.private.shape_only import is_about_data

T = TypeVar("T")

_COSTLY_NAME = re.compile(r"attention|conv(?!ert)|(mm|mv|dot)$|rnn|lstm|gru|fft|linalg_(?!vector)")
_ATTENTION = ("scaled_dot_product_attention", "multi_head_attention_forward")
_NO_KERNEL = re.compile("No viable backend|No available kernel")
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
    arguments = named_arguments(node.target, node.args, node.kwargs)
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


def has_attention(graph: JointGraph) -> bool:
    """Whether a graph calls one of PyTorch's attention functions, which differ by device."""
    stacks = (node.meta.get("source_fn_stack") or () for node in graph.forward)
    return any(name.startswith(_ATTENTION) for stack in stacks for name, _ in stack[-1:])


def _looks_costly(op: str) -> bool:
    namespace, name, *_ = op.split(".")
    return namespace not in _OWN_NAMESPACES or bool(_COSTLY_NAME.search(name))


class Knapsack:
    """The items that PyTorch offers, then the random operations that it does not.

    PyTorch takes the latter to be free to recompute, so their runtime is 0. They change no optimum,
    but they count against the budget.
    """

    def __init__(self, graph: JointGraph, offered: list[Node]) -> None:
        random = random_nodes(graph)
        self.graph, self.offered = graph, offered
        self.items = list(dict.fromkeys(offered + random))
        self.random = sorted(map(self.items.index, random))
        self.pinned = [node for node in graph.pinned if node not in random]

    @property
    def pinned_bytes(self) -> int:
        """The memory of the nodes that are always saved, and so are not items."""
        return self.graph.bytes_of(outputs_of(self.pinned))

    def problem(self, budget: int | str, **descriptions: Any) -> Problem:
        """Describe the items. Further keywords go to `Problem`."""
        unpriced = [0] * (len(self.items) - len(self.offered))
        about = {"torch": str(torch.__version__)} | descriptions.pop("about", {})
        return Problem(
            memory=[size_of(node) for node in self.items],
            runtime=[runtime_of(node) for node in self.offered] + unpriced,
            budget=budget,
            names=[node.name for node in self.items],
            ops=[str(node.target) for node in self.items],
            modules=[module_path(node) for node in self.items],
            random=self.random,
            full_memory=self.graph.full_memory or None,
            runtime_unit=runtime_unit(),
            about=about,
            **descriptions,
        )


@dataclass
class Traced(Generic[T]):
    """The result of inspecting one graph, and how often one forward pass runs it."""

    result: T
    calls: int = 0


def trace(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inspect: Callable[[JointGraph], T],
    backend: Backend = "inductor",
    as_gpu: bool = False,
    **options: Any,
) -> list[Traced[T]]:
    """Call ``inspect`` on each graph that has a backward pass, and leave the model as it was.

    The model runs on tensors without data. One that reads its data, as ``if x.sum() > 0`` does,
    gets a real forward pass that keeps no activations. ``as_gpu`` gives a model that is not on a
    GPU the operators of one. Further keywords go to `torch.compile`.
    """

    settings = {"dynamic": False} | options

    def run(swap: Callable[..., None]) -> list[Traced[T]]:
        inspector = _Inspector(inspect)
        step = _DryBackend(backend, inspector, as_gpu, **settings).compile(model)
        with forgetting_shapes():
            swap(model, (args, kwargs), lambda inputs: step(*inputs[0], **inputs[1]))
        return inspector.graphs

    if stand_ins.is_sharded(model):  # FSDP2 gathers real weights, whatever stands in for them.
        return run(stand_ins.copied)
    try:
        return run(stand_ins.faked)
    except Exception as error:
        if as_gpu and _NO_KERNEL.search(str(error)):
            raise InvalidProblem(
                "The model's sdpa_kernel allows only attention kernels that the CPU lacks, so it "
                "cannot be traced without a GPU. Allow SDPBackend.MATH too."
            ) from error
        if any(tensor.is_meta for tensor in stand_ins.tensors_of(model, (args, kwargs))):
            if is_about_data(error):
                raise InvalidProblem(
                    f"The model reads the values of a tensor ({error}), and on the meta device "
                    "there are none. Build it and its inputs on a real device."
                ) from error
            raise
    # An error that was not about missing data is raised again here, without fake tensors.
    return run(stand_ins.copied)


class _Inspected(Exception):
    """Ends a compilation once its graph has been seen."""


class _Inspector(Chooser, Generic[T]):
    def __init__(self, inspect: Callable[[JointGraph], T]) -> None:
        self.inspect = inspect
        self.graphs: list[Traced[T]] = []

    def choose_cut(self, graph: JointGraph, share: float) -> list[Node]:
        self.graphs.append(Traced(self.inspect(graph)))
        raise _Inspected


class _DryBackend(PlannedBackend):
    """Compiles each graph up to the partitioner, then runs it uncompiled to reach the next."""

    def __init__(
        self, backend: Backend, inspector: _Inspector[Any], as_gpu: bool, **options: Any
    ) -> None:
        super().__init__(backend, inspector, **options)
        self._graphs, self._as_gpu = inspector.graphs, as_gpu

    def __call__(self, module: GraphModule, inputs: list[Any], **_: Any) -> Any:
        known = len(self._graphs)
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(inputs)):
            with suppress(_Inspected), with_gpu_kernels(module) if self._as_gpu else nullcontext():
                super().__call__(module, inputs)
        mine = self._graphs[known:]

        def run(*values: Any) -> Any:
            for graph in mine:
                graph.calls += 1
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
                return module(*values)

        return run

"""PyTorch's partitioner: the stage of `torch.compile` that chooses what to save.

PyTorch's knapsack hook is not enough to keep gradients right, because the partitioner redraws
random operations in plans that never reach the knapsack. So importing this module also wraps
``choose_saved_values_set``. The wrapper does nothing unless the configured solver is a `Chooser`.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch._functorch import config, partitioners
from torch._functorch.partitioners import (
    MinCutOptions,
    NodeInfo,
    _size_of,
    choose_saved_values_set,
    must_recompute,
    solve_min_cut,
)
from torch._inductor.custom_graph_pass import CustomKnapsackSolver
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.virtualized import NullHandler, V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import optimization_hint
from torch.utils.checkpoint import CheckpointPolicy

from knaplab.pytorch.costs import CPU_ATTENTION

_NEVER_REACHES_BACKWARD = 10**9


def size_of(node: Node) -> int:
    """The bytes of a node's outputs."""
    return int(_size_of(node))


def storage_bytes(node: Node) -> int:
    """The bytes of the storage behind a tensor node. A dynamic size counts as its first value."""
    value = node.meta.get("val")
    if not (isinstance(value, torch.Tensor) and get_node_storage(node)):
        return 0
    return int(optimization_hint(value.untyped_storage().nbytes(), 4096))


def runtime_of(node: Node) -> float:
    """What PyTorch believes that recomputing a node costs, in `runtime_unit`."""
    # PyTorch calls a solver with dispatch modes off. There the FLOP counter sees nothing, and the
    # operation would really run, on tensors that have no data.
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with exclude(keys.Python, False), exclude(keys.PythonTLSSnapshot, False):
        return partitioners.estimate_runtime(node)


def runtime_unit() -> str:
    """The unit of the runtime estimator in use, where it is known."""
    estimator = config.activation_memory_budget_runtime_estimator
    return "FLOPs" if estimator == "flops" else "ms" if estimator == "profile" else ""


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


def is_for_inductor() -> bool:
    """Whether the graph that is being partitioned goes to Inductor, which fuses operations."""
    return not isinstance(V.fake_mode, NullHandler)


class Flow(NamedTuple):
    """The network whose minimum cut PyTorch saves, with its names for the vertices.

    Attributes
    ----------
    edges
        Each one's tail, head and capacity.
    sources
        The nodes that may not be recomputed. Flow enters at their first vertex.
    ends
        The two vertices of each node that can be saved, by cutting between them.
    """

    edges: list[tuple[str, str, float]]
    sink: str
    sources: list[Node]
    ends: dict[Node, tuple[str, str]]


class JointGraph:
    """One graph's forward and backward pass, before they are cut apart.

    A *cut* is the list of nodes that the forward pass hands to the backward pass.
    """

    def __init__(self, graph: Graph, info: NodeInfo) -> None:
        self.graph, self.info = graph, info
        self.inputs: list[Node] = info.inputs
        self.forward: list[Node] = [n for n in info.required_fw_nodes if n.op == "call_function"]
        self._input_storages = {get_node_storage(node) for node in self.inputs} - {None}
        for node in self._readers_of_overwritten_inputs():
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def _readers_of_overwritten_inputs(self) -> list[Node]:
        """Nodes that would read a buffer's new value if recomputed, as in spectral norm.

        Batch norm writes to its statistics but does not use them, so it is safe to recompute.
        """
        writes = [node for node in self.forward if node.target is torch.ops.aten.copy_.default]
        writes += [node for node in self.inputs if node.meta.get("desc") in self._written_later]
        overwritten = {get_node_storage(node) for node in writes} & self._input_storages
        return [
            node
            for node in self.forward
            if any(get_node_storage(source) in overwritten for source in node.all_input_nodes)
            if get_node_storage(node) not in overwritten and self.feeds_backward(node)
            if "batch_norm" not in str(node.target) and not must_recompute(node)
        ]

    @cached_property
    def _written_later(self) -> set[Any]:
        """The descriptions of the inputs whose new values the graph returns, to be copied in."""
        returned = self.graph.output_node().meta.get("desc") or ()
        return {each.mutated_input for each in returned if hasattr(each, "mutated_input")}

    def buffers_at_risk(self, buffers: Collection[int]) -> dict[Node, int]:
        """The buffers that the backward pass reads only to recompute, with their input indices.

        Such a buffer may change before then, which would not affect eager mode's gradients.
        """
        written = set(self._written_later)
        copies = [node for node in self.graph.nodes if node.target is torch.ops.aten.copy_.default]
        written |= {node.all_input_nodes[0].meta.get("desc") for node in copies}
        found = {
            node: node.meta["desc"].idx
            for node in self.inputs
            if getattr(node.meta.get("desc"), "idx", None) in buffers
            if node.meta["desc"] not in written and self.feeds_backward(node)
        }
        read_anyway = set(map(get_node_storage, self.stock_cut(1))) if found else set()
        return {node: n for node, n in found.items() if get_node_storage(node) not in read_anyway}

    @property
    def backward(self) -> set[Node]:
        """The nodes that only the backward pass can run, with the gradients that it is given."""
        return set(self.info.tangents_closure)

    @property
    def parameters(self) -> list[Node]:
        """The inputs that are parameters or buffers."""
        return list(self.info.static_lifetime_input_nodes)

    def returned(self) -> tuple[list[Node], list[Node]]:
        """What the forward pass returns, and the gradients that the backward pass returns."""
        nodes, gradients = self.graph.output_node().all_input_nodes, self.info.required_bw_nodes
        return [n for n in nodes if n not in gradients], [n for n in nodes if n in gradients]

    def feeds_backward(self, node: Node) -> bool:
        """Whether the backward pass depends on a forward node."""
        return bool(node.dist_from_bw < _NEVER_REACHES_BACKWARD)  # type: ignore[attr-defined]

    def protect(self, nodes: Iterable[Node]) -> None:
        """Forbid recomputing these nodes, except as items that the knapsack leaves out."""
        kinds = partitioners.get_default_op_list()
        for node in nodes:
            if not (kinds.is_random(node) or kinds.is_compute_intensive(node)):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    @property
    def pinned(self) -> list[Node]:
        """The nodes that are saved under any budget, such as collectives."""
        return [n for n in self.forward if _is_pinned(n) and self.feeds_backward(n)]

    def bytes_of(self, cut: Iterable[Node]) -> int:
        """The activation memory of a cut: each storage once, and no inputs."""
        sizes = {get_node_storage(node): storage_bytes(node) for node in cut}
        return sum(size for storage, size in sizes.items() if storage not in self._input_storages)

    def recomputed_by(self, cut: Iterable[Node]) -> set[Node]:
        """The nodes of the forward pass that the backward pass runs again."""
        saved, waiting = set(cut), self.returned()[1]
        needed: set[Node] = set()
        while waiting:
            if (node := waiting.pop()) not in saved and node not in needed:
                needed.add(node)
                waiting += node.all_input_nodes
        return needed.intersection(self.forward)

    def span_of(self, cut: Iterable[Node]) -> int:
        """A cut's size as PyTorch counts it: less all the inputs, even those that it drops."""
        return sum(map(size_of, cut)) - sum(map(size_of, self.inputs))

    def stock_cut(self, share: float) -> list[Node]:
        """PyTorch's choice at an ``activation_memory_budget``. It may call the solver."""
        return choose_saved_values_set(self.graph, self.info, share)

    def stock_cuts(
        self, shares: Iterable[float], flops: Callable[[Node], int] | None = None
    ) -> dict[float, list[Node]]:
        """PyTorch's own choice at each share, by its default solver. For ``flops``, see below."""
        with self.planning_often("dp", flops):
            return {share: list(self.stock_cut(share)) for share in shares}

    @contextmanager
    def planning_often(
        self, solver: "str | Chooser", flops: Callable[[Node], int] | None
    ) -> Iterator[None]:
        """Let PyTorch plan with a solver, and remember its cuts.

        Given ``flops``, it uses those prices, and takes attention on the CPU to be costly.
        """
        solved: dict[object, Any] = {}

        def solve_once(joint: Any, info: Any, options: Any, allowed: Any = None) -> Any:
            # Every budget starts with the same three cuts.
            key = repr(options), frozenset(allowed or ())
            if key not in solved:
                solved[key] = solve_min_cut(joint, info, options, allowed)
            return solved[key]

        changes: dict[str, Any] = {"solve_min_cut": solve_once}
        if flops:
            changes["get_default_op_list"] = _with_costly(CPU_ATTENTION)
            changes["estimate_runtime"] = lambda node: max(flops(node), 1)
        with (
            mock.patch.multiple(partitioners, **changes),
            config.patch(activation_memory_budget_solver=solver),
        ):
            yield

    @cached_property
    def fastest_cut(self) -> list[Node]:
        """What PyTorch saves when it has no budget."""
        return self.stock_cut(1)

    @property
    def full_memory(self) -> int:
        """The bytes that a share of 1 stands for. PyTorch ignores shares where this is 0."""
        return max(self.span_of(self.fastest_cut), 0)

    def cheap_cuts(self) -> Iterator[list[Node]]:
        """The cuts that recompute no knapsack item, from the fastest to the smallest."""
        yield self.fastest_cut
        yield self._min_cut(allowlist=config.ban_recompute_not_in_allowlist)[0]
        yield self.cut_with_all_items

    @property
    def cut_with_all_items(self) -> list[Node]:
        """The smallest cut that recomputes no knapsack item."""
        return self._cut_and_bans[0]

    @property
    def items(self) -> list[Node]:
        """The nodes that PyTorch offers to its knapsack, in its order."""
        offered = [
            node
            for node in self._cut_and_bans[1]
            if node.op == "call_function" and self.feeds_backward(node) and not _is_pinned(node)
            if get_node_storage(node) not in self._input_storages
        ]
        return sorted(offered, key=size_of, reverse=True)

    def cut_without(self, items: Collection[Node]) -> list[Node]:
        """PyTorch's cut once it may recompute these items."""
        return self._min_cut(items)[0]

    def flow_network(self) -> Flow:
        """The network of `cut_without`, with no item left out. It is read, and not solved."""
        with mock.patch("networkx.minimum_cut", return_value=(0, ((), ()))) as solver:
            banned = list(self._min_cut()[1])
        network, source, sink = solver.call_args.args
        edges = [edge for edge in network.edges(data="capacity") if edge[0] != source]
        named = {node: (f"{node.name}_in", f"{node.name}_out") for node in self.graph.nodes}
        ends = {node: edge for node, edge in named.items() if network.has_edge(*edge)}
        return Flow(edges, sink, banned, ends)

    @cached_property
    def _cut_and_bans(self) -> tuple[list[Node], Iterable[Node]]:
        return self._min_cut()

    def _min_cut(
        self, recomputable: Any = None, *, allowlist: bool = False
    ) -> tuple[list[Node], Iterable[Node]]:
        options = MinCutOptions(
            ban_if_used_far_apart=False,
            ban_if_long_fusible_chains=False,
            ban_if_materialized_backward=False,
            ban_if_not_in_allowlist=allowlist,
            ban_if_reduction=config.ban_recompute_reductions,
        )
        return solve_min_cut(self.graph, self.info, options, recomputable)


def _is_pinned(node: Node) -> bool:
    return node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE


class Chooser(CustomKnapsackSolver):
    """A knapsack solver that is asked about every graph, at every budget."""

    def _warn_of_region_budget(self, share: float) -> None:
        """Called when the model's ``region_activation_memory_budget`` overrides the share."""

    @abstractmethod
    def choose_cut(self, graph: JointGraph, share: float) -> list[Node]:
        """Return what to save, given the ``activation_memory_budget`` in force."""

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[list[int], list[int]]:
        """PyTorch's knapsack hook. Only `JointGraph.stock_cut` with a share below 1 calls it."""
        raise NotImplementedError

    def uuid(self) -> str | None:
        """No cache key, so that a cached plan never replaces this one."""
        return None


class Buffers(NamedTuple):
    """The indices of the buffers among a graph's inputs, and of those that must be copied."""

    all: set[int]
    to_copy: set[int]


BUFFERS: ContextVar[Buffers | None] = ContextVar("buffers", default=None)


def _with_costly(operator: Any) -> Callable[[], Any]:
    kinds = partitioners.get_default_op_list()
    more = replace(kinds, compute_intensive_ops=kinds.compute_intensive_ops | {operator})
    return lambda: more


def _choose_cut(joint_graph: Graph, node_info: NodeInfo, memory_budget: float = 1) -> list[Node]:
    chooser: object = config.activation_memory_budget_solver
    if not (isinstance(chooser, Chooser) and 0 <= memory_budget <= 1):
        return choose_saved_values_set(joint_graph, node_info, memory_budget)
    if memory_budget != config.activation_memory_budget:
        chooser._warn_of_region_budget(memory_budget)
    # PyTorch takes cuDNN's attention, the default on an H100, to be free to recompute.
    costly = _with_costly(torch.ops.aten._scaled_dot_product_cudnn_attention)
    with mock.patch.object(partitioners, "get_default_op_list", costly):
        graph, buffers = JointGraph(joint_graph, node_info), BUFFERS.get()
        at_risk = graph.buffers_at_risk(buffers.all if buffers else ())
        cut = chooser.choose_cut(graph, memory_budget)
    if buffers:
        kept = set(map(get_node_storage, cut))
        buffers.to_copy.update(n for node, n in at_risk.items() if get_node_storage(node) in kept)
    return cut


# If PyTorch stopped calling the wrapper, dropout would be redrawn without any error.
_partition = partitioners.min_cut_rematerialization_partition
if "choose_saved_values_set" not in _partition.__code__.co_names:
    raise ImportError("the partitioner no longer calls choose_saved_values_set")
partitioners.choose_saved_values_set = _choose_cut

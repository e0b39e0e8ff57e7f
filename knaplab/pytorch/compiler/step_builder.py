"""Turn PyTorch's joint graph into a `Step`, and a plan back into the nodes to save."""

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from knaplab.errors import InvalidProblem
from knaplab.peak import Step
from knaplab.peak.graph.saved_set import PeakPlan
from knaplab.pytorch.compiler.graphs import is_random, module_path, outputs_of
from knaplab.pytorch.costs import can_run_on_zeros, estimated_workspace, flops_of, peak_on_zeros
from knaplab.pytorch.measuring import device_of
from knaplab.pytorch.private.partitioner import (
    JointGraph,
    is_alias,
    is_checkpointed,
    is_mutation,
    is_operator,
    storage_bytes,
)
from knaplab.pytorch.private.shape_only import layout_of, real_tensors

aten = torch.ops.aten


class Workspaces:
    """Measures scratch memory by running a node on zeros, once for each operator and layout."""

    def __init__(self) -> None:
        self._peaks: dict[str, int | None] = {}

    def __call__(self, node: fx.Node) -> int:
        """The bytes that a node allocates beyond the results that are used."""
        values = (result.meta.get("val") for result in outputs_of([node]))
        results = [value for value in values if isinstance(value, Tensor)]
        inputs = [arg.meta.get("val") for arg in node.all_input_nodes]
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if not (results and is_operator(node) and can_run_on_zeros(node.target)):
            return 0
        sizes = (size for tensor in tensors + results for size in tensor.shape)
        if len(tensors) < len(inputs) or any(isinstance(size, torch.SymInt) for size in sizes):
            return 0
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda a: layout_of(a.meta["val"]))
        key = repr((node.target, args, kwargs))
        if key not in self._peaks:
            with real_tensors():
                self._peaks[key] = peak_on_zeros(node.target, args, kwargs, device_of(results))
        made, peak = sum(result.untyped_storage().nbytes() for result in results), self._peaks[key]
        if peak is None:
            return estimated_workspace(str(node.target), tensors, made)
        return max(peak - made, 0)


class NoFixedSize(InvalidProblem):
    """A tensor's size is known only when the step runs."""


@dataclass(frozen=True)
class StepWithNodes:
    """A step, with the node behind each of its tensors, and the inputs that it writes to."""

    step: Step
    inputs: list[fx.Node]
    tensors: list[fx.Node]
    mutated: list[fx.Node]
    tensors_of: Callable[[Iterable[fx.Node]], list[int]]

    def nodes_saved_by(self, plan: PeakPlan) -> list[fx.Node]:
        """What PyTorch must save to follow a plan. It drops the inputs that go unused."""
        return [*self.inputs, *(self.tensors[tensor] for tensor in plan.saved)]


def build_step(
    joint: JointGraph,
    fused: bool,
    cuts: Mapping[str, Mapping[float, list[fx.Node]]],
    workspace: Workspaces | None = None,
    **description: Any,
) -> StepWithNodes:
    """Describe a joint graph as a step, after two rewrites that change no result.

    ``fused`` says whether the backend fuses pointwise operations, and ``cuts`` has the nodes of the
    step's "stock" and "ours". ``description`` is its ``title`` and ``about``.
    """
    forward = set(joint.forward)
    renamed = _split_dropout(joint.graph, forward)
    table = _table_of(joint, forward, reorders=True)
    ops = table.ops
    sizes = [_fixed_bytes(node) for node in table.tensors]
    for name, by_share in cuts.items():
        description[name] = {
            share: table.tensors_of(renamed.get(node, node) for node in cut)
            for share, cut in by_share.items()
        }
    return _step_of(
        joint,
        table,
        forward,
        fused,
        size=sizes,
        flops=[*map(flops, ops), 0],
        workspace=[*(workspace(node) if workspace else 0 for node in ops), 0],
        parameter_bytes=sum(map(_fixed_bytes, joint.parameters)),
        **description,
    )


def step_as_it_is(joint: JointGraph, fused: bool) -> StepWithNodes:
    """Describe a joint graph's memory, and leave it alone. A dynamic size is its first value."""
    forward = set(joint.forward)
    table = _table_of(joint, forward, reorders=False)
    zeros = [0] * (len(table.ops) + 1)
    sizes = list(map(storage_bytes, table.tensors))
    return _step_of(joint, table, forward, fused, size=sizes, flops=zeros, workspace=zeros)


def _table_of(joint: JointGraph, forward: set[fx.Node], *, reorders: bool) -> "_StepBuilder":
    backward = joint.backward | {
        node for node in joint.graph.nodes if node not in forward and is_random(node)
    }
    early, late = _hoisted(joint.graph, backward)
    for node in (*early, *late) if reorders else ():
        joint.graph.output_node().prepend(node)
    tangents = [node for node in joint.graph.find_nodes(op="placeholder") if node in backward]
    table = _StepBuilder()
    for node in early:
        table.add(node)
    table.first_backward = len(table.ops)
    for node in (*tangents, *late):
        table.add(node, is_tangent=node in tangents)
    return table


def _step_of(
    joint: JointGraph, table: "_StepBuilder", forward: set[fx.Node], fused: bool, **columns: Any
) -> StepWithNodes:
    ops, (outputs, gradients) = table.ops, map(table.tensors_of, joint.returned())
    rules = [_rule(ops[table.producer[n]], value, table) for n, value in enumerate(table.tensors)]
    step = Step(
        # A final operation returns the gradients, and so keeps them alive.
        ops=[*map(_name, ops), "return"],
        modules=[*_modules(ops), ""],
        reads=[*table.reads, gradients],
        first_backward=table.first_backward,
        producer=table.producer,
        outputs=outputs,
        gradients=gradients,
        never_recomputed=[tensor for tensor, rule in enumerate(rules) if rule == "save"],
        never_saved=[tensor for tensor, rule in enumerate(rules) if rule == "recompute"],
        movable=[op for op in range(table.first_backward) if ops[op] not in forward],
        pointwise=[op for op, node in enumerate(ops) if fused and _is_pointwise(node)],
        reductions=[op for op, node in enumerate(ops) if fused and _has_tag(node, "reduction")],
        **columns,
    )
    return StepWithNodes(step, joint.inputs, table.tensors, [*table.mutated], table.tensors_of)


def flops(node: fx.Node) -> int:
    if node.op != "call_function":
        return 0
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda arg: arg.meta.get("val"))
    return flops_of(node.target, args, kwargs, node.meta.get("val"))


@dataclass
class _StepBuilder:
    """The operations and tensors found so far."""

    ops: list[fx.Node] = field(default_factory=list)
    reads: list[list[int]] = field(default_factory=list)
    tensors: list[fx.Node] = field(default_factory=list)
    producer: list[int] = field(default_factory=list)
    index: dict[fx.Node, int] = field(default_factory=dict)
    mutated: set[fx.Node] = field(default_factory=set)
    first_backward: int = 0

    def add(self, node: fx.Node, *, is_tangent: bool = False) -> None:
        if is_mutation(node):
            self.mutated.add(_base(node.all_input_nodes[0]))
        elif node in self.index or _base(node) is not node or node.target is operator.getitem:
            return
        if node.op != "call_function" and not is_tangent:
            return
        self.reads.append(self.tensors_of(node.all_input_nodes))
        for value in () if is_alias(node) else outputs_of([node]):
            self.index[value] = len(self.tensors)
            self.tensors.append(value)
            self.producer.append(len(self.ops))
        self.ops.append(node)

    def tensors_of(self, nodes: Iterable[fx.Node]) -> list[int]:
        return sorted({self.index[base] for base in map(_base, nodes) if base in self.index})


def _base(node: fx.Node) -> fx.Node:
    """The node that allocated the storage behind a view."""
    source = node.all_input_nodes[0] if node.target is operator.getitem else node
    return _base(source.all_input_nodes[0]) if is_alias(source) else node


def _rule(op: fx.Node, value: fx.Node, table: _StepBuilder) -> str | None:
    """Whether a tensor must be saved ("save") or recomputed ("recompute")."""
    if CheckpointPolicy.MUST_SAVE in (op.meta.get("recompute"), value.meta.get("recompute")):
        return "save"
    if is_checkpointed(op):  # PyTorch replays the generator for a random operation in there.
        return "recompute"
    if isinstance(value.meta.get("val"), torch.SymFloat | torch.SymBool):
        return "recompute"
    if is_random(op) or not is_operator(op):
        return "save"
    if any(_base(arg) in table.mutated for arg in op.all_input_nodes):
        # By the backward pass the input has changed. Batch norm's first three results, in
        # training, do not depend on the running statistics that it updates.
        normalises = _name(op) == "_native_batch_norm_legit_functional" and op.args[5] is True
        return None if normalises and value.args[1] in (0, 1, 2) else "save"
    return None


def _split_dropout(graph: fx.Graph, forward: set[fx.Node]) -> dict[fx.Node, fx.Node]:
    """Make each dropout's result from its mask, so that the mask alone need be kept."""

    def multiply(left: Any, right: Any, like: fx.Node) -> fx.Node:
        with graph.inserting_before(like):
            product = graph.call_function(aten.mul.Tensor, (left, right))
        product.meta.update(like.meta, val=torch.empty_like(like.meta["val"]))
        product.meta.pop("recompute", None)
        forward.add(product)
        return product

    renamed = {}
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        source, chance, training = node.args
        picks = {pick.args[1]: pick for pick in node.users}
        if len(picks) < 2 or node not in forward or is_checkpointed(node):
            continue
        result, mask = picks[0], picks[1]
        drops = training is not False and isinstance(chance, float) and chance < 1
        product = source.meta["val"] * mask.meta["val"]
        same_layout = product.stride() == result.meta["val"].stride()
        if drops and same_layout and graph.output_node() not in result.users:
            node.append(mask)
            renamed[result] = multiply(multiply(source, mask, result), 1 / (1 - chance), result)
            result.replace_all_uses_with(renamed[result])
    return renamed


def _hoisted(graph: fx.Graph, backward: set[fx.Node]) -> tuple[list[fx.Node], list[fx.Node]]:
    """The nodes that need no gradient, in an order for the front of the graph, and the rest.

    From there, PyTorch runs such a node only when the backward pass needs it.
    """
    early: list[fx.Node] = []
    late: list[fx.Node] = []
    place: dict[fx.Node, tuple[int, int]] = {}
    for index, node in enumerate(graph.nodes):
        if node.op in ("placeholder", "output"):
            continue
        if node in backward or any(arg in backward for arg in node.all_input_nodes):
            backward.add(node)
            late.append(node)
            continue
        # It follows its last input, so that saving it keeps no input alive for longer.
        inputs = (place[arg][0] for arg in node.all_input_nodes if arg in place)
        is_hoisted = bool(late) and not is_mutation(node) and not is_random(node)
        place[node] = max(inputs, default=index) if is_hoisted else index, index
        early.append(node)
    early.sort(key=place.__getitem__)
    return early, late


def _name(node: fx.Node) -> str:
    if node.op == "placeholder":
        return "gradient of an output"
    target: Any = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target))


def _modules(ops: list[fx.Node]) -> list[str]:
    """Each operation's module path. A backward operation has that of its forward operation."""
    paths = [module_path(node) for node in ops]
    by_number = {
        node.meta["seq_nr"]: path
        for node, path in zip(ops, paths, strict=True)
        if path and "seq_nr" in node.meta
    }
    return [
        path or by_number.get(node.meta.get("seq_nr"), "")
        for node, path in zip(ops, paths, strict=True)
    ]


def _has_tag(node: fx.Node, tag: str) -> bool:
    return getattr(torch.Tag, tag) in getattr(node.target, "tags", ())


def _is_pointwise(node: fx.Node) -> bool:
    lowered = ("convert_element_type", "full", "iota", "slice_scatter", "select_scatter", "cat")
    return _has_tag(node, "pointwise") or _name(node) in lowered


def _fixed_bytes(node: fx.Node) -> int:
    value = node.meta.get("val")
    if not isinstance(value, torch.Tensor):
        return 0
    size = value.untyped_storage().nbytes()
    if not isinstance(size, int):
        raise NoFixedSize(
            f"The size of {_name(node)} in {module_path(node) or 'the model'} is not fixed: it "
            "depends on the data, or on a dimension marked dynamic. compile(peak=) needs fixed "
            "shapes, and kt.checkpoint does not."
        )
    return size

"""The private API that planning for the peak needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, cast
from unittest import mock

import torch
from torch._dynamo import exc
from torch._functorch import config, partitioners
from torch._functorch.partitioners import get_default_op_list, solve_min_cut
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.fx import Node

from knaplab.pytorch.internals import JointGraph

CPU_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def stock_cuts(
    graph: JointGraph, shares: Iterable[float], flops: Callable[[Node], int] | None = None
) -> dict[float, list[Node]]:
    """PyTorch's own choice at each ``activation_memory_budget``.

    Given ``flops``, it uses those prices, and treats attention on the CPU as costly, as on CUDA.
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
        kinds = get_default_op_list()
        fair = replace(kinds, compute_intensive_ops=kinds.compute_intensive_ops | {CPU_ATTENTION})
        changes["get_default_op_list"] = lambda: fair
        changes["estimate_runtime"] = lambda node: max(flops(node), 1)
    with (
        mock.patch.multiple(partitioners, **changes),
        config.patch(activation_memory_budget_solver="dp"),
    ):
        return {share: list(graph.stock_cut(share)) for share in shares}


def backward_nodes(graph: JointGraph) -> set[Node]:
    """The nodes that only the backward pass can run, with the gradients that it is given."""
    return set(graph.info.tangents_closure)


def returned_nodes(graph: JointGraph) -> tuple[list[Node], list[Node]]:
    """What the forward pass returns, and the gradients that the backward pass returns."""
    nodes = graph.graph.output_node().all_input_nodes
    gradients = graph.info.required_bw_nodes
    return [n for n in nodes if n not in gradients], [n for n in nodes if n in gradients]


def parameter_nodes(graph: JointGraph) -> list[Node]:
    """The inputs that are parameters or buffers."""
    return list(graph.info.static_lifetime_input_nodes)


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


def compiling_both_passes() -> AbstractContextManager[Any]:
    """Compile the backward pass with the forward pass, and not when it first runs."""
    return config.patch(force_non_lazy_backward_lowering=True)  # type: ignore[no-any-return]


def real_tensors() -> AbstractContextManager[Any]:
    """Leave the mode without data in which the compiler runs."""
    return unset_fake_temporarily()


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


class NotOneGraph(Exception):
    """Dynamo met a graph break, or will compile no more graphs for this model."""


@contextmanager
def one_graph() -> Iterator[None]:
    """Keep DDP from splitting a graph, and raise a backend's own error without Dynamo's wrapper."""
    try:
        with torch._dynamo.config.patch(optimize_ddp=False):
            yield
    except exc.BackendCompilerFailed as error:
        if type(error.inner_exception).__module__.startswith("knaplab"):
            raise error.inner_exception from None
        raise
    except exc.FailOnRecompileLimitHit as error:
        limit = torch._dynamo.config.recompile_limit
        raise NotOneGraph(
            f"it has met over {limit} kinds of input, and each needs a plan of its own. Pad the "
            "inputs to fewer shapes, or raise torch._dynamo.config.recompile_limit."
        ) from error
    except (exc.Unsupported, exc.UserError) as error:
        raise NotOneGraph(
            f"it breaks the graph ({str(error).splitlines()[0]}). Remove the break, which the "
            "error above locates, or use budget=."
        ) from error

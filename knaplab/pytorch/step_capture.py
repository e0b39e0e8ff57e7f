"""Record a model's training step, with PyTorch's own plans for it, without running it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from knaplab.errors import InvalidProblem
from knaplab.peak import Step
from knaplab.pytorch import stand_ins
from knaplab.pytorch.graphs.recording import flops, record
from knaplab.pytorch.graphs.tracing import describe_call, trace
from knaplab.pytorch.graphs.workspace import Workspaces
from knaplab.pytorch.private.dynamo import Backend
from knaplab.pytorch.private.partitioner import JointGraph
from knaplab.pytorch.private.profiler import is_profiling
from knaplab.pytorch.private.tensors import uncompiled

STOCK_BUDGETS = tuple(percent / 100 for percent in range(0, 101, 5))


def step_recorder(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    backend: Backend,
    title: str,
    *,
    fair: bool = True,
) -> Callable[[JointGraph, Sequence[float]], Step]:
    """Return a function that records a graph, which it rewrites, with PyTorch's plans at budgets.

    With ``fair``, PyTorch's planner prices attention on the CPU as it does on CUDA. Workspaces are
    found by running single operations, so a model on the meta device has none.
    """
    tensors = stand_ins.tensors_of(model, (args, kwargs))
    is_real = all(tensor.device.type in ("cpu", "cuda") for tensor in tensors)
    workspaces = Workspaces() if is_real and not is_profiling() else None
    about = {"torch": str(torch.__version__), **describe_call(args, kwargs, backend)}
    about["workspaces"] = "measured" if workspaces else "not counted"

    def record_step(graph: JointGraph, budgets: Sequence[float]) -> Step:
        stock = graph.stock_cuts(budgets, flops if fair else None)
        fused = backend == "inductor"
        return record(
            graph, fused=fused, workspace=workspaces, stock=stock, title=title, about=about
        ).step

    return record_step


def capture_step(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    backend: Backend = "aot_eager",
    title: str = "",
    budgets: Sequence[float] = STOCK_BUDGETS,
    fair: bool = True,
    progress: Callable[[str], None] = lambda _: None,
) -> Step:
    """Return the step of a model that is one graph, with what PyTorch saves at each budget."""
    model = uncompiled(model)
    record_step = step_recorder(model, args, kwargs, backend, title, fair=fair)

    def inspect(graph: JointGraph) -> Step:
        progress("asking PyTorch's planner for its plan at each budget")
        return record_step(graph, budgets)

    progress("tracing the forward and backward pass")
    with torch.enable_grad():
        graphs = trace(model, args, kwargs, inspect, backend)
    if (runs := sum(graph.calls for graph in graphs)) != 1:
        raise InvalidProblem(
            f"A step is one graph with a backward pass, and this model runs {runs}. "
            "torch.compile(model, fullgraph=True) shows where a graph breaks."
        )
    return graphs[0].result

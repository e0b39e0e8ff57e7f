"""Record a model's training step, with PyTorch's own plans for it, without running it."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from knaplab.errors import InvalidProblem
from knaplab.peak import Step
from knaplab.pytorch import stand_ins
from knaplab.pytorch import step_internals as internals
from knaplab.pytorch.internals import Backend, JointGraph
from knaplab.pytorch.step_graph import flops, record
from knaplab.pytorch.step_workspace import Workspaces
from knaplab.pytorch.tracing import trace

STOCK_BUDGETS = tuple(percent / 100 for percent in range(0, 101, 5))


def recorder(
    model: Callable[..., Any], inputs: Any, backend: Backend, title: str, about: dict[str, str]
) -> Callable[..., Step]:
    """Return a function from a graph, which it rewrites, and PyTorch's cuts to a step.

    Workspaces are found by running single operations, so a model on the meta device has none.
    """
    is_real = all(t.device.type in ("cpu", "cuda") for t in stand_ins.tensors_of(model, inputs))
    workspaces = Workspaces() if is_real and not internals.is_profiling() else None
    about = {"torch": str(torch.__version__), **about}
    about["workspaces"] = "measured" if workspaces else "not counted"

    def record_graph(graph: JointGraph, stock: dict[float, Any] | None = None) -> Step:
        fused = backend == "inductor"
        return record(
            graph, fused=fused, workspace=workspaces, stock=stock, title=title, about=about
        ).step

    return record_graph


def capture_step(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    backend: Backend = "aot_eager",
    title: str = "",
    about: dict[str, str] | None = None,
    budgets: Iterable[float] = STOCK_BUDGETS,
    fair: bool = True,
    progress: Callable[[str], None] = lambda _: None,
) -> Step:
    """Return the step of a model that is one graph, with what PyTorch saves at each budget.

    With ``fair``, PyTorch's planner prices attention on the CPU as it does on CUDA.
    """
    record_graph = recorder(model, (args, kwargs), backend, title, about or {})

    def inspect(graph: JointGraph) -> Step:
        progress("asking PyTorch's planner for its plan at each budget")
        return record_graph(graph, internals.stock_cuts(graph, budgets, flops if fair else None))

    progress("tracing the forward and backward pass")
    with torch.enable_grad():
        graphs = trace(model, args, kwargs, inspect, backend)
    if (runs := sum(graph.calls for graph in graphs)) != 1:
        raise InvalidProblem(
            f"A step is one graph with a backward pass, and this model runs {runs}. "
            "torch.compile(model, fullgraph=True) shows where a graph breaks."
        )
    return graphs[0].result

"""The knapsacks that `torch.compile` would solve for a model, and its training steps."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch

from knaplab.errors import InvalidProblem, PlanWarning
from knaplab.peak import Step
from knaplab.problem import Problem
from knaplab.pytorch import stand_ins
from knaplab.pytorch.compiler.graphs import Knapsack, trace, unpriced_ops
from knaplab.pytorch.compiler.step_builder import NoFixedSize, Workspaces, build_step, flops
from knaplab.pytorch.private.dynamo import Backend
from knaplab.pytorch.private.eager import is_profiling, tensors_in, uncompiled
from knaplab.pytorch.private.partitioner import JointGraph

STARTING_BUDGET = "30%"
STOCK_BUDGETS = tuple(percent / 100 for percent in range(0, 101, 5))


@dataclass(frozen=True)
class Capture:
    """What `capture` found.

    Attributes
    ----------
    problems
        One for each graph that has something to decide, in the order that they first run.
    unpriced_ops
        Costly operations that PyTorch prices at 1 FLOP.
    steps
        Each graph whose sizes are fixed, for `knaplab.peak`.
    """

    problems: list[Problem]
    unpriced_ops: list[str]
    steps: list[Step]


def capture(
    model: Callable[..., Any],
    /,
    *args: Any,
    backend: Backend = "inductor",
    stock_budgets: Sequence[float] = (),
    **kwargs: Any,
) -> Capture:
    """Return the knapsacks of ``torch.compile(model, backend=backend)(*args, **kwargs)``.

    No training step runs: the model, its gradients, the random state and PyTorch's settings stay
    as they were. The model and the inputs may be on the meta device.

    Parameters
    ----------
    model
        A module or a function. It may return a loss, tensors or a Hugging Face output.
    backend
        As in `torch.compile`. Each backend breaks operations down in its own way, and so has its
        own items.
    stock_budgets
        The values of ``activation_memory_budget`` whose plans the steps keep, for comparison.
    """
    return capture_as(model, args, kwargs, backend=backend, stock_budgets=stock_budgets)


def capture_as(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    backend: Backend,
    stock_budgets: Sequence[float] = (),
    title: str = "",
    fair: bool = True,
    progress: Callable[[str], None] = lambda _: None,
    step_only: bool = False,
) -> Capture:
    """`capture`, with the options that the command line and the benchmark need.

    Parameters
    ----------
    fair
        Whether PyTorch's planner prices attention on the CPU as it does on CUDA.
    step_only
        Skip the knapsacks, and require one graph with fixed sizes.
    """
    if not callable(model):
        raise TypeError(f"model is {model!r:.60}: give a torch.nn.Module or a function.")
    if not all(isinstance(share, int | float) and 0 <= share <= 1 for share in stock_budgets):
        raise InvalidProblem(f"stock_budgets is {stock_budgets!r:.60}: give shares from 0 to 1.")
    model = uncompiled(model)
    title = title or getattr(model, "__name__", type(model).__name__)
    about = {"backend": getattr(backend, "__name__", str(backend)), "inputs": _shapes(args, kwargs)}
    tensors = stand_ins.tensors_of(model, (args, kwargs))
    if weights := [tensor for tensor in tensors if tensor.is_floating_point()]:
        about["precision"] = str(max(weights, key=torch.numel).dtype).removeprefix("torch.")
        if autocast := [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]:
            lower = str(torch.get_autocast_dtype(autocast[0])).removeprefix("torch.")
            about["precision"] += f" under {lower} autocast"
    # Workspaces are found by running single operations, so a model on the meta device has none.
    is_real = all(tensor.device.type in ("cpu", "cuda") for tensor in tensors)
    workspaces = Workspaces() if is_real and not is_profiling() else None
    counted = {"workspaces": "measured" if workspaces else "not counted"}
    described: dict[str, Any] = {
        "title": title,
        "about": {"torch": str(torch.__version__), **about, **counted},
    }

    def inspect(graph: JointGraph) -> tuple[Problem | None, list[str], Step | None]:
        problem, unpriced, step = None, [], None
        if not step_only:
            progress(f"finding the items among {len(graph.forward):,} operations")
            knapsack, reach = Knapsack(graph, graph.items), _knapsack_reach(graph)
            problem = knapsack.problem(
                STARTING_BUDGET, knapsack_used_up_to=reach, title=title, about=about
            )
            unpriced = unpriced_ops(graph)
        if stock_budgets:
            progress("asking PyTorch's planner for its plan at each budget")
        with nullcontext() if step_only else suppress(NoFixedSize):
            stock = graph.stock_cuts(stock_budgets, flops if fair else None)
            step = build_step(graph, backend == "inductor", stock, workspaces, **described).step
        return problem, unpriced, step

    progress("tracing the forward and backward pass")
    with torch.enable_grad():
        graphs = trace(model, args, kwargs, inspect, backend)
    if step_only and (runs := sum(graph.calls for graph in graphs)) != 1:
        raise InvalidProblem(
            f"A step is one graph with a backward pass, and this model runs {runs}. "
            "torch.compile(model, fullgraph=True) shows where a graph breaks."
        )
    if not graphs:
        raise InvalidProblem(
            f"torch.compile made no graph with a backward pass of {title}. It needs a parameter or "
            "an input that requires a gradient, and a backend that plans memory, such as "
            "'inductor' or 'aot_eager'."
        )
    found = [graph.result for graph in graphs]
    unpriced = sorted({op for _, ops, _ in found for op in ops})
    if unpriced:
        warnings.warn(
            f"PyTorch prices {', '.join(unpriced)} at 1 FLOP, so plans recompute that work as if "
            "it were free. torch.utils.flop_counter.register_flop_formula gives it a price.",
            PlanWarning,
            stacklevel=3,
        )
    problems = [problem for problem, _, _ in found if problem]
    if len(problems) > 1:
        problems = [p._described(title=f"{title}, graph {n}") for n, p in enumerate(problems, 1)]
    return Capture(problems, unpriced, [step for _, _, step in found if step])


def capture_step(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    backend: Backend = "aot_eager",
    **options: Any,
) -> Step:
    """Return the step of a model that is one graph, with what PyTorch saves at each budget."""
    options |= {"stock_budgets": STOCK_BUDGETS, "step_only": True}
    return capture_as(model, args, kwargs, backend=backend, **options).steps[0]


def _shapes(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    labelled = [("", value) for value in args] + list(kwargs.items())
    return ", ".join(
        f"{label} {list(tensor.shape)}".strip()
        for label, value in labelled
        for tensor in tensors_in(value)
    )


def _knapsack_reach(graph: JointGraph) -> float:
    """The share of full memory above which a cut that saves every item fits."""
    if not graph.full_memory:
        return 0.0
    share = graph.span_of(graph.cut_with_all_items) / graph.full_memory
    return round(min(max(share, 0.0), 1.0), 3)

"""The knapsacks that `torch.compile` would solve for a model, and its training steps."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from knaplab.errors import InvalidProblem, PlanWarning
from knaplab.peak import Step
from knaplab.problem import Problem
from knaplab.pytorch import stand_ins
from knaplab.pytorch.compiler.graphs import Knapsack, has_attention, trace, unpriced_ops
from knaplab.pytorch.compiler.solver import Solver
from knaplab.pytorch.compiler.step_builder import NoFixedSize, Workspaces, build_step, flops
from knaplab.pytorch.private.dynamo import Backend
from knaplab.pytorch.private.eager import is_profiling, tensors_in, uncompiled
from knaplab.pytorch.private.partitioner import JointGraph

STARTING_BUDGET = "30%"
STOCK_BUDGETS = tuple(percent / 100 for percent in range(0, 101, 5))
_CPU_ATTENTION = (
    "Attention was traced with the CPU's kernels, which with dropout keep scores that a GPU never "
    "stores. For what a GPU poses, capture with kernels='cuda'."
)


class _Captured(NamedTuple):
    problem: Problem | None
    unpriced: list[str]
    step: Step | None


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
    kernels: str | None = None,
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
    kernels
        "cuda" traces the attention and dropout of a recent GPU, with no GPU. The default is the
        kernels of the model's own device, which for the meta device are the CPU's.
    stock_budgets
        The values of ``activation_memory_budget`` at which the steps keep PyTorch's plan and ours.
    """
    options: dict[str, Any] = {"kernels": kernels, "stock_budgets": stock_budgets}
    return capture_as(model, args, kwargs, backend=backend, **options)


def capture_as(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    backend: Backend,
    kernels: str | None = None,
    stock_budgets: Sequence[float] = (),
    title: str = "",
    fair: bool = True,
    progress: Callable[[str], None] = lambda _: None,
    step_only: bool = False,
    with_ours: bool = True,
) -> Capture:
    """`capture`, with the options that the command line and the benchmark need.

    Parameters
    ----------
    fair
        Whether PyTorch's planner prices attention on the CPU as it does on CUDA.
    step_only
        Skip the knapsacks, and require one graph with fixed sizes.
    with_ours
        Whether the steps get our plans too, at the ``stock_budgets``.
    """
    if not callable(model):
        raise TypeError(f"model is {model!r:.60}: give a torch.nn.Module or a function.")
    if not all(isinstance(share, int | float) and 0 <= share <= 1 for share in stock_budgets):
        raise InvalidProblem(f"stock_budgets is {stock_budgets!r:.60}: give shares from 0 to 1.")
    model = uncompiled(model)
    title = title or getattr(model, "__name__", type(model).__name__)
    tensors = stand_ins.tensors_of(model, (args, kwargs))
    own = "cuda" if any(tensor.is_cuda for tensor in tensors) else "cpu"
    if kernels not in (None, own, "cuda"):
        choices = "'cuda', as the model is on a GPU" if own == "cuda" else "'cpu' or 'cuda'"
        raise InvalidProblem(f"kernels is {kernels!r:.60}: give {choices}.")
    kernels = kernels or own
    about = {"backend": getattr(backend, "__name__", str(backend)), "inputs": _shapes(args, kwargs)}
    about |= _precision(tensors) | {"kernels": kernels}
    # Workspaces are found by running single operations, so they need data and the real kernels.
    is_real = all(tensor.device.type in ("cpu", "cuda") for tensor in tensors) and kernels == own
    workspaces = Workspaces() if is_real and not is_profiling() else None
    prices = flops if fair else None

    def inspect(graph: JointGraph) -> _Captured:
        problem, step, unpriced = None, None, [] if step_only else unpriced_ops(graph)
        cpu_attention = _CPU_ATTENTION * (kernels == "cpu" and has_attention(graph))
        if not step_only:
            progress(f"finding the items among {len(graph.forward):,} operations")
            knapsack, reach = Knapsack(graph, graph.items), _knapsack_reach(graph)
            described = about | _warning(_of_unpriced(unpriced), cpu_attention)
            problem = knapsack.problem(
                STARTING_BUDGET, knapsack_used_up_to=reach, title=title, about=described
            )
        if stock_budgets:
            progress("asking PyTorch's planner for its plan at each budget")
        cuts = {"stock": graph.stock_cuts(stock_budgets, prices)}
        if stock_budgets and with_ours:
            progress("finding our plan at each budget")
            cuts["ours"] = _our_cuts(graph, stock_budgets, prices)
        described = {"torch": str(torch.__version__), **about, **_warning(cpu_attention)}
        described["workspaces"] = "measured" if workspaces else "not counted"
        with nullcontext() if step_only else suppress(NoFixedSize):
            is_fused = backend == "inductor"
            step = build_step(graph, is_fused, cuts, workspaces, title=title, about=described).step
        return _Captured(problem, unpriced, step)

    progress("tracing the forward and backward pass")
    with torch.enable_grad():
        graphs = trace(model, args, kwargs, inspect, backend, as_gpu=kernels != own)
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
    return _gathered([graph.result for graph in graphs], title)


def _gathered(found: list[_Captured], title: str) -> Capture:
    """Join the graphs' results, and warn of what a user could overlook in them."""
    unpriced = sorted({op for each in found for op in each.unpriced})
    problems = [each.problem for each in found if each.problem]
    cpu_attention = any(_CPU_ATTENTION in problem.warning for problem in problems)
    messages = [*_warning(_of_unpriced(unpriced), _CPU_ATTENTION * cpu_attention).values()]
    if len(problems) > 1:
        problems = [p._described(title=f"{title}, graph {n}") for n, p in enumerate(problems, 1)]
    if len(found) > 1:
        messages.append(
            f"Graph breaks split {title} into {len(found)} graphs, so any one problem is only a "
            "part of the step. What passes between graphs, such as the logits, is an item of none. "
            "torch.compile(model, fullgraph=True) shows where a graph breaks."
        )
    for message in messages:
        warnings.warn(message, PlanWarning, stacklevel=4)
    return Capture(problems, unpriced, [each.step for each in found if each.step])


def _our_cuts(
    graph: JointGraph, shares: Sequence[float], prices: Callable[[Node], int] | None
) -> dict[float, list[Node]]:
    solver = Solver()
    with graph.planning_often(solver, prices), warnings.catch_warnings(action="ignore"):
        return {share: solver.choose_cut(graph, share) for share in shares}


def _precision(tensors: list[torch.Tensor]) -> dict[str, str]:
    if not (weights := [tensor for tensor in tensors if tensor.is_floating_point()]):
        return {}
    words = str(max(weights, key=torch.numel).dtype)
    if autocast := [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]:
        words += f" under {torch.get_autocast_dtype(autocast[0])} autocast"
    return {"precision": words.replace("torch.", "")}


def _of_unpriced(ops: list[str]) -> str:
    return bool(ops) * (
        f"PyTorch prices {', '.join(ops)} at 1 FLOP, so plans recompute that work as if it were "
        "free, and no total counts it. torch.utils.flop_counter.register_flop_formula prices it."
    )


def _warning(*sentences: str) -> dict[str, str]:
    return {"warning": " ".join(filter(None, sentences))} if any(sentences) else {}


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

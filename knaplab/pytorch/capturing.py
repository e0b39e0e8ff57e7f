"""The knapsacks that `torch.compile` would solve for a model."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from knaplab.errors import InvalidProblem
from knaplab.peak import Step
from knaplab.problem import Problem
from knaplab.pytorch.graphs.knapsack import Knapsack
from knaplab.pytorch.graphs.nodes import unpriced_ops
from knaplab.pytorch.graphs.recording import NoFixedSize
from knaplab.pytorch.graphs.tracing import describe_call, trace
from knaplab.pytorch.private.dynamo import Backend
from knaplab.pytorch.private.partitioner import JointGraph
from knaplab.pytorch.private.tensors import uncompiled
from knaplab.pytorch.step_capture import step_recorder

STARTING_BUDGET = "30%"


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
    progress: Callable[[str], None] = lambda _: None,
) -> Capture:
    """`capture`, with a title for the problems and a callback that hears of each stage."""
    if not callable(model):
        raise TypeError(f"model is {model!r:.60}: give a torch.nn.Module or a function.")
    if not all(isinstance(share, int | float) and 0 <= share <= 1 for share in stock_budgets):
        raise InvalidProblem(f"stock_budgets is {stock_budgets!r:.60}: give shares from 0 to 1.")
    model = uncompiled(model)
    title = title or getattr(model, "__name__", type(model).__name__)
    about = describe_call(args, kwargs, backend)
    record_step = step_recorder(model, args, kwargs, backend, title)

    def inspect(graph: JointGraph) -> tuple[Problem, list[str], Step | None]:
        progress(f"finding the items among {len(graph.forward):,} operations")
        problem = Knapsack(graph, graph.items).problem(
            STARTING_BUDGET, knapsack_used_up_to=_knapsack_reach(graph), title=title, about=about
        )
        unpriced = unpriced_ops(graph)
        try:
            return problem, unpriced, record_step(graph, stock_budgets)
        except NoFixedSize:
            return problem, unpriced, None

    progress("tracing the forward and backward pass")
    with torch.enable_grad():
        found = [graph.result for graph in trace(model, args, kwargs, inspect, backend)]
    if not found:
        raise InvalidProblem(
            f"torch.compile made no graph with a backward pass of {title}. It needs a parameter or "
            "an input that requires a gradient, and a backend that plans memory, such as "
            "'inductor' or 'aot_eager'."
        )
    unpriced = sorted({op for _, ops, _ in found for op in ops})
    if unpriced:
        warnings.warn(
            f"PyTorch prices {', '.join(unpriced)} at 1 FLOP, so plans recompute that work as if "
            "it were free. torch.utils.flop_counter.register_flop_formula gives it a price.",
            stacklevel=3,
        )
    problems = [problem for problem, _, _ in found if len(problem)]
    if len(problems) > 1:
        problems = [
            p._described(title=f"{title}, graph {n}") for n, p in enumerate(problems, start=1)
        ]
    return Capture(problems, unpriced, [step for _, _, step in found if step])


def _knapsack_reach(graph: JointGraph) -> float:
    """The share of full memory above which a cut that saves every item fits."""
    if not graph.full_memory:
        return 0.0
    share = graph.span_of(graph.cut_with_all_items) / graph.full_memory
    return round(min(max(share, 0.0), 1.0), 3)

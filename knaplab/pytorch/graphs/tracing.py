"""Look at each graph that `torch.compile` makes of a model, without compiling or training it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch.fx import GraphModule, Node

from knaplab.errors import InvalidProblem
from knaplab.pytorch import stand_ins
from knaplab.pytorch.private.dynamo import Backend, PlannedBackend, forgetting_shapes
from knaplab.pytorch.private.fakes import is_about_data
from knaplab.pytorch.private.partitioner import Chooser, JointGraph
from knaplab.pytorch.private.tensors import tensors_in

T = TypeVar("T")


@dataclass
class Traced(Generic[T]):
    """What was learnt of one graph, and how often one forward pass runs it."""

    result: T
    calls: int = 0


def trace(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    inspect: Callable[[JointGraph], T],
    backend: Backend = "inductor",
    **options: Any,
) -> list[Traced[T]]:
    """Call ``inspect`` on each graph that has a backward pass, and leave the model as it was.

    The model runs on tensors without data. One that reads its data, as ``if x.sum() > 0`` does,
    gets a real forward pass that keeps no activations. Further keywords go to `torch.compile`.
    """

    def run(swap: Callable[..., None]) -> list[Traced[T]]:
        inspector = _Inspector(inspect)
        step = _DryBackend(backend, inspector, **{"dynamic": False} | options).compile(model)
        with forgetting_shapes():
            swap(model, (args, kwargs), lambda inputs: step(*inputs[0], **inputs[1]))
        return inspector.graphs

    if stand_ins.is_sharded(model):  # FSDP2 gathers real weights, whatever stands in for them.
        return run(stand_ins.copied)
    try:
        return run(stand_ins.faked)
    except Exception as error:
        if any(tensor.is_meta for tensor in stand_ins.tensors_of(model, (args, kwargs))):
            if is_about_data(error):
                raise InvalidProblem(
                    f"The model reads the values of a tensor ({error}), and on the meta device "
                    "there are none. Build it and its inputs on a real device."
                ) from error
            raise
    # An error that was not about missing data comes again here, in its plainest form.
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
    """Takes each graph as far as the planner, then runs it uncompiled to get to the next."""

    def __init__(self, backend: Backend, inspector: _Inspector[Any], **options: Any) -> None:
        super().__init__(backend, inspector, **options)
        self._graphs = inspector.graphs

    def __call__(self, module: GraphModule, inputs: list[Any], **_: Any) -> Any:
        known = len(self._graphs)
        if torch.is_grad_enabled() and any(t.requires_grad for t in tensors_in(inputs)):
            with suppress(_Inspected):
                super().__call__(module, inputs)
        mine = self._graphs[known:]

        def run(*values: Any) -> Any:
            for graph in mine:
                graph.calls += 1
            with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
                return module(*values)

        return run


def describe_call(
    args: tuple[Any, ...], kwargs: dict[str, Any], backend: Backend
) -> dict[str, str]:
    """The backend and the shapes of the inputs, for the ``about`` of what was traced."""
    labelled = [("", value) for value in args] + list(kwargs.items())
    shapes = (
        f"{label} {list(tensor.shape)}".strip()
        for label, value in labelled
        for tensor in tensors_in(value)
    )
    return {"backend": getattr(backend, "__name__", str(backend)), "inputs": ", ".join(shapes)}

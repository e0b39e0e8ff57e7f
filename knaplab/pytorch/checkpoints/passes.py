"""A model's forward passes, from their start until a backward pass has used their graph."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.signature import StepSignature
from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.private.engine import retains_graph, running_backward
from knaplab.pytorch.private.tensors import tensors_in


class Graph:
    """Stands for one forward pass's graph. Only that graph holds it, so it dies with it."""

    def __init__(self, before_backward: Callable[[int], None]) -> None:
        # Weakly, as no collector sees a cycle that runs through autograd's nodes.
        self._before_backward = weakref.WeakMethod(before_backward)
        self.thread, self.is_built, self.is_used = threading.get_ident(), False, False

    def attach(self, output: Any) -> None:
        for node in {tensor.grad_fn for tensor in tensors_in(output)}:
            if node is not None:
                node.register_prehook(self._enter)

    def _enter(self, _: Any) -> None:
        number = running_backward()
        if self.is_built and number is not None and (tell := self._before_backward()):
            self.is_used = not retains_graph()
            tell(number)


@dataclass
class Running:
    """A forward pass that has not returned.

    Attributes
    ----------
    autocast
        The dtype that the model itself was called under. Its blocks may see another.
    load
        The elements that its blocks have been given so far, or None before the first.
    on_success, is_told
        What to call if it returns, and whether the user has been warned of it.
    """

    batch: Batch
    step: StepSignature
    plan: CheckpointPlan
    graph: Graph
    kernels: str
    autocast: str
    load: int | None = None
    on_success: Callable[[bool], object] | None = None
    is_told: bool = False


@dataclass
class Passes:
    """``running`` holds each thread's pass, or None for one that needs no checks."""

    running: dict[int, Running | None] = field(default_factory=dict)
    last_backward: int | None = None
    _graphs: list[weakref.ref[Graph]] = field(default_factory=list)

    def waiting(self) -> list[Graph]:
        """The graphs that still hold their saved tensors."""
        alive = (reference() for reference in self._graphs)
        graphs = [graph for graph in alive if graph and graph.is_built and not graph.is_used]
        self._graphs = [*map(weakref.ref, graphs)]
        return graphs

    def add(self, graph: Graph) -> None:
        graph.is_built = True
        self._graphs.append(weakref.ref(graph))

    def __reduce__(self) -> tuple[Any, ...]:
        return Passes, ()

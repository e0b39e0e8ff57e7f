"""A budget in bytes, shared among the graphs of one forward pass."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from knaplab.pytorch.budget.solver import Solver
from knaplab.pytorch.graphs.knapsack import Knapsack
from knaplab.pytorch.graphs.nodes import random_nodes
from knaplab.pytorch.graphs.tracing import Traced, trace
from knaplab.pytorch.private.dynamo import Backend
from knaplab.pytorch.private.partitioner import JointGraph


@dataclass(frozen=True)
class Need:
    """The bytes that must be saved, and those that the fastest plan saves."""

    least: int
    most: int


def need_of(graph: JointGraph) -> Need:
    """Protect a graph's random operations, and return its need."""
    graph.protect(random_nodes(graph))
    essentials = Knapsack(graph, offered=[])
    most = graph.bytes_of(graph.fastest_cut)
    return Need(min(essentials.random_bytes + essentials.pinned_bytes, most), most)


def survey(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    backend: Backend,
    **options: Any,
) -> list[Traced[Need]]:
    """Find every graph's need before any is compiled: PyTorch shows them one at a time."""
    return trace(model, args, kwargs, need_of, backend, **options)


class SharingSolver(Solver):
    """Gives each graph what it must save, and the same share of what else it would like to."""

    def __init__(self, like: Solver, budget: int, graphs: list[Traced[Need]]) -> None:
        super().__init__(like.name, cells=like.cells)
        self.plans = like.plans
        self.budget = budget
        self.total = Need(
            least=sum(graph.calls * graph.result.least for graph in graphs),
            most=sum(graph.calls * graph.result.most for graph in graphs),
        )

    def uuid(self) -> str | None:
        """The cache key, which covers all that a graph's part depends on."""
        key = super().uuid()
        return key and f"{key} {self.budget} {self.total}"

    def _hear_of_region(self, share: float) -> None:
        warnings.warn(
            f"The model sets region_activation_memory_budget({share}), but a budget in bytes wins.",
            stacklevel=1,
        )

    def part_for(self, need: Need) -> int:
        """The bytes for one run of a graph. The parts of a pass add up to at most the budget."""
        budget, least, most = self.budget, self.total.least, self.total.most
        if most == 0:
            return budget
        if budget >= most:
            part = budget * need.most // most
        elif budget <= least:
            part = budget * need.least // max(least, 1)
        else:
            part = need.least + (budget - least) * (need.most - need.least) // (most - least)
        return min(part, budget)

    def choose_cut(self, graph: JointGraph, share: float) -> list[Node]:
        """Take the fastest cut whose real bytes fit. PyTorch's own test can be generous."""
        part = self.part_for(need_of(graph))
        for cut in graph.cheap_cuts():
            if graph.bytes_of(cut) <= part:
                return self.record(graph, cut, part)
        return self.cut_by_knapsack(graph, part)

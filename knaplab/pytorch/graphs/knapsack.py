"""One graph's knapsack, as a `Problem` in bytes."""

from typing import Any

import torch
from torch.fx import Node

from knaplab.problem import Problem
from knaplab.pytorch.graphs.nodes import module_path, outputs_of, random_nodes
from knaplab.pytorch.private.nodes import runtime_of, runtime_unit, size_of
from knaplab.pytorch.private.partitioner import JointGraph


class Knapsack:
    """The items that PyTorch offers, then the random operations that it does not.

    PyTorch takes the latter to be free to recompute, so their runtime is 0. They change no optimum,
    but the memory that they need is on record.
    """

    def __init__(self, graph: JointGraph, offered: list[Node]) -> None:
        random = random_nodes(graph)
        self.graph, self.offered = graph, offered
        self.items = list(dict.fromkeys(offered + random))
        self.random = sorted(map(self.items.index, random))
        self.pinned = [node for node in graph.pinned if node not in random]

    @property
    def random_bytes(self) -> int:
        """The memory of the random items."""
        return sum(size_of(self.items[item]) for item in self.random)

    @property
    def pinned_bytes(self) -> int:
        """The memory of what is no item because it is always saved, such as collectives."""
        return self.graph.bytes_of(outputs_of(self.pinned))

    def problem(self, budget: int | str, **descriptions: Any) -> Problem:
        """Describe the items. Further keywords go to `Problem`."""
        unpriced = [0] * (len(self.items) - len(self.offered))
        about = {"torch": str(torch.__version__)} | descriptions.pop("about", {})
        return Problem(
            memory=[size_of(node) for node in self.items],
            runtime=[runtime_of(node) for node in self.offered] + unpriced,
            budget=budget,
            names=[node.name for node in self.items],
            ops=[str(node.target) for node in self.items],
            modules=[module_path(node) for node in self.items],
            random=self.random,
            full_memory=self.graph.full_memory or None,
            runtime_unit=runtime_unit(),
            about=about,
            **descriptions,
        )

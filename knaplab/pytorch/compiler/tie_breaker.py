"""Break a knapsack's ties by the peak: describe its joint graph for the search among them."""

import math
from collections.abc import Mapping
from functools import cached_property
from itertools import chain, compress

import numpy as np
from torch import Tensor
from torch.fx import Node

from knaplab.peak.graph.min_cut import SINK, UNCUTTABLE, FlowNetwork
from knaplab.peak.graph.tie_breaking import Cuts, TieSearch
from knaplab.problem import Solution
from knaplab.pytorch.compiler.graphs import Knapsack, outputs_of
from knaplab.pytorch.compiler.step_builder import step_as_it_is
from knaplab.pytorch.private.partitioner import Flow, is_for_inductor
from knaplab.solvers.ties import Ties
from knaplab.units import Integers


class TieBreaker:
    """It takes plans of the items that are not random, since those are always saved."""

    def __init__(self, knapsack: Knapsack) -> None:
        self._knapsack, self._graph = knapsack, knapsack.graph
        self._is_planned = ~np.isin(np.arange(len(knapsack.items)), knapsack.random)

    def with_lowest_peak(self, solution: Solution) -> Solution:
        """The plan that spares exactly as much as this one, and whose cut peaks lowest."""
        ties = Ties(solution)
        if not ties.tied_items().any():
            return solution
        return solution._with_plan(TieSearch(ties, self.cuts).lowest())

    def smallest_cut(self, solution: Solution) -> list[Node]:
        """The cut of the fewest bytes that recomputes none of the whole knapsack's saved items."""
        is_cut = self.cuts.nodes_in(self.cuts.by_bytes, solution.is_saved[self._is_planned])
        return list(compress(self._flow.ends, is_cut))

    @cached_property
    def _flow(self) -> Flow:
        return self._graph.flow_network()

    @cached_property
    def cuts(self) -> Cuts:
        flow, knapsack = self._flow, self._knapsack
        built = step_as_it_is(self._graph, is_for_inductor())
        vertices = {flow.sink: SINK}
        for name in chain(*flow.ends.values(), *(edge[:2] for edge in flow.edges)):
            vertices.setdefault(name, len(vertices))
        tensors = {node: next(iter(built.tensors_of([node])), -1) for node in flow.ends}
        sizes = {
            flow.ends[node]: built.step.size[tensor] if tensor >= 0 else 0
            for node, tensor in tensors.items()
            if isinstance(node.meta.get("val"), Tensor)
        }

        def sources(nodes: list[Node]) -> Integers:
            return np.array([vertices[flow.ends[node][0]] for node in nodes], np.int64)

        planned = dict.fromkeys(compress(knapsack.items, self._is_planned))
        always = [*knapsack.pinned, *(node for node in knapsack.items if node not in planned)]
        return Cuts(
            built.step,
            network=_network(flow, vertices, {}),
            by_bytes=_network(flow, vertices, sizes),
            sources=sources([node for node in flow.sources if node not in planned]),
            item_sources=sources(list(planned)),
            tensors=np.array(list(tensors.values()), np.int64),
            reserved=self._graph.bytes_of(outputs_of(always)),
        )


def _network(
    flow: Flow, vertices: Mapping[str, int], capacities: Mapping[tuple[str, str], int]
) -> FlowNetwork:
    """PyTorch's network, with other capacities for some edges that can be cut."""
    edges = [
        (
            vertices[tail],
            vertices[head],
            UNCUTTABLE if math.isinf(own) else capacities.get((tail, head), int(own)),
        )
        for tail, head, own in flow.edges
    ]
    return FlowNetwork.of(edges, len(vertices))

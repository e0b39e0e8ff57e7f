"""The cut that PyTorch makes of a knapsack's plan, computed quickly enough to search with.

PyTorch does not save the chosen items themselves. It forbids recomputing them, and saves the
minimum cut of a flow network, which often lies nearer to the backward pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knaplab.solvers.support.kernels import kernel
from knaplab.units import Integers, Mask

UNCUTTABLE = 2**62
SINK = 0


class FlowNetwork(NamedTuple):
    """Edges ``2k`` and ``2k + 1`` are each other's reverse.

    The edges that leave vertex ``v`` are ``leaving[first[v]:first[v + 1]]``.
    """

    first: Integers
    leaving: Integers
    head: Integers
    capacity: Integers

    @classmethod
    def of(cls, edges: Sequence[tuple[int, int, int]], vertices: int) -> "FlowNetwork":
        """Build it from each edge's tail, head and capacity."""
        tails, heads, capacities = np.array(edges, np.int64).reshape(-1, 3).T
        tail = np.column_stack([tails, heads]).ravel()
        leaving = np.argsort(tail, kind="stable")
        return cls(
            first=np.searchsorted(tail[leaving], np.arange(vertices + 1)),
            leaving=leaving,
            head=np.column_stack([heads, tails]).ravel(),
            capacity=np.column_stack([capacities, 0 * capacities]).ravel(),
        )


@kernel
def sink_side(network: FlowNetwork, sources: Integers) -> Mask:
    """The vertices behind the minimum cut that lies nearest to the sink.

    Each source sends flow along shortest paths until it has none. What it can then reach will
    never reach the sink, so later searches leave that out.
    """
    room, vertices = network.capacity.copy(), len(network.first) - 1
    is_closed, queue = np.zeros(vertices, np.bool_), np.empty(vertices, np.int64)
    came_by = np.empty(vertices, np.int64)
    for source in sources:
        while not is_closed[source]:
            visited = _search(network, room, source, 0, is_closed, queue, came_by)
            if not is_closed[SINK]:
                break
            _augment(network, room, source, came_by)
            for place in range(visited):
                is_closed[queue[place]] = False
    reaches_sink = np.zeros(vertices, np.bool_)
    _search(network, room, SINK, 1, reaches_sink, queue, came_by)
    return reaches_sink


@kernel
def _search(
    network: FlowNetwork,
    room: Integers,
    start: int,
    backwards: int,
    is_closed: Mask,
    queue: Integers,
    came_by: Integers,
) -> int:
    """Search breadth first over edges with room, up to the sink. Return how many it closed."""
    queue[0], is_closed[start] = start, True
    done, count = 0, 1
    while done < count:
        for place in range(network.first[queue[done]], network.first[queue[done] + 1]):
            edge = network.leaving[place]
            vertex = network.head[edge]
            if room[edge ^ backwards] > 0 and not is_closed[vertex]:
                queue[count], is_closed[vertex], came_by[vertex] = vertex, True, edge
                count += 1
                if vertex == SINK:
                    return count
        done += 1
    return count


@kernel
def _augment(network: FlowNetwork, room: Integers, source: int, came_by: Integers) -> None:
    """Send as much as fits along the path that a search found."""
    amount, vertex = UNCUTTABLE, SINK
    while vertex != source:
        amount = min(amount, room[came_by[vertex]])
        vertex = network.head[came_by[vertex] ^ 1]
    vertex = SINK
    while vertex != source:
        room[came_by[vertex]] -= amount
        room[came_by[vertex] ^ 1] += amount
        vertex = network.head[came_by[vertex] ^ 1]

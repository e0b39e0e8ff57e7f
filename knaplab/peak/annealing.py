"""Local search over saved sets, by simulated annealing."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.peak.liveness import lifetimes, memory_in_use, unfold
from knaplab.peak.step import Graph, Ints, Mask
from knaplab.solvers.compiled import kernel

Floats = NDArray[np.float64]

DRAWS_PER_MOVE = 4
_NEARBY = 12


class Schedule(NamedTuple):
    """What each move of one round draws on.

    Attributes
    ----------
    draws
        A row of `DRAWS_PER_MOVE` uniform numbers.
    alike
        The chance that a change is made in several layers at once.
    write_price, excess_price
        The FLOPs that a byte is worth: one written twice, and one above the limit.
    tolerance
        How much worse, in FLOPs, a change may be and still stand.
    """

    draws: Floats
    alike: Floats
    write_price: Floats
    excess_price: Floats
    tolerance: Floats


@kernel
def score(graph: Graph, kept: Mask, limit: int) -> tuple[Mask, tuple[int, int, int], float]:
    """The tensors saved; their rank, lowest for the best; and their excess over the limit.

    The rank is the peak (or the limit, if higher), the FLOPs recomputed and the bytes rewritten.
    The excess adds the mean to the maximum, so lowering one of several equal peaks is progress.
    """
    saved, twice, order, turn = unfold(graph, kept)
    born, dies = lifetimes(graph, saved, order, turn)
    flops, rewritten, peak, area = 0, 0, limit, 0.0
    for op in range(graph.first_backward):
        flops += twice[op] * graph.flops[op]
        rewritten += twice[op] * graph.written[op]
    for used in memory_in_use(graph, order, born, dies):
        peak = max(peak, used)
        area += max(used - limit, 0)
    return saved, (peak, flops, rewritten), peak - limit + area / len(twice)


@kernel
def pick(graph: Graph, saved: Mask, state: bool, draw: float) -> int:
    """One of the free tensors that are saved (or are not), or -1 if there is none."""
    count = 0
    for tensor in range(len(saved)):
        count += graph.free[tensor] and saved[tensor] == state
    skip = int(draw * count)
    for tensor in range(len(saved)):
        skip -= graph.free[tensor] and saved[tensor] == state
        if skip < 0:
            return tensor
    return -1


@kernel
def assign(graph: Graph, twins: Ints, kept: Mask, tensor: int, keep: bool, reach: int) -> None:
    """Keep or drop a tensor, with its earlier twins (bit 0 of ``reach``) and later ones (bit 1)."""
    for direction in range(2):
        twin = tensor
        while 0 <= twin < len(kept):
            if graph.free[twin]:
                kept[twin] = keep
            twin = twins[direction, twin] if reach >> direction & 1 else -1


@kernel
def neighbour(graph: Graph, twins: Ints, saved: Mask, draws: Floats, alike: float) -> Mask:
    """Change a saved set a little: in several layers with probability ``alike``, else in one."""
    kept = np.empty(len(saved), np.bool_)
    for tensor in range(len(saved)):
        kept[tensor] = saved[tensor] or graph.forced[tensor]
    move, reach = draws[0], 0
    if draws[1] < alike:
        reach = min(1 + int(4 * draws[1] / alike), 3)

    dropped = pick(graph, saved, True, draws[2]) if move >= 0.2 else -1
    assign(graph, twins, kept, dropped, False, reach)
    if move < 0.45 or dropped < 0:  # Save another tensor, from anywhere.
        assign(graph, twins, kept, pick(graph, saved, False, draws[3]), True, reach)
    elif move < 0.75:  # Save one near the dropped tensor.
        near = dropped + int((2 * _NEARBY + 1) * draws[3]) - _NEARBY
        assign(graph, twins, kept, near, True, reach)
    elif move < 0.85:  # Save what the dropped tensor is made from.
        op = graph.producer[dropped]
        for edge in range(graph.read_start[op], graph.read_start[op + 1]):
            assign(graph, twins, kept, graph.reads[edge], True, reach)
    return kept


@kernel
def anneal(graph: Graph, twins: Ints, start: Mask, limit: int, schedule: Schedule) -> Mask:
    """Make the moves of a schedule, and return the saved set of the best rank seen."""
    saved, rank, excess = score(graph, start, limit)
    best, best_rank = saved, rank
    for move in range(len(schedule.draws)):
        kept = neighbour(graph, twins, saved, schedule.draws[move], schedule.alike[move])
        new_saved, new_rank, new_excess = score(graph, kept, limit)
        if new_rank < best_rank:
            best, best_rank = new_saved, new_rank
        worse_by = (
            (new_rank[1] - rank[1])
            + (new_rank[2] - rank[2]) * schedule.write_price[move]
            + (new_excess - excess) * schedule.excess_price[move]
        )
        if worse_by <= schedule.tolerance[move]:
            saved, rank, excess = new_saved, new_rank, new_excess
    return best

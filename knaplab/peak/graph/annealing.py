"""Local search over saved sets, by simulated annealing."""

from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.peak.graph.saved_set import any_layer, lifetimes, memory_in_use, unfold
from knaplab.peak.graph.step import Step, StepArrays
from knaplab.solvers.support.kernels import kernel
from knaplab.units import Integers, Mask

Floats = NDArray[np.float64]

DRAWS_PER_MOVE = 4
_NEARBY = 12


class Moves(NamedTuple):
    """The random numbers and settings for each move of one round.

    Attributes
    ----------
    draws
        A row of `DRAWS_PER_MOVE` uniform numbers.
    alike
        The chance that a change is made in several layers at once.
    prices
        The FLOPs that a byte is worth, in a row for each move: one that is written twice, one
        that is held throughout the step, and one above the limit.
    tolerance
        How much worse, in FLOPs, a change may be and still be accepted.
    """

    draws: Floats
    alike: Floats
    prices: Floats
    tolerance: Floats


class Score(NamedTuple):
    """A saved set, and what it is judged by.

    Attributes
    ----------
    rank
        The peak (or the limit, if higher), the FLOPs recomputed and the bytes rewritten.
    mean
        The memory in use, on average.
    excess
        The most that memory rises above the limit, plus the mean of that: so lowering one of
        several equal peaks is progress.
    """

    saved: Mask
    rank: tuple[int, int, int]
    mean: float
    excess: float


def find_twins(step: Step) -> Integers:
    """Link each tensor to the same tensor of the layer before (row 0) and after (row 1), or -1."""
    links = np.full((2, len(step.size)), -1, np.int64)
    seen: Counter[tuple[str, str]] = Counter()
    latest: dict[tuple[str, str, int, int], int] = {}
    for tensor, op in enumerate(step.producer):
        if op >= step.first_backward:
            break
        module, name = step.modules[op], step.ops[op]
        seen[module, name] += 1
        role = any_layer(module), name, seen[module, name], step.size[tensor]
        if role in latest:
            links[0, tensor], links[1, latest[role]] = latest[role], tensor
        latest[role] = tensor
    return links


@kernel
def score(graph: StepArrays, kept: Mask, limit: int) -> Score:
    """Simulate a saved set."""
    saved, twice, order, turn = unfold(graph, kept)
    born, dies = lifetimes(graph, saved, order, turn)
    flops, rewritten, peak, area, area_above = 0, 0, limit, 0.0, 0.0
    for op in range(graph.first_backward):
        flops += twice[op] * graph.flops[op]
        rewritten += twice[op] * graph.written[op]
    for used in memory_in_use(graph, order, born, dies):
        peak = max(peak, used)
        area += used
        area_above += max(used - limit, 0)
    excess = peak - limit + area_above / len(twice)
    return Score(saved, (peak, flops, rewritten), area / max(len(order), 1), excess)


@kernel
def energy(of: Score, prices: Floats) -> float:
    """A score in FLOPs, at one row of a schedule's prices."""
    return float(of.rank[1] + of.rank[2] * prices[0] + of.mean * prices[1] + of.excess * prices[2])


@kernel
def pick(graph: StepArrays, saved: Mask, state: bool, draw: float) -> int:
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
def assign(
    graph: StepArrays, twins: Integers, kept: Mask, tensor: int, keep: bool, reach: int
) -> None:
    """Keep or drop a tensor, with its earlier twins (bit 0 of ``reach``) and later ones (bit 1)."""
    for direction in range(2):
        twin = tensor
        while 0 <= twin < len(kept):
            op = graph.producer[twin]
            for result in range(graph.write_start[op], graph.write_start[op + 1]):
                # A costly operation, such as attention, is spared only if all its results are kept.
                if graph.free[result] and (result == twin or (keep and graph.flops[op] > 0)):
                    kept[result] = keep
            twin = twins[direction, twin] if reach >> direction & 1 else -1


@kernel
def neighbour(graph: StepArrays, twins: Integers, saved: Mask, draws: Floats, alike: float) -> Mask:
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
def anneal(
    graph: StepArrays, twins: Integers, start: Mask, best_yet: Mask, limit: int, schedule: Moves
) -> tuple[Mask, Mask]:
    """Make the moves of a schedule. Return where they end, and the set of the best rank seen."""
    current, best = score(graph, start, limit), score(graph, best_yet, limit)
    for move in range(len(schedule.draws)):
        kept = neighbour(graph, twins, current.saved, schedule.draws[move], schedule.alike[move])
        changed, prices = score(graph, kept, limit), schedule.prices[move]
        if changed.rank < best.rank:
            best = changed
        if energy(changed, prices) - energy(current, prices) <= schedule.tolerance[move]:
            current = changed
    return current.saved, best.saved

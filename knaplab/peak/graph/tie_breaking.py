"""Among a knapsack's equally good plans, find the one whose step has the lowest simulated peak."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knaplab.peak.graph.annealing import Floats, score
from knaplab.peak.graph.min_cut import FlowNetwork, sink_side
from knaplab.peak.graph.saved_set import any_layer
from knaplab.peak.graph.step import Step
from knaplab.solvers.ties import Ties
from knaplab.units import Integers, Mask

_MOVES_PER_ITEM, _MOST_MOVES = 20, 6000
_MOST_EXCHANGED = 16  # Items of one kind, in one exchange between two kinds.
_MOST_PAIRED = 100  # Kinds.
_HEAT = 0.03, 0.001  # The first and last temperature, as shares of the peak.


@dataclass(frozen=True)
class Cuts:
    """What a step saves, for any plan of its knapsack.

    Attributes
    ----------
    network, by_bytes
        PyTorch's network, which favours tensors near the backward pass, and one that does not.
    sources, item_sources
        The vertices that are never recomputed, and each item's, which is not if it is saved.
    tensors
        For each node, its tensor or else -1. Node ``n`` is the edge from vertex ``2n + 1`` to the
        next.
    reserved
        The bytes that are saved beside the plan's items, and come on top of its budget.
    """

    step: Step
    network: FlowNetwork
    by_bytes: FlowNetwork
    sources: Integers
    item_sources: Integers
    tensors: Integers
    reserved: int

    def nodes_in(self, network: FlowNetwork, is_saved: Mask) -> Mask:
        """The nodes in a network's minimum cut."""
        is_behind = sink_side(network, np.concatenate([self.sources, self.item_sources[is_saved]]))
        tails, heads = is_behind[1 : 1 + 2 * len(self.tensors)].reshape(-1, 2).T
        is_cut: Mask = heads & ~tails
        return is_cut

    def saved_by(self, is_saved: Mask, budget: int) -> Mask:
        """The tensors in PyTorch's cut, or in the smallest cut if PyTorch's is over the budget."""
        for network in (self.network, self.by_bytes):
            kept = np.zeros(len(self.step.size) + 1, np.bool_)
            kept[self.tensors[self.nodes_in(network, is_saved)]] = True
            if self.step._graph.size.dot(kept[:-1]) <= budget + self.reserved:
                break
        return kept[:-1]


class _Candidate(NamedTuple):
    """A plan. Its ``energy`` also counts the mean memory, so that lowering one peak is progress."""

    peak: int
    energy: float
    is_saved: Mask


class TieSearch:
    """Simulated annealing over the ties of a solution. It gives one result in every process."""

    def __init__(self, ties: Ties, cuts: Cuts) -> None:
        self._ties, self._cuts, problem = ties, cuts, ties.solution.problem
        self._random, self._budget = np.random.default_rng(0), int(problem.budget)
        self._members = [np.flatnonzero(ties.kind_of == kind) for kind in range(len(ties.totals))]
        one_way = np.array([*ties.exchanges, *_pair_exchanges(ties)], np.int64)
        self._exchanges = np.concatenate([one_way, -one_way]).reshape(-1, len(ties.totals))
        roles = [any_layer(path) for path in problem.modules or [""] * len(problem)]
        self._role = np.unique(roles, return_inverse=True)[1]
        self._depth = cuts.item_sources / cuts.item_sources.max()  # Vertices are in running order.

    def lowest(self) -> Mask:
        """The plan with the lowest peak found."""
        best = current = self._simulated(self._ties.solution.is_saved)
        moves = min(_MOST_MOVES, _MOVES_PER_ITEM * len(best.is_saved))
        for heat in np.geomspace(*_HEAT, moves).tolist():
            plan = self._changed(current.is_saved)
            if not self._ties.is_tie(plan):  # An exchange may take more memory.
                continue
            found = self._simulated(plan)
            if found.energy - current.energy <= heat * best.peak * self._random.exponential():
                current = found
            if found.peak < best.peak:
                best = found
        return best.is_saved

    def _simulated(self, is_saved: Mask) -> _Candidate:
        found = score(self._cuts.step._graph, self._cuts.saved_by(is_saved, self._budget), 0)
        return _Candidate(found.rank[0], found.rank[0] + found.mean / 4, is_saved)

    def _changed(self, is_saved: Mask) -> Mask:
        """Drop some items and add others, by a random liking for roles, depths and single ones."""
        dropped, added = self._move(self._ties.counts_in(is_saved))
        plan, liking = is_saved.copy(), self._liking()
        for kind in np.flatnonzero(added + dropped).tolist():
            ranked = self._members[kind][np.argsort(liking[self._members[kind]])]
            plan[ranked[is_saved[ranked]][: dropped[kind]]] = False
            plan[ranked[~is_saved[ranked]][::-1][: added[kind]]] = True
        return plan

    def _move(self, counts: Integers) -> tuple[Integers, Integers]:
        """How many of each kind to drop and to add: an exchange, or a swap within one kind."""
        random, spare = self._random, self._ties.totals - counts
        possible = ((self._exchanges <= spare) & (-self._exchanges <= counts)).all(axis=1)
        swappable = np.minimum(counts, spare)
        if swappable.any() and (not possible.any() or random.random() < 0.5):
            kind = random.choice(len(counts), p=swappable / swappable.sum())
            dropped = added = (np.arange(len(counts)) == kind).astype(np.int64)
        else:
            change = random.choice(self._exchanges[possible])
            dropped, added = np.maximum(-change, 0), np.maximum(change, 0)
        times = 1 + int(random.exponential(1.5))
        while (times * added > spare).any() or (times * dropped > counts).any():
            times -= 1
        return times * dropped, times * added

    def _liking(self) -> Floats:
        random = self._random
        by_role, by_depth = random.normal(size=2) * (random.random(2) < 0.5) * (3, 10)
        roles, chance = random.random((2, len(self._role)))
        liking: Floats = by_role * roles[self._role] + by_depth * self._depth + chance
        return liking


def _pair_exchanges(ties: Ties) -> Iterator[Integers]:
    """For two kinds that tie, the fewest items of one that spare as much as some of the other."""
    runtime = ties.solution.problem._exact_runtime.digits
    costs = {int(ties.kind_of[item]): int(runtime[item]) for item in ties.tied_items().nonzero()[0]}
    for first, second in itertools.combinations(list(costs)[:_MOST_PAIRED], 2):
        unit = math.gcd(costs[first], costs[second])
        if max(costs[first], costs[second]) <= _MOST_EXCHANGED * unit:
            change = np.zeros_like(ties.counts)
            change[first], change[second] = costs[second] // unit, -costs[first] // unit
            yield change

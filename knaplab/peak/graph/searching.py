"""The plan with the least recompute under a peak limit, and the curve of such plans."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from knaplab.errors import OutOfMemory
from knaplab.peak.graph.annealing import DRAWS_PER_MOVE, Moves, anneal, find_twins
from knaplab.peak.graph.saved_set import PeakPlan, cuts, plan_of, simulate
from knaplab.peak.graph.step import Step, mask
from knaplab.problem import Problem, whole_number
from knaplab.solving import solve
from knaplab.units import format_size, parse_size

MOVES = 60_000
CURVE_POINTS, CURVE_MOVES = 36, 15_000
# Each round's first and last temperature, and its prices on rewritten and on held bytes.
_ROUNDS = (
    ((0.05, 0.001), 0.0, 0.1),  # Polish the start, which a hot round would lose.
    ((3, 0.01), 0.0, 1.0),  # Explore. Free memory is rewarded, to make room for costly tensors.
    ((0.5, 0.0005), 0.0, 0.1),
    ((0.1, 0.001), 1.0, 0.0),  # Spend the memory that is left on cheap tensors.
)
# One search can get stuck short of the best plan, so a step that is quick to simulate gets two.
_SMALL_STEP_OPS = 2000
_BURST_OPS = 4_000_000  # Operations simulated in one call of the kernel: a tenth of a second or so.
_KNAPSACK_SHARES = (0.0, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 1.0)


def search(step: Step, limit: float | str, *, moves: int = MOVES, seed: int = 0) -> PeakPlan:
    """Find a plan whose simulated peak is within a limit, with as little recompute as it can.

    This is a heuristic, but it starts from PyTorch's plans where the step has them, and so never
    does worse than those. The same arguments give the same plan in every process.

    Parameters
    ----------
    limit
        Bytes, or a size such as "6 GiB".
    moves
        How many changes the local search tries. On a step of up to 2,000 operations it runs twice.

    Raises
    ------
    OutOfMemory
        If no plan found is within the limit. It names the lowest peak found, which does succeed.
    """
    target = int(parse_size(limit, "limit"))
    plan = Search(step, moves, seed).nearest(target)
    if plan.peak > target:
        raise out_of_memory(target, plan, plan.peak)
    return plan


def curve(
    step: Step, *, points: int = CURVE_POINTS, moves: int = CURVE_MOVES, seed: int = 0
) -> list[PeakPlan]:
    """Find plans from the lowest peak to no recompute. Along the list, recompute never rises.

    Parameters
    ----------
    points
        How many limits to search at.
    moves
        How many changes the local search tries at each.
    """
    return undominated(Search(step, moves, seed).sweep(whole_number(points, "points", 2, 10_000)))


def undominated(plans: Iterable[PeakPlan]) -> list[PeakPlan]:
    """Sort plans by peak, and keep those that recompute less than every plan before them."""
    front: list[PeakPlan] = []
    for plan in sorted(plans, key=lambda plan: (plan.peak, plan.flops, plan.rewritten)):
        if not front or (plan.flops, plan.rewritten) < (front[-1].flops, front[-1].rewritten):
            front.append(plan)
    return front


def out_of_memory(limit: int, lowest: PeakPlan, needed: int) -> OutOfMemory:
    """Say what fills the lowest peak found, and the limit that it needs."""
    timeline = lowest.timeline()
    parts = ", ".join(
        f"{format_size(memory[timeline.peak_at])} {kind}"
        for kind, memory in timeline.memory.items()
        if memory[timeline.peak_at]
    )
    largest = "".join(
        f" The largest part is {format_size(block.size)}, from {block.source}."
        for block in timeline.alive[:1]
    )
    return OutOfMemory(
        f"No plan was found with a peak within {format_size(limit)}. "
        f"The lowest peak found is {format_size(needed)} ({needed:,} bytes): {parts}."
        f"{largest} All the gradients take {format_size(lowest.step.gradient_bytes)}. "
        "Raise the limit, or use a smaller batch."
    )


class Search:
    """Searches of one step, which share their starting points."""

    def __init__(
        self,
        step: Step,
        moves: int = MOVES,
        seed: int = 0,
        progress: Callable[[], object] = lambda: None,
    ) -> None:
        self.step, self._progress = step, progress
        self.moves = whole_number(moves, "moves", len(_ROUNDS), 10**8)
        self.seed = whole_number(seed, "seed", 0)
        self.twins = find_twins(step)
        self.fastest = plan_of(step, ~step._graph.movable[step._graph.producer])
        self.stock = {budget: simulate(step, saved) for budget, saved in step.stock.items()}
        self.ours = {budget: simulate(step, saved) for budget, saved in step.ours.items()}
        by_budget = [*self.stock.values(), *self.ours.values()]
        self.starts = [self.fastest, *_starting_plans(step), *by_budget]

    def nearest(self, limit: int) -> PeakPlan:
        """The cheapest plan found within the limit, or else the one with the lowest peak."""
        if self.fastest.peak <= limit:
            return self.fastest
        tries = range(2 if len(self.step.ops) <= _SMALL_STEP_OPS else 1)
        plan = _best((self._improve(self.starts, limit, attempt) for attempt in tries), limit)
        if plan.peak <= limit:
            return plan
        # The lowest peak does not depend on the limit, so asking for it next time succeeds.
        lowest = self.lowest()
        return self._improve([lowest], limit) if lowest.peak <= limit else lowest

    def lowest(self) -> PeakPlan:
        """The plan with the lowest peak found."""
        plan = self._improve(self.starts, 0)
        return self._improve([plan], plan.peak)

    def sweep(self, points: int) -> Iterator[PeakPlan]:
        """Yield a plan for each of ``points`` limits.

        First come the two ends, then the peaks of PyTorch's best plans, so that the curve can be
        compared with them, and then the middle of whichever gap leaves the most unknown.
        """
        yield self.fastest
        found = [self.fastest, self.lowest()]
        yield found[1]
        rivals = [plan.peak for plan in undominated(self.stock.values())][: points // 2]
        tried = {plan.peak: plan for plan in found}
        for _ in range(points - 2):
            limit = rivals.pop(0) if rivals else _middle_of_largest_gap(tried)
            tried[limit] = self._improve([*self.starts, *tried.values()], limit)
            yield tried[limit]

    def _improve(self, starts: list[PeakPlan], limit: int, attempt: int = 0) -> PeakPlan:
        """Anneal from the best start. Each round begins with whole layers and ends with tensors."""
        graph, best = self.step._graph, _best(starts, limit)
        burst = 1 + _BURST_OPS // len(self.step.ops)
        if graph.free.any():
            for schedule in self._schedules(attempt, lowering=not limit):
                current = found = mask(best.saved, len(graph.size)) | graph.forced
                for first in range(0, len(schedule.draws), burst):  # Ctrl-C is seen between bursts.
                    self._progress()
                    moves = Moves(*(column[first : first + burst] for column in schedule))
                    current, found = anneal(graph, self.twins, current, found, limit, moves)
                best = plan_of(self.step, found)
        return best

    def _schedules(self, attempt: int, *, lowering: bool) -> Iterator[Moves]:
        """The rounds, in units of a typical tensor. For ``lowering`` only the peak counts."""
        graph, moves = self.step._graph, self.moves // len(_ROUNDS)
        size = max(float(graph.size[graph.free].mean()), 1.0)
        cost = size + float(graph.flops[graph.producer[graph.free]].mean())
        random = np.random.default_rng([self.seed, attempt])
        for heat, write_price, hold_price in _ROUNDS:
            excess_price = np.geomspace(1, 30, moves) * (1000 if lowering else 1)
            per_byte = hold_price * cost / size, excess_price * cost / size
            prices = np.broadcast_arrays(write_price, *per_byte)
            hot, cold = (1000, 100) if lowering else heat
            yield Moves(
                draws=random.random((moves, DRAWS_PER_MOVE)),
                alike=np.linspace(0.9, -0.3, moves),
                prices=np.column_stack(prices),
                tolerance=np.geomspace(hot, cold, moves) * cost * random.exponential(size=moves),
            )


def _best(plans: Iterable[PeakPlan], limit: int) -> PeakPlan:
    return min(plans, key=lambda plan: (max(plan.peak, limit), plan.flops, plan.rewritten))


def _middle_of_largest_gap(tried: dict[int, PeakPlan]) -> int:
    def area(gap: tuple[int, int]) -> int:
        low, high = tried[gap[0]], tried[gap[1]]
        return (gap[1] - gap[0]) * (low.flops + low.rewritten - high.flops - high.rewritten)

    limits = sorted(tried)
    return sum(max(itertools.pairwise(limits), key=area, default=(limits[0], limits[0]))) // 2


def _starting_plans(step: Step) -> Iterator[PeakPlan]:
    """Each cut at block boundaries, with the costly tensors that a knapsack adds to it."""
    graph = step._graph
    flops = graph.flops[graph.producer]
    items = np.flatnonzero(graph.free & (flops > 0))
    knapsack = Problem(graph.size[items], flops[items], budget=0)
    choices = [
        items[solve(knapsack.with_budget(f"{share:.0%}"), "greedy").is_saved]
        for share in _KNAPSACK_SHARES
    ]
    for cut in cuts(step):
        for chosen in choices:
            yield plan_of(step, cut | mask(chosen, len(cut)))

"""One candidate for each call, for the least time within a limit: a multiple-choice knapsack.

Its constraints nest, so a list of undominated (bytes held, time) states solves it call by call.
Where that list grows too long, or a block that runs twice needs one choice for both, SciPy's
integer programming takes over. No clock is consulted, so every process chooses alike.
"""

import math
from collections.abc import Sequence

import numpy as np

from knaplab import progress
from knaplab.peak.checkpoints.candidates import Candidates
from knaplab.solvers.support import highs
from knaplab.solvers.support.control import Control

Picks = list[int]

_BEAM, _MOST_STATES, _RATES, _MOST_NODES = 24, 20_000, 24, 2000


def lowest_limit(candidates: Sequence[Candidates]) -> int:
    """The least limit that some choices fit."""
    low, high = 0, sum(int(np.abs(call.held).max() + call.window_peak.max()) for call in candidates)
    by_held = [
        sorted(zip(call.held.tolist(), call.window_peak.tolist(), strict=True))
        for call in candidates
    ]

    def fits(limit: int) -> bool:
        for listed in by_held:
            least = next((held for held, peak in listed if peak <= limit), None)
            if least is None:
                return False
            limit -= least
        return True

    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if fits(middle) else (middle + 1, high)
    return low


def choose(candidates: Sequence[Candidates], blocks: Sequence[int], limit: int) -> Picks | None:
    """Return the index of each call's chosen candidate, or None if nothing fits."""
    if len(set(blocks)) < len(blocks):
        return _by_ilp(candidates, blocks, limit)
    picks, is_exact = _by_states(candidates, limit)
    if picks and not is_exact:
        rival = _by_ilp(candidates, blocks, limit)
        picks = rival if rival and _time(candidates, rival) < _time(candidates, picks) else picks
    return picks


def is_best(candidates: Sequence[Candidates], picks: Picks, limit: int) -> bool:
    """Whether it is proved that no choice of checkpoints within the limit is quicker.

    The candidates have the quickest set of items for any bytes held, but another set might have a
    lower window peak. None is below that of saving nothing, so a search with that gives a bound.
    """
    if not all(call.is_complete for call in candidates):
        return False
    relaxed = [each._replace(window_peak=each.window_peak.copy()) for each in candidates]
    for each in relaxed:
        each.window_peak[2:] = each.window_peak[1:2]
    to_beat = _time(candidates, picks) - 0.5
    quicker, is_exact = _LagrangianSearch(relaxed, limit).run(to_beat, _MOST_STATES)
    return quicker is None and is_exact


def estimate(candidates: Sequence[Candidates], limit: int) -> Picks | None:
    """Good choices, quickly, for a chart of many limits."""
    return _LagrangianSearch(candidates, limit).run(math.inf, _BEAM)[0]


def _time(candidates: Sequence[Candidates], picks: Picks) -> int:
    return sum(int(call.time[pick]) for call, pick in zip(candidates, picks, strict=True))


def _fits(candidates: Sequence[Candidates], picks: Picks, limit: int) -> bool:
    for call, pick in zip(candidates, picks, strict=True):
        if call.window_peak[pick] > limit:
            return False
        limit -= int(call.held[pick])
    return True


def _by_states(candidates: Sequence[Candidates], limit: int) -> tuple[Picks | None, bool]:
    """A narrow search finds a good plan, whose time then prunes the full one."""
    search = _LagrangianSearch(candidates, limit)
    good, is_exact = search.run(math.inf, _BEAM)
    if good is None or is_exact:
        return good, True
    better, is_exact = search.run(_time(candidates, good) - 0.5, _MOST_STATES)
    return better or good, is_exact


class _LagrangianSearch:
    """Dynamic programming over the calls, pruned by a few Lagrangian bounds."""

    def __init__(self, candidates: Sequence[Candidates], limit: int) -> None:
        self.candidates, self.limit = candidates, limit
        self.rates = _rates(candidates)
        # For the calls from each one on: the most that earlier ones may hold, and at each rate
        # the least time that they add, less the rate times what earlier ones hold.
        self.rooms, self.ahead = [math.inf], [np.where(self.rates == 0, 0, -math.inf)]
        for call in reversed(candidates):
            self.rooms.insert(
                0, np.minimum(limit - call.window_peak, self.rooms[0] - call.held).max()
            )
            passed_on = (call.time + np.outer(self.rates, call.held)).min(axis=1) + self.ahead[0]
            own = (call.time + np.outer(self.rates, call.window_peak - limit)).min(axis=1)
            self.ahead.insert(0, np.maximum(own, passed_on))

    def run(self, to_beat: float, width: int) -> tuple[Picks | None, bool]:
        """Return the best choices that beat a time, and whether no state had to be dropped."""
        held, time, links, is_exact = np.zeros(1, np.int64), np.zeros(1, np.int64), [], True
        for call, room, ahead in zip(self.candidates, self.rooms[1:], self.ahead[1:], strict=True):
            progress.report()
            fits = (held[:, None] + call.window_peak <= self.limit) & (
                held[:, None] + call.held <= room
            )
            # One rate's bound is quick to apply to every pair, and spares sorting most of them.
            rate = int((held[0] * self.rates + ahead).argmax())
            price = self.rates[rate]
            least = (time + price * held + ahead[rate])[:, None] + (call.time + price * call.held)
            parent, pick = (fits & (least * (1 - 1e-9) <= to_beat)).nonzero()
            held, time = held[parent] + call.held[pick], time[parent] + call.time[pick]
            kept = _undominated(held, time)
            bound = time[kept] + (held[kept, None] * self.rates + ahead).max(axis=1)
            is_open = bound * (1 - 1e-12) <= to_beat
            kept, bound = kept[is_open], bound[is_open]
            if not len(kept):
                return None, is_exact
            if len(kept) > width:
                kept, is_exact = kept[np.argsort(bound, kind="stable")[:width]], False
            held, time = held[kept], time[kept]
            links.append((parent[kept], pick[kept]))
        state, picks = int(time.argmin()), []
        for parent, pick in reversed(links):
            picks.append(int(pick[state]))
            state = parent[state]
        return picks[::-1], is_exact


def _undominated(held: np.ndarray, time: np.ndarray) -> np.ndarray:
    """The states that are quicker than all that hold no more, by rising bytes held."""
    kept = held.argsort(kind="stable")
    quickest = np.minimum.accumulate(time[kept])
    kept = np.concatenate((kept[:1], kept[1:][quickest[1:] < quickest[:-1]]))
    return np.concatenate((kept[:-1][held[kept[:-1]] < held[kept[1:]]], kept[-1:]))


def _rates(candidates: Sequence[Candidates]) -> np.ndarray:
    """Nanoseconds for a byte: the slopes of the candidates' lower convex hulls."""
    slopes = {0.0}
    distinct = {c.held.tobytes() + c.time.tobytes(): (c.held, c.time) for c in candidates}
    for held, time in distinct.values():
        here = int(np.lexsort((time, held))[0])
        while (further := np.flatnonzero((held > held[here]) & (time < time[here]))).size:
            gains = (time[here] - time[further]) / (held[further] - held[here])
            slopes.add(float(gains.max()))
            here = further[gains.argmax()]
    ordered = np.array(sorted(slopes))
    return np.unique(ordered[np.linspace(0, len(ordered) - 1, _RATES).round().astype(int)])


def _by_ilp(candidates: Sequence[Candidates], blocks: Sequence[int], limit: int) -> Picks | None:
    """Integer programming, with a variable for each block and choice that all its calls offer."""
    offered: dict[int, list[object]] = {}
    for call, block in zip(candidates, blocks, strict=True):
        offered[block] = [each for each in offered.get(block, call.choices) if each in call.choices]
    columns = [(block, choice) for block, choices in offered.items() for choice in choices]
    owners = np.array([block for block, _ in columns])
    time, held, rows, places = np.zeros(len(columns)), np.zeros(len(columns)), [], []
    for call, block in zip(candidates, blocks, strict=True):
        mine, peak = owners == block, held.copy()
        places.append([call.choices.index(choice) for choice in offered[block]])  # type: ignore[arg-type]
        peak[mine] += call.window_peak[places[-1]]
        time[mine] += call.time[places[-1]]
        held[mine] += call.held[places[-1]]
        rows.append(peak / max(limit, 1))
    exactly_one = [sign * (owners == block) for block in offered for sign in (1.0, -1.0)]
    for ceiling in (1.0, 1 - 1e-5):  # HiGHS's tolerance can let a plan a few bytes over through.
        limits = [ceiling] * len(rows) + [1.0, -1.0] * len(offered)
        gains = -1000 * time / max(time.max(), 1)
        found, _ = highs.maximise(
            gains, rows + exactly_one, limits, math.inf, Control(), _MOST_NODES
        )
        if found is None:
            break
        picks = [
            own[found[owners == block].argmax()] for own, block in zip(places, blocks, strict=True)
        ]
        if _fits(candidates, picks, limit):
            return picks
    return None

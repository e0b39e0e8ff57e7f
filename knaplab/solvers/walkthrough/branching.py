"""Branch and bound step by step, for teaching: what an ILP solver does, without its refinements."""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from fractions import Fraction
from typing import NamedTuple

from knaplab.problem import Problem
from knaplab.solvers.walkthrough import columns

Shares = dict[int, Fraction]  # How much of each item is saved, in the order in which it was taken.


class Fate(StrEnum):
    """What the search did with a node."""

    BRANCHED = "branched"
    PLAN = "a whole plan"
    PRUNED = "pruned"
    TOO_LARGE = "over budget"


class SearchNode(NamedTuple):
    """A node of the search. ``fixed`` says which items are saved or recomputed, latest last."""

    parent: int | None
    fixed: Mapping[int, bool]
    bound: Fraction
    fate: Fate


class SearchFrame(NamedTuple):
    """One step. The search has ``visited`` its first so many ``nodes``, and is ``at`` one of them.

    ``saved`` and ``best`` are the best plan so far. ``pruned`` counts the plans that bounds have
    ruled out.
    """

    caption: str
    nodes: list[SearchNode]
    visited: int
    shares: Shares
    saved: tuple[int, ...] = ()
    best: int | None = None
    pruned: int = 0
    at: int = 0


def decimal(number: Fraction) -> str:
    """To one place, or more if that would look whole."""
    places = 0 if number.denominator == 1 else 1 if 0.05 < number % 1 < 0.95 else 3
    return f"{float(number):.{places}f}"


def relaxation(problem: Problem, fixed: Mapping[int, bool]) -> Shares:
    """The best plan if part of an item could be saved: the highest runtime for its memory first."""
    _, memory, runtime, budget = columns(problem)
    shares = {item: Fraction(1) for item, is_saved in fixed.items() if is_saved}
    room = budget - sum(memory[item] for item in shares)
    free = (item for item in range(len(problem)) if item not in fixed and runtime[item] > 0)
    for item in sorted(free, key=lambda item: Fraction(memory[item], runtime[item])):
        if memory[item] > room:
            return shares | ({item: Fraction(room, memory[item])} if room > 0 else {})
        shares[item], room = Fraction(1), room - memory[item]
    return shares


def bounds(problem: Problem) -> Iterator[SearchFrame]:
    """Search depth first, branching on the fractional item. Frames share one list of nodes."""
    names, memory, runtime, budget = columns(problem)
    nodes: list[SearchNode] = []
    yield from _filling(problem, nodes)
    waiting: list[tuple[int | None, dict[int, bool]]] = [(None, {})]
    saved: tuple[int, ...] = ()
    best, pruned, best_at = None, 0, 0
    while waiting:
        parent, fixed = waiting.pop()
        shares = relaxation(problem, fixed)
        bound = sum((share * runtime[item] for item, share in shares.items()), Fraction())
        cut = next((item for item, share in shares.items() if share < 1), None)
        if (used := sum(memory[item] for item in fixed if fixed[item])) > budget:
            fate, verdict = Fate.TOO_LARGE, f"What must be saved takes {used}, over the budget."
        elif best is not None and bound < best + 1:
            plans = 2 ** (len(problem) - len(fixed))
            fate, pruned = Fate.PRUNED, pruned + plans
            rounded = f", so no plan here spares more than {int(bound)}" * (bound.denominator > 1)
            verdict = (
                f"The bound is {decimal(bound)}{rounded}. That cannot beat {best}: this subtree is "
                f"pruned, with its {plans:,} plan{'s' * (plans > 1)} unseen."
            )
        elif cut is None:
            fate, best, saved = Fate.PLAN, int(bound), tuple(sorted(shares))
            best_at = len(nodes)
            verdict = f"No item is cut, so this is a real plan. It spares {best}, the best so far."
        else:
            fate = Fate.BRANCHED
            verdict = (
                f"The bound is {decimal(bound)}, with {shares[cut]} of {names[cut]}. A plan has "
                f"all of {names[cut]} or none, so branch on it."
            )
            waiting += [(len(nodes), fixed | {cut: is_saved}) for is_saved in (False, True)]
        nodes.append(SearchNode(parent, fixed, bound, fate))
        decisions = [f"{'save' if fixed[item] else 'recompute'} {names[item]}" for item in fixed]
        branch = f"Branch: {', '.join(decisions)}. " if fixed else ""
        yield SearchFrame(
            branch + verdict, nodes, len(nodes), shares, saved, best, pruned, len(nodes) - 1
        )
    caption = (
        f"No branch is left, so {best} is the optimum, as in the table. The thick path leads to "
        f"it. The {2 ** len(problem) - pruned:,} plans that were not pruned were over budget, or "
        "lie under a whole plan, which beats them."
    )
    whole = dict.fromkeys(saved, Fraction(1))
    yield SearchFrame(caption, nodes, len(nodes), whole, saved, best, pruned, best_at)


def _filling(problem: Problem, nodes: list[SearchNode]) -> Iterator[SearchFrame]:
    """The first relaxation, an item at a time."""
    names, memory, runtime, _ = columns(problem)
    caption = (
        "Suppose that part of an item could be saved. This relaxation is easy: first take the "
        "items with the most runtime for each unit of memory. No real plan can beat it, so its "
        "total is a bound."
    )
    so_far: Shares = {}
    yield SearchFrame(caption, nodes, 0, so_far)
    for item, share in relaxation(problem, {}).items():
        so_far = so_far | {item: share}
        ratio = f" = {runtime[item] / memory[item]:.3g}" if memory[item] else ""
        caption = f"{names[item]} has the best ratio left, {runtime[item]}/{memory[item]}{ratio}"
        if share < 1:
            caption += (
                f", but only {share} of it fits, for a runtime of "
                f"{decimal(share * runtime[item])}. It fills the budget, as the one fractional item"
            )
        caption += ", and it fits." if share == 1 else "."
        yield SearchFrame(caption, nodes, 0, so_far)

"""Gomory's group relaxation: a bound from the sizes modulo a factor that most of them share.

If all sizes but a few are multiples of 3, most totals cannot be reached, and the linear bound
counts room that no plan can fill. Flips that are multiples are taken to be free and unlimited, and
every combination of the others is tried for the residue that it reaches.
"""

import numpy as np

from knaplab.solvers.core.flips import Flips

_MOST_STEPS = 4000


def bound(flips: Flips) -> int | None:
    """A gain that no plan exceeds: the least that the commonest factors give."""
    sizes = np.abs(flips.memory)
    sizes = sizes[np.diff(sizes, prepend=0) != 0]
    factors = np.gcd(np.gcd(sizes[2:], sizes[1:-1]), sizes[:-2])
    shared, counts = np.unique(factors[factors > 1], return_counts=True)
    commonest = shared[np.argsort(-counts, kind="stable")[:2]].tolist()
    ceilings = [_bound_modulo(flips, factor) for factor in commonest]
    return min((each for each in ceilings if each is not None), default=None)


def _bound_modulo(flips: Flips, factor: int) -> int | None:
    """A loss is the runtime given up against the linear bound, times the break item's size."""
    odd = flips.memory % factor != 0
    losses, steps = {0: 0}, int(odd.sum())
    for memory, runtime in zip(
        flips.memory[odd].tolist(), flips.runtime[odd].tolist(), strict=True
    ):
        steps += len(losses)
        if steps > _MOST_STEPS:
            return None
        loss = memory * flips.cost - runtime * flips.size
        for residue, before in list(losses.items()):
            reached = (residue + memory) % factor
            losses[reached] = min(losses.get(reached, before + loss), before + loss)
    least = min(
        loss + (flips.room - residue) % factor * flips.cost for residue, loss in losses.items()
    )
    return (flips.room * flips.cost - least) // flips.size

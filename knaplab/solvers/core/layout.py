"""A search lives in plain arrays, so that it can pause for the clock or for more memory."""

import numpy as np

from knaplab.solvers.support.states import CURSOR


def _integers(names: str) -> list[tuple[str, type[np.int64]]]:
    return [(name, np.int64) for name in names.split()]


SEARCH = np.dtype(
    _integers("budget split")  # The greedy plan saves the items before `split`,
    + _integers("memory runtime")  # with these totals,
    + _integers("break_memory break_runtime")  # and has no room for this one.
    + _integers("best history best_steps partner")  # The best plan: a state, and one item or -1.
    + _integers("merging")  # The sign of the side whose step is under way, or 0.
    + CURSOR
    + _integers("guessed")  # Whether the count bounds' prices have been tried for a plan.
    + _integers("states steps trail")  # Lengths in use.
    + _integers("turn work review")  # The side to take from; states visited; when to look wider.
    + _integers("pause")  # The work at which to hand back to Python.
)

# Side 0 holds saved items that might be dropped, and side 1 the others, which might be added.
SIDE = np.dtype(
    _integers("sign depth")  # -1 or 1; the spans on its stack.
    + _integers("start copies bundle")  # What is left of its current kind; the next bundle's size.
    # A bound on the plans with at most `split` items (side 0), or with more (side 1).
    + [(name, np.float64) for name in ("ceiling", "per_byte", "per_item")]
)

# A bundle of copies, and whether more of its kind are left.
# It is fathomed if every state with it was dominated, or pruned by its bound.
STEP = np.dtype(_integers("start copies memory runtime more fathomed"))

FIRST_LENGTH = 2048  # Of the two lists of states, and of the trail.

FINISHED, PAUSED, NEEDS_STATES, NEEDS_TRAIL, WANTS_GUESS = range(5)

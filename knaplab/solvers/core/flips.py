"""What is still open once the bounds have fixed most items: flips of the greedy plan."""

from typing import NamedTuple

from knaplab.solvers.support.instance import Integers


class Flips(NamedTuple):
    """Choose changes of memory that total at most ``room``, for the most runtime.

    A flip drops a saved item, and then both of its numbers are negative, or adds another. They
    come largest first. None trades at a better rate than the break item's ``cost`` for ``size``.
    """

    memory: Integers
    runtime: Integers
    room: int
    size: int
    cost: int

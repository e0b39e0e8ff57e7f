"""What every algorithm is given, and what it gives back."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Records = NDArray[Any]


class Instance(NamedTuple):
    """A knapsack with a real choice in it.

    Every number is positive, each item fits alone, not all fit together, and totals fit in int64.
    """

    memory: Integers
    runtime: Integers
    budget: int


class Answer(NamedTuple):
    """A plan, a runtime that no plan exceeds, and why the plan may fall short of that.

    A bound of ``None`` says that the plan is proved best.
    """

    is_saved: Mask
    bound: int | None = None
    reason: str = ""

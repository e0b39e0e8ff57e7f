"""What recomputing costs, in nanoseconds. The prices are fixed, so every process plans alike."""

from typing import NamedTuple

import numpy as np

from knaplab.peak.arrays import Ints
from knaplab.peak.checkpoints.record import Record


class Prices(NamedTuple):
    """Nanoseconds for a FLOP, a byte read or written, a random number and an operator's call.

    ``policy`` is the extra for each call under a selective checkpoint, in each of its two passes.
    """

    flop: float
    byte: float
    draw: float
    dispatch: int
    policy: int


PRICES = {
    "cpu": Prices(flop=1 / 50, byte=1 / 20, draw=5, dispatch=1000, policy=1000),
    "cuda": Prices(flop=1 / 200_000, byte=1 / 1500, draw=0, dispatch=1000, policy=1000),
}


def kernel_times(record: Record) -> Ints:
    """Each moment's time without its dispatch: what saving its result would spare."""
    sizes, prices = record.sizes, PRICES[record.structure.device]
    times = sizes.flops * prices.flop + sizes.moved * prices.byte + sizes.drawn * prices.draw
    rounded: Ints = np.ceil(times).astype(np.int64)
    return rounded


def step_time(record: Record) -> int:
    """A whole step's time, with no checkpoints."""
    dispatches = int(record.structure.dispatches.sum())
    return int(kernel_times(record).sum()) + PRICES[record.structure.device].dispatch * dispatches

"""The prices from which a step's time is estimated.

They are fixed, and never measured while planning, so that every process makes the same plan.
"""

from typing import NamedTuple

from knaplab.peak.catalogue import CARDS, Card

# The host's nanoseconds beside the operators' own calls. `knaplab bench host` measures them.
CHECKPOINT_OPERATOR = 7_000  # For any checkpoint's hooks, by the operators of its block.
CHECKS = 400_000  # To snapshot and to restore a block's state,
CHECKED_TENSOR = 35_000  # and to sketch a saved tensor in both passes.
SELECTIVE_OPERATOR = 4_000  # To follow the modules of a selective checkpoint,
ITEM = 30_000  # to keep one of its results,
ITEM_OPERATOR = 14_000  # and to watch each operator of the module that makes that.
PIECE = 500_000  # To replay a chunk or a tile.

_USUAL_CARD = "A100-80GB"
_OF_PEAK_FLOPS, _OF_PEAK_BANDWIDTH = 2 / 3, 3 / 4  # What large kernels are assumed to reach.


class Work(NamedTuple):
    """Nanoseconds in kernels, and on the host, which calls them."""

    kernels: int
    host: int

    def plus(self, kernels: int, host: int) -> "Work":
        return Work(self.kernels + kernels, self.host + host)


class Prices(NamedTuple):
    """Nanoseconds for a FLOP, a byte read or written, a random number and an operator's call.

    ``device`` is in words. One that ``overlaps`` runs its kernels while the host calls more.
    """

    device: str
    flop: float
    byte: float
    draw: float
    dispatch: int
    overlaps: bool

    def time(self, work: Work) -> int:
        return max(work) if self.overlaps else sum(work)


CPU = Prices("a CPU", flop=1 / 50, byte=1 / 20, draw=5, dispatch=3000, overlaps=False)


def prices_on(kernels: str, name: str, dtype: str) -> Prices:
    """The prices of a CPU, or of a card that multiplies in ``dtype``. Its name may be ""."""
    if kernels != "cuda":
        return CPU
    card: Card = CARDS[name or _USUAL_CARD]
    is_narrow = dtype == "float16" or (dtype == "bfloat16" and not card.is_old)
    teraflops = card.teraflops if is_narrow else card.float32_teraflops
    return Prices(
        f"the {name}" if name else f"a GPU as fast as the {_USUAL_CARD}",
        flop=1 / (1000 * teraflops * _OF_PEAK_FLOPS),
        byte=1 / (card.bandwidth * _OF_PEAK_BANDWIDTH),
        draw=0,
        dispatch=CPU.dispatch + 2000,  # About every second call launches a kernel.
        overlaps=True,
    )

"""All that changes which operators a step runs, and so needs a trace of its own."""

from typing import NamedTuple

from knaplab.peak.fit.question import PRECISIONS

NO_MASK, WINDOW, PADDED = "causal", "window", "padded"
# Where a GPU has no fused attention, and keeps every score.
NOWHERE, IF_GROUPED, EVERYWHERE = "fused", "unfused-if-grouped", "unfused"


class Variant(NamedTuple):
    """``targets`` are LoRA's, or "" if every weight is trained.

    Attributes
    ----------
    mask
        Why attention is given one: the sequence is as long as a sliding window, or it is padded.
    is_tied, has_one_head
        Where it matters: whether the head shares the embedding's weight, and whether there is only
        one head of keys and values.
    """

    kernels: str
    precision: str
    targets: str = ""
    has_dropout: bool = False
    is_quantized: bool = False
    mask: str = NO_MASK
    unfused: str = NOWHERE
    images: int = 0
    is_tied: bool = False
    has_one_head: bool = False

    def __str__(self) -> str:
        flags = (name if value is True else value for name, value in self._asdict().items())
        return " ".join(map(str, filter(None, flags)))


def unfused_on(is_old_card: bool, precision: str, mask: str, *, is_grouped: bool) -> str:
    """Where a GPU's attention falls back to plain operators.

    Flash attention needs 16 bits, no mask and a recent card. Memory-efficient attention needs as
    many heads of keys as of queries, which transformers arranges only when there is a mask. Neither
    has bfloat16 on an old card.
    """
    dtype = PRECISIONS[precision].autocast or PRECISIONS[precision].trained
    if is_old_card and dtype == "bfloat16":
        return EVERYWHERE
    lacks_flash = is_old_card or dtype == "float32"
    return IF_GROUPED if lacks_flash and is_grouped and mask != PADDED else NOWHERE

"""The question that `fit` answers: a training set-up, apart from its model."""

import numbers
import re
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.peak.catalogue import CARDS, card_of
from knaplab.peak.checkpoints.device import optimizer_named
from knaplab.problem import whole_number

MOST_BATCH, MOST_RANK, MOST_DEVICES, MOST_IMAGES = 65_536, 1024, 4096, 256
FEWEST_TOKENS, MOST_TOKENS = 8, 2**20
IMAGE_SIZES = 56, 4096
FOUR_BIT, ALL_LINEAR = "4bit", "all-linear"
PROJECTIONS = tuple(f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down"))


class Precision(NamedTuple):
    """The dtypes of frozen weights, of weights when all are trained, and of autocast."""

    label: str
    frozen: str
    trained: str
    autocast: str

    @property
    def computed(self) -> str:
        """The dtype of the products."""
        return self.autocast or self.trained

    def weights(self, has_lora: bool) -> str:
        """The dtype to load the model in. peft keeps LoRA's adapters in float32."""
        return self.frozen if has_lora else self.trained


PRECISIONS = {
    "bf16": Precision("bfloat16", "bfloat16", "bfloat16", ""),
    "bf16-autocast": Precision("bfloat16, with autocast", "bfloat16", "bfloat16", "bfloat16"),
    "fp16": Precision("float16 autocast", "float16", "float32", "float16"),
    "mixed": Precision("mixed (bfloat16 autocast)", "float32", "float32", "bfloat16"),
    "fp32": Precision("float32", "float32", "float32", ""),
}


@dataclass(frozen=True)
class Question:
    """Will this fit?

    Attributes
    ----------
    memory
        One device's bytes, a size such as "24 GB", or a card such as "T4".
    batch, tokens
        Sequences on each device in one pass, and the length of each. An image model has no tokens.
    lora
        LoRA's rank, or 0 to train every weight.
    devices
        More than one shards the model with FSDP2.
    kernels
        "cuda" or "cpu".
    quantize
        "4bit" for frozen weights in bitsandbytes's format, or None to follow the configuration.
    lora_targets
        Names of layers, in a list or with commas between them, or "all-linear".
    padded
        Whether batches have an attention mask that hides some tokens.
    chunks
        Whether the loss may run in chunks, and blocks in tiles. With None, if nothing else fits.
    images
        For a vision-language model, the images in each sequence. ``tokens`` includes theirs. With
        None there is one if the model gives all images one size, and else none.
    image_size
        For a model that takes images of any size, their side in pixels.
    card
        The name that ``memory`` was given as, if any.
    """

    memory: int
    batch: int = 1
    tokens: int = 1024
    precision: str = "bf16"
    optimizer: str = "adamw"
    lora: int = 0
    accumulate: bool = True
    devices: int = 1
    kernels: str = "cuda"
    _: KW_ONLY
    quantize: str | None = None
    lora_targets: str = ALL_LINEAR
    lora_dropout: float = 0.0
    padded: bool = False
    chunks: bool | None = None
    images: int | None = 1
    image_size: int = 448
    card: str = ""

    def __post_init__(self) -> None:
        card = card_of(self.memory, "memory")
        if self.card in CARDS and CARDS[self.card].memory == self.memory:  # As `replace` gives it.
            card = CARDS[self.card]
        vars(self).update(
            memory=card.memory,
            card=card.name,
            batch=whole_number(self.batch, "batch", 1, MOST_BATCH),
            tokens=whole_number(self.tokens, "tokens", FEWEST_TOKENS, MOST_TOKENS),
            lora=whole_number(self.lora, "lora", 0, MOST_RANK),
            devices=whole_number(self.devices, "devices", 1, MOST_DEVICES),
            images=None
            if self.images is None
            else whole_number(self.images, "images", 0, MOST_IMAGES),
            image_size=whole_number(self.image_size, "the images' size", *IMAGE_SIZES),
            lora_targets=_targets(self.lora_targets),
        )
        optimizer_named(self.optimizer)
        for name, known in (
            ("precision", tuple(PRECISIONS)),
            ("kernels", ("cuda", "cpu")),
            ("quantize", (FOUR_BIT, None)),
            ("padded", (True, False)),
            ("chunks", (True, False, None)),
        ):
            if (value := getattr(self, name)) not in known:
                choices = ", ".join(map(str, known))
                raise InvalidProblem(f"{name} is {value!r:.40}: choose from {choices}.")
        if not (isinstance(self.lora_dropout, numbers.Real) and 0 <= self.lora_dropout < 1):
            raise InvalidProblem(
                f"LoRA's dropout is {self.lora_dropout!r:.40}: give at least 0 and less than 1."
            )
        if self.card and self.kernels == "cpu":
            raise InvalidProblem(f"The {self.card} is a GPU: for the CPU's kernels, give a size.")

    @property
    def is_old_card(self) -> bool:
        return bool(self.card) and CARDS[self.card].is_old


def _targets(given: object) -> str:
    """Normalise LoRA's targets, so that equal sets of layers are equal."""
    listed = given if isinstance(given, list | tuple | set) else [given]
    names = set(" ".join(map(str, listed)).replace(",", " ").split())
    is_named = given is not None and all(re.fullmatch(r"[\w.]{1,80}", name) for name in names)
    if not names or not (is_named or names == {ALL_LINEAR}):
        raise InvalidProblem(
            f"LoRA's targets are {given!r:.60}: give names such as q_proj,v_proj, or {ALL_LINEAR}."
        )
    usual = [name for name in PROJECTIONS if name in names]
    return ",".join([*usual, *sorted(names - set(usual))])


NO_MASK, WINDOW, PADDED = "causal", "window", "padded"
# Where a GPU has no fused attention, and keeps every score.
NOWHERE, IF_GROUPED, EVERYWHERE = "fused", "unfused-if-grouped", "unfused"


class Variant(NamedTuple):
    """All that changes which operators a step runs. Each variant needs a template of its own.

    Attributes
    ----------
    targets
        LoRA's target layers, or "" if every weight is trained.
    mask
        Why attention has a mask: the sequence is as long as a sliding window, or it is padded.
    image_side
        Where images may have any size, the tokens along the side of one.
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
    image_side: int = 0

    def __str__(self) -> str:
        flags = (name if value is True else value for name, value in self._asdict().items())
        return " ".join(map(str, filter(None, flags)))


def unfused_on(is_old_card: bool, dtype: str, mask: str, *, is_grouped: bool) -> str:
    """Where a GPU's attention falls back to plain operators.

    Flash attention needs 16 bits, no mask and a recent card. Memory-efficient attention needs as
    many heads of keys as of queries, which transformers arranges only when there is a mask. Neither
    has bfloat16 on an old card.
    """
    if is_old_card and dtype == "bfloat16":
        return EVERYWHERE
    lacks_flash = is_old_card or dtype == "float32"
    return IF_GROUPED if lacks_flash and is_grouped and mask != PADDED else NOWHERE

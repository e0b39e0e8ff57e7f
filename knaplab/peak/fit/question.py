"""A training set-up, apart from its model."""

from dataclasses import dataclass
from typing import NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.optimizers import optimizer_named
from knaplab.units import parse_size
from knaplab.validation import whole_number

PRECISIONS = {"bf16": "bfloat16", "mixed": "mixed (bfloat16 autocast)", "fp32": "float32"}
MOST_BATCH, FEWEST_TOKENS, MOST_RANK, MOST_DEVICES = 65_536, 8, 1024, 4096


class Variant(NamedTuple):
    """The dials that change which operators run, and so need a trace of their own."""

    precision: str
    has_lora: bool
    kernels: str

    def __str__(self) -> str:
        return f"{self.kernels} {self.precision} {'lora' if self.has_lora else 'full'}"


@dataclass(frozen=True)
class Question:
    """Will this fit?

    Attributes
    ----------
    memory
        One device's bytes, or a size such as "24 GB".
    batch, tokens
        Sequences on each device in one pass, and the length of each. An image model has no tokens.
    lora
        LoRA's rank, or 0 to train every weight.
    devices
        More than one shards the model with FSDP2.
    kernels
        "cuda" or "cpu".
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

    def __post_init__(self) -> None:
        vars(self).update(
            memory=int(parse_size(self.memory, "memory")),
            batch=whole_number(self.batch, "batch", 1, MOST_BATCH),
            tokens=whole_number(self.tokens, "tokens", FEWEST_TOKENS, 2**20),
            lora=whole_number(self.lora, "lora", 0, MOST_RANK),
            devices=whole_number(self.devices, "devices", 1, MOST_DEVICES),
        )
        if not 1000 <= self.memory <= 10**15:
            raise InvalidProblem(f"memory is {self.memory:,} bytes: give a size such as '24 GB'.")
        optimizer_named(self.optimizer)
        for name, known in (("precision", PRECISIONS), ("kernels", ("cuda", "cpu"))):
            if (value := getattr(self, name)) not in known:
                raise InvalidProblem(f"{name} is {value!r:.40}: choose from {', '.join(known)}.")

    @property
    def variant(self) -> Variant:
        return Variant(self.precision, self.lora > 0, self.kernels)

"""A choice of checkpoints for one model: as an object, as a file, and as plain code."""

from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from knaplab.formats.envelope import seal
from knaplab.formats.native import problem_fields
from knaplab.peak.checkpoints.code import Names, source_of
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.checkpoints.memory import Loop
from knaplab.peak.checkpoints.signature import USUAL, StepSignature
from knaplab.peak.checkpoints.splits import Chunks, Splits, Tiles
from knaplab.problem import Problem, Status, summary_html, summary_text
from knaplab.units import format_seconds, format_share, format_size

KIND = "checkpoint plan"
SINCE = {"signature": 2, "chunks": 3, "tiles": 3}  # The version of the file that added a field.


class BlockPlan(NamedTuple):
    """What to do with one block.

    Attributes
    ----------
    saved
        The operations whose results its checkpoint saves, each as "module:operator".
    buffers
        The tensors of its own that it writes to.
    shapes
        The largest shape of each tensor that it was planned to be called with.
    """

    path: str
    checkpoint: bool
    saved: tuple[str, ...]
    buffers: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]


class Identity(NamedTuple):
    """What tells one model from another, whatever the values of its weights."""

    digest: str
    parameters: int
    weight_bytes: int
    gradient_bytes: int


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckpointPlan:
    """Which blocks to checkpoint, and what each of those saves.

    Attributes
    ----------
    peak, limit
        The predicted peak in bytes for the batch that was given, and the limit that it is within.
    recompute
        The FLOPs that run twice, as a share of one forward pass.
    seconds
        An estimate, from fixed prices, of the time that the plan adds to a step.
    status
        "optimal" if, with these chunks and tiles, no other checkpoints have a lower estimate.
    accumulate, shards, autocast, kernels
        The loop that the peak holds for: whether gradients accumulate, FSDP2's number of devices,
        autocast's dtype if it is on, and "cpu" or "cuda".
    device
        For a plan made with ``memory=``, what else the device holds.
    problem
        The plan's knapsack, without the rule that a block is checkpointed as a whole.
    signature
        The step that it was traced on. A plan from ``knaplab fit`` has none.
    chunks, tiles
        How the loss is split, if it is, and each block with parts that run in tiles.
    """

    title: str
    peak: int
    limit: int
    peak_without_checkpoints: int
    recompute: float
    seconds: float
    status: Status
    accumulate: bool
    shards: int
    autocast: str
    kernels: str
    notes: tuple[str, ...]
    model: Identity
    device: Device | None
    blocks: tuple[BlockPlan, ...]
    problem: Problem
    signature: StepSignature | None = None
    chunks: Chunks | None = None
    tiles: tuple[Tiles, ...] = ()

    @property
    def splits(self) -> Splits:
        return Splits(self.chunks, self.tiles)

    @property
    def step(self) -> StepSignature:
        """Its signature, or else as much of one as its other fields give."""
        settings = USUAL | {"kernels": f"{self.kernels} kernels"}
        known = StepSignature(None, {}, {}, settings, Loop(self.accumulate, self.shards))
        return self.signature or known.under(self.autocast)

    def code(self) -> str:
        """Return Python source that defines ``apply(model)`` and needs only torch.

        It gives the same gradients as `knaplab.pytorch.apply`, but does not check that the model
        and the step are the planned ones.
        """
        groups: dict[tuple[Names, Names], list[str]] = {}
        for block in self.blocks:
            if block.checkpoint:
                groups.setdefault((block.saved, block.buffers), []).append(block.path)
        heading = (
            f"Activation checkpoints for a peak of {format_size(self.peak)}, which recompute "
            f"{format_share(self.recompute)} of the forward FLOPs."
        )
        return source_of(heading, groups, self.splits)

    def _sealed(self) -> bytes:
        document = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        # The lowest version that holds the plan, as more releases read that.
        version = 3 if any(self.splits) else 2 if self.signature else 1
        later = [name for name, since in SINCE.items() if since > version]
        return seal(KIND, {k: v for k, v in document.items() if k not in later}, version)

    def _summary(self) -> dict[str, str]:
        checkpointed = [block for block in self.blocks if block.checkpoint]
        selective = sum(bool(block.saved) for block in checkpointed)
        summary = {
            "predicted peak": f"{format_size(self.peak)} of {format_size(self.limit)}",
            "without checkpoints": format_size(self.peak_without_checkpoints),
            "recompute": f"{format_share(self.recompute)} of the forward FLOPs",
            "added time": f"{format_seconds(self.seconds)} a step, estimated",
            "checkpointed": f"{len(checkpointed)} of {len(self.blocks)} blocks, "
            f"{selective} selectively",
            **self.splits.words(),
            "status": str(self.status),
        }
        if (passes := self.step.loop.passes) > 1:
            summary["forward passes"] = f"{passes} before each backward pass"
        if device := self.device:
            summary["device"] = device.words(self.peak)
        return summary | ({"notes": " ".join(self.notes)} if self.notes else {})

    def __repr__(self) -> str:
        return summary_text("CheckpointPlan", self._summary())

    def _repr_html_(self) -> str:
        return summary_html("CheckpointPlan", self._summary())


def _plain(value: Any) -> Any:
    if isinstance(value, Problem):
        return problem_fields(value)
    if hasattr(value, "_asdict"):
        return {name: _plain(each) for name, each in value._asdict().items()}
    return [*map(_plain, value)] if isinstance(value, tuple) else value

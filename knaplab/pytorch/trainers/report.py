"""What the user is told: a plan beside the trainer's own checkpointing, or what would fit."""

import bisect
from collections.abc import Callable
from typing import Any

from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planning import Planning
from knaplab.pytorch.trainers.largest import Largest, generates
from knaplab.units import format_share, format_size

_MOST_SHAPES = 2


def summary(trainer: Any, plan: CheckpointPlan, whole: Planning, largest: Largest) -> str:
    shapes = [f"{name} {list(own)}" for name, own in (plan.step.shapes or {}).items()]
    shapes = [each for each in shapes if "mask" not in each][:_MOST_SHAPES]
    pieces = plan.splits.kinds()
    theirs = _figures(whole.peak_with_every_block, whole.recompute(whole.every_block))
    lines = [
        f"knaplab planned {type(trainer).__name__}'s step for {largest.source}: "
        f"{', '.join(shapes)}. Peaks are predicted.",
        f"  This plan, within {format_size(plan.limit)}: {_figures(plan.peak, plan.recompute)}"
        + f", with {pieces}" * bool(pieces),
        f"  The trainer's own checkpointing of every block: {theirs}",
    ]
    if device := plan.device:
        lines.append(f"  The device: {device.words(plan.peak)}")
    if not largest.is_sure:
        lines.append("  A later batch may be larger. It is planned when it comes, and may not fit.")
    if generates(trainer):
        lines.append("  Generation is no part of the step, and its memory is not counted.")
    return "\n".join(lines)


def _figures(peak: int, recompute: float) -> str:
    return (
        f"a peak of {format_size(peak)}, {format_share(recompute)} of the forward FLOPs recomputed"
    )


def smaller_batch(trainer: Any, size: int, fits: Callable[[int], bool]) -> str:
    """The largest batch size below ``size`` that fits, and that keeps the effective batch."""
    args = trainer.args
    effective = args.per_device_train_batch_size * args.gradient_accumulation_steps
    sizes = [fewer for fewer in range(size - 1, 0, -1) if effective % fewer == 0]
    first = bisect.bisect_left(sizes, True, key=fits)
    if first == len(sizes):
        return "Even a batch size of 1 does not fit."
    return (
        f"It would fit with per_device_train_batch_size={sizes[first]} and "
        f"gradient_accumulation_steps={effective // sizes[first]}, which keep the effective batch."
    )

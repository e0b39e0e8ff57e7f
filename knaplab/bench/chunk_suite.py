"""Chunks and tiles on real training steps, beside checkpoints alone and PyTorch's chunked loss."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from knaplab.bench import Report, counting
from knaplab.peak.checkpoints.choices import Chunks, Splits
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.pytorch.comparison import MeasuredPlan, measured, under
from knaplab.pytorch.guard.request import Request
from knaplab.pytorch.measuring import measure_peak, seconds_of
from knaplab.pytorch.small_models import SCALED, build_scaled
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.tracing import patched
from knaplab.units import format_seconds, format_share, format_size

_ROUNDS = 7


class _Case(NamedTuple):
    """One model's figures.

    Attributes
    ----------
    ours, alone
        Our plan at the peak of every block, and the lowest plan's chunks with no checkpoints.
    errors
        The distance from the plain float32 gradients: ours, ours in bfloat16, and plain bfloat16.
    """

    plain: MeasuredPlan
    alone: MeasuredPlan
    every: MeasuredPlan
    ours: MeasuredPlan
    lowest: MeasuredPlan
    planning_seconds: float
    errors: tuple[float, float, float]

    @property
    def extra_time(self) -> float:
        return median(a / b - 1 for a, b in zip(self.alone.times, self.plain.times, strict=True))


def chunks(report: Report) -> None:
    """Each scaled model in full and with LoRA, on 2,048 tokens, without accumulation."""
    cases, heads, shares = {}, [], []
    for name, lora in counting(itertools.product(SCALED, (False, True)), "chunks"):
        model, inputs = build_scaled(name, lora=lora)
        label = name + ", LoRA" * lora
        cases[label] = case = _case(model, Batch.of(inputs))
        if split := case.lowest.plan.chunks:
            times, peaks = _heads(model, split)
            # Noise in a whole step hides 5%, and chunks change nothing but the head and its loss.
            step = median(case.plain.times)
            shares.append((times[1] - times[0]) / step)
            cells = (
                f"{format_seconds(t)}, {format_size(p)}" for t, p in zip(times, peaks, strict=True)
            )
            heads.append(
                [
                    label,
                    *cells,
                    format_seconds(step),
                    f"{shares[-1]:+.1%}",
                    f"{case.extra_time:+.0%}",
                ]
            )
    _peaks(report, cases)
    head = ("Model", "Plain", "Ours", "`linear_cross_entropy`", "Step", "Share", "Timed whole")
    report.table(f"The head and its loss, in {_ROUNDS} rounds", head, heads)
    worst = max(shares)
    report.target("Chunks alone add at most 5% to a step", f"{worst:+.1%}", worst <= 0.05)
    errors = [case.errors for case in cases.values()]
    worst = max(exact for exact, _, _ in errors)
    report.check(worst <= 1e-5, "gradients in float32 differ from the plain model's")
    report.target("Gradients agree to 1e-5 in float32", f"{worst:.1e}", worst <= 1e-5)
    ratios = [ours / theirs for _, ours, theirs in errors]
    figure = f"{min(ratios):.3f} to {max(ratios):.3f} of its error"
    report.target("In bfloat16, no worse than the plain model", figure, max(ratios) <= 1)


def _peaks(report: Report, cases: dict[str, _Case]) -> None:
    rows = [
        [
            label,
            *(format_size(row.peak or 0) for row in (case.plain, case.every, case.lowest)),
            case.lowest.plan.chunks.pieces if case.lowest.plan.chunks else 0,
            max((tiles.pieces for tiles in case.lowest.plan.tiles), default=0),
            format_seconds(case.planning_seconds),
            *(format_share(row.plan.recompute) for row in (case.every, case.ours)),
        ]
        for label, case in cases.items()
    ]
    head = ("Model", "Plain", "Every block", "Our lowest", "Chunks", "Tiles", "Planning")
    report.table("Measured peaks", (*head, "Every block recomputes", "Ours, at that peak"), rows)
    decoders = [case for label, case in cases.items() if not label.startswith("T5")]
    worst = max((case.lowest.peak or 0) / (case.every.peak or 1) for case in decoders)
    report.target(
        "A decoder's lowest peak is a fifth of every block's", f"{worst:.0%}", worst <= 0.2
    )
    worst = max(case.ours.plan.recompute / case.every.plan.recompute for case in cases.values())
    report.target("At every block's peak, half of its recompute", f"{worst:.0%}", worst <= 0.5)
    runs = [(row.plan, row.peak or 0) for c in cases.values() for row in (c.ours, c.lowest)]
    over = sum(peak > plan.limit for plan, peak in runs)
    report.check(not over, "a measured peak passed its limit")
    report.target("Never over the limit", f"{over} of {len(runs)} over", not over)
    worst = max(abs(plan.peak / peak - 1) for plan, peak in runs)
    report.target("Predicted within 2%", f"{worst:.2%}", worst <= 0.02)


def _case(model: nn.Module, batch: Batch) -> _Case:
    step = Request.of(model, "min", None, None, False, None, None).traced(model, batch)
    seconds = seconds_of(lambda: step.plan(None, chunks=True), torch.device("cpu"))
    whole, lowest = step.whole, step.plan(None, chunks=True)
    plain, every = (whole.plan(each, 0) for each in (whole.no_checkpoints, whole.every_block))
    timed = {"plain": plain, "alone": replace(plain, chunks=lowest.chunks)}
    others = {"every": every, "ours": step.plan(every.peak, chunks=True), "lowest": lowest}
    rows = (*measured(model, batch, timed, _ROUNDS), *measured(model, batch, others, 0))
    exact, narrow = _gradients(model, batch, plain), copy.deepcopy(model).bfloat16()
    first, second, third = (
        float((_gradients(each, batch, plan) - exact).norm() / exact.norm())
        for each, plan in ((model, lowest), (narrow, lowest), (narrow, plain))
    )
    named = {row.name: row for row in rows}
    return _Case(**named, planning_seconds=seconds, errors=(first, second, third))


def _gradients(model: nn.Module, batch: Batch, plan: CheckpointPlan) -> Tensor:
    model.zero_grad()
    torch.manual_seed(0)
    with under(model, plan):
        replace(batch, kwargs=batch.kwargs | {"use_cache": False}).forward(model)[1].backward()
    return torch.cat([p.grad.flatten().double() for p in model.parameters() if p.grad is not None])


def _heads(model: nn.Module, split: Chunks) -> tuple[list[float], list[int]]:
    """The time and peak of the head and its loss: plain, ours, and PyTorch's in the same chunks."""
    head: Any = model.get_submodule(split.head)
    ours = copy.deepcopy(nn.ModuleDict({"head": head}))
    patched(ours, Splits(split._replace(head="head")), print, print)
    rows = torch.randn(split.rows * split.pieces, head.in_features, requires_grad=True)
    labels = torch.randint(head.out_features, rows.shape[:1])
    options = nn.LinearCrossEntropyOptions(batch_chunk_size=split.rows, chunking_method=None)
    losses: list[Callable[[], Any]] = [
        lambda: F.cross_entropy(head(rows), labels),
        lambda: F.cross_entropy(ours["head"](rows), labels),
        lambda: F.linear_cross_entropy(rows, head.weight, labels, options=options),
    ]

    def seconds(loss: Callable[[], Any]) -> float:
        return seconds_of(lambda: loss().backward(), rows.device)

    peaks = [measure_peak(loss) for loss in losses]
    times = zip(*([seconds(loss) for loss in losses] for _ in range(_ROUNDS)), strict=True)
    return list(map(median, times)), peaks

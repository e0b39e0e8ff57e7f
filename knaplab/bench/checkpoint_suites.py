"""The suites that run `kt.checkpoint` on real training steps, beside PyTorch's own tools."""

import copy
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import knaplab.pytorch as kt
from knaplab.bench import Report, counting, timed
from knaplab.peak.checkpoints.call_times import call_times_of
from knaplab.peak.checkpoints.choices import Chunks, Recompute, Splits
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planner import Planner
from knaplab.pytorch.building import RECIPES
from knaplab.pytorch.comparison import MeasuredPlan, measured, under
from knaplab.pytorch.guard.request import Options, Request
from knaplab.pytorch.measuring import measure_peak, seconds_of
from knaplab.pytorch.runtime.patch import skip_caches
from knaplab.pytorch.runtime.sketches import Sketches
from knaplab.pytorch.small_models import ARCHITECTURES, SCALED, build, build_scaled
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.tracing import patched
from knaplab.solvers.support import child
from knaplab.units import format_seconds, format_share, format_size

Sizes = tuple[int, int, int, int]  # Width, batch, tokens and layers.


_NOT_TRANSFORMERS = ("ResNet",)
_TIMED = {"Llama": (512, 4, 384, 8), "BERT": (512, 4, 256, 6), "ViT": (512, 6, 256, 6)}
_REPEATS = 9
_TINY, _HOST_ROUNDS, _HOST_TARGETS = (32, 1, 16, 16), 40, {"whole": 1.15, "selective": 1.75}
_ROUNDS = 7  # Of the chunks suite.


def _at_peak_of(planner: Planner, rival: CheckpointPlan) -> CheckpointPlan:
    choices = planner.choices_within(rival.peak) or planner.every_block
    return planner.plan(choices, rival.peak)


def checkpoints(report: Report) -> None:
    """Five limits on each architecture, with accumulation, then one plan for Llama-3 8B."""
    rows, over, errors, ratios = [], 0, {}, {}
    for name in counting(ARCHITECTURES, "checkpoints"):
        model, inputs = build(name)
        batch, request = Batch.of(inputs), Request.of(model, Options("min"))
        step = request.trace(model, batch).planner
        planner, lowest, plans = step.whole, request.search(step), {}
        for limit in np.linspace(lowest.limit, lowest.peak_without_checkpoints, 6)[:-1]:
            request.peak = int(limit)
            plans[str(limit)] = request.search(step)
        runs = [(row.plan, row.peak or 0) for row in measured(model, batch, plans, 0)]
        over += sum(peak > plan.limit for plan, peak in runs)
        errors[name] = max(abs(plan.peak / peak - 1) for plan, peak in runs)
        second = planner.plan(planner.every_second_block, 0)
        ours = _at_peak_of(planner, second)
        ratios[name] = ours.recompute / second.recompute
        sizes = map(format_size, (lowest.peak_without_checkpoints, lowest.peak))
        rows.append(
            [
                name,
                *sizes,
                f"{errors[name]:.2%}",
                *(format_share(p.recompute) for p in (second, ours)),
            ]
        )
    head = (
        "Model",
        "No checkpoints",
        "Lowest peak",
        "Worst prediction",
        "Every second block recomputes",
        "Ours, at that peak",
    )
    report.table("Five limits on each, with two batches accumulated", head, rows)
    report.check(not over, "a measured peak passed its limit")
    report.target("Never over the limit", f"{over} of {5 * len(rows)} over", not over)
    is_close = all(
        error <= (0.1 if name in _NOT_TRANSFORMERS else 0.02) for name, error in errors.items()
    )
    report.target(
        "Predicted within 2%, or 10% outside transformers", f"{max(errors.values()):.2%}", is_close
    )
    worst = max((name for name in ratios if name not in _NOT_TRANSFORMERS), key=ratios.__getitem__)
    report.target(
        "At most half of every second block's recompute",
        f"{ratios[worst]:.0%} on {worst}",
        ratios[worst] <= 0.5,
    )

    figures = []
    for way in counting(("checkpoint", "capture"), "Llama-3 8B"):
        with closing(child.Child(_time_large_model)) as process:
            process.send(way)
            figures.append(process.wait(child.ChildLimits()))
    (ours_seconds, memory), (capture_seconds, _) = figures
    times = f"{format_seconds(ours_seconds)} against {format_seconds(capture_seconds)}"
    figure = f"{times}, in {format_size(memory)}"
    target = "Llama-3 8B from the meta device, in a fifth of capture's time and under 1 GB"
    report.target(target, figure, 5 * ours_seconds <= capture_seconds and memory < 1e9)


def _time_large_model(way: str, send: object) -> tuple[float, int]:
    """In a new process: the seconds that planning or capturing takes, and the peak memory."""
    batch: Any
    model, batch = RECIPES["llama3-8b"].build()
    plan = partial(kt.checkpoint, model, batch, peak="30 GB")
    capture = partial(kt.capture, model, **batch)
    return timed(plan if way == "checkpoint" else capture, 0)[
        0
    ], child.peak_bytes() + child.file_bytes()


def steptime(report: Report) -> None:
    """Steps of a second or more. Each time is divided by eager mode's in the same round."""
    rows, ratios, is_never_slower = [], [], True
    for name, sizes in counting(_TIMED.items(), "step time"):
        model, inputs = build(name, *sizes)
        batch = Batch.of(inputs)
        request = Request.of(model, Options("min", accumulate=False))
        planner = request.trace(model, batch).planner.whole
        second, every = (
            planner.plan(each, 0) for each in (planner.every_second_block, planner.every_block)
        )
        plans = {
            "no checkpoints": planner.plan(planner.no_checkpoints, 0),
            "every second block": second,
            "ours at that peak": _at_peak_of(planner, second),
            "every block": every,
            "ours at its peak": _at_peak_of(planner, every),
        }
        eager, *others = measured(model, batch, plans, _REPEATS)
        extras = [_extra(row, eager) for row in others]
        middles = list(map(median, extras))
        ratios.append(middles[1] / middles[0])
        is_never_slower &= middles[1] <= middles[0] and middles[3] <= middles[2]
        cells = (
            "{:.0%} ({:.0%} to {:.0%})".format(*np.percentile(own, (50, 25, 75))) for own in extras
        )
        rows.append([name, format_seconds(eager.seconds or 0), *cells])
    title = f"Step time over eager mode: the median of {_REPEATS} rounds, and its quartiles"
    report.table(title, ("Model", "Eager", *list(plans)[1:]), rows)
    figure = ", ".join(f"{ratio:.0%}" for ratio in ratios)
    report.target(
        "At most two thirds of every second block's extra time", figure, max(ratios) <= 2 / 3
    )
    report.target("Never more than a rival's at its own peak", "see the table", is_never_slower)
    overhead(report, _TIMED, _REPEATS)


def _extra(row: MeasuredPlan, eager: MeasuredPlan) -> list[float]:
    return [mine / theirs - 1 for mine, theirs in zip(row.times, eager.times, strict=True)]


def overhead(report: Report, models: dict[str, Sizes], rounds: int) -> None:
    """What the run-time checks add to a step. Noise in a whole step hides 2%.

    So the comparison of values is timed where it runs, and all else on tiny tensors.
    """
    rows, shares = [], []
    for name, sizes in counting(models.items(), "overhead"):
        with _clocked(Sketches, ("add", "close", "difference")) as calls:
            stock, ours = _times(name, sizes, rounds, verify_every=1)
        tiny_stock, tiny_ours = _times(name, (16, 1, 4, sizes[-1]), 20 * rounds, verify_every=0)
        fixed, comparing = _more(tiny_ours, tiny_stock), sum(calls) / (rounds + 1)
        shares.append((comparing / median(stock), fixed / median(stock)))
        pairs = zip((comparing, fixed), shares[-1], strict=True)
        cells = (f"{1e3 * seconds:.0f} ms, {share:.1%}" for seconds, share in pairs)
        direct = _more(ours, stock) / median(stock)
        rows.append([name, format_seconds(median(stock)), *cells, f"{direct:+.1%}"])
    head = ("Model", "PyTorch's", "Comparing values", "All other checks", "Timed whole")
    report.table("What the guarantees add to a checkpoint of every block", head, rows)
    values, others = np.max(shares, axis=0).tolist()
    report.target("Comparing values adds at most 2% to a step", f"{values:.2%}", values <= 0.02)
    report.target("All other checks add under 1%", f"{others:.2%}", others < 0.01)


@contextmanager
def _clocked(owner: type, methods: Sequence[str]) -> Iterator[list[float]]:
    """Yield a list that gets the seconds of each call of some methods."""
    calls: list[float] = []

    def clocked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            began = time.perf_counter()
            result = method(*args)
            calls.append(time.perf_counter() - began)
            return result

        return call

    replacements: dict[str, Any] = {name: clocked(getattr(owner, name)) for name in methods}
    with patch.multiple(owner, **replacements):
        yield calls


def _times(name: str, sizes: Sizes, rounds: int, verify_every: int) -> list[list[float]]:
    """Steps under PyTorch's checkpoints, and under ours."""
    stock, inputs = build(name, *sizes)
    batch, request = Batch.of(inputs), Request.of(stock, Options("min"))
    traced = request.trace(stock, batch)
    planner, ours = traced.planner.whole, copy.deepcopy(stock)
    kt.apply(ours, traced.sign(planner.plan(planner.every_block, 2**60)), verify_every=verify_every)
    skip_caches(stock)
    for block in map(stock.get_submodule, request.paths):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def step(model: torch.nn.Module) -> Callable[[], None]:
        model.zero_grad()
        return partial(_step, batch, model)

    cpu, models = torch.device("cpu"), (stock, ours)
    _warm_up, *times = [[seconds_of(step(m), cpu) for m in models] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*times, strict=True)]


def _more(mine: list[float], theirs: list[float]) -> float:
    return median(a - b for a, b in zip(mine, theirs, strict=True))


def host(report: Report) -> None:
    """A step on tensors too small to matter, so that all its time is Python's and PyTorch's."""
    import peft

    llama, inputs = build("Llama", *_TINY)
    adapters = peft.LoraConfig(r=4, target_modules="all-linear")
    models = {"Llama": llama, "Llama, LoRA": peft.get_peft_model(copy.deepcopy(llama), adapters)}
    rows, ratios, batch = [], [], Batch.of(inputs | {"use_cache": False})
    for name, model in counting(models.items(), "host"):
        (plain, theirs, bare, whole, selective), prices = _host_times(model, batch)
        ratios.append((whole / theirs, selective / theirs))
        pairs = zip((theirs, whole, selective), np.add((plain, bare, bare), prices), strict=True)
        cells = [f"{format_seconds(real)} ({format_seconds(priced)})" for real, priced in pairs]
        rows.append([name, format_seconds(plain), cells[0], format_seconds(bare), *cells[1:]])
    head = ("Block", "No plan", "Hugging Face's", "Ours: none", "Whole", "Selective")
    report.table("A block's share of a step, and in brackets what its price predicts", head, rows)
    for (kind, most), ratio in zip(_HOST_TARGETS.items(), np.max(ratios, 0), strict=True):
        report.target(f"A {kind} one within {most}× Hugging Face's", f"{ratio:.2f}×", ratio <= most)


def _host_times(model: Any, batch: Batch) -> tuple[list[float], list[float]]:
    """A block's seconds in the table's five ways, and the prices of the three checkpoints."""
    traced = Request.of(model, Options("min")).trace(model, batch)
    planner, models = traced.planner.whole, [copy.deepcopy(model) for _ in range(5)]
    ours, theirs = (call_times_of(planner.trace, is_checked=each)[-1] for each in (True, False))
    saved = tuple(name for name, _, _ in ours.items if "lora" not in name)
    bare, whole = (planner.plan(c, 2**60) for c in (planner.no_checkpoints, planner.every_block))
    selective = replace(whole, blocks=tuple(block._replace(saved=saved) for block in whole.blocks))
    models[1].activation_checkpointing_enable()
    for each, plan in zip(models[2:], (bare, whole, selective), strict=True):
        kt.apply(each, traced.sign(plan))
    steps = [partial(_step, batch, each) for each in models]
    rounds = [[timed(step, 0)[0] for step in steps] for _ in range(_HOST_ROUNDS)]
    prices = Recompute().price(theirs), Recompute().price(ours), Recompute(saved).price(ours)
    return list(np.median(rounds, axis=0) / len(whole.blocks)), [each / 1e9 for each in prices]


def _step(batch: Batch, model: nn.Module) -> None:
    batch.forward(model)[1].backward()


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
    step = Request.of(model, Options("min", accumulate=False)).trace(model, batch).planner
    seconds = seconds_of(lambda: step.plan(None, chunks=True), torch.device("cpu"))
    whole, lowest = step.whole, step.plan(None, chunks=True)
    plain, every = (whole.plan(each, 0) for each in (whole.no_checkpoints, whole.every_block))
    compared = {"plain": plain, "alone": replace(plain, chunks=lowest.chunks)}
    others = {"every": every, "ours": step.plan(every.peak, chunks=True), "lowest": lowest}
    rows = (*measured(model, batch, compared, _ROUNDS), *measured(model, batch, others, 0))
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

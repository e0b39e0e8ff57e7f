"""`kt.checkpoint` on real training steps, beside the usual choices of checkpoints.

What replaying, comparing and checking add to a step, beside PyTorch's own checkpoints.
"""

import copy
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median

import numpy as np
import torch
from torch.utils.checkpoint import checkpoint

from knaplab.bench import Report, counting
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planner import Planner
from knaplab.pytorch.comparison import MeasuredPlan, measured
from knaplab.pytorch.guard.applying import apply
from knaplab.pytorch.guard.request import Request, signed
from knaplab.pytorch.measuring import seconds_of
from knaplab.pytorch.runtime.patch import skip_caches
from knaplab.pytorch.runtime.recompute import VERIFY_EVERY
from knaplab.pytorch.small_models import ARCHITECTURES, build
from knaplab.pytorch.trace.batch import Batch
from knaplab.units import format_seconds, format_share, format_size

Sizes = tuple[int, int, int, int]  # Width, batch, tokens and layers.


def overhead(report: Report, models: dict[str, Sizes], rounds: int) -> None:
    """Noise in a long step hides 1%, so the fixed part is timed on tiny tensors."""
    rows, shares = [], []
    for name, sizes in counting(models.items(), "overhead"):
        stock, ours, verified = _times(name, sizes, rounds)
        tiny_stock, tiny_ours, _ = _times(name, (16, 1, 4, sizes[-1]), 20 * rounds)
        fixed, comparing = _more(tiny_ours, tiny_stock), _more(verified, ours)
        shares.append((fixed + max(0, comparing) / VERIFY_EVERY) / median(stock))
        times = (f"{1e3 * seconds:.1f} ms" for seconds in (fixed, comparing))
        direct = _more(ours, stock) / median(stock)
        rows.append(
            [name, format_seconds(median(stock)), *times, f"{shares[-1]:.2%}", f"{direct:+.1%}"]
        )
    head = ("Model", "PyTorch's", "Each step", "A compared step", "Share", "Timed whole")
    report.table("What the guarantees add to a checkpoint of every block", head, rows)
    report.target("The guarantees add under 1% to a step", f"{max(shares):.2%}", max(shares) < 0.01)


def _times(name: str, sizes: Sizes, rounds: int) -> list[list[float]]:
    """Steps under PyTorch's checkpoints, under ours, and under ours with every pass compared."""
    stock, inputs = build(name, *sizes)
    batch, request = Batch.of(inputs), Request.of(stock, "min", None, None, True, None, None)
    planner = request.traced(stock, batch).whole
    plan = planner.plan(planner.every_block, 2**60)
    plan = signed(plan, request.signature(stock, batch), planner.trace)
    ours, verified = copy.deepcopy(stock), copy.deepcopy(stock)
    apply(ours, plan, verify_every=0)
    apply(verified, plan, verify_every=1)
    skip_caches(stock)
    for block in map(stock.get_submodule, request.paths):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)

    def step(model: torch.nn.Module) -> Callable[[], None]:
        model.zero_grad()
        return lambda: batch.forward(model)[1].backward()

    cpu, models = torch.device("cpu"), (stock, ours, verified)
    _warm_up, *times = [[seconds_of(step(m), cpu) for m in models] for _ in range(rounds + 1)]
    return [list(column) for column in zip(*times, strict=True)]


def _more(mine: list[float], theirs: list[float]) -> float:
    return median(a - b for a, b in zip(mine, theirs, strict=True))


_NOT_TRANSFORMERS = ("ResNet",)
_TIMED = {"Llama": (512, 4, 384, 8), "BERT": (512, 4, 256, 6), "ViT": (512, 6, 256, 6)}
_REPEATS = 9
_LARGE = """
import json, sys, time
import knaplab.pytorch as kt
from knaplab.profiling import resident
from knaplab.pytorch.recipes import RECIPES
model, batch = RECIPES["llama3-8b"].build()
plan, capture = kt.checkpoint, kt.capture
began = time.perf_counter()
plan(model, batch, peak="30 GB") if sys.argv[1] == "checkpoint" else capture(model, **batch)
print(json.dumps([time.perf_counter() - began, resident.peak_bytes()]))
"""


def _at_peak_of(planner: Planner, rival: CheckpointPlan) -> CheckpointPlan:
    choices = planner.choices_within(rival.peak) or planner.every_block
    return planner.plan(choices, rival.peak)


def checkpoints(report: Report) -> None:
    """Five limits on each architecture, with accumulation, then one plan for Llama-3 8B."""
    rows, over, errors, ratios = [], 0, {}, {}
    for name in counting(ARCHITECTURES, "checkpoints"):
        model, inputs = build(name)
        batch, request = Batch.of(inputs), Request.of(model, "min", None, None, True, None, None)
        step = request.traced(model, batch)
        planner, lowest, plans = step.whole, request.plan(step), {}
        for limit in np.linspace(lowest.limit, lowest.peak_without_checkpoints, 6)[:-1]:
            request.peak = int(limit)
            plans[str(limit)] = request.plan(step)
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

    (ours_seconds, memory), (capture_seconds, _) = (
        json.loads(subprocess.check_output([sys.executable, "-c", _LARGE, way]).splitlines()[-1])
        for way in counting(("checkpoint", "capture"), "Llama-3 8B")
    )
    times = f"{format_seconds(ours_seconds)} against {format_seconds(capture_seconds)}"
    figure = f"{times}, in {format_size(memory)}"
    target = "Llama-3 8B from the meta device, in a fifth of capture's time and under 1 GB"
    report.target(target, figure, 5 * ours_seconds <= capture_seconds and memory < 1e9)


def steptime(report: Report) -> None:
    """Steps of a second or more. Each time is divided by eager mode's in the same round."""
    rows, ratios, is_never_slower = [], [], True
    for name, sizes in counting(_TIMED.items(), "step time"):
        model, inputs = build(name, *sizes)
        batch = Batch.of(inputs)
        planner = Request.of(model, "min", None, None, False, None, None).traced(model, batch).whole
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

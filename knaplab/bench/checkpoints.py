"""`kt.checkpoint` on real training steps, beside the usual choices of checkpoints."""

import json
import subprocess
import sys
from statistics import median

import numpy as np

from knaplab.bench.architectures import ARCHITECTURES, build
from knaplab.bench.overhead import overhead
from knaplab.bench.report import Report, counting
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planning import Planning
from knaplab.pytorch.checkpoints.comparing import Row, measured
from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.checkpoints.request import Request
from knaplab.units import format_seconds, format_share, format_size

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


def _at_peak_of(planning: Planning, rival: CheckpointPlan) -> CheckpointPlan:
    choices = planning.choices_within(rival.peak) or planning.every_block
    return planning.plan(choices, rival.peak)


def checkpoints(report: Report) -> None:
    """Five limits on each architecture, with accumulation, then one plan for Llama-3 8B."""
    rows, over, errors, ratios = [], 0, {}, {}
    for name in counting(ARCHITECTURES, "checkpoints"):
        model, inputs = build(name)
        batch, request = Batch.of(inputs), Request.of(model, "min", None, None, True, None, None)
        step = request.traced(model, batch)
        planning, lowest, plans = step.whole, request.plan(step), {}
        for limit in np.linspace(lowest.limit, lowest.peak_without_checkpoints, 6)[:-1]:
            request.peak = int(limit)
            plans[str(limit)] = request.plan(step)
        runs = [(row.plan, row.peak or 0) for row in measured(model, batch, plans, 0)]
        over += sum(peak > plan.limit for plan, peak in runs)
        errors[name] = max(abs(plan.peak / peak - 1) for plan, peak in runs)
        second = planning.plan(planning.every_second_block, 0)
        ours = _at_peak_of(planning, second)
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
        planning = (
            Request.of(model, "min", None, None, False, None, None).traced(model, batch).whole
        )
        second, every = (
            planning.plan(each, 0) for each in (planning.every_second_block, planning.every_block)
        )
        plans = {
            "no checkpoints": planning.plan(planning.no_checkpoints, 0),
            "every second block": second,
            "ours at that peak": _at_peak_of(planning, second),
            "every block": every,
            "ours at its peak": _at_peak_of(planning, every),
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


def _extra(row: Row, eager: Row) -> list[float]:
    return [mine / theirs - 1 for mine, theirs in zip(row.times, eager.times, strict=True)]

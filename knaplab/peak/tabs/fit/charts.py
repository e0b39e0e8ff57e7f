"""What fills the device, memory through the step, what memory buys, and which batches fit."""

import numpy as np

from knaplab.display import style
from knaplab.display.style import FAINT, NEUTRAL, SAVED, Figure, Part
from knaplab.peak.fit import Answer
from knaplab.peak.tabs.charts import (
    KIND_COLOURS,
    LEGEND_BELOW,
    MARGIN,
    stacked_device,
    stacked_timeline,
)
from knaplab.peak.tabs.fit.state import FREELY, NOT_AT_ALL, WITH_A_PLAN, Cost, Survey
from knaplab.units import format_seconds, format_share, format_size

_PART_COLOURS = {
    "weights": NEUTRAL,
    "optimizer state": "#CC79A7",
    "gradients": KIND_COLOURS["gradient"],
    "activations": SAVED,
    "temporaries": KIND_COLOURS["temporary"],
    "FSDP2 buffers": KIND_COLOURS["exchanged"],
}
_VERDICT_MARKS = {
    FREELY: ("#009E73", "circle"),
    WITH_A_PLAN: (SAVED, "diamond"),
    NOT_AT_ALL: ("#D55E00", "x"),
}
_WAITING = "This follows when the dials rest."


def device(answer: Answer) -> Figure:
    parts = {name: (size, _PART_COLOURS[name]) for name, size in answer.parts.items()}
    parts["reserve"] = answer.device.reserve, FAINT
    return stacked_device("What fills the device (estimate)", parts, answer.question.memory)


def timeline(answer: Answer) -> Figure:
    usage, structure = answer.usage, answer.planning.record.structure
    moments = np.searchsorted(usage.points.of_moment, np.arange(usage.points.count), "right") - 1

    def describe(point: int) -> str:
        return (
            f"{structure.ops[moments[point]]} in {structure.modules[moments[point]] or 'the loss'}"
        )

    title = "The step's own memory (estimate)"
    return stacked_timeline(
        title, usage.kinds, usage.points.backward_start, describe, answer.device.room, 0
    )


def tradeoff(answer: Answer, survey: Survey) -> Figure:
    title = "Added time against memory (estimate)"
    if not survey.curve:
        return style.empty(title, _WAITING, 380)

    def points(name: str, rows: list[Cost], colour: str, symbol: str, size: int) -> Part:
        return {
            "name": name,
            "x": [row.bytes for row in rows],
            "y": [1000 * row.seconds for row in rows],
            "text": [
                f"{format_size(row.bytes)}, {format_seconds(row.seconds)} more a step, "
                f"{format_share(row.recompute)} of the forward FLOPs"
                for row in rows
            ],
            "mode": "lines+markers" if len(rows) > 1 else "markers",
            "marker": {
                "color": colour,
                "symbol": symbol,
                "size": size,
                "line": {"width": 2, "color": colour},
            },
            "cliponaxis": False,
            "hovertemplate": f"{name}: %{{text}}<extra></extra>",
        }

    traces = [points("planned", survey.curve, SAVED, "circle", 3)]
    for (name, point), symbol in zip(survey.rivals.items(), ("square", "diamond"), strict=True):
        traces.append(points(name, [point], "#D55E00", symbol, 9))
    if answer.fits:
        chosen = Cost(answer.bytes, answer.seconds, answer.recompute)
        traces.append(points("this plan", [chosen], SAVED, "circle-open", 16))
    usable = answer.question.memory - answer.device.reserve
    return style.figure(
        title,
        traces,
        style.size_axis(
            "Tensors on the device", 1.08 * max(usable, answer.bytes_without_checkpoints), 5
        ),
        {"title": {"text": "Added to a step (ms)"}, "rangemode": "tozero"},
        shapes=[style.rule("x", usable, "device, less the reserve")] if usable > 0 else [],
        height=380,
        margin=MARGIN,
        legend=LEGEND_BELOW,
    )


def sizes(answer: Answer, survey: Survey) -> Figure:
    title = "Which batches fit (estimate)"
    if not survey.verdicts:
        return style.empty(title, _WAITING, 380)
    batches, lengths = (sorted({size[side] for size in survey.verdicts}) for side in (0, 1))

    def marks(name: str, shapes: list[tuple[int, int]], marker: Part) -> Part:
        x, y = [batches.index(batch) for batch, _ in shapes], [lengths.index(n) for _, n in shapes]
        return {
            "name": name,
            "x": x,
            "y": y,
            "mode": "markers",
            "marker": marker,
            "hoverinfo": "name",
        }

    traces = [
        marks(
            verdict,
            [at for at, found in survey.verdicts.items() if found == verdict],
            {"color": colour, "symbol": symbol, "size": 15},
        )
        for verdict, (colour, symbol) in _VERDICT_MARKS.items()
    ]
    ring = {"color": NEUTRAL, "symbol": "square-open", "size": 28, "line": {"width": 2}}
    traces.append(marks("your dials", [(answer.question.batch, answer.question.tokens)], ring))
    tokens = style.steps_axis("Tokens", lengths) | {"visible": bool(answer.model.most_tokens)}
    return style.figure(
        title,
        traces,
        style.steps_axis("Batch", batches),
        tokens,
        height=380,
        margin=MARGIN,
        legend=LEGEND_BELOW,
    )

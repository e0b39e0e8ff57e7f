"""What fills the device, memory through the step, what memory buys, and which batches fit."""

import numpy as np

from knaplab.experiments.display import style
from knaplab.experiments.display.style import NEUTRAL, SAVED, Figure, Part, markers
from knaplab.peak.fit import Answer
from knaplab.peak.fit.estimate import UPDATE
from knaplab.ui.fit.state import FREELY, NOT_AT_ALL, WITH_A_PLAN, Cost, FitDetails
from knaplab.ui.shared import memory_charts
from knaplab.ui.shared.memory_charts import KIND_COLOURS, stacked_device, stacked_timeline
from knaplab.units import format_seconds, format_share, format_size

_KINDS = {
    "gradients": "gradient",
    "activations": "saved",
    "temporaries": "temporary",
    "FSDP2 buffers": "exchanged",
}
_UPDATE_SHARE = 0.1  # Of the timeline's width.
_VERDICT_MARKS = {
    FREELY: ("#009E73", "circle"),
    WITH_A_PLAN: (SAVED, "diamond"),
    NOT_AT_ALL: ("#D55E00", "x"),
}
_WAITING = "This follows when the dials rest."


def device(answer: Answer) -> Figure:
    sizes = answer.parts | {"reserve": answer.reserve}
    parts = {name: (size, KIND_COLOURS[_KINDS.get(name, name)]) for name, size in sizes.items()}
    return stacked_device("The device at its fullest (estimate)", parts, answer.question.memory)


def timeline(answer: Answer) -> Figure:
    """All of the device through both passes and the optimizer's update."""
    usage, device, structure = answer.usage, answer.device, answer.planner.trace.structure
    count = usage.timeline.count
    operations = np.searchsorted(usage.timeline.of_operation, np.arange(count), "right") - 1
    is_update = np.arange(int(count * (1 + _UPDATE_SHARE))) >= count
    constant = {
        "reserve": device.reserve,
        "weights": device.weights,
        "optimizer state": device.optimizer_state,
        "other buffers": device.others,
    }
    kinds = {name: np.full(len(is_update), size) for name, size in constant.items()}
    kinds |= {kind: np.pad(own, (0, is_update.sum())) for kind, own in usage.kinds.items()}
    kinds["gradient"][is_update] = answer.gradient_bytes
    kinds[UPDATE] = is_update * (device.update - answer.gradient_bytes)

    def describe(position: int) -> str:
        if is_update[position]:
            return f"the {UPDATE}"
        op = operations[position]
        return f"{structure.ops[op]} in {structure.modules[op] or 'the loss'}"

    memory, name = answer.question.memory, answer.question.card or "device"
    figure = stacked_timeline(
        "The device through a step (estimate)",
        {kind: own for kind, own in kinds.items() if own.any()},
        usage.timeline.backward_start,
        describe,
        memory,
        memory,
        name,
        lambda peak: f"{format_size(peak)} with the reserve",
    )
    figure["layout"]["shapes"].append(style.rule("x", count, "update"))
    return figure


def tradeoff(answer: Answer, details: FitDetails) -> Figure:
    title = "Added time against memory (estimate)"
    if not details.curve:
        return style.empty(title, _WAITING, 380)

    def points(name: str, rows: list[Cost], colour: str, symbol: str, size: int) -> Part:
        x, y = [row.bytes for row in rows], [1000 * row.seconds for row in rows]
        texts = [
            f"{format_size(row.bytes)}, {format_seconds(row.seconds)} more a step, "
            f"{format_share(row.recompute)} of the forward FLOPs"
            for row in rows
        ]
        outline = {"width": 2, "color": colour}
        marker = {"color": colour, "symbol": symbol, "size": size, "line": outline}
        hover, mode = f"{name}: %{{text}}<extra></extra>", "lines+" * (len(rows) > 1) + "markers"
        return markers(name, x, y, marker, text=texts, hovertemplate=hover, mode=mode)

    traces = [points("planned", details.curve, SAVED, "circle", 3)]
    for (name, point), symbol in zip(details.rivals.items(), ("square", "diamond"), strict=True):
        traces.append(points(name, [point], "#D55E00", symbol, 9))
    if answer.fits:
        chosen = Cost(answer.bytes, answer.seconds, answer.recompute)
        traces.append(points("this plan", [chosen], SAVED, "circle-open", 16))
    usable = answer.question.memory - answer.reserve
    widest = max(usable, answer.bytes_without_checkpoints)
    return memory_charts.figure(
        title,
        traces,
        style.size_axis("Tensors on the device", 1.08 * widest, 5),
        {"title": {"text": "Added to a step (ms)"}, "rangemode": "tozero"},
        shapes=[style.rule("x", usable, "device, less the reserve")] if usable > 0 else [],
    )


def sizes(answer: Answer, details: FitDetails) -> Figure:
    title = "Which batches fit (estimate)"
    if not details.verdicts:
        return style.empty(title, _WAITING, 380)
    batches, lengths = (sorted({size[side] for size in details.verdicts}) for side in (0, 1))

    def marks(name: str, shapes: list[tuple[int, int]], marker: Part) -> Part:
        x, y = [batches.index(batch) for batch, _ in shapes], [lengths.index(n) for _, n in shapes]
        return markers(name, x, y, marker, hoverinfo="name")

    traces = []
    for verdict, (colour, symbol) in _VERDICT_MARKS.items():
        shapes = [shape for shape, found in details.verdicts.items() if found == verdict]
        traces.append(marks(verdict, shapes, {"color": colour, "symbol": symbol, "size": 15}))
    ring = {"color": NEUTRAL, "symbol": "square-open", "size": 28, "line": {"width": 2}}
    traces.append(marks("your dials", [(answer.question.batch, answer.question.tokens)], ring))
    tokens = style.steps_axis("Tokens", lengths) | {"visible": bool(answer.model.most_tokens)}
    return memory_charts.figure(title, traces, style.steps_axis("Batch", batches), tokens)

"""What fills the device, memory through the step, what memory buys, and which batches fit."""

from knaplab.experiments.display import style
from knaplab.experiments.display.style import NEUTRAL, SAVED, Figure, Part, markers
from knaplab.peak import memory_charts
from knaplab.peak.checkpoints.chart import StepChart
from knaplab.peak.fit import Answer
from knaplab.peak.memory_charts import KIND_COLOURS, stacked_device
from knaplab.ui.fit.state import FREELY, NOT_AT_ALL, UNTRACED, WITH_A_PLAN, Cost, FitDetails
from knaplab.units import format_seconds, format_share, format_size

_KINDS = {
    "gradients": "gradient",
    "activations": "saved",
    "temporaries": "temporary",
    "FSDP2 buffers": "exchanged",
}
_VERDICT_MARKS = {
    FREELY: ("#009E73", "circle"),
    WITH_A_PLAN: (SAVED, "diamond"),
    NOT_AT_ALL: ("#D55E00", "x"),
    UNTRACED: (NEUTRAL, "circle-open"),
}
_WAITING = "This follows when the dials rest."


def device(answer: Answer) -> Figure:
    sizes = answer.parts | {"reserve": answer.reserve}
    parts = {name: (size, KIND_COLOURS[_KINDS.get(name, name)]) for name, size in sizes.items()}
    return stacked_device("The device at its fullest (estimate)", parts, answer.question.memory)


def timeline(answer: Answer) -> Figure:
    return StepChart(answer.usage).on(answer.device, answer.gradient_bytes, answer.question.card)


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
        style.size_axis("Tensors on the device", max(1.08 * widest, 1.25 * usable), 5),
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

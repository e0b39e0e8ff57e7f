"""Memory through a training step, and recompute against the peak."""

from collections import Counter
from collections.abc import Sequence

from knaplab.experiments.display import style
from knaplab.experiments.display.style import NEUTRAL, SAVED, Figure, Part, markers
from knaplab.peak import memory_charts
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.graph.saved_set import MemoryProfile, PeakPlan, any_layer
from knaplab.peak.graph.searching import Search
from knaplab.peak.graph.step import CHECKPOINT, OURS, STOCK, Step
from knaplab.peak.memory_charts import KIND_COLOURS, stacked_device, stacked_timeline
from knaplab.units import format_peak, format_size

_OUR_BUDGETS = "Ours at those budgets"
_PLANNER_MARKS = {
    _OUR_BUDGETS: ("#7048E8", "triangle-left"),
    OURS: (SAVED, "circle"),
    STOCK: ("#D55E00", "square"),
    CHECKPOINT: ("#009E73", "diamond"),
}
_MOST_BARS = 9
_PEAK = "peak of the step"


def timeline(step: Step, line: MemoryProfile, limit: int, top: int) -> Figure:
    return stacked_timeline(
        "Memory through the step (simulated)",
        line.memory,
        line.turn,
        lambda position: step.describe(line.order[position]),
        limit,
        top,
        "limit",
        lambda peak: f"peak, {format_peak(peak)}",
    )


def tradeoff(
    ours: Sequence[PeakPlan],
    searcher: Search,
    checkpoint: PeakPlan | None,
    chosen: PeakPlan,
) -> Figure:
    """Recompute against peak. Simulated plans have open markers, and measured runs filled."""
    step = chosen.step

    def points(planner: str, rows: Sequence[tuple[str, int, int]], measured: bool = False) -> Part:
        colour, symbol = _PLANNER_MARKS.get(planner, (NEUTRAL, "cross"))
        how = "measured" if measured else "simulated"
        filled = {"symbol": symbol, "size": 7, "line": {"width": 0}}
        outlined = {"symbol": f"{symbol}-open", "size": 10, "line": {"width": 1.5}}
        return markers(
            f"{style.plain(planner)}, {how}",
            [peak for _, peak, _ in rows],
            [flops / max(step.forward_flops, 1) for _, _, flops in rows],
            {"color": colour} | (filled if measured else outlined),
            text=[f"{style.plain(setting)}: {format_peak(peak)}" for setting, peak, _ in rows],
            hovertemplate=f"%{{text}}, %{{y:.1%}} ({how})<extra></extra>",
        )

    curve = points(OURS, [(OURS, plan.peak, plan.flops) for plan in ours])
    traces: list[Part] = [curve | {"mode": "lines", "line": {"color": SAVED, "shape": "hv"}}]
    for planner, plans in ((STOCK, searcher.stock), (_OUR_BUDGETS, searcher.ours)):
        if rows := [(f"budget {share:g}", p.peak, p.flops) for share, p in plans.items()]:
            traces.append(points(planner, rows))
    if checkpoint:
        traces.append(points(CHECKPOINT, [(CHECKPOINT, checkpoint.peak, checkpoint.flops)]))
    for planner in dict.fromkeys(run.planner for run in step.measurements):
        runs = [run[1:] for run in step.measurements if run.planner == planner]
        traces.append(points(planner, runs, measured=True))
    here = points(OURS, [("this plan", chosen.peak, chosen.flops)])
    here["marker"] |= {"size": 16, "line": {"width": 2.5}}
    traces.append(here | {"name": "this plan"})
    chart = memory_charts.figure(
        "Recompute against peak",
        traces,
        style.size_axis("Peak", 1.04 * max(x for trace in traces for x in trace["x"])),
        {"title": {"text": "Forward FLOPs recomputed"}, "tickformat": ".0%", "range": [0, 1.03]},
    )
    chart["layout"]["legend"] = chart["layout"]["legend"] | {"font": {"size": 11}}
    return chart


def alive(line: MemoryProfile) -> Figure:
    """What fills the peak, with the same tensor of every layer in one bar."""
    sizes: Counter[tuple[str, str]] = Counter()
    for block in line.alive:
        operation, _, module = any_layer(block.source).rpartition(" in ")
        short = ".".join(module.split(".")[-2:])
        name = f"{_short(operation)} in {short}" if operation else _short(module)
        sizes[block.kind, name] += block.size
    rows = sizes.most_common(_MOST_BARS)
    colours = [KIND_COLOURS[kind] for (kind, _), _ in rows]
    names, values = [style.plain(name, 48) for (_, name), _ in rows], [size for _, size in rows]
    texts = [f"{format_size(size)} {kind}" for (kind, _), size in rows]
    if rest := sizes.total() - sum(values):
        names, values = [*names, "all the rest"], [*values, rest]
        colours, texts = [*colours, style.FAINT], [*texts, format_size(rest)]
    bars: Part = {"type": "bar", "orientation": "h", "x": values, "y": list(range(len(values)))}
    bars |= {"marker": {"color": colours}, "text": texts, "textposition": "outside"}
    return style.figure(
        "Alive at the peak",
        [bars | {"hoverinfo": "skip", "cliponaxis": False}],
        {"visible": False, "range": [0, 1.7 * max(values, default=1)]},
        {"tickvals": bars["y"], "ticktext": names, "autorange": "reversed", "showgrid": False},
        height=300,
        margin={"l": 8, "r": 16, "t": 36, "b": 8},
    )


def _short(operation: str) -> str:
    return operation.removeprefix("_scaled_dot_product").replace("_for_cpu", "").strip("_")


def device(gpu: Device, peak: int) -> Figure:
    """What a device holds at its fullest, against its size."""
    parts = {
        "parameters": (gpu.weights, NEUTRAL),
        "optimizer state": (gpu.optimizer_state, KIND_COLOURS["optimizer state"]),
    }
    if gpu.update > peak:
        parts["optimizer's update"] = gpu.update, KIND_COLOURS["gradient"]
    else:
        parts[_PEAK] = peak, SAVED
    usable = gpu.memory - gpu.reserve
    if 0 < usable < gpu.reserve:  # Drawn to scale, the reserve would leave the tensors a sliver.
        title = f"On the device: {format_size(gpu.memory)}, less a reserve of "
        figure = stacked_device(title + format_size(gpu.reserve), parts, usable)
        figure["layout"]["shapes"] = [style.rule("x", usable, "usable")]
    else:
        parts["reserve"] = gpu.reserve, KIND_COLOURS["reserve"]
        figure = stacked_device("On the device", parts, gpu.memory)
    for bar in figure["data"]:
        if bar["name"] == _PEAK:
            bar["text"] = [format_peak(peak)]
    return figure

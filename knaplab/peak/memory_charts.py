"""The memory charts of both the Peak tab and "Will it fit?", and the pieces of their others."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from knaplab.experiments.display import style
from knaplab.experiments.display.style import NEUTRAL, RECOMPUTED, SAVED, Figure, Part
from knaplab.units import Integers, format_size

KIND_COLOURS = {
    "gradient": "#009E73",
    "saved": SAVED,
    "recomputed": RECOMPUTED,
    "temporary": "#E69F00",
    "exchanged": "#56B4E9",
    "weights": NEUTRAL,
    "optimizer state": "#CC79A7",
    "other buffers": "#A9714B",
    "optimizer's update": "#7048E8",
    "reserve": "#D9CDB8",  # Opaque, so that its label can be read in either theme.
}
# These charts have long legends, which wrap on a narrow page.
_LEGEND = {"orientation": "h", "x": 0, "y": 0, "yref": "container", "yanchor": "bottom"}
_KINDS_LEGEND = _LEGEND | {"traceorder": "normal", "xref": "container", "font": {"size": 11}}
_MARGIN = {"l": 8, "r": 16, "t": 52, "b": 48}
_ALARM = "#D55E00"
_MOST_POSITIONS = 400
_THINNEST_SEEN = 0.002  # Of a chart's height: about half a pixel.


def figure(title: str, traces: list[Part], x: Part, y: Part, **layout: Any) -> Figure:
    """A chart of the planner's usual size, with its legend below."""
    defaults = {"height": 380, "margin": _MARGIN, "legend": _LEGEND}
    return style.figure(title, traces, x, y, **defaults | layout)


def stacked_timeline(
    title: str,
    kinds: Mapping[str, Integers],
    backward_start: int,
    describe: Callable[[int], str],
    limit: int,
    top: int,
    limit_name: str,
    peak_label: Callable[[int], str],
) -> Figure:
    """Stack each kind of memory over time. A long step is thinned to each stretch's maximum."""
    total = np.sum(list(kinds.values()), axis=0)
    width = -(-len(total) // _MOST_POSITIONS)
    stretches = np.pad(total, (0, -len(total) % width)).reshape(-1, width)
    positions = (stretches.argmax(axis=1) + width * np.arange(len(stretches))).tolist()
    traces: list[Part] = [
        {
            "name": kind,
            "x": positions,
            "y": memory[positions].tolist(),
            "stackgroup": "memory",
            "mode": "none",
            "line": {"shape": "hvh"},
            "fillcolor": KIND_COLOURS[kind],
            "showlegend": bool(memory.max() >= _THINNEST_SEEN * total.max()),
            "hoverinfo": "skip",
        }
        for kind, memory in kinds.items()
    ]
    traces.append(
        {
            "name": "total",
            "x": positions,
            "y": total[positions].tolist(),
            "text": [style.plain(describe(position)) for position in positions],
            "mode": "none",
            "showlegend": False,
            "hovertemplate": "%{y:.3s}B during %{text}<extra></extra>",
        }
    )
    traces.append(_peak_mark(total, peak_label))
    top = max(top, int(total.max()))
    shapes = [style.rule("x", backward_start, "backward pass begins")]
    if 0 < limit <= 2 * top:
        top = max(top, limit)
        shapes.append(_limit_rule("y", limit, limit_name))
        if total.argmax() < 0.4 * len(total):  # On a narrow page, the peak's label would cover it.
            shapes[-1]["label"]["textposition"] = "end"
    return figure(
        title,
        traces,
        {"title": {"text": "Operations run"}, "range": [0, len(total) - 1], "showgrid": False},
        style.size_axis("Memory", 1.18 * top),
        shapes=shapes,
        hovermode="x",
        legend=_KINDS_LEGEND,
    )


def stacked_device(title: str, parts: Mapping[str, tuple[int, str]], capacity: int) -> Figure:
    """One bar of parts, each given as (bytes, colour), against the size of a device."""
    traces = [
        {
            "name": name,
            "type": "bar",
            "orientation": "h",
            "x": [size],
            "y": [0],
            "marker": {"color": colour},
            "text": [format_size(size)],
            "textposition": "inside",
            "hovertemplate": f"{name}: %{{text}}<extra></extra>",
        }
        for name, (size, colour) in parts.items()
        if size
    ]
    return figure(
        title,
        traces,
        style.size_axis("Memory", 1.12 * max(capacity, sum(size for size, _ in parts.values()))),
        {"visible": False, "range": [-0.8, 0.8]},
        shapes=[_limit_rule("x", capacity, "device")],
        barmode="stack",
        height=220,
        legend=_KINDS_LEGEND,
    )


def _limit_rule(axis: str, limit: int, name: str) -> Part:
    """A limit's line, drawn in front so that memory above it does not cover it."""
    rule = style.rule(axis, limit, f"{name}, {format_size(limit)}")
    return rule | {"layer": "above", "line": rule["line"] | {"color": _ALARM, "width": 2}}


def _peak_mark(total: Integers, label: Callable[[int], str]) -> Part:
    """Point out the top of a timeline, where a limit's line may run close by."""
    at, size = int(total.argmax()), int(total.max())
    triangle = {"symbol": "triangle-down", "size": 10, "color": _ALARM}
    side = "top left" if at > 0.6 * len(total) else "top right"
    mark = style.markers("peak", [at], [size], triangle, text=[label(size)], textposition=side)
    return mark | {"mode": "markers+text", "showlegend": False, "hoverinfo": "skip"}

"""What all charts share: colours, axes with units, and escaping of users' text."""

import html
import math
import os
from collections.abc import Callable, Iterable, Sequence
from itertools import cycle
from typing import Any

from knaplab.solvers.registry import TABLE
from knaplab.units import format_count, format_size

Figure = dict[str, Any]
Part = dict[str, Any]

SOLVER_COLOURS = {name: solver.colour for name, solver in TABLE.items()}
_OWN_COLOURS = ("#D6336C", "#15AABF", "#7048E8", "#74B816", "#A9714B", "#6C7A96")
SAVED, RECOMPUTED, RANDOM = "#4F6BD8", "#A9B0BA", "#B8860B"
NEUTRAL, FAINT = "#848B94", "rgba(132,139,148,0.22)"


def solver_colours(solvers: Iterable[str]) -> dict[str, str]:
    """A colour for each solver. Functions get theirs in order, so always list the same ones."""
    own = dict.fromkeys(name for name in solvers if name not in TABLE)
    return SOLVER_COLOURS | dict(zip(own, cycle(_OWN_COLOURS)))


def figure(title: str, traces: Iterable[Part], x: Part, y: Part, **layout: Any) -> Figure:
    """A plotly figure as a dict. Its background is transparent, so that either theme works."""
    frame = {"gridcolor": FAINT, "linecolor": FAINT, "zeroline": False, "automargin": True}
    x, y = (
        axis | {"title": axis.get("title", {}) | {"font": {"size": 12}, "standoff": 10}}
        for axis in (x, y)
    )
    data = list(traces)
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"}
    if sum("name" in trace and trace.get("showlegend", True) for trace in data) > 5:
        legend |= {"y": 0, "yref": "container"}  # Several rows above would run into the title.
    return {
        "data": data,
        "layout": {
            "title": {"text": title, "x": 0, "xref": "container", "y": 1, "yref": "container"}
            | {"yanchor": "top", "pad": {"t": 10, "l": 2}, "font": {"size": 14, "weight": 600}},
            "height": 320,
            "margin": {"l": 8, "r": 16, "t": 58, "b": 52},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "legend": legend,
            "hovermode": "closest",
            "xaxis": frame | x,
            "yaxis": frame | y,
        }
        | layout,
    }


def empty(title: str, message: str, height: int = 320) -> Figure:
    """A placeholder for a chart, with a line on what will fill it."""
    note = label(message, 0.5, 0.5) | {"xref": "paper", "yref": "paper"}
    hidden = {"visible": False}
    return figure(title, [], hidden, hidden, annotations=[note], height=height)


def label(text: str, x: float, y: float, **more: Any) -> Part:
    return {"text": text, "x": x, "y": y, "showarrow": False, "font": {"color": NEUTRAL}} | more


def bar_labels(x: Sequence[float], y: Sequence[object], texts: Iterable[str]) -> Part:
    """Text beside horizontal bars. On a log axis plotly sometimes drops a bar's own label."""
    return {
        "x": list(x),
        "y": list(y),
        "text": [f"\u00a0{text}" for text in texts],
        "mode": "text",
        "textposition": "middle right",
        "cliponaxis": False,
        "hoverinfo": "skip",
        "showlegend": False,
    }


def markers(name: str, x: list[Any], y: list[Any], marker: Part, **more: Any) -> Part:
    """Points that stay whole at the edge of a chart."""
    points = {"name": name, "x": x, "y": y, "marker": marker}
    return points | {"mode": "markers", "cliponaxis": False} | more


def rule(axis: str, at: float, text: str) -> Part:
    """A dashed, labelled line across the chart, where ``axis`` ("x" or "y") has this value."""
    other = "y" if axis == "x" else "x"
    place: Part = {"textposition": "start", "yanchor": "bottom", "padding": 7}
    if axis == "x":
        place = {"textposition": "end", "yanchor": "bottom", "xanchor": "center", "textangle": 0}
    return {
        "type": "line",
        "layer": "below",  # It must not hide what it is compared with.
        f"{axis}0": at,
        f"{axis}1": at,
        f"{other}ref": "paper",
        f"{other}0": 0,
        f"{other}1": 1,
        "line": {"color": NEUTRAL, "dash": "dash", "width": 1.5},
        "label": {"text": text, "font": {"size": 11}} | place,
    }


def log_axis(title: str, low: float, high: float, write: Callable[[float], str]) -> Part:
    """Powers of ten, labelled as people write them."""
    bottom, top = math.log10(low), math.log10(high)
    powers = range(math.ceil(bottom), math.floor(top) + 1, 1 + int((top - bottom) // 7))
    ticks = [10.0**power for power in powers]
    return {"title": {"text": title}, "type": "log", "range": [bottom, top]} | _ticks(ticks, write)


def size_axis(title: str, high: float, most_ticks: int = 6) -> Part:
    """Bytes from zero, with round ticks."""
    return linear_axis(title, high, format_size, most_ticks)


def linear_axis(title: str, high: float, write: Callable[[float], str], most_ticks: int) -> Part:
    high = high or 1
    power = 10.0 ** math.floor(math.log10(high / most_ticks))
    step = next(step * power for step in (1, 2, 5, 10) if step * power >= high / most_ticks)
    ticks = [step * count for count in range(int(high / step) + 1)]
    return {"title": {"text": title}, "range": [0, high]} | _ticks(ticks, write)


def on_shared_axes(first: Figure, second: Figure) -> tuple[Figure, Figure]:
    """Two charts to lay side by side. Axes of the same quantity get one range and one height."""
    if not (first.get("data") and second.get("data")):
        return first, second
    one, other = first["layout"], second["layout"]
    shared: Part = {"height": max(one["height"], other["height"])}
    for key in ("xaxis", "yaxis"):
        titles = [each[key]["title"].get("text") for each in (one, other) if "range" in each[key]]
        if len(titles) == 2 and titles[0] and titles[0] == titles[1]:
            shared[key] = _spanning(one[key], other[key])
    if "meta" in one and "meta" in other:
        shared["meta"] = {"logAxis": _spanning(one["meta"]["logAxis"], other["meta"]["logAxis"])}
    return first | {"layout": one | shared}, second | {"layout": other | shared}


def _spanning(*axes: Part) -> Part:
    low, high = (end(axis["range"][n] for axis in axes) for n, end in enumerate((min, max)))
    widest = max(axes, key=lambda axis: axis["range"][1] - axis["range"][0])
    ticks = dict(zip(widest["tickvals"], widest["ticktext"], strict=True))
    if widest.get("type") == "log":  # It need not span the other.
        for axis in axes:
            for at, text in zip(axis["tickvals"], axis["ticktext"], strict=True):
                if not widest["range"][0] <= math.log10(at) <= widest["range"][1] or text == "0 B":
                    ticks[at] = text
    values = sorted(ticks)
    return widest | {
        "range": [low, high],
        "tickvals": values,
        "ticktext": [*map(ticks.get, values)],
    }


def _ticks(values: list[float], write: Callable[[float], str]) -> Part:
    return {"tickvals": values, "ticktext": [write(value) for value in values], "tickangle": 0}


def plain(text: str, longest: int = 120) -> str:
    """Users' text, shortened and safe in a label, where plotly would read tags."""
    return html.escape(shortened(text, longest), quote=False)


def shortened(text: str, longest: int) -> str:
    """Cut out the middle: names tend to differ at their ends."""
    start = (longest - 1) // 3
    return text if len(text) <= longest else f"{text[:start]}…{text[start + 1 - longest :]}"


def distinct_labels(names: Sequence[str], longest: int) -> list[str]:
    """Short names that still tell items apart, by their numbers if nothing else does."""
    short = [shortened(name, longest) for name in names]
    if len(set(short)) == len(short):
        return short
    # Such as "…layers.3.self…": the part around the first letter in which they differ.
    start = max(0, len(os.path.commonprefix(list(names))) - longest // 2)  # noqa: RUF071
    middles = [f"{'…' * bool(start)}{name[start : start + longest - 2]}…" for name in names]
    if len(set(middles)) == len(middles):
        return middles
    return [
        f"{number}. {shortened(name, longest - 3)}" for number, name in enumerate(names, start=1)
    ]


def steps_axis(title: str, values: Sequence[float]) -> Part:
    """An axis of evenly spaced categories, for a map."""
    return {
        "title": {"text": title},
        "tickvals": list(range(len(values))),
        "ticktext": [f"{value:,}" if value < 10_000 else format_count(value) for value in values],
        "tickangle": 0,
        "range": [-0.5, len(values) - 0.5],
        "showgrid": False,
    }

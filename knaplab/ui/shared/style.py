"""What all charts share: colours, axes with units, and text that stays text."""

import html
import math
from collections.abc import Callable, Iterable
from typing import Any

from knaplab.units import format_size

Figure = dict[str, Any]
Part = dict[str, Any]

# Okabe and Ito's colour-blind safe set. PyTorch's solvers take a darker or lighter kin of ours.
SOLVER_COLOURS = {
    "dp": "#D55E00",
    "hirschberg": "#0072B2",
    "ilp": "#CC79A7",
    "greedy": "#E69F00",
    "core": "#009E73",
    "torch-dp": "#9C5B3C",
    "torch-hirschberg": "#56B4E9",
    "torch-ilp": "#8E6BB8",
    "torch-greedy": "#A09A2C",
}
SAVED, RECOMPUTED, RANDOM = "#4F6BD8", "#A9B0BA", "#B8860B"
NEUTRAL, FAINT = "#848B94", "rgba(132,139,148,0.22)"


def figure(title: str, traces: Iterable[Part], x: Part, y: Part, **layout: Any) -> Figure:
    """Backgrounds are clear and text takes the page's colour, so that either theme works."""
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
    """A chart's place, with a line on what will fill it."""
    note = label(message, 0.5, 0.5) | {"xref": "paper", "yref": "paper"}
    hidden = {"visible": False}
    return figure(title, [], hidden, hidden, annotations=[note], height=height)


def label(text: str, x: float, y: float, **more: Any) -> Part:
    return {"text": text, "x": x, "y": y, "showarrow": False, "font": {"color": NEUTRAL}} | more


def rule(axis: str, at: float, text: str) -> Part:
    """A dashed, labelled line across the chart, where ``axis`` ("x" or "y") has this value."""
    other = "y" if axis == "x" else "x"
    place: Part = {"textposition": "start", "yanchor": "bottom"}
    if axis == "x":
        place = {"textposition": "end", "yanchor": "bottom", "xanchor": "center", "textangle": 0}
    return {
        "type": "line",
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


def size_axis(title: str, high: float) -> Part:
    """Bytes from zero, with round ticks."""
    high = high or 1
    power = 10.0 ** math.floor(math.log10(high / 6))
    step = next(step * power for step in (1, 2, 5, 10) if step * power >= high / 6)
    ticks = [step * count for count in range(int(high / step) + 1)]
    return {"title": {"text": title}, "range": [0, high]} | _ticks(ticks, format_size)


def _ticks(values: list[float], write: Callable[[float], str]) -> Part:
    return {"tickvals": values, "ticktext": [write(value) for value in values], "tickangle": 0}


def plain(text: str, longest: int = 120) -> str:
    """Users' text, shortened and safe in a label, where plotly would read tags."""
    return html.escape(text if len(text) <= longest else text[: longest - 1] + "…", quote=False)

"""The curve of recompute against memory."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.display import style
from knaplab.display.style import NEUTRAL, SAVED, Figure, Part
from knaplab.problem import Problem
from knaplab.units import format_size

_MOST_CORNERS = 700


class Staircase(NamedTuple):
    """Corners to draw, as memory and the share of runtime recomputed, and the curve's knee."""

    memory: list[float]
    recomputed: list[float]
    knee: tuple[float, float]


def staircase(memory: NDArray[Any], recomputed: NDArray[Any]) -> Staircase:
    """Keep about a corner for each pixel. The knee lies furthest below the line from end to end."""
    memory, recomputed = memory.astype(float), recomputed.astype(float)
    across = (memory - memory[0]) / (memory[-1] - memory[0] or 1)
    knee = int(np.argmin(across + recomputed / (recomputed[0] or 1)))
    pixel = np.floor(_MOST_CORNERS * (across + 1 - recomputed) / 2)
    kept = np.union1d(np.flatnonzero(np.diff(pixel, prepend=-1)), [knee, len(memory) - 1])
    corner = float(memory[knee]), float(recomputed[knee])
    return Staircase(memory[kept].tolist(), recomputed[kept].tolist(), corner)


def curve(stairs: Staircase, problem: Problem, recomputed: float, reach: float) -> Figure:
    """Mark the problem's budget, at which ``recomputed`` is the share to recompute."""
    hover = "%{x:.3s}B: %{y:.1%} recomputed<extra></extra>"
    traces: list[Part] = [
        {
            "name": "best plan for each budget",
            "x": [*stairs.memory, reach],
            "y": [*stairs.recomputed, stairs.recomputed[-1]],
            "mode": "lines",
            "line": {"color": SAVED, "shape": "hv"},
            "hovertemplate": hover,
        },
        {
            "name": f"knee, {format_size(stairs.knee[0])}",
            "x": [stairs.knee[0]],
            "y": [stairs.knee[1]],
            "mode": "markers",
            "marker": {
                "symbol": "diamond-open",
                "size": 12,
                "color": NEUTRAL,
                "line": {"width": 2},
            },
            "cliponaxis": False,
            "hovertemplate": hover,
        },
        {
            "name": "your budget",
            "x": [min(problem.budget, reach)],
            "y": [recomputed],
            "mode": "markers",
            "marker": {"size": 14, "color": SAVED},
            "cliponaxis": False,
            "hovertemplate": hover,
        },
    ]
    memory, shapes = style.size_axis("RAM budget", reach), []
    if full := problem.full_memory:
        memory["title"] = {"text": "RAM budget, and PyTorch's activation_memory_budget"}
        memory["ticktext"] = [
            format_size(at) + f"<br>{at / full:.2f}" * (at <= full) for at in memory["tickvals"]
        ]
        if problem.knapsack_used_up_to:
            shapes.append(
                {"type": "rect", "x0": 0, "x1": full * problem.knapsack_used_up_to}
                | {"yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}}
                | {"fillcolor": "rgba(132,139,148,0.13)"}
                | {"label": {"text": "PyTorch uses its knapsack here", "textposition": "top right"}}
            )
    share = {"title": {"text": "Item runtime recomputed"}, "tickformat": ".0%", "range": [0, 1.03]}
    return style.figure("What each budget buys", traces, memory, share, shapes=shapes, height=350)

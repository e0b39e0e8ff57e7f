"""The chart of a frontier: the share of the runtime that is recomputed, against the budget."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from knaplab.experiments.display import style
from knaplab.experiments.display.style import NEUTRAL, SAVED, Figure, Part, markers
from knaplab.problem import Problem, chart_of
from knaplab.solvers.frontier import Frontier
from knaplab.solvers.support import integers
from knaplab.units import format_size

_MOST_CORNERS = 700


class CurveChart:
    """A frontier's corners, reduced to what can be seen. ``reach`` is the largest budget drawn."""

    def __init__(self, problem: Problem, memory: NDArray[Any], runtime_saved: NDArray[Any]) -> None:
        self.problem = problem
        self.total = integers.totals(problem, problem.runtime > 0)[1]
        memory, shares = memory.astype(float), self.recomputed_share(runtime_saved).astype(float)
        across = (memory - memory[0]) / (memory[-1] - memory[0] or 1)
        # The knee lies furthest below the line from end to end.
        knee = int(np.argmin(across + shares / (shares[0] or 1)))
        self.knee = float(memory[knee]), float(shares[knee])
        # Keep about one corner for each pixel.
        pixel = np.floor(_MOST_CORNERS * (across + 1 - shares) / 2)
        kept = np.union1d(np.flatnonzero(np.diff(pixel, prepend=-1)), [knee, len(memory) - 1])
        self.memory, self.recomputed = memory[kept].tolist(), shares[kept].tolist()
        self.reach = max(self.memory[-1], problem.full_memory or 0) or 1

    def recomputed_share(self, runtime_saved: Any) -> Any:
        return (self.total - runtime_saved) / (self.total or 1)

    def figure(self, chosen: tuple[float, float] | None = None) -> Figure:
        """Draw the curve. ``chosen`` is a budget to mark, and the share that it recomputes."""
        problem, reach, (knee, at_knee) = self.problem, self.reach, self.knee
        diamond = {"symbol": "diamond-open", "size": 12, "color": NEUTRAL, "line": {"width": 2}}
        hover = {"hovertemplate": "%{x:.3s}B: %{y:.1%} recomputed<extra></extra>"}
        traces: list[Part] = [
            {
                "name": "best plan for each budget",
                "x": [*self.memory, reach],
                "y": [*self.recomputed, self.recomputed[-1]],
                "mode": "lines",
                "line": {"color": SAVED, "shape": "hv"},
            }
            | hover,
            markers(f"knee, {format_size(knee)}", [knee], [at_knee], diamond, **hover),
        ]
        if chosen:
            dot = {"size": 14, "color": SAVED}
            traces.append(
                markers("your budget", [min(chosen[0], reach)], [chosen[1]], dot, **hover)
            )
        memory, shapes = style.size_axis("RAM budget", reach), []
        if full := problem.full_memory:
            memory["title"] = {"text": "RAM budget, and PyTorch's activation_memory_budget"}
            memory["ticktext"] = [
                format_size(at) + f"<br>{at / full:.2f}" * (at <= full) for at in memory["tickvals"]
            ]
            if problem.knapsack_used_up_to:
                label = {"text": "PyTorch uses its knapsack here", "textposition": "top right"}
                shapes.append(
                    {"type": "rect", "x0": 0, "x1": full * problem.knapsack_used_up_to}
                    | {"yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}}
                    | {"fillcolor": "rgba(132,139,148,0.13)", "label": label}
                )
        up = {"title": {"text": "Item runtime recomputed"}, "tickformat": ".0%", "range": [0, 1.03]}
        return style.figure("What each budget buys", traces, memory, up, shapes=shapes, height=350)


@chart_of.register
def _frontier_chart(frontier: Frontier) -> Figure:
    made = CurveChart(frontier.problem, frontier.memory, frontier.runtime_saved).figure()
    made["layout"]["title"]["text"] += " (thinned)" * bool(frontier.tolerance)
    return made

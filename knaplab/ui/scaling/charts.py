"""Sweeps as log-log lines, and as a map of who is fastest."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import median

from knaplab.run import Outcome, Run
from knaplab.ui.shared import style
from knaplab.ui.shared.style import SOLVER_COLOURS, Figure, Part
from knaplab.units import format_seconds, format_size

_AXIS_TITLES = {"items": "Items (log scale)", "cells": "Grid cells (log scale)"}
_PAGE = 4096  # The least that resident memory can show.
_MARKS = {
    Outcome.OUT_OF_MEMORY: "x",
    Outcome.TIMED_OUT: "hourglass",
    Outcome.CRASHED: "asterisk-open",
}


def lines(runs: Sequence[Run], axis: str, quantity: str) -> Figure:
    """``quantity`` is "time" or "memory", and ``axis`` is "items" or "cells"."""
    timing = quantity == "time"
    title = f"{'Time' if timing else 'Peak RAM'}: median and range of the repeats"
    if not runs:
        return style.empty(title, "Press Run sweep to measure this machine.", 380)

    def size(run: Run) -> float:
        return len(run.problem) if axis == "items" else run.problem.budget

    def value(run: Run) -> float:
        return max(run.seconds, 1e-6) if timing else max(run.peak_bytes, _PAGE)

    traces: list[Part] = []
    for solver in dict.fromkeys(run.solver for run in runs):
        own, colour = [run for run in runs if run.solver == solver], SOLVER_COLOURS[solver]
        repeats = defaultdict(list)
        for run in own:
            if run.outcome is Outcome.DONE:
                repeats[size(run)].append(value(run))
        traces.append(_median_line(solver, repeats))
        if repeats and solver.endswith(("dp", "hirschberg")):
            flat = not timing and axis == "items" and solver.endswith("hirschberg")
            traces.append(_theory(solver, min(repeats), max(repeats), repeats, 0 if flat else 1))
        traces += [
            {
                "name": f"{solver}: {run.outcome.words}",
                "x": [size(run)],
                "y": [value(run)],
                "mode": "markers",
                "marker": {"symbol": _MARKS[run.outcome], "size": 13, "color": colour},
                "showlegend": False,
                "hovertemplate": "%{fullData.name}<extra></extra>",
            }
            for run in own
            if run.outcome in _MARKS
        ]
    write = format_seconds if timing else format_size
    limit = runs[0].time_limit if timing else runs[0].ram_cap
    values, sizes = [*map(value, runs), *([limit] if limit else [])], [*map(size, runs)]
    name = "Time limit" if timing else "Solver RAM cap"
    return style.figure(
        title,
        traces,
        style.log_axis(_AXIS_TITLES[axis], min(sizes) / 1.5, max(sizes) * 1.5, "{:,.0f}".format),
        style.log_axis("Time" if timing else "Peak RAM", min(values) / 3, max(values) * 4, write),
        shapes=[style.rule("y", limit, f"{name}, {write(limit)}")] if limit else [],
        showlegend=True,
        height=380,
    )


def _median_line(solver: str, repeats: dict[float, list[float]]) -> Part:
    spreads = list(repeats.values())
    return {
        "name": solver,
        "x": list(repeats),
        "y": [median(spread) for spread in spreads],
        "error_y": {
            "array": [max(spread) - median(spread) for spread in spreads],
            "arrayminus": [median(spread) - min(spread) for spread in spreads],
            "symmetric": False,
            "thickness": 1,
        },
        "mode": "lines+markers",
        "line": {"color": SOLVER_COLOURS[solver]},
        "hovertemplate": "%{x:,}: %{y:.3s}",
    }


def _theory(
    solver: str, low: float, high: float, repeats: dict[float, list[float]], slope: int
) -> Part:
    """The slope that theory gives, drawn through the largest size measured."""
    end = median(repeats[high])
    return {
        "name": f"{solver} in theory: slope {slope}",
        "x": [low, high],
        "y": [end * (low / high) ** slope, end],
        "mode": "lines",
        "line": {"color": SOLVER_COLOURS[solver], "dash": "dot", "width": 1},
        "showlegend": False,
        "hovertemplate": "%{fullData.name}<extra></extra>",
    }


def winners(runs: Sequence[Run]) -> Figure:
    """Colour each size by its fastest solver, and name those that failed there or before."""
    title = "The fastest solver to reach the best plan"
    if not runs:
        return style.empty(title, "Press Draw map to measure items against cells.", 220)
    at: dict[tuple[int, float], list[Run]] = defaultdict(list)
    for run in runs:
        at[len(run.problem), run.problem.budget].append(run)
    rows, columns = (sorted({size[side] for size in at}) for side in (0, 1))
    failures = [run for run in runs if run.outcome is not Outcome.DONE]
    text, shapes = [], []
    for (items, cells), here in at.items():
        done = [run for run in here if run.outcome is Outcome.DONE and run.solution]
        best = min(done, key=lambda run: (-(run.runtime_saved or 0), run.seconds), default=None)
        out = {
            f"✕ {run.solver}: {run.outcome.words}"
            for run in failures
            if len(run.problem) <= items and run.problem.budget <= cells
        }
        head = f"<b>{best.solver}</b><br>{format_seconds(best.seconds)}" if best else "none"
        text.append("<br>".join([head, *sorted(out)]))
        x, y = columns.index(cells), rows.index(items)
        shapes.append(
            {"type": "rect", "x0": x - 0.49, "x1": x + 0.49, "y0": y - 0.48, "y1": y + 0.48}
            | {"fillcolor": SOLVER_COLOURS[best.solver] if best else style.NEUTRAL}
            | {"opacity": 0.35, "line": {"width": 0}, "layer": "below"}
        )
    trace = {
        "x": [columns.index(cells) for _, cells in at],
        "y": [rows.index(items) for items, _ in at],
        "text": text,
        "mode": "text",
        "hoverinfo": "skip",
    }
    tall = 70 + 14 * len({run.solver for run in failures})
    return style.figure(
        title,
        [trace],
        _steps("Grid cells", columns),
        _steps("Items", rows),
        shapes=shapes,
        height=120 + tall * len(rows),
    )


def _steps(title: str, values: Sequence[float]) -> Part:
    return {
        "title": {"text": title},
        "tickvals": list(range(len(values))),
        "ticktext": [f"{value:,}" for value in values],
        "range": [-0.5, len(values) - 0.5],
        "showgrid": False,
    }

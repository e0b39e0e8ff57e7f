"""Sweeps as log-log lines, and as a map of who is fastest."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median

from knaplab.profiling.sweep import rules_out
from knaplab.run import Outcome, Run
from knaplab.solvers.table import TABLE
from knaplab.ui.scaling.state import Experiment
from knaplab.ui.shared import style
from knaplab.ui.shared.style import SOLVER_COLOURS, Figure, Part
from knaplab.units import format_seconds, format_size

_AXIS_TITLES = {"items": "Items (log scale)", "cells": "Grid cells (log scale)"}
_ZERO = 100  # A log axis has no 0, so 0 bytes are drawn here, at a tick that says so.
_MARKS = {
    Outcome.OUT_OF_MEMORY: "x",
    Outcome.TIMED_OUT: "hourglass",
    Outcome.CRASHED: "asterisk-open",
}


def lines(sweep: Experiment | None, quantity: str) -> Figure:
    """The medians and ranges of a sweep's "time" or "memory"."""
    timing = quantity == "time"
    title, write = ("Time", format_seconds) if timing else ("Peak RAM", format_size)
    if sweep is None or not sweep.runs:
        return style.empty(title, "Press Run sweep to measure this machine.", 380)
    title, runs, axis = f"{title}: {sweep.setting}", list(sweep.runs), sweep.axis

    def size(run: Run) -> float:
        return len(run.problem) if axis == "items" else run.problem.budget

    def value(run: Run) -> float:
        return run.seconds if timing else run.peak_bytes

    traces: list[Part] = []
    for solver in dict.fromkeys(run.solver for run in runs):
        own, colour = [run for run in runs if run.solver == solver], SOLVER_COLOURS[solver]
        repeats = defaultdict(list)
        for run in own:
            if run.outcome is Outcome.DONE:
                repeats[size(run)].append(value(run))
        traces.append(_median_line(solver, repeats, write))
        if TABLE[solver].uses_grid and repeats and median(repeats[max(repeats)]):
            flat = not timing and axis == "items" and not TABLE[solver].keeps_table
            traces.append(_theory(solver, min(repeats), max(repeats), repeats, 0 if flat else 1))
        traces += [
            {
                "name": f"{solver}: {run.outcome.words}",
                "x": [size(run)],
                "y": [value(run) or _ZERO],
                "mode": "markers",
                "marker": {"symbol": _MARKS[run.outcome], "size": 13, "color": colour},
                "showlegend": False,
                "hovertemplate": "%{fullData.name}<extra></extra>",
            }
            for run in own
            if run.outcome in _MARKS
        ]
    limit = runs[0].time_limit if timing else runs[0].ram_cap
    values, sizes = [*map(value, runs), *([limit] if limit else [])], [*map(size, runs)]
    vertical = style.log_axis(
        "Median, and range of the repeats",
        min(v or _ZERO for v in values) / 3,
        max(values) * 4,
        write,
    )
    if 0 in values:
        ticks = [tick for tick in vertical["tickvals"] if tick > _ZERO]
        vertical |= {"tickvals": [_ZERO, *ticks], "ticktext": ["0 B", *map(write, ticks)]}
    name = "Time limit" if timing else "Solver RAM cap"
    return style.figure(
        title,
        traces,
        style.log_axis(_AXIS_TITLES[axis], min(sizes) / 1.5, max(sizes) * 1.5, "{:,.0f}".format),
        vertical,
        shapes=[style.rule("y", limit, f"{name}, {write(limit)}")] if limit else [],
        showlegend=True,
        height=380,
    )


def _median_line(
    solver: str, repeats: dict[float, list[float]], write: Callable[[float], str]
) -> Part:
    spreads = [[value or _ZERO for value in spread] for spread in repeats.values()]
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
        "text": [write(median(spread)) for spread in repeats.values()],
        "hovertemplate": "%{x:,}: %{text}",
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


def winners(sizes: Experiment | None) -> Figure:
    """Colour each size by the fastest solver that finished with the best plan that any found."""
    title = "The fastest solver to reach the best plan"
    if sizes is None or not sizes.runs:
        return style.empty(title, "Press Draw map to measure items against cells.", 220)
    title, runs = f"{title}: {sizes.setting}", list(sizes.runs)
    at: dict[tuple[int, float], list[Run]] = defaultdict(list)
    for run in runs:
        at[len(run.problem), run.problem.budget].append(run)
    rows, columns = (sorted({size[side] for size in at}) for side in (0, 1))
    text, shapes = [], []
    for (items, cells), here in at.items():
        absent = [name for name in sizes.solvers if all(run.solver != name for run in here)]
        dropped = [
            name for name in absent if any(rules_out(run, name, items, cells) for run in runs)
        ]
        best, head = _winner(here) if absent == dropped else (None, "not finished")
        failed = [
            f"✕ {run.solver}: {run.outcome.words}"
            for run in here
            if run.outcome is not Outcome.DONE
        ]
        text.append("<br>".join([head, *failed, *(f"– {name}: not run" for name in dropped)]))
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
    tall = 44 + 16 * max(lines.count("<br>") for lines in text)
    return style.figure(
        title,
        [trace],
        style.steps_axis("Grid cells", columns),
        style.steps_axis("Items", rows),
        shapes=shapes,
        height=120 + tall * len(rows),
    )


def _winner(runs: Sequence[Run]) -> tuple[Run | None, str]:
    most = max((run.solution.runtime_saved for run in runs if run.solution), default=None)
    reached = [run for run in runs if run.solution and run.solution.runtime_saved == most]
    best = min(
        (run for run in reached if run.outcome is Outcome.DONE),
        key=lambda run: run.seconds,
        default=None,
    )
    if best:
        return best, f"<b>{best.solver}</b><br>{format_seconds(best.seconds)}"
    return (
        None,
        f"none finished;<br>{reached[0].solver}'s plan was best" if reached else "none finished",
    )

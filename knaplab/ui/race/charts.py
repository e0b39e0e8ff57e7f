"""The charts of a race: what will be needed, what was used, and how long it took."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from knaplab.run import Outcome, Sample
from knaplab.solvers.table import TABLE
from knaplab.ui.shared import style
from knaplab.ui.shared.style import SOLVER_COLOURS, Figure, Part
from knaplab.units import format_seconds, format_size

_SHORTEST, _MOST_POINTS = 1e-5, 80


class Lane(NamedTuple):
    """One solver's samples so far. It has no outcome while it runs."""

    solver: str
    samples: Sequence[Sample]
    outcome: Outcome | None = None


def forecast(needs: Mapping[str, int], cap: int) -> Figure:
    """Only a grid's figure is exact. The others may grow."""
    sizes = [max(size, 1000) for size in needs.values()]
    text = [
        ("" if TABLE[solver].uses_grid else "roughly ")
        + format_size(size)
        + (": will not fit" if size > cap else "")
        for solver, size in needs.items()
    ]
    low, high = min(300, max(cap, 1) / 3), 1000 * max([*sizes, cap / 100, 1000])
    return style.figure(
        "Memory each solver will need (estimate)",
        _bars(list(needs), sizes, text),
        style.log_axis("Solver memory (log scale)", low, high, format_size),
        {"range": [len(needs) - 0.5, -0.5], "showgrid": False},
        shapes=[style.rule("x", max(cap, 1), f"cap {format_size(cap)}")],
        height=max(250, 110 + 24 * len(needs)),
    )


def memory_over_time(lanes: Sequence[Lane], cap: int) -> Figure:
    title = "Solver memory over time (measured)"
    if not any(lane.samples for lane in lanes):
        return style.empty(title, "Press Run to watch each solver's memory.")
    traces: list[Part] = []
    for solver, samples, outcome in lanes:
        points = _thinned([sample for sample in samples if sample.seconds > 0])
        if not points:
            continue
        colour, last = SOLVER_COLOURS[solver], points[-1]
        failed = outcome not in (None, Outcome.DONE)
        traces.append(
            {
                "name": solver,
                "x": [sample.seconds for sample in points],
                "y": [sample.bytes for sample in points],
                "mode": "lines+markers",
                "line": {
                    "color": colour,
                    "dash": "dot" if TABLE[solver].torch_function else "solid",
                },
                "marker": {"size": [0] * (len(points) - 1) + [0 if failed else 9], "opacity": 1},
                "cliponaxis": False,
                "hovertemplate": "%{y:.3s}B after %{x:.3s}s",
            }
        )
        if outcome and failed:
            traces.append(
                {
                    "name": f"{solver} {outcome.words}",
                    "x": [last.seconds],
                    "y": [last.bytes],
                    "mode": "markers+text",
                    "text": [outcome.words],
                    "textposition": "top center",
                    "marker": {"symbol": "x", "size": 13, "color": colour},
                    "cliponaxis": False,
                    "showlegend": False,
                    "hoverinfo": "name",
                }
            )
    highest = max([1, *(sample.bytes for lane in lanes for sample in lane.samples)])
    if all(lane.outcome is Outcome.DONE for lane in lanes) and highest < cap / 10:
        title += f", far below the cap of {format_size(cap)}"
    else:
        highest = max(highest, cap)
    return style.figure(
        title,
        traces,
        _time_axis("Time since the solver started (log scale)", lanes, 3),
        style.size_axis("Resident memory", 1.15 * highest),
        shapes=[style.rule("y", cap, f"Solver RAM cap, {format_size(cap)}")],
        showlegend=True,
    )


def _thinned(samples: list[Sample]) -> list[Sample]:
    """Evenly spaced on the log axis, with the last and the highest. That bounds what is sent."""
    if len(samples) <= _MOST_POINTS:
        return samples
    places = {int(len(samples) ** (step / _MOST_POINTS)) - 1 for step in range(_MOST_POINTS + 1)}
    places |= {len(samples) - 1, max(range(len(samples)), key=lambda place: samples[place].bytes)}
    return [samples[place] for place in sorted(places)]


def elapsed(lanes: Sequence[Lane]) -> Figure:
    title = "Elapsed time (measured)"
    if not any(lane.samples for lane in lanes):
        return style.empty(title, "Solvers run one after another.")
    seconds = [lane.samples[-1].seconds if lane.samples else 0 for lane in lanes]
    text = [
        (format_seconds(time) if lane.samples else "")
        + (f" {lane.outcome.words}" if lane.outcome and lane.outcome is not Outcome.DONE else "")
        for lane, time in zip(lanes, seconds, strict=True)
    ]
    return style.figure(
        title,
        _bars([lane.solver for lane in lanes], seconds, text),
        _time_axis("Time (log scale)", lanes, 200),
        {"range": [len(lanes) - 0.5, -0.5], "showgrid": False},
    )


def _time_axis(title: str, lanes: Sequence[Lane], headroom: float) -> Part:
    times = [sample.seconds for lane in lanes for sample in lane.samples if sample.seconds > 0]
    low = max(_SHORTEST, min([3e-3, *times]) / 4)
    return style.log_axis(title, low, headroom * max([0.1, *times]), format_seconds)


def _bars(solvers: list[str], values: Sequence[float], text: list[str]) -> list[Part]:
    """Labels are a trace of their own: on a log axis plotly sometimes drops a bar's own."""
    places = {"y": solvers, "x": list(values), "showlegend": False}
    bars = {
        "type": "bar",
        "orientation": "h",
        "text": text,
        "textposition": "none",
        "width": 0.6,
        "marker": {"color": [SOLVER_COLOURS[solver] for solver in solvers]},
        "hovertemplate": "%{y}: %{text}<extra></extra>",
    }
    labels = {
        "mode": "text",
        "text": [f"\u00a0{label}" for label in text],
        "textposition": "middle right",
        "cliponaxis": False,
        "hoverinfo": "skip",
    }
    return [places | bars, places | labels]

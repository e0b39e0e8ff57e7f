"""The charts of a race: what will be needed, what was used, and how long it took."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from knaplab.experiments.display import style
from knaplab.experiments.display.style import Figure, Part
from knaplab.experiments.run import Judgement, Outcome, Run, Sample
from knaplab.solvers.registry import TABLE, TORCH_SOLVERS
from knaplab.units import format_seconds, format_size

_SHORTEST, _MOST_POINTS = 1e-7, 60


class Lane(NamedTuple):
    """One solver's samples so far. ``fault`` is how it failed, if it did, at ``fault_bytes``."""

    solver: str
    samples: Sequence[Sample]
    is_over: bool = False
    fault: str = ""
    fault_bytes: int = 0

    @classmethod
    def of(cls, run: Run) -> "Lane":
        return cls(run.solver, run.samples, True, Judgement(run, None).fault, run.bytes_wanted)


def forecast(needs: Mapping[str, int | None], cap: int) -> Figure:
    """Each solver's estimated memory. It is exact only for a grid, and unknown for a function."""
    text = [
        "not known until it runs"
        if size is None
        else ("" if TABLE[solver].uses_grid else "about ")
        + format_size(size)
        + (": will not fit" if size > cap else "")
        for solver, size in needs.items()
    ]
    low = min(300, max(cap, 1) / 3)
    sizes = [1.01 * low if size is None else max(size, 1000) for size in needs.values()]
    high = 1000 * max([*sizes, cap, 1000])
    return style.figure(
        "Memory each solver will need (estimate)",
        _bars(list(needs), sizes, text, labels_from=cap),
        style.log_axis("Solver memory (log scale)", low, high, format_size),
        {"range": [len(needs) - 0.5, -0.5], "showgrid": False, "type": "category"},
        shapes=[style.rule("x", max(cap, 1), f"cap {format_size(cap)}")],
        height=max(250, 110 + 24 * len(needs)),
    )


def memory_over_time(lanes: Sequence[Lane], cap: int | None) -> Figure:
    title = "Solver memory over time (measured)"
    if not any(lane.samples for lane in lanes):
        return style.empty(title, "Press Run to watch each solver's memory.")
    colours = style.solver_colours(lane.solver for lane in lanes)
    traces = [trace for lane in lanes for trace in _lane_traces(lane, colours[lane.solver])]
    highest = max([1000, *(sample.bytes for lane in lanes for sample in lane.samples)])
    ran_out = any(lane.fault == Outcome.OUT_OF_MEMORY.words for lane in lanes)
    if cap and highest < cap / 10 and all(lane.is_over for lane in lanes) and not ran_out:
        title += f", far below the cap of {format_size(cap)}"
    else:
        highest = max(highest, cap or 0)
    linear, log = _time_axes("Time since the solver started", lanes, 1.08, 3)
    return style.figure(
        title,
        traces,
        linear,
        style.size_axis("Resident memory", 1.15 * highest),
        shapes=[] if cap is None else [style.rule("y", cap, f"Solver RAM cap, {format_size(cap)}")],
        showlegend=True,
        height=320 + 18 * max(0, len(lanes) - 5),  # The legend grows.
        meta={"logAxis": log},
    )


def _lane_traces(lane: Lane, colour: str) -> list[Part]:
    """A line, and a cross if it failed. The legend names the fault, as labels would collide."""
    if not (points := _thinned(list(lane.samples))):
        return []
    name, last = style.plain(lane.solver, 40), points[-1]
    common = {"legendgroup": name, "cliponaxis": False}
    line = common | {
        "name": name,
        "x": [sample.seconds for sample in points],
        "y": [sample.bytes for sample in points],
        "mode": "lines+markers",
        "line": {"color": colour, "dash": "dot" if lane.solver in TORCH_SOLVERS else "solid"},
        "marker": {"size": [0] * (len(points) - 1) + [0 if lane.fault else 9], "opacity": 1},
        "showlegend": not lane.fault,
        "hovertemplate": "%{y:.3s}B after %{x:.3s}s",
    }
    if not lane.fault:
        return [line]
    marker = {"symbol": "x", "size": 13, "color": colour}
    top = max(last.bytes, lane.fault_bytes)
    cross = style.markers(f"{name} {lane.fault}", [last.seconds], [top], marker, **common)
    cross["hovertemplate"] = "%{fullData.name}<extra></extra>"
    if top < 1.1 * last.bytes:
        return [line, cross]
    refused = common | {
        "name": f"{name} asked for more than the cap, and was refused",
        "x": [last.seconds] * 2,
        "y": [last.bytes, top],
        "mode": "lines",
        "line": {"color": colour, "dash": "dash", "width": 1},
        "showlegend": False,
        "hovertemplate": cross["hovertemplate"],
    }
    return [line, refused, cross]


def _thinned(samples: list[Sample]) -> list[Sample]:
    """Keep samples evenly spaced on either time axis, with the last and the highest."""
    count, steps = len(samples), [step / _MOST_POINTS for step in range(_MOST_POINTS + 1)]
    if count <= _MOST_POINTS:
        return samples
    places = {int(count**step) - 1 for step in steps} | {int((count - 1) * step) for step in steps}
    places.add(max(range(count), key=lambda place: samples[place].bytes))
    return [samples[place] for place in sorted(places)]


def elapsed(lanes: Sequence[Lane]) -> Figure:
    title = "Elapsed time (measured)"
    if not any(lane.samples for lane in lanes):
        return style.empty(title, "Solvers run one after another.")
    seconds = [lane.samples[-1].seconds if lane.samples else 0 for lane in lanes]
    text = [
        "<br>\u00a0".join(filter(None, [format_seconds(time) if lane.samples else "", lane.fault]))
        for lane, time in zip(lanes, seconds, strict=True)
    ]
    linear, log = _time_axes("Time", lanes, 1.5, 200)
    return style.figure(
        title,
        _bars([lane.solver for lane in lanes], seconds, text),
        linear,
        {"range": [len(lanes) - 0.5, -0.5], "showgrid": False, "type": "category"},
        height=max(320, 110 + 26 * len(lanes)),
        meta={"logAxis": log},
    )


def _time_axes(
    title: str, lanes: Sequence[Lane], room: float, log_room: float
) -> tuple[Part, Part]:
    """A linear axis, and the logarithmic one that a page offers in its place."""
    times = [sample.seconds for lane in lanes for sample in lane.samples if sample.seconds > 0]
    low, high = max(_SHORTEST, min([3e-3, *times]) / 4), log_room * max([0.1, *times])
    return (
        style.linear_axis(title, room * max([_SHORTEST, *times]), format_seconds, 6),
        style.log_axis(f"{title} (log scale)", low, high, format_seconds),
    )


def _bars(
    solvers: list[str], values: Sequence[float], text: list[str], labels_from: float = 0
) -> list[Part]:
    colours, names = style.solver_colours(solvers), style.distinct_labels(solvers, 28)
    rows = list(map(style.plain, names))
    places = {"y": rows, "x": list(values), "showlegend": False}
    bars = {
        "type": "bar",
        "orientation": "h",
        "text": text,
        "textposition": "none",
        "width": 0.6,
        "marker": {"color": [colours[solver] for solver in solvers]},
        "hovertemplate": "%{y}: %{text}<extra></extra>",
    }
    return [places | bars, style.bar_labels([max(v, labels_from) for v in values], rows, text)]

"""The charts of a race: what will be needed, what was used, and how long it took."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from knaplab.experiments.display import style
from knaplab.experiments.display.style import Figure, Part
from knaplab.experiments.run import Judgement, Outcome, Run, Sample
from knaplab.solvers.registry import TABLE, TORCH_SOLVERS
from knaplab.units import format_seconds, format_size

_SHORTEST, _MOST_POINTS = 1e-7, 80


class Lane(NamedTuple):
    """One solver's samples so far. ``fault`` is how it failed, if it did."""

    solver: str
    samples: Sequence[Sample]
    is_over: bool = False
    fault: str = ""

    @classmethod
    def of(cls, run: Run) -> "Lane":
        return cls(run.solver, run.samples, True, Judgement(run, None).fault)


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
    high = 1000 * max([*sizes, cap / 10, 1000])
    return style.figure(
        "Memory each solver will need (estimate)",
        _bars(list(needs), sizes, text),
        style.log_axis("Solver memory (log scale)", low, high, format_size),
        {"range": [len(needs) - 0.5, -0.5], "showgrid": False, "type": "category"},
        shapes=[style.rule("x", max(cap, 1), f"cap {format_size(cap)}")],
        height=max(250, 110 + 24 * len(needs)),
    )


def memory_over_time(lanes: Sequence[Lane], cap: int | None) -> Figure:
    title = "Solver memory over time (measured)"
    if not any(lane.samples for lane in lanes):
        return style.empty(title, "Press Run to watch each solver's memory.")
    traces: list[Part] = []
    colours = style.solver_colours(lane.solver for lane in lanes)
    for solver, samples, _, fault in lanes:
        points = _thinned([sample for sample in samples if sample.seconds > 0])
        if not points:
            continue
        name, colour, last = style.plain(solver, 40), colours[solver], points[-1]
        traces.append(
            {
                "name": name,
                "x": [sample.seconds for sample in points],
                "y": [sample.bytes for sample in points],
                "mode": "lines+markers",
                "line": {
                    "color": colour,
                    "dash": "dot" if solver in TORCH_SOLVERS else "solid",
                },
                "marker": {"size": [0] * (len(points) - 1) + [0 if fault else 9], "opacity": 1},
                "cliponaxis": False,
                "hovertemplate": "%{y:.3s}B after %{x:.3s}s",
            }
        )
        if fault:
            traces.append(
                {
                    "name": f"{name} {fault}",
                    "x": [last.seconds],
                    "y": [last.bytes],
                    "mode": "markers+text",
                    "text": [fault],
                    "textposition": "top center",
                    "marker": {"symbol": "x", "size": 13, "color": colour},
                    "cliponaxis": False,
                    "showlegend": False,
                    "hoverinfo": "name",
                }
            )
    highest = max([1000, *(sample.bytes for lane in lanes for sample in lane.samples)])
    ran_out = any(lane.fault == Outcome.OUT_OF_MEMORY.words for lane in lanes)
    if cap and highest < cap / 10 and all(lane.is_over for lane in lanes) and not ran_out:
        title += f", far below the cap of {format_size(cap)}"
    else:
        highest = max(highest, cap or 0)
    return style.figure(
        title,
        traces,
        _time_axis("Time since the solver started (log scale)", lanes, 3),
        style.size_axis("Resident memory", 1.15 * highest),
        shapes=[] if cap is None else [style.rule("y", cap, f"Solver RAM cap, {format_size(cap)}")],
        showlegend=True,
        height=320 + 18 * max(0, len(lanes) - 5),  # The legend grows.
    )


def _thinned(samples: list[Sample]) -> list[Sample]:
    """Keep samples evenly spaced on the log axis, with the last and the highest."""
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
        "<br>\u00a0".join(filter(None, [format_seconds(time) if lane.samples else "", lane.fault]))
        for lane, time in zip(lanes, seconds, strict=True)
    ]
    return style.figure(
        title,
        _bars([lane.solver for lane in lanes], seconds, text),
        _time_axis("Time (log scale)", lanes, 200),
        {"range": [len(lanes) - 0.5, -0.5], "showgrid": False, "type": "category"},
        height=max(320, 110 + 26 * len(lanes)),
    )


def _time_axis(title: str, lanes: Sequence[Lane], headroom: float) -> Part:
    times = [sample.seconds for lane in lanes for sample in lane.samples if sample.seconds > 0]
    low = max(_SHORTEST, min([3e-3, *times]) / 4)
    return style.log_axis(title, low, headroom * max([0.1, *times]), format_seconds)


def _bars(solvers: list[str], values: Sequence[float], text: list[str]) -> list[Part]:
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
    return [places | bars, style.bar_labels(values, rows, text)]

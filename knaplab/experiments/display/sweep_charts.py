"""Sweeps as log-log lines, and as a map of who is fastest."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from statistics import median

from knaplab.experiments.display import style
from knaplab.experiments.display.style import Figure, Part
from knaplab.experiments.run import Judgement, Outcome, Run, judge, rules_out, typical
from knaplab.solvers.registry import TABLE
from knaplab.units import format_seconds, format_size

_AXIS_TITLES = {"items": "Items (log scale)", "cells": "Grid cells (log scale)"}
_ZERO = 100  # A log axis has no 0, so 0 bytes are drawn here, at a tick that says so.
_MARKS = {
    Outcome.OUT_OF_MEMORY: "x",
    Outcome.TIMED_OUT: "hourglass",
    Outcome.CRASHED: "asterisk-open",
}
_DASHES = ("solid", "dash", "dashdot", "longdash")
_LETTER_PIXELS = 7
_MAP_PIXELS = 330  # With its axes, the map then fits beside the dials on a small screen.

KEY = (
    "Each size has its own items: the budget is the cells, and the items total about twice that. "
    "Dotted lines are the slopes that theory gives. A cross marks out of memory, an hourglass out "
    "of time and a star a crash. That solver is then not run with more items, nor a grid solver "
    "with more cells. A ring marks a plan that is over budget."
)
MAP_KEY = (
    "Each cell names its winner. Other solvers are ruled out if they failed, went over budget, or "
    "were not run after failing at a smaller size. Hover over a cell for every solver's result."
)


def lines(
    runs: Sequence[Run],
    quantity: str,
    setting: str = "",
    axis: str = "items",
) -> Figure:
    """Medians and ranges of "time" or "memory", with a line for each value of the other size."""
    timing = quantity == "time"
    title, write = ("Time", format_seconds) if timing else ("Peak RAM", format_size)
    runs = [run for run in runs if run.outcome is not Outcome.CANCELLED]
    if not runs:
        return style.empty(title, "A sweep draws its measurements here.", 380)
    title, other = f"{title}: {style.plain(setting)}", "cells" if axis == "items" else "items"

    def size(run: Run, along: str = axis) -> float:
        return len(run.problem) if along == "items" else run.problem.budget

    def value(run: Run) -> float:
        return run.seconds if timing else run.bytes_wanted

    series = defaultdict(list)
    for run in runs:
        series[run.solver, size(run, other)].append(run)
    colours = style.solver_colours(run.solver for run in runs)
    levels = sorted({level for _, level in series})
    traces: list[Part] = []
    for (solver, level), own in series.items():
        name = style.plain(solver, 40) + (f", {level:,} {other}" if len(levels) > 1 else "")
        line = {"color": colours[solver], "dash": _DASHES[levels.index(level) % len(_DASHES)]}
        repeats = defaultdict(list)
        for run in own:
            if run.outcome is Outcome.DONE:
                repeats[size(run)].append(value(run))
        traces.append(_median_line(name, repeats, write) | {"line": line})
        row = TABLE.get(solver)
        if row and row.uses_grid and repeats and median(repeats[max(repeats)]):
            flat = not timing and axis == "items" and not row.keeps_table
            traces.append(_theory(solver, min(repeats), max(repeats), repeats, 0 if flat else 1))
        faults = {size(each.run): each for each in judge(own) if each.fault}
        traces += [
            {
                "name": f"{name}: {each.fault}",
                "x": [at],
                "y": [median(repeats[at] if each.is_finished else [value(each.run)]) or _ZERO],
                "mode": "markers",
                "marker": {"symbol": _MARKS.get(each.run.outcome, "circle-open"), "size": 13}
                | {"color": colours[solver]},
                "showlegend": False,
                "hovertemplate": "%{fullData.name}<extra></extra>",
            }
            for at, each in faults.items()
        ]
    limits = {run.time_limit if timing else run.ram_cap for run in runs}
    limit = limits.pop() if len(limits) == 1 else None
    ceilings = filter(None, (run.time_limit if timing else run.ram_cap for run in runs))
    values, sizes = [*map(value, runs), *ceilings], [size(run) or 1 for run in runs]
    vertical = style.log_axis(
        "Median, and range of the repeats",
        min(v or _ZERO for v in values) / 3,
        max(v or _ZERO for v in values) * 4,
        write,
    )
    if 0 in values:
        ticks = [tick for tick in vertical["tickvals"] if tick > _ZERO]
        vertical |= {"tickvals": [_ZERO, *ticks], "ticktext": ["0 B", *map(write, ticks)]}
    name = "Time limit" if timing else "Solver RAM cap"
    return style.figure(
        title,
        traces,
        _sizes_axis(axis, sorted(set(sizes))),
        vertical,
        shapes=[style.rule("y", limit, f"{name}, {write(limit)}")] if limit else [],
        showlegend=True,
        height=380,
    )


def _sizes_axis(axis: str, sizes: list[float]) -> Part:
    """A short range has too few powers of ten, so it is labelled with sizes that were measured."""
    made = style.log_axis(_AXIS_TITLES[axis], sizes[0] / 1.5, sizes[-1] * 1.5, "{:,.0f}".format)
    if len(made["tickvals"]) < 3:
        ticks = sizes if len(sizes) <= 4 else [sizes[0], sizes[len(sizes) // 2], sizes[-1]]
        made |= {"tickvals": ticks, "ticktext": [f"{size:,}" for size in ticks]}
    return made


def _median_line(
    name: str, repeats: dict[float, list[float]], write: Callable[[float], str]
) -> Part:
    spreads = [[value or _ZERO for value in spread] for spread in repeats.values()]
    return {
        "name": name,
        "x": list(repeats),
        "y": [median(spread) for spread in spreads],
        "error_y": {
            "array": [max(spread) - median(spread) for spread in spreads],
            "arrayminus": [median(spread) - min(spread) for spread in spreads],
            "symmetric": False,
            "thickness": 1,
        },
        "mode": "lines+markers",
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
        "line": {"color": TABLE[solver].colour, "dash": "dot", "width": 1},
        "showlegend": False,
        "hovertemplate": "%{fullData.name}<extra></extra>",
    }


def winners(runs: Sequence[Run], solvers: Sequence[str], setting: str = "") -> Figure:
    """Colour each size by the fastest solver that finished with the best plan known."""
    title = "The fastest solver to reach the best plan"
    runs = [run for run in runs if run.outcome is not Outcome.CANCELLED]
    if not runs:
        return style.empty(title, "The map is drawn here, size by size.", 220)
    at: dict[tuple[int, float], list[Judgement]] = defaultdict(list)
    for each in judge(runs):
        at[len(each.run.problem), each.run.problem.budget].append(each)
    rows, columns = (sorted({size[side] for size in at}) for side in (0, 1))
    colours, wordings, hovers, shapes = style.solver_colours(solvers), [], [], []
    winning: list[str] = []
    most_notes = max(1, (_MAP_PIXELS // len(rows) - 40) // 16)  # Hovering shows them all.
    for (items, cells), here in at.items():
        entries = {name: typical([e for e in here if e.run.solver == name]) for name in solvers}
        dropped = [
            name
            for name, entry in entries.items()
            if entry is None and any(rules_out(run, name, items, cells) for run in runs)
        ]
        judged = list(filter(None, entries.values()))
        is_whole = len(judged) + len(dropped) == len(solvers)
        best, head = _winner(judged) if is_whole else (None, "not finished")
        faults = [f"✕ {_name(each.run)}: {each.fault}" for each in judged if each.fault]
        absent = [f"– {style.plain(name, 24)}: not run" for name in dropped]
        winning += [best.solver] if best else []
        notes = [*faults, *absent]
        if len(notes) > most_notes:
            notes[most_notes - 1 :] = [f"{notes[most_notes - 1]}, +{len(notes) - most_notes}"]
        failed = [f"{len(faults + absent)} ruled out"] * bool(faults + absent)
        brief = format_seconds(best.seconds) if best else "–"
        # From the fullest to the shortest. The colour names the winner in any case.
        lengths = [head, *notes], [head, *failed], [brief, *failed], [brief]
        wordings.append(list(map("<br>".join, lengths)))
        size = f"<b>{items:,} items, {cells:,} cells</b>"
        hovers.append("<br>".join([size, *map(_in_full, judged), *absent]))
        x, y = columns.index(cells), rows.index(items)
        shapes.append(
            {"type": "rect", "x0": x - 0.49, "x1": x + 0.49, "y0": y - 0.48, "y1": y + 0.48}
            | {"fillcolor": colours[best.solver] if best else style.NEUTRAL}
            | {"opacity": 0.35, "line": {"width": 0}, "layer": "below"}
        )
    texts, *shorter = versions = list(map(list, zip(*wordings, strict=True)))
    widths = [90 + len(columns) * (8 + _LETTER_PIXELS * _longest_line(each)) for each in versions]
    trace = {
        "x": [columns.index(cells) for _, cells in at],
        "y": [rows.index(items) for items, _ in at],
        "text": texts,
        "mode": "text",
        "hovertext": hovers,
        "hoverinfo": "text",
        "showlegend": False,
        "meta": {"shorterTexts": list(zip(widths, shorter, strict=False))},
    }
    legend = [  # Where the cells are too narrow for names, their colours are all there is.
        {"name": style.plain(name, 24), "x": [None], "y": [None], "mode": "markers"}
        | {"marker": {"color": colours[name], "symbol": "square", "size": 12, "opacity": 0.5}}
        for name in dict.fromkeys(winning)
    ]
    tall = max(48, 24 + 16 * max(text.count("<br>") for text in texts))
    return style.figure(
        f"{title}: {style.plain(setting)}",
        [trace, *legend],
        style.steps_axis("Grid cells", columns),
        style.steps_axis("Items", rows),
        shapes=shapes,
        height=120 + tall * len(rows),
        hoverdistance=-1,
        showlegend=True,
    )


def _longest_line(texts: Sequence[str]) -> int:
    return max(len(re.sub("</?b>", "", line)) for text in texts for line in text.split("<br>"))


def _winner(judged: Sequence[Judgement]) -> tuple[Run | None, str]:
    reached = [each for each in judged if each.has_best_plan]
    if finishers := [each.run for each in reached if each.is_finished]:
        best = min(finishers, key=lambda run: run.seconds)
        return best, f"<b>{_name(best)}</b><br>{format_seconds(best.seconds)}"
    if reached:
        return None, f"{_name(reached[0].run)} had it,<br>unfinished"
    has_finisher = any(each.is_finished for each in judged)
    return None, "none<br>reached it" if has_finisher else "none finished"


def _in_full(judgement: Judgement) -> str:
    run = judgement.run
    return f"{_name(run)}: {run.outcome.words} after {format_seconds(run.seconds)}, {judgement}"


def _name(run: Run) -> str:
    return style.plain(run.solver, 24)

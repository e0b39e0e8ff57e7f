"""Pictures of one plan: item by item, and gathered by layer or by kind."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from knaplab.experiments.display import style
from knaplab.experiments.display.style import RANDOM, RECOMPUTED, SAVED, Figure
from knaplab.problem import Problem, Solution, chart_of
from knaplab.units import Integers, format_runtime, format_size

_MOST_BARS, _MOST_NAMES = 400, 24


def readable(solution: Solution | None) -> tuple[Figure, Figure]:
    """One or two charts of a plan: by name for a few items, by kind and layer for a model."""
    if solution is None:
        return style.empty("The plan", "The best plan will be drawn here.", 200), {}
    problem = solution.problem
    count = f"{np.count_nonzero(solution.is_saved):,} of {len(problem):,} items"
    title = f"The plan from {style.plain(solution.solver)}: {count} saved"
    if len(problem) <= _MOST_NAMES:
        names = problem.names or [f"item {item}" for item in range(len(problem))]
        each = Groups(style.distinct_labels(names, 24), np.arange(len(problem)))
        return grouped(title, solution, each, across=True), {}
    if problem.modules or problem.ops:
        layers = grouped("By layer", solution, by_layer(problem)) if problem.modules else {}
        return grouped(f"{title}, by kind", solution, by_kind(problem), across=True), layers
    return _items(title, solution), {}


@chart_of.register
def _solution_chart(solution: Solution) -> Figure:
    return readable(solution)[0]


def _items(title: str, solution: Solution) -> Figure:
    """A bar for each item, with the best runtime per byte first."""
    problem = solution.problem
    with np.errstate(all="ignore"):
        order = np.argsort(-(problem.runtime / problem.memory), kind="stable")
    step = -(-len(order) // _MOST_BARS) or 1
    shown = order[::step].tolist()
    traces = []
    for name, colour, saved in (("saved", SAVED, True), ("recomputed", RECOMPUTED, False)):
        own = [(at, item) for at, item in enumerate(shown) if solution.is_saved[item] == saved]
        traces.append(
            {
                "type": "bar",
                "name": name,
                "x": [1 + at * step for at, _ in own],
                "y": [problem.memory[item].item() for _, item in own],
                "width": 0.85 * step,
                "hovertext": [_describe(problem, item) for _, item in own],
                "hoverinfo": "text+name",
                "marker": {"color": colour, "line": {"width": 0}},
            }
        )
    return style.figure(
        title,
        traces,
        {
            "title": {
                "text": "Items, best runtime per byte first"
                + (f" (one in {step:,} is drawn)" if step > 1 else "")
            },
            "showgrid": False,
        },
        style.size_axis("Memory", 1.05 * float(problem.memory[shown].max(initial=0))),
        barmode="overlay",
        hovermode="x",
        height=280,
    )


def _describe(problem: Problem, item: int) -> str:
    lines = [problem.names[item] if problem.names else f"item {item}"]
    lines += [problem.modules[item]] if problem.modules else []
    runtime = format_runtime(problem.runtime[item].item(), problem.runtime_unit)
    lines.append(f"{format_size(problem.memory[item])}, runtime {runtime}")
    return "<br>".join(map(style.plain, filter(None, lines)))


class Groups(NamedTuple):
    """Labels, and the label that each item falls under."""

    labels: list[str]
    of_item: Integers


def by_layer(problem: Problem) -> Groups:
    """Group items by their module path up to its first number, or singly if there are no paths."""
    if not problem.modules:
        return _gather(problem.names or [f"item {n}" for n in range(len(problem))], problem, 48)
    numbered = re.compile(r"(?:^|\.)((?:[^.]+\.){0,2}?\d+)(?:\.|$)")
    layers = {}
    for path in set(problem.modules):
        match = numbered.search(path[:500])
        layers[path] = match[1] if match else "other"
    return _gather([layers[path] for path in problem.modules], problem, 80)


def by_kind(problem: Problem) -> Groups:
    """Group items by operator and submodule, or else by name without its number."""
    if problem.ops:
        kinds = [op.removeprefix("aten.").removesuffix(".default") for op in problem.ops]
        places = (path.rpartition(".")[2] for path in problem.modules or [""] * len(kinds))
        kinds = [
            f"{place}: {kind}" if place[:1].isalpha() else kind
            for place, kind in zip(places, kinds, strict=True)
        ]
    else:
        kinds = [name.rstrip("0123456789_. ") for name in problem.names or [""] * len(problem)]
    return _gather([kind or "unnamed" for kind in kinds], problem, 14)


def _gather(labels: Sequence[str], problem: Problem, most: int) -> Groups:
    """Keep the groups with the most memory, in natural order, and pool the rest."""
    codes: dict[str, int] = {}
    of_item = np.array([codes.setdefault(label, len(codes)) for label in labels], dtype=np.int64)
    names, memory = list(codes), np.bincount(of_item, problem.memory, len(codes))
    kept = sorted(
        np.argsort(-memory, kind="stable")[:most].tolist(),
        key=lambda code: re.sub(r"\d+", lambda number: number[0].zfill(9), names[code]),
    )
    renumbered = np.full(len(codes), len(kept))
    renumbered[kept] = range(len(kept))
    pooled = ["all others"] * (len(codes) > most)
    return Groups([names[code] for code in kept] + pooled, renumbered[of_item])


def _short(label: str) -> str:
    """Such as "layers.3" for "model.layers.3"."""
    return ".".join(label.split(".")[-2:]) if re.search(r"\.\d+$", label) else label


def grouped(title: str, solution: Solution, groups: Groups, *, across: bool = False) -> Figure:
    """Stacked memory for each group. Random operations have their own colour."""
    problem, count = solution.problem, len(groups.labels)
    random = np.zeros(len(problem), dtype=np.bool_)
    random[list(problem.random)] = True
    parts = [
        ("saved", SAVED, solution.is_saved & ~random, ""),
        ("random, saved", RANDOM, solution.is_saved & random, ""),
        ("recomputed", RECOMPUTED, ~solution.is_saved & ~random, ""),
        ("random, redrawn", RANDOM, ~solution.is_saved & random, "/"),
    ]
    labels = [style.plain(label) for label in groups.labels]
    along, up = ("y", "x") if across else ("x", "y")
    traces = []
    for name, colour, chosen, pattern in parts:
        if "random" in name and not chosen.any():
            continue
        sizes = np.bincount(groups.of_item, problem.memory * chosen, count).tolist()
        counts = np.bincount(groups.of_item[chosen], minlength=count)
        traces.append(
            {
                "type": "bar",
                "name": name,
                "orientation": "h" if across else "v",
                along: list(range(count)),
                up: sizes,
                "hovertext": [
                    f"{label}<br>{number:,} {name}, {format_size(size)}"
                    for label, number, size in zip(labels, counts, sizes, strict=True)
                ],
                "hoverinfo": "text",
                "marker": {"color": colour, "pattern": {"shape": pattern}, "line": {"width": 0}},
            }
        )
    ticks = range(0, count, 1 if across else count // 7 + 1)
    names = {
        "tickvals": list(ticks),
        "ticktext": [
            style.plain(groups.labels[tick] if across else _short(groups.labels[tick]), 24)
            for tick in ticks
        ],
        "showgrid": False,
    }
    totals = np.bincount(groups.of_item, problem.memory, count)
    memory = style.size_axis("Memory", 1.05 * float(totals.max(initial=0)))
    if across:  # Words beside each bar, since a small one cannot be seen.
        saved, items = (
            np.bincount(groups.of_item, each, count) for each in (solution.is_saved, None)
        )
        words = [
            f"{n:,.0f} of {of:,} saved" if of > 1 else "saved" if n else "recomputed"
            for n, of in zip(saved, items, strict=True)
        ]
        traces.append(style.bar_labels(totals.tolist(), list(ticks), words))
        memory = style.size_axis("Memory", 1.5 * float(totals.max(initial=0)), 4)
    axes = (memory, names | {"range": [count - 0.5, -0.5]}) if across else (names, memory)
    made = style.figure(
        title, traces, *axes, barmode="stack", height=max(340, 120 + 22 * len(ticks))
    )
    made["layout"]["legend"]["traceorder"] = "normal"
    if across:  # Beside the names there is too little room for it to stay in one row.
        made["layout"]["legend"] |= {"y": 0, "yref": "container", "xref": "container"}
    return made

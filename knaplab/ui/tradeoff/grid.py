"""A plan as a grid of layers by operations, with what the last move changed and what ties."""

import math
import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from knaplab.experiments.display import style
from knaplab.experiments.display.style import RANDOM, RECOMPUTED, SAVED, Figure, Part
from knaplab.problem import Problem, Solution
from knaplab.units import Mask, format_runtime, format_size

_NUMBER = re.compile(r"(?<![^._\s/\[])\d+(?![^._\s/\]])")  # A whole part of a path.
_MOST_ROWS, _MOST_COLUMNS, _MOST_CELLS = 36, 130, 2400
_OUTSIDE = "in no layer"
_COLOURS = {
    "saved": SAVED,
    "recomputed": RECOMPUTED,
    "newly saved": "#009E73",
    "newly recomputed": "#D55E00",
    "random, saved": RANDOM,
    "random, redrawn": "#CC79A7",
}


class _Cells(NamedTuple):
    """The labels of the rows and the columns, and the row and column of each item that is drawn."""

    rows: list[str]
    columns: list[str]
    cells: dict[int, tuple[int, int]]


class PlanGrid:
    """A problem's items, laid out once. Those with no layers in their names go by their ratio."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        layouts = (_by_layer(problem, depth) for depth in (1, 2))
        by_layer = next(filter(None, layouts), None) if len(problem) <= _MOST_CELLS else None
        self._has_layers, self._layout = by_layer is not None, by_layer or _by_ratio(problem)
        self._texts = {item: _described(problem, item) for item in self._layout.cells}

    def figure(self, solution: Solution, before: Mask | None, is_tied: Mask | None) -> Figure:
        """``before`` is the plan before the budget's last move."""
        rows, columns, cells = self._layout
        states = _states(solution, solution.is_saved if before is None else before)
        names, tied = list(_COLOURS), [i for i in cells if is_tied is not None and is_tied[i]]
        colours: list[list[int | None]] = [[None] * len(columns) for _ in rows]
        texts = [[""] * len(columns) for _ in rows]
        for item, (row, column) in cells.items():
            tie = ", in a tie" * (is_tied is not None and bool(is_tied[item]))
            colours[row][column] = int(states[item])
            texts[row][column] = f"{self._texts[item]}<br><b>{names[states[item]]}{tie}</b>"
        bands = enumerate(_COLOURS.values())
        heatmap: Part = {"type": "heatmap", "z": colours, "zmin": -0.5, "zmax": len(names) - 0.5}
        heatmap["colorscale"] = [[(n + end) / len(names), c] for n, c in bands for end in (0, 1)]
        heatmap |= {"text": texts, "hoverinfo": "text", "hoverongaps": False, "showscale": False}
        dot = {
            "size": 3 if len(columns) > 16 else 5,
            "color": "#1B1F27",
            "line": {"color": "white", "width": 0.6},
        }
        ties = _marks("ties: an equally good plan differs here", dot)
        ties |= {"x": [cells[i][1] for i in tied], "y": [cells[i][0] for i in tied]}
        keys = [
            _marks(name, {"symbol": "square", "size": 12, "color": _COLOURS[name]})
            for number, name in enumerate(names)
            if number < 2 or number in states
        ]
        made = style.figure(
            self._title(),
            [heatmap | {"xgap": 2, "ygap": 2}, *keys, ties],
            _axis(columns, 12 if self._has_layers else 0, "Layer" * self._has_layers),
            _axis(rows, len(rows), "") | {"range": [len(rows) - 0.5, -0.5]},
            height=170 + 20 * len(rows),
        )
        made["layout"]["legend"] |= {"y": 0, "yref": "container", "xref": "container"}
        return made

    def _title(self) -> str:
        if self._has_layers:
            return "The plan, by layer and operation"
        drawn, items = len(self._layout.cells), len(self._problem)
        return "The plan, best runtime per byte first" + f" ({drawn:,} of them)" * (drawn < items)


def _states(solution: Solution, before: Mask) -> list[int]:
    """Each item's place in `_COLOURS`."""
    states = ~solution.is_saved + 2 * (solution.is_saved != before)
    random = list(solution.problem.random)
    states[random] = 4 + ~solution.is_saved[random]
    return list(states.tolist())


def _marks(name: str, marker: Part) -> Part:
    hidden = {"x": [None], "y": [None], "hoverinfo": "skip"}
    return {"name": name, "mode": "markers", "marker": marker} | hidden


def _axis(labels: list[str], most_ticks: int, title: str) -> Part:
    ticks = range(0, len(labels), math.ceil(len(labels) / most_ticks) or 1) if most_ticks else []
    return {
        "title": {"text": title},
        "tickvals": list(ticks),
        "ticktext": [style.plain(labels[tick], 34) for tick in ticks],
        "tickfont": {"size": 11},
        "range": [-0.5, len(labels) - 0.5],
        "showgrid": False,
    }


def _described(problem: Problem, item: int) -> str:
    size, cost = problem.memory[item].item(), problem.runtime[item].item()
    unit = problem.runtime_unit or "runtime"
    ratio = (f"{cost / size:,.0f}" if cost >= 100 * size else f"{cost / size:.3g}") if size else ""
    lines = [
        problem.modules[item] if problem.modules else "",
        problem.names[item] if problem.names else f"item {item}",
        f"{format_size(size)}, {format_runtime(cost, problem.runtime_unit)}",
        ratio and f"{ratio} {unit} per byte",
    ]
    return "<br>".join(map(style.plain, filter(None, lines)))


def _by_layer(problem: Problem, depth: int) -> _Cells | None:
    """A layer is a path up to its ``depth``-th number. None if that makes no readable grid."""
    places: dict[int, tuple[tuple[str, int], str]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    paths = problem.modules or problem.names or ()
    for item in sorted(range(len(paths)), key=lambda item: _natural(_name(problem, item))):
        path = paths[item][:300]
        if numbers := list(_NUMBER.finditer(path))[:depth]:
            layer, part = path[: numbers[-1].end()], path[numbers[-1].end() :].strip("._/] ")
            operator = (problem.ops[item] if problem.ops else "").removeprefix("aten.")
            operator = operator.partition(".")[0].removeprefix("_scaled_dot_product_")
            role = ": ".join(filter(None, [part, operator]))
            seen[layer, role] += 1
            places[item] = (role, seen[layer, role]), layer
    # A numbered module with no siblings, such as classifier.1, is no layer.
    stacks = Counter(_NUMBER.sub("*", layer) for layer in {layer for _, layer in places.values()})
    places = {item: at for item, at in places.items() if stacks[_NUMBER.sub("*", at[1])] > 1}
    roles = list(dict.fromkeys(role for role, _ in places.values()))
    layers = sorted({layer for _, layer in places.values()}, key=_natural)
    if not (1 < len(layers) <= _MOST_COLUMNS and len(roles) <= _MOST_ROWS):
        return None
    if not any(role for role, _ in roles) or 2 * len(places) < len(problem):
        return None
    with np.errstate(all="ignore"):
        ratios = np.nan_to_num(problem.runtime / problem.memory).tolist()
    best = {places[item][0]: ratios[item] for item in sorted(places, key=ratios.__getitem__)}
    roles.sort(key=lambda role: (-best[role], role))
    cells = {
        item: (roles.index(role), layers.index(layer)) for item, (role, layer) in places.items()
    }
    others = [item for item in range(len(problem)) if item not in places]
    for number, item in enumerate(others):
        cells[item] = len(roles) + number // len(layers), number % len(layers)
    parts = Counter(role.partition(": ")[0] for role, _ in roles)
    rows = [
        part if parts[part := role.partition(": ")[0]] == 1 else role + f" ({n})" * (n > 1)
        for role, n in roles
    ]
    return _Cells(rows + [_OUTSIDE] * math.ceil(len(others) / len(layers)), _short(layers), cells)


def _name(problem: Problem, item: int) -> str:
    return problem.names[item] if problem.names else ""


def _natural(text: str) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(9), text[:300])


def _short(layers: list[str]) -> list[str]:
    """Leave out the parts that all layers share: "3", or "decoder.3"."""
    parts = [layer.split(".") for layer in layers]
    shared = set.intersection(*map(set, parts))
    return [".".join(p for p in own if p not in shared or p.isdecimal()) for own in parts]


def _by_ratio(problem: Problem) -> _Cells:
    """A few items get a row each. Many run like text, and of very many every so many is drawn."""
    with np.errstate(all="ignore"):
        order = np.argsort(-(problem.runtime / problem.memory), kind="stable")
    drawn = order[:: math.ceil(len(order) / _MOST_CELLS) or 1].tolist()
    width = 1 if len(drawn) <= 24 else math.ceil(math.sqrt(3 * len(drawn)))
    rows = [_name(problem, item) or f"item {item}" for item in drawn[::width]]
    cells = {item: divmod(place, width) for place, item in enumerate(drawn)}
    return _Cells(rows if width == 1 else [""] * len(rows), [""] * width, cells)

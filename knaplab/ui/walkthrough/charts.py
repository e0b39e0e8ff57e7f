"""Charts of one step of an algorithm."""

from collections.abc import Mapping
from fractions import Fraction

from knaplab.experiments.display import style
from knaplab.experiments.display.style import NEUTRAL, RECOMPUTED, SAVED, SOLVER_COLOURS, Figure
from knaplab.problem import Problem
from knaplab.solvers.walkthrough import Frame
from knaplab.solvers.walkthrough.branching import decimal

_FRACTIONAL = "#A8467C"


def item_labels(problem: Problem) -> list[str]:
    names = problem.names or [str(item) for item in range(len(problem))]
    return list(map(style.plain, style.distinct_labels(names, 16)))


def knapsack(
    problem: Problem, shares: Mapping[int, Fraction], title: str, height: int = 220
) -> Figure:
    """Items end to end, against the budget. One that is only partly saved has its own colour."""
    names = item_labels(problem)
    sizes = [float(share * problem.memory[item].item()) for item, share in shares.items()]
    is_cut = [share < 1 for share in shares.values()]
    trace = {
        "type": "bar",
        "orientation": "h",
        "x": sizes,
        "y": [0] * len(shares),
        "text": [
            f"{f'{share} of ' * (share < 1)}{names[item]}<br>"
            f"spares {decimal(share * problem.runtime[item].item())}"
            for item, share in shares.items()
        ],
        "insidetextanchor": "middle",
        "textposition": "inside",
        "textfont": {"color": "white"},
        "hovertemplate": "%{text}<extra></extra>",
        "marker": {"color": [_FRACTIONAL if cut else SAVED for cut in is_cut]}
        | {"line": {"color": "white", "width": 2}},
    }
    budget = style.rule("x", problem.budget, f"RAM budget {problem.budget}")
    budget["label"]["xanchor"] = "right" if 2 * problem.budget > sum(sizes) else "left"
    return style.figure(
        title,
        [trace],
        {"title": {"text": "Memory (cells)"}, "range": [0, max(sum(sizes), problem.budget) * 1.04]},
        {"visible": False},
        shapes=[budget],
        barmode="stack",
        height=height,
    )


def rows(problem: Problem, frame: Frame, solver: str) -> Figure:
    """The cells that are alive. A solid box is the current cell, and dotted ones its sources."""
    width, height = int(problem.budget) + 1, len(problem) + 1
    alive = [*frame.rows, *[()] * (height - len(frame.rows))]
    cells = [[*row, *[None] * (width - len(row))] for row in alive]
    red, green, blue = bytes.fromhex(SOLVER_COLOURS[solver][1:])
    texts = [["" if cell is None else str(cell) for cell in row] for row in cells]
    boxed = {frame.target, *frame.sources[-2:]}
    fewer = [
        [t if (r, c) in boxed or c == width - 1 else "" for c, t in enumerate(row)]
        for r, row in enumerate(texts)
    ]
    digits = len(str(int(problem.runtime.sum())))
    trace = {
        "type": "heatmap",
        "z": cells,
        "text": texts,
        # Where numbers would overlap, the browser writes only those that the step is about.
        "meta": {"shorterTexts": [(150 + width * (4 + digits * (8 if width <= 24 else 6)), fewer)]},
        "texttemplate": "%{text}",
        "textfont": {"size": 12 if width <= 24 else 9},
        "colorscale": [[end, f"rgba({red},{green},{blue},{0.12 + 0.5 * end})"] for end in (0, 1)],
        "zmin": 0,
        "zmax": max(1, int(problem.runtime.clip(0).sum())),
        "showscale": False,
        "xgap": 2 if width <= 64 else 0,
        "ygap": 2,
        "hovertemplate": "%{z}<extra></extra>",
        "hoverongaps": False,
    }
    boxes = [_box(*cell, "dot") for cell in frame.sources]
    boxes += [_box(*frame.target, "solid")] if frame.target else []
    labels = [
        f"{'✓ ' if item in frame.saved else ''}{name} "
        f"({problem.memory[item]}, {problem.runtime[item]})"
        for item, name in enumerate(item_labels(problem))
    ]
    return style.figure(
        "The most runtime saved, by items allowed and memory allowed",
        [trace],
        {"title": {"text": "Memory allowed (cells)"}, "dtick": 1 + width // 16, "showgrid": False},
        {"tickvals": list(range(height)), "ticktext": ["no items", *labels]}
        | {"range": [height - 0.5, -0.5], "showgrid": False},
        shapes=boxes,
        height=120 + 29 * height,
    )


def _box(row: int, column: int, dash: str) -> style.Part:
    corners = {"x0": column - 0.47, "x1": column + 0.47, "y0": row - 0.46, "y1": row + 0.46}
    return {"type": "rect", "line": {"color": SAVED, "width": 3, "dash": dash}} | corners


def tree(problem: Problem, frame: Frame) -> Figure:
    """The parts reached so far, each above its items, with its share of the budget."""
    places = [((part.start + part.stop - 1) / 2, part.depth) for part in frame.parts]
    edges: list[tuple[float | None, float | None]] = []
    for number, part in enumerate(frame.parts[1:], start=1):
        parent = max(n for n in range(number) if frame.parts[n].depth == part.depth - 1)
        edges += [places[parent], places[number], (None, None)]
    leaves = {True: SAVED, False: RECOMPUTED}
    colours = [
        leaves[part.start in frame.saved] if part.stop - part.start == 1 else "#CFE3F1"
        for part in frame.parts
    ]
    traces: list[style.Part] = [
        {"x": [x for x, _ in edges], "y": [y for _, y in edges], "mode": "lines"}
        | {"line": {"color": NEUTRAL, "width": 1}, "hoverinfo": "skip"},
        {
            "x": [x for x, _ in places],
            "y": [y for _, y in places],
            "text": [str(part.budget) for part in frame.parts],
            "mode": "markers+text",
            "textfont": {"color": ["white" if colour == SAVED else "black" for colour in colours]},
            "marker": {
                "size": 30 if len(problem) <= 8 else 22,
                "color": colours,
                "line": {"color": SOLVER_COLOURS["dp"], "width": [0] * (len(places) - 1) + [3]},
            },
            "hoverinfo": "skip",
        },
    ]
    count, names = len(problem), item_labels(problem)
    upright = count * max(map(len, names)) > 48  # Side by side, the names would touch.
    return style.figure(
        "The recursion: each part's budget. Dark leaves are saved",
        traces,
        {"tickvals": list(range(count)), "ticktext": names, "range": [-0.6, count - 0.4]}
        | {"tickangle": -90 if upright else 0},
        {"visible": False, "range": [(count - 1).bit_length() + 0.5, -0.5]},
        showlegend=False,
        height=340 + 7 * max(map(len, names)) * upright,
    )


def profiles(frame: Frame) -> Figure:
    title = "The two halves' profiles, and their sum"
    if not frame.profiles:
        return style.empty(title, "A single item needs no rows: it fits or it does not.", 340)
    lines = {"left half": frame.profiles[0]}
    if len(frame.profiles) == 2:
        lines["right half, with the rest"] = frame.profiles[1][::-1]
    if frame.split is not None:
        lines["sum"] = tuple(map(sum, zip(*lines.values(), strict=True)))
    colours = (SOLVER_COLOURS["torch-hirschberg"], NEUTRAL, SOLVER_COLOURS["hirschberg"])
    return style.figure(
        title,
        [
            {"name": name, "y": list(values), "mode": "lines+markers", "line": {"color": colour}}
            for (name, values), colour in zip(lines.items(), colours, strict=False)
        ],
        {"title": {"text": "Memory given to the left half (cells)"}, "tickformat": "d"},
        {"title": {"text": "Runtime saved"}, "rangemode": "tozero"},
        shapes=[] if frame.split is None else [style.rule("x", frame.split, "")],
        showlegend=True,
        height=340,
    )

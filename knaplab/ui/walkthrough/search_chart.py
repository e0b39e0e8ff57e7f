"""The tree of a branch-and-bound search."""

from collections.abc import Sequence

from knaplab.experiments.display import style
from knaplab.experiments.display.style import NEUTRAL, RECOMPUTED, SAVED, SOLVER_COLOURS, Figure
from knaplab.solvers.walkthrough.branching import Fate, SearchFrame, SearchNode, decimal

_MARKERS = {
    Fate.BRANCHED: {"symbol": "circle", "color": "#CFE3F1"},
    Fate.PLAN: {"symbol": "square", "color": SAVED},
    Fate.PRUNED: {"symbol": "triangle-up", "color": RECOMPUTED},
    Fate.TOO_LARGE: {"symbol": "x", "color": SOLVER_COLOURS["dp"]},
}
_MOST_LABELLED = 18  # Leaves. In a wider tree, only the current node has a label.


def search_tree(names: Sequence[str], frame: SearchFrame) -> Figure:
    """The nodes visited so far, in the places that they have in the whole tree."""
    nodes, seen = frame.nodes, range(frame.visited)
    title = "The search: each node's bound. Left saves an item, and right recomputes it"
    depth = max(len(node.fixed) for node in nodes)
    height = max(250, min(340, 130 + 34 * depth))
    if not seen:
        return style.empty(title, "The first bound will be the root of the tree.", height)
    across, path = _places(nodes), _path_to(nodes, frame.at)
    leaves = int(max(across)) + 1
    room = max(0.7, 0.08 * leaves)  # For the labels at either edge.
    is_roomy = leaves <= _MOST_LABELLED
    size = 30 if is_roomy else max(4, min(14, 600 // leaves))

    def edges(ends: Sequence[int], line: style.Part) -> style.Part:
        points = [
            (across[at], len(nodes[at].fixed)) if at is not None else (None, None)
            for end in ends
            for at in (nodes[end].parent, end, None)
        ]
        places = {"x": [x for x, _ in points], "y": [y for _, y in points]}
        return places | {"mode": "lines", "line": line, "hoverinfo": "skip", "showlegend": False}

    def label(at: int) -> str:
        is_labelled = nodes[at].fate is not Fate.TOO_LARGE and (is_roomy or at == frame.at)
        return decimal(nodes[at].bound) if is_labelled else ""

    traces = [
        edges(seen, {"color": NEUTRAL, "width": 1}),
        edges(path, {"color": SOLVER_COLOURS["ilp"], "width": 4}),
    ]
    for fate, marker in _MARKERS.items():
        own = [at for at in seen if nodes[at].fate is fate]
        is_inside = is_roomy and fate in (Fate.BRANCHED, Fate.PLAN)
        ink = {"color": "white" if fate is Fate.PLAN else "black"} if is_inside else {}
        traces.append(
            {
                "name": str(fate),
                "x": [across[at] for at in own] or [None],  # An empty one would leave the legend.
                "y": [len(nodes[at].fixed) for at in own] or [None],
                "mode": "markers+text",
                "text": list(map(label, own)),
                "textposition": "middle center"
                if is_inside
                else "bottom center"
                if is_roomy
                else "middle left",
                "textfont": {"size": 11} | ink,
                "marker": marker | {"size": size if is_inside else min(size, 16)},
                "hovertext": [_decisions(names, nodes[at]) for at in own],
                "hoverinfo": "text+name",
                "cliponaxis": False,
            }
        )
    notes = [  # The item that each node branches on, on the side away from its parent.
        style.label(names[[*nodes[at + 1].fixed][-1]], across[at], len(nodes[at].fixed))
        | {
            "xanchor": "left" if side > 0 else "right",
            "xshift": side * (size // 2 + 2),
            "yshift": 8,
        }
        for at in (seen if is_roomy else ())
        if nodes[at].fate is Fate.BRANCHED
        for side in [-1 if nodes[at].parent == at - 1 else 1]
    ]
    made = style.figure(
        title,
        traces,
        {"visible": False, "range": [-room, leaves - 1 + room]},
        {"visible": False, "range": [depth + 0.6, -0.6]},
        annotations=notes,
        showlegend=True,
        height=height,
        margin={"l": 8, "r": 16, "t": 58, "b": 12},
    )
    made["layout"]["legend"]["itemsizing"] = "constant"
    return made


def _places(nodes: Sequence[SearchNode]) -> list[float]:
    """Leaves stand side by side in the order of their visits, and a parent between its children."""
    leaves = [at for at, node in enumerate(nodes) if node.fate is not Fate.BRANCHED]
    across = [0.0] * len(nodes)
    for place, at in enumerate(leaves):
        across[at] = place
    for at in reversed(range(len(nodes))):
        if (parent := nodes[at].parent) is not None:
            across[parent] += across[at] / 2
    return across


def _path_to(nodes: Sequence[SearchNode], at: int | None) -> list[int]:
    return [] if at is None else [*_path_to(nodes, nodes[at].parent), at]


def _decisions(names: Sequence[str], node: SearchNode) -> str:
    lines = [
        f"{'save' if kept else 'recompute'} {names[item]}" for item, kept in node.fixed.items()
    ]
    bound = [f"bound {decimal(node.bound)}"] * (node.fate is not Fate.TOO_LARGE)
    return "<br>".join(lines + bound)

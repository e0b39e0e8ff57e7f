"""A problem's whole curve, and the point on it that the user has chosen.

The curve of recompute against memory.
"""

import asyncio
import json
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from traitlets import Bool

from knaplab.experiments.display import markup, plan_charts, style
from knaplab.experiments.display.style import NEUTRAL, SAVED, Figure, Part
from knaplab.problem import Problem, Solution
from knaplab.solvers.random_first import RandomFirst
from knaplab.solvers.support import integers
from knaplab.solvers.support.needs import cells_in_compile
from knaplab.solving import frontier, solve
from knaplab.ui.shared import fields
from knaplab.ui.shared.source_state import SourceState
from knaplab.units import format_size

_MOST_CORNERS = 700


class Staircase(NamedTuple):
    """Corners to draw, as memory and the share of runtime recomputed, and the curve's knee."""

    memory: list[float]
    recomputed: list[float]
    knee: tuple[float, float]


def staircase(memory: NDArray[Any], recomputed: NDArray[Any]) -> Staircase:
    """Keep about a corner for each pixel. The knee lies furthest below the line from end to end."""
    memory, recomputed = memory.astype(float), recomputed.astype(float)
    across = (memory - memory[0]) / (memory[-1] - memory[0] or 1)
    knee = int(np.argmin(across + recomputed / (recomputed[0] or 1)))
    pixel = np.floor(_MOST_CORNERS * (across + 1 - recomputed) / 2)
    kept = np.union1d(np.flatnonzero(np.diff(pixel, prepend=-1)), [knee, len(memory) - 1])
    corner = float(memory[knee]), float(recomputed[knee])
    return Staircase(memory[kept].tolist(), recomputed[kept].tolist(), corner)


def curve(stairs: Staircase, problem: Problem, recomputed: float, reach: float) -> Figure:
    """Mark the problem's budget, at which ``recomputed`` is the share to recompute."""
    hover = "%{x:.3s}B: %{y:.1%} recomputed<extra></extra>"
    traces: list[Part] = [
        {
            "name": "best plan for each budget",
            "x": [*stairs.memory, reach],
            "y": [*stairs.recomputed, stairs.recomputed[-1]],
            "mode": "lines",
            "line": {"color": SAVED, "shape": "hv"},
            "hovertemplate": hover,
        },
        {
            "name": f"knee, {format_size(stairs.knee[0])}",
            "x": [stairs.knee[0]],
            "y": [stairs.knee[1]],
            "mode": "markers",
            "marker": {
                "symbol": "diamond-open",
                "size": 12,
                "color": NEUTRAL,
                "line": {"width": 2},
            },
            "cliponaxis": False,
            "hovertemplate": hover,
        },
        {
            "name": "your budget",
            "x": [min(problem.budget, reach)],
            "y": [recomputed],
            "mode": "markers",
            "marker": {"size": 14, "color": SAVED},
            "cliponaxis": False,
            "hovertemplate": hover,
        },
    ]
    memory, shapes = style.size_axis("RAM budget", reach), []
    if full := problem.full_memory:
        memory["title"] = {"text": "RAM budget, and PyTorch's activation_memory_budget"}
        memory["ticktext"] = [
            format_size(at) + f"<br>{at / full:.2f}" * (at <= full) for at in memory["tickvals"]
        ]
        if problem.knapsack_used_up_to:
            shapes.append(
                {"type": "rect", "x0": 0, "x1": full * problem.knapsack_used_up_to}
                | {"yref": "paper", "y0": 0, "y1": 1, "layer": "below", "line": {"width": 0}}
                | {"fillcolor": "rgba(132,139,148,0.13)"}
                | {"label": {"text": "PyTorch uses its knapsack here", "textposition": "top right"}}
            )
    share = {"title": {"text": "Item runtime recomputed"}, "tickformat": ".0%", "range": [0, 1.03]}
    return style.figure("What each budget buys", traces, memory, share, shapes=shapes, height=350)


_REST_SECONDS = 0.25


class Landscape:
    """All that is worked out once for a problem, so that moving the budget is only a look-up.

    Where random operations are kept, they come off the budget first and the rest are planned.
    """

    def __init__(self, problem: Problem, keep_random: bool) -> None:
        self.problem, self.keep_random = problem, keep_random
        self.split = RandomFirst(problem, enabled=keep_random)
        self.curve = frontier(self.split.rest)
        self.total = integers.totals(problem, problem.runtime > 0)[1]
        self.stairs = staircase(
            self.curve.memory + self.split.memory,
            self.recomputed_share(self.curve.runtime_saved + self.split.runtime),
        )
        self.reach = max(self.stairs.memory[-1], problem.full_memory or 0) or 1
        self.layers, self.kinds = plan_charts.by_layer(problem), plan_charts.by_kind(problem)

    def recomputed_share(self, runtime_saved: Any) -> Any:
        return (self.total - runtime_saved) / (self.total or 1)

    def losses(self, budget: float) -> dict[str, float]:
        """The share of the curve's saving that a coarse grid, and greedy, would give up."""
        rest = self.split.rest.with_budget(self.split.room(budget))
        best = self.curve.at(rest.budget).runtime_saved
        found = {"greedy": solve(rest, "greedy").runtime_saved}
        if len(rest) <= 100_000:
            cells = cells_in_compile(self.problem.with_budget(rest.budget))
            found["grid"] = solve(rest, "hirschberg", cells=cells).runtime_saved
        return {name: max(0, best - saved) / (best or 1) for name, saved in found.items()}


class TradeoffState(SourceState):
    """``solution`` is over ``budget`` only where the random operations alone are."""

    DIALS = ("source", "budget_text", "keep_random")

    keep_random = Bool(True)

    landscape: Landscape
    budget: int | float
    solution: Solution

    def __init__(self, problem: Problem | None = None) -> None:
        super().__init__()
        self.losses: dict[str, float] | None = None
        self.comparing: asyncio.Task[None] | None = None
        self._prepared: Landscape | None = None
        if problem is None:
            self.turn(source="llama3-8b")
        else:
            self.prepare(problem)
            self.adopt(problem)

    def prepare(self, problem: Problem) -> None:
        self._prepared = Landscape(problem, self.keep_random)

    def read(self) -> None:
        """The comparisons need solvers, so they wait for the dials to rest."""
        problem, ready = self.chosen_problem(), self._prepared
        if not (ready and ready.problem is problem and ready.keep_random == self.keep_random):
            ready = self._prepared = Landscape(problem, self.keep_random)
        budget = fields.with_budget(problem, self.budget_text).budget
        self.landscape, self.budget, self.losses = ready, budget, None
        self.solution = ready.split.solve(budget, ready.curve.at)
        try:
            loop = asyncio.get_running_loop()
        except RuntimeError:
            self.losses = ready.losses(budget)
        else:
            if self.comparing is None or self.comparing.done():
                self.comparing = loop.create_task(self._compare())

    def move(self, budget: float | str) -> None:
        """Type a budget. A wrong one raises, and changes nothing."""
        problem = self.chosen_problem()
        if not isinstance(budget, str):  # A number is a size, even one below 1.
            size = problem.with_budget(budget).budget
            budget = fields.size_text(
                int(size) if size < 1 and fields.is_in_bytes(problem) else size
            )
        fields.with_budget(problem, budget)
        self.turn(budget_text=budget)

    @property
    def fits(self) -> bool:
        return self.solution.problem.budget == self.budget

    @property
    def problem(self) -> Problem:
        return self.landscape.problem.with_budget(self.budget)

    async def _compare(self) -> None:
        with self.reporting():
            while self.losses is None:
                point = self.solution
                await asyncio.sleep(_REST_SECONDS)
                if point is self.solution:
                    losses = await asyncio.to_thread(self.landscape.losses, self.budget)
                    self.losses = losses if point is self.solution else None
            self.changed()

    def snippet(self) -> str:
        """The line that makes this plan for a model, where one can."""
        problem = self.landscape.problem
        if self.fault or not problem.full_memory or (problem.random and not self.keep_random):
            return ""
        budget = f'"{int(self.budget)} B"'
        if not fields.is_in_bytes(problem) or problem.full_memory == 1:
            budget = str(float(min(self.budget / problem.full_memory, 1)))
        share, remarks, backend = (
            min(self.budget / problem.full_memory, 1),
            [],
            problem.about.get("backend"),
        )
        if budget.startswith('"'):
            step = " ".join(markup.step_of(problem).split()) or "the step that was captured"
            remarks.append(
                f"These bytes are for {step}. For another shape, use budget={share:.3f}."
            )
        if backend not in (None, "inductor"):
            remarks.append(
                "This backend, which the curve is for, turns Inductor's generated kernels off."
            )
            remarks.append("Leave it out to use Inductor, whose items and curve differ.")
        options = f"budget={budget}" + (f", backend={json.dumps(backend)}" if backend else "")
        comments = "".join(f"# {remark}\n" for remark in remarks)
        return f"import knaplab.pytorch as kt\n\n{comments}step = kt.compile(model, {options})"

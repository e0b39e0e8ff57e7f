"""A small problem that the user edits, and the current step of an algorithm on it."""

import asyncio
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from traitlets import Bool, Int, Unicode

from knaplab.errors import InvalidProblem
from knaplab.formats.files import naming
from knaplab.formats.reader import parse
from knaplab.formats.tables.rows import Choices, guard, join_rows
from knaplab.problem import Problem
from knaplab.solvers import walkthrough
from knaplab.solvers.support import integers
from knaplab.solvers.walkthrough import Frame
from knaplab.solvers.walkthrough.branching import SearchFrame, bounds
from knaplab.ui.shared import fields
from knaplab.ui.shared.panel_state import PanelState

MOST_ITEMS, MOST_CELLS = 12, 200
_STEP_SECONDS = {"table": 0.25, "window": 0.9, "hirschberg": 1.2, "bounds": 1.8}
_EXAMPLE = """name, memory, runtime
qkv, 3, 7
scores, 6, 8
attn_out, 2, 5
mlp_up, 4, 9
gelu, 4, 1
mlp_down, 5, 11
norm, 1, 1
logits, 7, 14"""


class WalkthroughState(PanelState):
    """``view`` is "pick", or the name of an algorithm: one in ``frames``, or "bounds"."""

    table = Unicode(_EXAMPLE)
    budget = Unicode("12")
    view = Unicode("pick")
    position = Int().tag(dial=False)
    playing = Bool(False).tag(dial=False)

    problem: Problem
    frames: dict[str, list[Frame]]
    search: list[SearchFrame]

    def __init__(self, problem: Problem | None = None, view: str = "pick") -> None:
        super().__init__()
        self._picked: set[tuple[str, int]] = set()
        if view not in (views := [name for name, _ in self.choices("view")]):
            raise InvalidProblem(f"part is {view!r:.60}: choose from {', '.join(views)}.")
        if problem is None:
            self.turn(view=view)
        else:
            _check_small(problem)
            fields.count(str(math.floor(problem.budget)), "The budget", 1, MOST_CELLS)
            self.turn(view=view, table=_as_table(problem), budget=str(math.floor(problem.budget)))
            self.check_dials()
        self.observe(lambda _: self.changed(), ["position", "playing"])

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        return [(view, view) for view in ("pick", *_STEP_SECONDS)] if dial == "view" else ()

    def read(self) -> None:
        self.position, self.playing = 0, False
        budget = fields.count(self.budget, "RAM budget", 1, MOST_CELLS)
        problem = parse(self.table.encode(), "Items", Choices(way="none"), budget=budget)
        _check_small(problem)
        sizes, runtimes = problem.memory.astype(int), problem.runtime.astype(int)
        pairs = zip(sizes, runtimes, strict=True)
        names = problem.names or [f"item {size}/{runtime}" for size, runtime in pairs]
        self.problem = Problem(sizes, runtimes, budget, names)
        on_grid = walkthrough.table, walkthrough.window, walkthrough.hirschberg
        self.frames = {steps.__name__: list(steps(self.problem)) for steps in on_grid}
        self.search = list(bounds(self.problem))

    def usable_uploads(self) -> list[str]:
        usable = []
        for file, problem in self.uploads.problems.items():
            with suppress(InvalidProblem):
                _check_small(problem)
                usable.append(file)
        return usable

    def use_upload(self, file: str) -> None:
        """Fill in the items of a file from another tab, if they are few and small enough."""
        problem = self.uploads.problems[file]
        with naming(file):
            _check_small(problem)
        budget = str(int(problem.budget)) if 1 <= problem.budget <= MOST_CELLS else self.budget
        self.turn(table=_as_table(problem), budget=budget)

    def _keys(self) -> list[tuple[str, int]]:
        """Identify items by name and occurrence, so that picks survive an edit of the table."""
        names = self.problem.names or ()
        return [(name, names[:item].count(name)) for item, name in enumerate(names)]

    @property
    def picked(self) -> set[int]:
        return {item for item, key in enumerate(self._keys()) if key in self._picked}

    @property
    def last(self) -> int:
        return len(self.search if self.view == "bounds" else self.frames.get(self.view, [None])) - 1

    @property
    def frame(self) -> Frame:
        return self.frames[self.view][min(self.position, self.last)]

    def step(self, by: int) -> None:
        self.playing = False
        self.position = max(0, min(self.last, self.position + by))

    def play_or_pause(self) -> None:
        self.playing = not self.playing
        if self.playing and self.position == self.last:
            self.position = 0
        if self.task is None or self.task.done():
            self.task = asyncio.get_running_loop().create_task(self._play())

    async def _play(self) -> None:
        while self.playing and self.position < self.last:
            self.position += 1
            await asyncio.sleep(_STEP_SECONDS.get(self.view, 0))
        self.playing = False

    def pick(self, item: int, saved: bool) -> None:
        keys = set(self._keys()[item : item + 1])
        self._picked = self._picked | keys if saved else self._picked - keys
        self.changed()

    def judge_pick(self) -> str:
        chosen = np.isin(np.arange(len(self.problem)), list(self.picked))
        memory, runtime = integers.totals(self.problem, chosen)
        best, budget = self.frames["table"][-1].best or 0, self.problem.budget
        if memory > budget:
            return f"This plan takes {memory}, which is {memory - budget} over the budget."
        gap = f"{best - runtime} short of the optimum, {best}" if runtime < best else "the optimum"
        return f"This plan takes {memory} of {budget} and spares {runtime}: {gap}."


def _as_table(problem: Problem) -> str:
    names = problem.names or [f"item {item}" for item in range(len(problem))]
    sizes, costs = map(str, problem.memory.astype(int)), map(str, problem.runtime.astype(int))
    rows = [("name", "memory", "runtime"), *zip(map(guard, names), sizes, costs, strict=True)]
    return join_rows(rows).replace("\r\n", "\n")


def _check_small(problem: Problem) -> None:
    if not 1 <= len(problem) <= MOST_ITEMS:
        raise InvalidProblem(f"There are {len(problem):,} items: give from 1 to {MOST_ITEMS}.")
    for field in ("memory", "runtime"):
        column = getattr(problem, field)
        if (wrong := (column % 1 != 0) | (column < 0) | (column > 9999)).any():
            raise InvalidProblem(
                f"Item {wrong.argmax() + 1} has {field} {column[wrong.argmax()]}: "
                "here, give whole numbers from 0 to 9,999."
            )

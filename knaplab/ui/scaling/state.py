"""Three measurements over many sizes: a sweep, a map, and the published claims."""

from collections.abc import Iterator
from typing import Any

from traitlets import Tuple, Unicode

from knaplab.profiling import claims
from knaplab.profiling.sweep import sweep
from knaplab.run import Run
from knaplab.ui.shared import fields
from knaplab.ui.shared.state import State

_FEWEST = {"items": 10, "cells": 1000}


class ScalingState(State):
    """``items`` and ``cells`` are the largest sizes. A sweep holds the other one at its value."""

    axis = Unicode("items")
    family = Unicode("uncorrelated")
    items = Unicode("3,000")
    cells = Unicode("1,000,000")
    repeats = Unicode("3")
    ram_cap = Unicode("640 MB")
    time_limit = Unicode("5")
    seed = Unicode("0")
    solvers = Tuple(default_value=("dp", "hirschberg", "ilp"))

    def __init__(self) -> None:
        super().__init__()
        self.swept: list[Run] = []
        self.swept_axis = self.axis
        self.mapped: list[Run] = []
        self.findings: list[claims.Finding] = []
        self.activity, self.done = "", 0.0

    def run_sweep(self) -> None:
        largest, axis = self._largest(), self.axis
        sizes = [
            (size, largest["cells"]) if axis == "items" else (largest["items"], size)
            for size in _ladder(_FEWEST[axis], largest[axis], (1, 3))
        ]
        repeats = fields.count(self.repeats, "Repeats", 1, 25)
        self._measure("Sweeping", sizes, repeats, "swept", swept_axis=axis)

    def draw_map(self) -> None:
        largest = self._largest()
        items, cells = (_ladder(_FEWEST[axis], largest[axis], (1,)) for axis in _FEWEST)
        self._measure("Mapping", [(n, c) for n in items for c in cells], 1, "mapped")

    def check_claims(self) -> None:
        findings: list[claims.Finding] = []

        def work() -> None:
            for finding in claims.check_claims(self.cancel):
                findings.append(finding)
                self.done = len(findings) / claims.finding_count()

        self._begin("Checking the claims", work, findings=findings)

    def all_runs(self) -> list[Run]:
        judged = {id(run): run for finding in self.findings for run in finding.runs}
        return [*self.swept, *self.mapped, *judged.values()]

    def _largest(self) -> dict[str, int]:
        return {
            "items": fields.count(self.items, "Items", _FEWEST["items"], 1_000_000),
            "cells": fields.count(self.cells, "Grid cells", _FEWEST["cells"], 10**10),
        }

    def _measure(
        self, activity: str, sizes: list[tuple[int, int]], repeats: int, into: str, **also: Any
    ) -> None:
        options: dict[str, Any] = {
            "solvers": fields.some_solvers(self.solvers),
            "family": self.family,
            "seed": fields.count(self.seed, "Seed", 0, 10**15),
            "ram_cap": fields.ram_cap(self.ram_cap),
            "time_limit": fields.seconds(self.time_limit),
        }
        runs: list[Run] = []

        def work() -> None:
            results: Iterator[Run] = sweep(sizes, repeats=repeats, cancel=self.cancel, **options)
            for run in results:
                runs.append(run)
                self.done = sizes.index((len(run.problem), int(run.problem.budget))) / len(sizes)

        self._begin(activity, work, **{into: runs}, **also)

    def _begin(self, activity: str, work: Any, **fresh: Any) -> None:
        fresh |= {"activity": activity, "done": 0.0}
        self.start(work, before=lambda: vars(self).update(fresh), measures=True)


def _ladder(low: int, high: int, rungs: tuple[int, ...]) -> list[int]:
    """Round sizes from ``low``, ending on ``high``."""
    steps = (rung * 10**power for power in range(12) for rung in rungs)
    return [step for step in steps if low <= step < high] + [high]

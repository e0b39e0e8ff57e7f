"""Three measurements over many sizes: a sweep, a map, and the published claims."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from traitlets import Tuple, Unicode

from knaplab.instances import FAMILIES
from knaplab.profiling import claims, stock
from knaplab.profiling.sweep import sweep
from knaplab.run import Run
from knaplab.ui.shared import fields
from knaplab.ui.shared.state import State

_FEWEST = {"items": 10, "cells": 1000}


@dataclass(eq=False)
class Experiment:
    """``kind`` is "sweep", "map" or "claims". ``setting`` names what stayed fixed."""

    number: int
    kind: str
    setting: str = ""
    axis: str = ""
    solvers: tuple[str, ...] = ()
    runs: list[Run] = field(default_factory=list)
    findings: list[claims.Finding] = field(default_factory=list)
    done: float = 0.0

    def __str__(self) -> str:
        return f"{self.number}. {self.kind}" + (f": {self.setting}" if self.setting else "")


class ScalingState(State):
    """``items`` and ``cells`` are the largest sizes. A sweep holds the other one at its value.

    Every experiment is kept, and ``shown`` has one of each kind.
    """

    DIALS = (
        "axis",
        "family",
        "items",
        "cells",
        "repeats",
        "ram_cap",
        "time_limit",
        "seed",
        "solvers",
    )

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
        self.experiments: list[Experiment] = []
        self.shown: dict[str, Experiment] = {}
        self.turn()

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        if dial == "axis":
            return [("Item count", "items"), ("Grid size", "cells")]
        return [
            (name, name)
            for name in {"family": FAMILIES, "solvers": stock.available_solvers()}.get(dial, ())
        ]

    def read(self) -> None:
        self._largest = {
            "items": fields.count(self.items, "Items", _FEWEST["items"], 1_000_000),
            "cells": fields.count(self.cells, "Grid cells", _FEWEST["cells"], 10**10),
        }
        self._options: dict[str, Any] = {
            "solvers": fields.some_solvers(self.solvers),
            "family": self.family,
            "repeats": fields.count(self.repeats, "Repeats", 1, 25),
            "seed": fields.count(self.seed, "Seed", 0, 10**15),
            "ram_cap": fields.ram_cap(self.ram_cap),
            "time_limit": fields.seconds(self.time_limit),
        }

    def run_sweep(self) -> None:
        self.check_dials()
        largest, axis = self._largest, self.axis
        sizes = [
            (size, largest["cells"]) if axis == "items" else (largest["items"], size)
            for size in _ladder(_FEWEST[axis], largest[axis], (1, 3))
        ]
        fixed = "cells" if axis == "items" else "items"
        self._measure("sweep", f"{self.family}, {largest[fixed]:,} {fixed}", sizes, self._options)

    def draw_map(self) -> None:
        self.check_dials()
        items, cells = (_ladder(_FEWEST[axis], self._largest[axis], (1,)) for axis in _FEWEST)
        self._measure(
            "map",
            self.family,
            [(n, c) for n in items for c in cells],
            self._options | {"repeats": 1},
        )

    def check_claims(self) -> None:
        experiment = Experiment(len(self.experiments) + 1, "claims")

        def work() -> None:
            for finding in claims.check_claims(self.cancel):
                experiment.findings.append(finding)
                experiment.runs += [
                    run for run in finding.runs if not any(run is r for r in experiment.runs)
                ]
                experiment.done = len(experiment.findings) / claims.finding_count()

        self._begin(experiment, work)

    def show(self, experiment: Experiment) -> None:
        self.shown[experiment.kind] = experiment
        self.changed()

    def shown_runs(self) -> list[Run]:
        """The runs on the page. Each names its experiment in its problem's ``about``."""
        return [
            replace(
                run,
                problem=run.problem._described(
                    about={**run.problem.about, "experiment": str(each)}
                ),
            )
            for each in self.shown.values()
            for run in list(each.runs)
        ]

    def _measure(
        self, kind: str, setting: str, sizes: list[tuple[int, int]], options: dict[str, Any]
    ) -> None:
        experiment = Experiment(len(self.experiments) + 1, kind, setting, self.axis, self.solvers)

        def work() -> None:
            for run in sweep(sizes, cancel=self.cancel, **options):
                experiment.runs.append(run)
                experiment.done = sizes.index((len(run.problem), int(run.problem.budget))) / len(
                    sizes
                )

        self._begin(experiment, work)

    def _begin(self, experiment: Experiment, work: Callable[[], None]) -> None:
        def begin() -> None:
            self.experiments.append(experiment)
            self.shown[experiment.kind] = experiment

        self.start(work, before=begin, measures=True)


def _ladder(low: int, high: int, rungs: tuple[int, ...]) -> list[int]:
    """Round sizes from ``low``, ending on ``high``."""
    steps = (rung * 10**power for power in range(12) for rung in rungs)
    return [step for step in steps if low <= step < high] + [high]

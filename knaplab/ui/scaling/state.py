"""The Scaling tab's dials and measurements: sweeps, maps and checks of the published claims."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

from traitlets import Tuple, Unicode

from knaplab.experiments import claims
from knaplab.experiments.experiment import Experiment, sweep_setting, where_and_when
from knaplab.experiments.racing import sweep
from knaplab.experiments.results import Results
from knaplab.experiments.run import Outcome
from knaplab.formats.examples import FAMILIES
from knaplab.solvers.registry import Solver
from knaplab.ui.shared import fields
from knaplab.ui.shared.panel_state import OfferedSolvers, PanelState
from knaplab.units import format_seconds, format_size

USUAL_SOLVERS = ("dp", "hirschberg", "ilp")

_FEWEST = {"items": 10, "cells": 1000}


@dataclass(eq=False)
class Measurement:
    """The runs of one "sweep", "map" or "claims" check, or of other "runs" from a file.

    ``setting`` names the size that stayed fixed, and ``details`` the limits, seed and solvers.
    """

    number: int
    kind: str
    setting: str = ""
    details: str = ""
    axis: str = "items"
    solvers: tuple[str, ...] = ()
    results: Results = field(default_factory=Results)
    findings: list[claims.Finding] = field(default_factory=list)
    done: float = 0.0
    is_running: bool = False
    dials: object = None  # The dials' values, for a sweep or a map that was measured here.

    @property
    def is_stopped(self) -> bool:
        """Whether it was stopped before it was complete."""
        if self.kind == "claims":
            return not self.is_running and len(self.findings) < claims.finding_count(self.results)
        return any(run.outcome is Outcome.CANCELLED for run in self.results[-1:])

    def description(self) -> list[str]:
        """Its settings, one by one."""
        limits, _, solvers = self.details.partition("; ")
        family, _, fixed = self.setting.partition(", ")
        return [
            family or self.kind,
            fixed,
            "stopped" * self.is_stopped,
            solvers,
            *limits.split(", "),
        ]

    def __str__(self) -> str:
        words = "; ".join(filter(None, [self.setting, self.details]))
        kind = f"{self.kind}, stopped" if self.is_stopped else self.kind
        return f"{self.number}. {kind}" + (f": {words}" if words else "")


class ScalingState(PanelState):
    """``items`` and ``cells`` are the largest sizes. A sweep varies one, and fixes the other.

    Every measurement is kept. ``shown`` has one of each kind, latest last, and ``beside`` is the
    one chosen for comparison.
    """

    SHOWS = ("sweep", "suite", "runs")

    axis = Unicode("items")
    family = Unicode("uncorrelated")
    items = Unicode("3,000")
    cells = Unicode("1,000,000")
    repeats = Unicode("3")
    ram_cap = Unicode("640 MB")
    time_limit = Unicode("5")
    seed = Unicode("0")
    solvers = Tuple()

    def __init__(self, solvers: Solver | Iterable[Solver] = USUAL_SOLVERS) -> None:
        super().__init__()
        self.offered = OfferedSolvers(solvers)
        self.measurements: list[Measurement] = []
        self.shown: dict[str, Measurement] = {}
        self.beside: Measurement | None = None
        self.turn(solvers=self.offered.initial)

    def choices(self, dial: str) -> Sequence[tuple[str, Any]]:
        return {
            "axis": [("Item count", "items"), ("Grid size", "cells")],
            "family": [(name, name) for name in FAMILIES],
            "solvers": self.offered.choices(),
        }.get(dial, ())

    def read(self) -> None:
        self._largest = {
            "items": fields.count(self.items, "Items", _FEWEST["items"], 1_000_000),
            "cells": fields.count(self.cells, "Grid cells", _FEWEST["cells"], 10**10),
        }
        fields.some_solvers(self.solvers)
        self._options: dict[str, Any] = {
            "family": self.family,
            "repeats": fields.count(self.repeats, "Repeats", 1, 25),
            "seed": fields.count(self.seed, "Seed", 0, 10**15),
            "ram_cap": fields.ram_cap(self.ram_cap),
            "time_limit": fields.seconds(self.time_limit),
        }

    def run_sweep(self) -> None:
        self.check_dials()
        sizes = {axis: [largest] for axis, largest in self._largest.items()}
        sizes[self.axis] = _ladder(_FEWEST[self.axis], self._largest[self.axis], (1, 3))
        self._measure("sweep", self._options | sizes)

    def draw_map(self) -> None:
        self.check_dials()
        sizes = {axis: _ladder(_FEWEST[axis], self._largest[axis], (1,)) for axis in _FEWEST}
        self._measure("map", self._options | sizes | {"repeats": 1})

    def check_claims(self) -> None:
        made = Measurement(len(self.measurements) + 1, "claims")
        time_limit = max(claims.TIME_LIMIT, fields.seconds(self.time_limit))

        def work() -> None:
            for finding in claims.check_claims(self.cancel, time_limit):
                known = set(map(id, made.results))
                made.results += [run for run in finding.runs if id(run) not in known]
                made.findings.append(finding)
                made.done = len(made.findings) / claims.finding_count()

        self._begin(made, work)

    def take(self, file: str, experiment: Experiment) -> None:
        """Show uploaded runs. A sweep over a grid is a map, and a sweep if the file has none."""
        details, kinds = f"from {file} ({where_and_when(experiment.origin)})", [experiment.name]
        if experiment.name == "suite":
            kinds = ["runs"]
        elif experiment.name == "sweep" and experiment.is_grid:
            shown = self.shown.get("sweep")
            has_lines = shown and shown.details.startswith(f"from {file} ")
            kinds = ["map"] if has_lines else ["sweep", "map"]
        for kind in kinds:
            made = Measurement(len(self.measurements) + 1, kind, experiment.setting, details)
            made.axis, made.solvers = experiment.axis, experiment.solvers + experiment.not_run
            made.results, made.findings = Results(experiment.runs), experiment.findings()
            self._keep(made)

    def show(self, measurement: Measurement) -> None:
        self.shown.pop(measurement.kind, None)
        self.shown[measurement.kind] = measurement
        self.beside = None if self.beside is measurement else self.beside
        self.changed()

    def lay_beside(self, measurement: Measurement | None) -> None:
        self.beside = measurement
        self.changed()

    def on_page(self) -> list[Measurement]:
        return [*self.shown.values(), *([self.beside] if self.beside else [])]

    @property
    def results(self) -> Results:
        """The runs on the page, once each: a file's sweep may be shown as a map too."""
        return Results(dict.fromkeys(run for each in self.on_page() for run in each.results))

    def _measure(self, kind: str, options: dict[str, Any]) -> None:
        solvers, items, cells = (
            self.offered.newest(self.solvers),
            options["items"],
            options["cells"],
        )
        limits = f"cap {format_size(options['ram_cap'])}, {format_seconds(options['time_limit'])}"
        draws = f"repeats {options['repeats']}, seed {options['seed']}"
        made = Measurement(
            len(self.measurements) + 1,
            kind,
            sweep_setting(self.family, items, cells),
            f"{limits}, {draws}; {', '.join(self.solvers)}",
            self.axis,
            self.solvers,
        )
        made.dials, sizes = self._dials(kind), list(product(items, cells))

        def update(results: Results) -> None:
            last = results[-1].problem
            made.done = sizes.index((len(last), last.budget)) / len(sizes)
            made.results = Results(
                replace(run, origin=replace(run.origin, experiment=kind)) for run in results
            )

        self._begin(made, lambda: sweep(solvers, **options, on_update=update, cancel=self.cancel))

    def _dials(self, kind: str) -> object:
        """The values of the dials that a sweep or a map depends on."""
        unused = {"repeats": 1} if kind == "map" else {"axis": self.axis}
        return self._options | unused, self._largest, set(self.solvers)

    @property
    def stale(self) -> list[Measurement]:
        """The shown measurements whose dials have changed since."""
        return [
            each
            for each in self.shown.values()
            if each.kind in ("sweep", "map")
            and (self.dial_error or each.dials != self._dials(each.kind))
        ]

    def _keep(self, measurement: Measurement) -> None:
        self.measurements.append(measurement)
        if not (measurement.kind in self.shown and self.shown[measurement.kind].is_running):
            self.show(measurement)

    def _begin(self, measurement: Measurement, work: Callable[[], object]) -> None:
        def measure() -> None:
            try:
                work()
            finally:
                measurement.is_running = False

        measurement.is_running = True
        self.start(measure, before=lambda: self._keep(measurement), measures=True)


def _ladder(low: int, high: int, rungs: tuple[int, ...]) -> list[int]:
    """Round sizes from ``low``, ending on ``high``."""
    steps = (rung * 10**power for power in range(12) for rung in rungs)
    return [step for step in steps if low <= step < high] + [high]

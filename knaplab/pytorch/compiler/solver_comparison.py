"""``compare(budget=)``: compile a real step under each solver, and measure it."""

import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from knaplab.experiments.display import markup, verdicts
from knaplab.pytorch import compiler
from knaplab.pytorch.compiler.graphs import trace
from knaplab.pytorch.compiler.solver import Plan, Solver, TrialRules
from knaplab.pytorch.compiler.step_builder import flops
from knaplab.pytorch.measuring import device_of, measure_peak, seconds_of
from knaplab.pytorch.private.dynamo import Backend
from knaplab.pytorch.private.partitioner import JointGraph
from knaplab.solvers.registry import SolverInfo
from knaplab.units import format_runtime, format_seconds, format_share, format_size

Forward = Callable[[Any], tuple[Any, Tensor]]  # Calls a step, and gives its outputs and its loss.

_HEAD = ("Solver", "Saved", "Fits the budget", "Recomputed", "Measured peak", "Step time (range)")


class MeasuredSolver(NamedTuple):
    """A real step under one solver. If it ran out of memory, it has no peak and no times.

    Attributes
    ----------
    plans
        One for each graph.
    saved_bytes, recomputed_flops
        Of one forward pass, in all its graphs.
    """

    name: str
    plans: tuple[Plan, ...]
    saved_bytes: int
    recomputed_flops: int
    peak: int | None
    times: tuple[float, ...]

    @property
    def seconds(self) -> float | None:
        """The median of the times."""
        return statistics.median(self.times) if self.times else None

    @property
    def excess(self) -> float:
        """The largest share by which a graph's chosen items, or what it saves, pass its budget."""
        return max((plan.excess for plan in self.plans), default=0.0)

    @property
    def within_budget(self) -> bool:
        return not self.excess


@dataclass(frozen=True, repr=False)
class SolverComparison:
    """A row for each solver, in the order given."""

    rows: tuple[MeasuredSolver, ...]

    def __iter__(self) -> Iterator[MeasuredSolver]:
        return iter(self.rows)

    def __repr__(self) -> str:
        return verdicts.as_text(_HEAD, list(map(_cells_of, self.rows)))

    def _repr_html_(self) -> str:
        return markup.in_notebook(markup.table(_HEAD, map(_cells_of, self.rows)))


def _cells_of(row: MeasuredSolver) -> tuple[str, ...]:
    fits = "yes"
    if not row.within_budget:
        worst = max(row.plans, key=lambda plan: plan.excess)
        what = "chosen" if worst.spent > worst.saved_bytes else "saved"
        fits = (
            f"no: over budget by {format_share(worst.excess)} ({format_size(worst.spent)} {what}, "
            f"of {format_size(worst.budget)}{' in one graph' * (len(row.plans) > 1)})"
        )
    planned = format_size(row.saved_bytes), fits, format_runtime(row.recomputed_flops, "FLOPs")
    if row.peak is None or row.seconds is None:
        return row.name, *planned, "out of memory", ""
    median, low, high = map(format_seconds, (row.seconds, min(row.times), max(row.times)))
    return row.name, *planned, format_size(row.peak), f"{median} ({low} to {high})"


class _Entrant:
    """A model that is compiled under one solver, with what each of its graphs recomputes."""

    def __init__(
        self, model: nn.Module, budget: float | str, info: SolverInfo, backend: Backend, stock: bool
    ) -> None:
        self.name, solver = info.name, Solver(info)
        self.flops: list[int] = []
        self.peak: int | None = None
        self.times: list[float] = []
        solver.trial_rules = TrialRules(self._note, stock and info.name != "core")
        self.step: Any = compiler.compile(
            model, budget, solver=solver, backend=backend, dynamic=False
        )

    def _note(self, graph: JointGraph, cut: list[Node]) -> None:
        self.flops.append(sum(map(flops, graph.recomputed_by(cut))))

    def row(self, calls: list[int]) -> MeasuredSolver:
        def total(figures: Iterable[int]) -> int:
            return sum(count * each for count, each in zip(calls, figures, strict=False))

        plans = tuple(self.step.plans)
        saved = total(plan.saved_bytes for plan in plans)
        return MeasuredSolver(self.name, plans, saved, total(self.flops), self.peak, (*self.times,))


def compare_solvers(
    model: nn.Module,
    inputs: tuple[tuple[Any, ...], dict[str, Any]],
    forward: Forward,
    budget: float | str,
    solvers: Iterable[SolverInfo],
    backend: Backend,
    repeats: int,
    *,
    keeps_stock_cuts: bool = False,
) -> SolverComparison:
    """Measure each solver. With ``keeps_stock_cuts``, only `core`'s cuts are made to fit."""
    entrants = [_Entrant(model, budget, info, backend, keeps_stock_cuts) for info in solvers]
    # After a graph break inside a layer, one graph runs once for each layer.
    calls = [graph.calls for graph in trace(model, *inputs, lambda _: None, backend)]
    device = device_of(model.parameters())

    def run(entrant: _Entrant) -> dict[str, Any]:
        return dict(zip(("outputs", "loss"), forward(entrant.step), strict=True))

    def train(entrant: _Entrant) -> None:
        run(entrant)["loss"].backward()

    for entrant in entrants:
        try:
            entrant.peak = measure_peak(partial(run, entrant))
        except torch.OutOfMemoryError:
            continue
        except Exception as error:
            error.add_note(f"This happened under the solver {entrant.name}.")
            raise
    for entrant in [each for each in entrants if each.peak is not None] * repeats:
        model.zero_grad()
        entrant.times.append(seconds_of(partial(train, entrant), device))
    return SolverComparison(tuple(entrant.row(calls) for entrant in entrants))

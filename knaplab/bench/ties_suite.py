"""Real peaks under `core`, which breaks ties by the peak, and under PyTorch's four solvers."""

import time
import warnings
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import torch

from knaplab.bench import Report, counting, times
from knaplab.pytorch import small_models
from knaplab.pytorch.building import BACKEND, RECIPES
from knaplab.pytorch.compiler.graphs import trace
from knaplab.pytorch.compiler.solver import Solver
from knaplab.pytorch.compiler.solver_comparison import MeasuredSolver, compare_solvers
from knaplab.pytorch.private.partitioner import JointGraph
from knaplab.pytorch.trace.batch import Batch
from knaplab.solvers.registry import TORCH_SOLVERS, solver_infos
from knaplab.units import format_seconds

_MODELS, _WITH_DROPOUT = ("Llama", "GPT-2", "BERT", "ViT"), ("GPT-2", "BERT")
_BUDGETS = 0.1, 0.2, 0.35, 0.5
_SAME_FLOPS = 1000  # PyTorch prices cheap operations at 1 FLOP, and its solvers drop some.


class _Peaks(NamedTuple):
    """One model at one budget. The first of ``stock`` is PyTorch's default."""

    name: str
    budget: float
    ours: MeasuredSolver
    stock: list[MeasuredSolver]

    def ratio(self, rival: MeasuredSolver) -> float:
        return (self.ours.peak or 0) / (rival.peak or 1)

    @property
    def equals(self) -> list[MeasuredSolver]:
        """PyTorch's plans that save as much and fit the budget."""
        least = _runtime_saved(self.ours) - _SAME_FLOPS
        return [each for each in self.stock if each.within_budget and _runtime_saved(each) >= least]


def _runtime_saved(row: MeasuredSolver) -> float:
    return sum(plan.solution.runtime_saved for plan in row.plans if plan.solution)


def ties(report: Report) -> None:
    cases = [(name, budget) for name in _MODELS for budget in _BUDGETS]
    found = [_measured(*case, BACKEND, TORCH_SOLVERS) for case in counting(cases, "ties")]
    _report(report, f"Measured peaks under {BACKEND}, without dropout", found)
    cases = [(name, budget) for name in _WITH_DROPOUT for budget in _BUDGETS]
    found = [_measured(*c, BACKEND, ["torch-dp"], dropout=True) for c in counting(cases, "dropout")]
    _report(report, "With dropout, whose masks both solvers keep", found)
    _first_calls(report)


def ties_inductor(report: Report) -> None:
    found = [_measured(name, 0.2, "inductor", ["torch-dp"]) for name in counting(_MODELS, "ties")]
    _report(report, "Measured peaks under inductor, without dropout", found)


def _built(name: str, *, dropout: bool = False) -> tuple[torch.nn.Module, Any]:
    model, batch = small_models.build(name, width=64)
    model.config.use_cache = False  # type: ignore[union-attr]
    if name == "GPT-2":
        vars(model)["loss_type"] = "ForCausalLM"  # Without it a warning breaks the graph.
    return model.train(dropout), batch


def _measured(name: str, budget: float, backend: str, rivals: Any, dropout: bool = False) -> _Peaks:
    model, batch = _built(name, dropout=dropout)
    step, solvers = (model, ((), batch), Batch.of(batch).forward), solver_infos(["core", *rivals])
    ours, *stock = compare_solvers(*step, budget, solvers, backend, 0, keeps_stock_cuts=True)
    torch.compiler.reset()
    return _Peaks(name, budget, ours, stock)


def _report(report: Report, title: str, cases: list[_Peaks]) -> None:
    def cell(row: MeasuredSolver) -> str:
        return f"{(row.peak or 0) / 1e6:.1f}" + " (over budget)" * (not row.within_budget)

    rows = [
        [c.name, c.budget, *map(cell, (c.ours, *c.stock)), f"{c.ratio(c.stock[0]):.2f}"]
        for c in cases
    ]
    names = (f"{row.name} MB" for row in (cases[0].ours, *cases[0].stock))
    report.table(title, ("Model", "Budget", *names, "Ours, of the default's"), rows)
    for case in cases:
        is_optimal = all(p.solution and not p.solution.gap for p in case.ours.plans)
        report.check(is_optimal and case.ours.within_budget, f"{case.name} at {case.budget}")
    middle = median(case.ratio(case.stock[0]) for case in cases)
    report.target("A median of 0.7 of the default solver's peak", f"{middle:.2f}", middle <= 0.7)
    if ratios := [case.ratio(rival) for case in cases for rival in case.equals]:
        figure = f"at most {max(ratios):.3f} of the peak, in {len(ratios)} plans"
        report.target("Within 2% of each plan that is as good", figure, max(ratios) <= 1.02)


def _first_calls(report: Report) -> None:
    """The time to trace and plan, without running."""
    models = {name: _built(name) for name in _MODELS} | {"Llama-3 8B": RECIPES["llama3-8b"].build()}
    rows, worst = [], 0.0
    for name, (model, batch) in counting(models.items(), "first calls"):
        planning: dict[bool, float] = {}
        began = time.perf_counter()
        with warnings.catch_warnings(action="ignore"):
            trace(
                model, (), batch, partial(_plan_both_ways, planning), BACKEND, name not in _MODELS
            )
        before = time.perf_counter() - began - planning[True]
        after = before - planning[False] + planning[True]
        worst = max(worst, after / before)
        rows.append([name, *map(format_seconds, (before, after)), times(after / before)])
    head = ("Model", "Without breaking ties", "With", "Ratio")
    report.table(
        "Tracing and planning at a budget of 0.2, before any code is generated", head, rows
    )
    report.target("A first call at most 1.5 times as long", times(worst), worst <= 1.5)


def _plan_both_ways(seconds: dict[bool, float], graph: JointGraph) -> None:
    for breaks_ties in (True, False):
        solver, began = Solver(), time.perf_counter()
        solver.breaks_ties = breaks_ties
        with graph.planning_often(solver, None):
            solver.choose_cut(JointGraph(graph.graph, graph.info), 0.2)
        seconds[breaks_ties] = time.perf_counter() - began

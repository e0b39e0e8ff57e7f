"""Among equally good plans, the default solver takes the one with the lowest real peak."""

# ruff: noqa: E402
import copy
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest

torch = pytest.importorskip("torch", minversion="2.13")

from torch import nn

import knaplab
import knaplab.peak
import knaplab.pytorch as kt
from knaplab import InvalidProblem, PlanWarning
from knaplab.pytorch.compiler.graphs import Knapsack, random_nodes, trace
from knaplab.pytorch.compiler.tie_breaker import TieBreaker
from knaplab.pytorch.private.partitioner import JointGraph
from tests.pytorch.compiler import small_models as small
from tests.pytorch.training import assert_trains_alike

BACKEND = "aot_eager_decomp_partition"


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def unbroken(problem):
    return knaplab.solve(problem).saved


def everything(problem):
    return range(len(problem))


@pytest.mark.parametrize("build", [small.transformer, small.convnet])
def test_our_minimum_cut_is_pytorchs(build):
    def cuts(graph):
        graph.protect(random_nodes(graph))
        knapsack = Knapsack(graph, graph.items)
        breaker = TieBreaker(knapsack)
        planned = [node for n, node in enumerate(knapsack.items) if n not in knapsack.random]
        for plan in np.random.default_rng(0).random((4, len(planned))) < 0.5:
            is_cut = breaker.cuts.nodes_in(breaker.cuts.network, plan)
            ours = {node for node, cut in zip(breaker._flow.ends, is_cut, strict=True) if cut}
            left_out = {node for node, saved in zip(planned, plan, strict=True) if not saved}
            yield ours, set(graph.cut_without(left_out))

    model, batch = build()
    (found,) = trace(model, (batch,), {}, lambda graph: list(cuts(graph)), BACKEND)
    assert all(ours == theirs for ours, theirs in found.result)
    assert len({frozenset(ours) for ours, _ in found.result}) > 1


def test_equal_plans_are_compared_and_ours_peaks_lower():
    model, batch = small.mlp(depth=12)
    table = kt.compare(
        model, batch, budget=0.15, solvers=["core", unbroken, everything], backend=BACKEND
    )
    ours, plain, greedy = table
    assert ours.plans[0].solution.runtime_saved == plain.plans[0].solution.runtime_saved
    assert ours.plans[0].solution.status == "optimal"
    assert ours.recomputed_flops == plain.recomputed_flops == 9 * 2 * 64 * 16 * 16
    assert ours.peak < 0.8 * plain.peak and len(ours.times) == 5
    assert [row.within_budget for row in table] == [True, True, False]
    assert greedy.recomputed_flops == 0 and greedy.saved_bytes > 3 * ours.saved_bytes
    assert "no: over budget by" in repr(table).splitlines()[3]
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("options", [{"budget": "30 kB"}, {"budget": 0.3, "dynamic": True}])
def test_a_plan_that_was_chosen_by_its_peak_fits_and_keeps_the_gradients(options):
    model, batch = small.mlp(depth=8)
    model.insert(5, nn.Dropout(0.5))
    step = kt.compile(copy.deepcopy(model), backend="aot_eager", **options)
    assert_trains_alike(Plain(step), model, batch)
    (plan,) = step.plans
    assert plan.saved_bytes <= plan.budget and plan.solution.status == "optimal"
    assert set(plan.solution.problem.random) <= set(plan.solution.saved)


class Plain:
    """A compiled step under its model's own names."""

    def __init__(self, step):
        self.step = step

    def __call__(self, batch):
        return self.step(batch)

    def __getattr__(self, name):
        return getattr(self.step.model, name)


@pytest.mark.parametrize("build", [small.mlp, small.convnet])
def test_the_smallest_cut_replaces_one_that_is_over_the_budget(build, monkeypatch):
    monkeypatch.setattr(JointGraph, "cut_without", lambda graph, _: graph.fastest_cut)
    monkeypatch.setattr(
        "knaplab.pytorch.compiler.solver._Solved.smaller_cuts",
        lambda solved: [solved.breaker.smallest_cut(solved.solution)],
    )
    model, batch = build()
    step = kt.compile(copy.deepcopy(model), budget="9 kB", backend=BACKEND)
    # This backend's batch norm rounds differently from eager mode's.
    assert_trains_alike(Plain(step), Plain(kt.compile(model, 1.0, backend=BACKEND)), batch)
    (plan,) = step.plans
    assert 8000 < plan.saved_bytes <= plan.solution.memory <= plan.budget


def test_a_graph_that_cannot_be_simulated_keeps_an_optimal_plan(monkeypatch):
    monkeypatch.setattr(TieBreaker, "cuts", property(lambda _: 1 / 0))
    model, batch = small.mlp(depth=6)
    step = kt.compile(model, budget=0.2, backend="aot_eager")
    with pytest.warns(PlanWarning, match="not chosen by its peak.*ZeroDivisionError"):
        step(batch)
    assert step.plans[0].solution.status == "optimal"


@pytest.mark.slow
def test_every_process_takes_the_same_plan():
    code = (
        "import knaplab.pytorch as kt; from tests.pytorch.compiler.small_models import mlp;"
        "model, batch = mlp(depth=12); step = kt.compile(model, 0.2, backend='aot_eager');"
        "step(batch); print(step.plans[0].solution.saved)"
    )
    runs = [
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | seed)
        for seed in ({"PYTHONHASHSEED": "1"}, {"PYTHONHASHSEED": "2"})
    ]
    assert runs[0] == runs[1] != b"()\n"


def test_a_step_keeps_our_plans_beside_pytorchs(tmp_path):
    model, batch = small.mlp(depth=12)
    (step,) = kt.capture(model, batch, backend="aot_eager", stock_budgets=[0.15]).steps
    knaplab.peak.write_step(step, tmp_path / "step.json")
    step = knaplab.peak.read_step(tmp_path / "step.json")
    ours, stock = (knaplab.peak.simulate(step, plans[0.15]) for plans in (step.ours, step.stock))
    assert ours.flops == stock.flops and ours.peak < 0.8 * stock.peak


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"budget": 0.3, "peak": "1 GB"}, "peak= belongs to checkpoints"),
        ({"peak": "1 GB", "solvers": ["core"]}, "give budget= too"),
        ({"budget": 0.3, "solvers": ["best"]}, "solver is 'best'"),
    ],
)
def test_compare_refuses_mixed_options(options, cause):
    with pytest.raises(InvalidProblem, match=cause):
        kt.compare(*small.mlp(), **options)


def test_a_solver_that_raises_is_named():
    def broken(problem):
        raise KeyError("mine")

    with pytest.raises(Exception, match="under the solver broken"):
        kt.compare(*small.mlp(), budget=0.2, solvers=[broken], backend="aot_eager")


@pytest.mark.parametrize("budget", [0, 0.3])
def test_a_buffer_that_is_written_outside_the_graph_is_not_read_again(budget):
    class Decaying(nn.Sequential):
        def forward(self, rows):
            return super().forward(rows) * self.scale.mul_(0.9).clone()

    layers, batch = small.mlp()
    model = Decaying(*layers)
    model.register_buffer("scale", torch.ones(16))
    with warnings.catch_warnings(action="ignore", category=PlanWarning):
        step = kt.compile(copy.deepcopy(model), budget, backend=BACKEND)
        assert_trains_alike(Plain(step), model, batch)

"""`Solver` as the value of PyTorch's own setting."""

# ruff: noqa: E402
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch", minversion="2.13")

from torch._dynamo.utils import counters
from torch._functorch import config
from torch._inductor.custom_graph_pass import CustomKnapsackSolver

import knaplab
import knaplab.pytorch as kt
from tests.pytorch.compiler import small_models as small

pytestmark = pytest.mark.filterwarnings("ignore:This graph saves")


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()


def settings(solver, budget):
    return config.patch(activation_memory_budget_solver=solver, activation_memory_budget=budget)


@pytest.mark.parametrize("name", ["core", "dp", "hirschberg", "ilp", "greedy"])
def test_each_solver_is_called_and_its_plan_is_applied(name):
    model, x = small.mlp()
    solver = kt.Solver(name)
    with settings(solver, 0.3):
        step = torch.compile(model, backend="aot_eager")
        small.assert_matches_eager(model, step, x)
    (plan,), (problem,) = solver.plans, solver.problems
    assert plan.solution.solver == name
    assert problem.memory.tolist() == [64 * 16 * 4] * 3
    assert problem.runtime.tolist() == [2 * 64 * 16 * 16] * 3
    assert plan.budget == problem.budget == problem.with_budget("30%").budget
    assert 0 < small.saved_bytes(model, step, x) == plan.saved_bytes <= plan.budget


@pytest.mark.parametrize("backend", ["aot_eager", "aot_eager_decomp_partition"])
@pytest.mark.parametrize("budget", [0, 0.3, 0.6, 0.8])
def test_masks_are_kept_whether_or_not_the_knapsack_is_reached(backend, budget):
    model, x = small.transformer()
    with settings(kt.Solver(), budget):
        small.assert_keeps_masks(model, torch.compile(model, backend=backend), x)


def test_the_check_on_masks_catches_a_redraw_and_other_solvers_are_left_alone():
    class RecomputeAll(CustomKnapsackSolver):
        def __call__(self, memory, *_):
            return [], list(range(len(memory)))

        def uuid(self):
            return None

    model, x = small.transformer()
    with settings(RecomputeAll(), 0.1), pytest.raises(AssertionError, match="not close"):
        small.assert_keeps_masks(model, torch.compile(model, backend="aot_eager"), x)


def test_it_can_be_called_by_another_solver():
    ours, answers = kt.Solver(), []

    class Logging(CustomKnapsackSolver):
        def __call__(self, *arguments):
            answers.append(ours(*arguments))
            return answers[-1]

        def uuid(self):
            return None

    model, x = small.transformer()
    with settings(Logging(), 0.3):
        small.assert_keeps_masks(model, torch.compile(model, backend="aot_eager"), x)
    assert answers[0][0] and answers[0][1]


def test_a_warm_cache_serves_only_the_same_budget_and_solver(tmp_path, monkeypatch):
    # Only matrix products, which need no C++ compiler.
    model = torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(5)))
    x = torch.randn(64, 16)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))

    def train(solver, budget):
        torch.compiler.reset()
        counters.clear()
        with settings(solver, budget):
            step = torch.compile(model)
            small.assert_matches_eager(model, step, x)
        hits = counters["aot_autograd"]["autograd_cache_hit"]
        return hits, len(solver.plans), small.saved_bytes(model, step, x)

    layer = x.nbytes
    assert train(kt.Solver(), 0.3) == (0, 1, layer)
    assert train(kt.Solver(), 0.3) == (1, 0, layer)
    assert train(kt.Solver(), 0.6) == (0, 1, 2 * layer)
    assert train(kt.Solver("greedy"), 0.3) == (0, 1, layer)
    for budget, layers in [(0.3, 1), (3 * layer, 3), (2 * layer, 2)]:
        step = kt.compile(model, budget)
        small.assert_matches_eager(model, step, x)
        assert small.saved_bytes(model, step, x) == step.plans[0].saved_bytes == layers * layer


def test_the_cache_key_covers_the_options():
    solvers = kt.Solver(), kt.Solver("dp"), kt.Solver("dp", cells=100)
    assert len({solver.uuid() for solver in solvers}) == 3
    assert kt.Solver().uuid() == solvers[0].uuid()


def test_a_wrong_name_fails_at_once():
    with pytest.raises(knaplab.InvalidProblem, match="choose from"):
        kt.Solver("best")


PLAN_IN_A_NEW_PROCESS = """
import json
import knaplab.pytorch as kt
from tests.pytorch.compiler import small_models as small
model, x = small.mlp(depth=8)
step = kt.compile(model, 0.3, backend="aot_eager")
step(x)
plan = step.plans[0]
names = plan.solution.problem.names
print(json.dumps([[names[item] for item in plan.solution.saved], kt.Solver().uuid()]))
"""


@pytest.mark.slow
def test_the_plan_and_the_key_do_not_depend_on_the_hash_seed():
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", PLAN_IN_A_NEW_PROCESS],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=Path(__file__).parents[3],
        )
        for seed in ("1", "2")
    ]
    assert outputs[0] == outputs[1]
    assert 0 < len(json.loads(outputs[0])[0]) < 8  # Equal layers, so there was a tie to break.


@pytest.mark.parametrize("budget", [0.3, "6 KiB"])
def test_a_function_plans_a_compiled_step(budget):
    def last_item(problem):
        assert problem.names
        return [len(problem) - 1] if problem.memory[-1] <= problem.budget else []

    def with_torch(memory, runtime, max_memory):
        seen.append((memory, max_memory))
        fits = torch.tensor(memory).cumsum(0) <= max_memory
        return 0.0, fits.nonzero().flatten(), (~fits).nonzero().flatten()

    seen, saved = [], []
    for solver in (last_item, with_torch, "torch-dp"):
        model, x = small.mlp()
        step = kt.compile(model, budget, solver=solver, backend="aot_eager")
        small.assert_matches_eager(model, step, x)
        (plan,) = step.plans
        assert 0 < small.saved_bytes(model, step, x) == plan.saved_bytes <= plan.budget
        saved.append((plan.solution.solver, plan.solution.saved))
    assert saved[:2] == [("last_item", (2,)), ("with_torch", (0,))]
    problem = plan.solution.problem
    assert seen == [
        ((problem.memory / problem.full_memory).tolist(), plan.budget / problem.full_memory)
    ]


def test_a_function_that_overspends_stops_the_compilation():
    model, x = small.mlp()
    step = kt.compile(model, 0.3, solver=lambda problem: range(len(problem)), backend="aot_eager")
    with pytest.raises(Exception, match="lambda went over budget"):
        step(x)


def test_no_cached_plan_stands_in_for_a_function():
    assert kt.Solver(lambda problem: []).uuid() is None


def test_nothing_is_planned_before_the_first_call():
    solver, model = kt.Solver(), torch.nn.Linear(2, 2)
    assert (solver.plans, solver.problems, solver.solutions) == ([], [], [])
    step = kt.compile(model, peak="1 MB")
    assert isinstance(step, torch.nn.Module)
    assert (step.model, step.plans) == (model, [])

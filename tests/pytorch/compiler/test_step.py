"""Recording a training step, from Python and from the shell."""

# ruff: noqa: E402
import gc

import pytest

torch = pytest.importorskip("torch", minversion="2.13")

import knaplab.pytorch as kt
from knaplab import InvalidProblem
from knaplab.cli import main
from knaplab.peak import simulate
from knaplab.peak.graph.step import read_step
from knaplab.pytorch.measuring import peak_of
from tests.pytorch.compiler import small_models as small


def broken():
    return small.Broken(), small.mlp()[1]


def test_a_captured_step_predicts_pytorchs_own_peaks():
    model, x = small.mlp(width=64, depth=4)
    (step,) = kt.capture(model, x, backend="aot_eager", stock_budgets=[0, 1]).steps
    assert step.forward_flops == 4 * 2 * 64 * 64 * 64
    assert step.gradient_bytes == step.parameter_bytes == 4 * 4 * (64 * 64 + 64)
    assert {"0", "7"} < set(step.modules)
    for budget, saved in step.stock.items():
        torch.compiler.reset()
        with torch._functorch.config.patch(activation_memory_budget=budget):
            measured = kt.measure_peak(torch.compile(model, backend="aot_eager"), x)
        assert simulate(step, saved).peak == pytest.approx(measured, rel=0.01)


def test_of_a_dropout_only_the_mask_must_be_saved():
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 8))
    (step,) = kt.capture(model, torch.randn(100, 8), backend="aot_eager").steps
    assert [step.size[tensor] for tensor in simulate(step, []).saved] == [100 * 8]


def test_a_meta_model_says_that_workspaces_are_left_out():
    with torch.device("meta"):
        model, x = small.convnet()
    (step,) = kt.capture(model, x, backend="aot_eager").steps
    assert (step.about["workspaces"], sum(step.workspace)) == ("not counted", 0)
    with pytest.raises(InvalidProblem, match="stock_budgets is"):
        kt.capture(model, x, stock_budgets=[30])


def test_the_command_writes_a_step_and_refuses_several_graphs(tmp_path, capsys):
    path = tmp_path / "step.json.gz"
    options = ["--step", "--backend", "aot_eager", "-o", str(path)]
    assert main(["capture", f"{small.__name__}:mlp", *options]) == 0
    assert len(read_step(path).stock) == 21
    assert main(["capture", f"{__name__}:broken", *options]) != 0
    assert "this model runs 2" in capsys.readouterr().err


def test_older_garbage_is_not_subtracted_from_a_peak():
    def litter():
        cycle = [torch.empty(10**6, dtype=torch.uint8)]
        cycle.append(cycle)
        held.append(cycle)

    def work():
        objects = [[] for _ in range(10**6)]  # Enough for a collection of every generation.
        return objects, torch.empty(10**6, dtype=torch.uint8)

    held, cpu = [], torch.device("cpu")
    peak_of(litter, cpu)
    held.clear()
    assert peak_of(work, cpu) == 10**6
    assert gc.isenabled()

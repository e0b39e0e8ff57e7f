"""`compile` in loops that work in eager mode."""

import copy
import inspect
import logging
import warnings

import pytest

pytest.importorskip("torch", minversion="2.13")

import torch
import torch.distributed as dist
from torch import nn

import knaplab.pytorch as kt
from knaplab import InvalidProblem, PlanWarning
from knaplab.pytorch.compiler import within_peak
from knaplab.pytorch.private.partitioner import JointGraph
from knaplab.pytorch.small_models import build
from knaplab.units import parse_size
from tests.pytorch.training import perceptron, train


def within(model, peak="3 MB", backend="aot_eager"):
    return kt.compile(model, peak=peak, backend=backend)


def test_accumulation_gives_a_warning_with_the_real_figure():
    model, x = perceptron(4)
    step = within(model)
    with pytest.warns(PlanWarning, match="While they accumulate.*kt.checkpoint") as heard:
        real = kt.measure_peak(step, x, accumulate=True)
    said = str(heard.pop(UserWarning).message).split("about ")[1].split(",")[0]
    assert real > 3e6
    assert parse_size(said, "said") == pytest.approx(real, rel=0.05)


def test_calls_with_no_backward_pass_use_up_nothing():
    model, x = perceptron(2)
    step = within(model)
    step(x)
    with torch.no_grad(), warnings.catch_warnings(action="error"):
        for rows in range(1, 12):
            assert torch.equal(step(x[:rows]), model(x[:rows]))
    assert len(step.plans) == 1


def test_stock_gpt2_and_a_model_that_logs(capsys):
    model, batch = build("GPT-2", width=32, batch=2, tokens=16, layers=1)
    torch.testing.assert_close(train(within(model, "1 GB"), batch)[0], train(model, batch)[0])
    net, x = perceptron(1)

    def talkative(x):
        logging.getLogger("mine").warning("a step")
        print("said")
        return net(x)

    within(talkative)(x).sum().backward()
    assert capsys.readouterr().out == "said\n"


def test_hugging_faces_checkpointing_gets_advice():
    model, batch = build("Llama", width=32, batch=2, tokens=16, layers=1)
    model.gradient_checkpointing_enable()
    with pytest.raises(InvalidProblem, match=r"gradient_checkpointing_disable.*kt\.checkpoint"):
        within(model, "1 GB")(**batch)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_two_backward_passes_and_a_copy(backend):
    model, x = perceptron(2)
    step = within(model, "5 MB", backend)
    loss = step(x).sum()
    loss.backward(retain_graph=True)
    once = model[0][0].weight.grad.clone()
    loss.backward()
    torch.testing.assert_close(model[0][0].weight.grad, 2 * once)
    other, expected = copy.deepcopy(step), model(x)
    nn.init.zeros_(model[0][0].weight)
    torch.testing.assert_close(other(x), expected)


def test_a_size_that_depends_on_the_data_is_named():
    model, x = perceptron(2)
    with pytest.raises(InvalidProblem, match=r"not fixed.*kt\.checkpoint"):
        within(lambda x: model[1](model[0](x)[x[:, 0] > 0]).mean())(x)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.register_buffer("shift", torch.ones(8))

    def forward(self, hidden):
        return torch.tanh(self.linear(hidden) + self.shift)


@pytest.mark.parametrize("limit", [{"budget": 0.0}, {"budget": "1 B"}, {"peak": "1 MB"}])
@pytest.mark.parametrize("in_silence", [True, False])
def test_a_buffer_may_change_before_the_backward_pass(limit, in_silence):
    model, x = nn.Sequential(Shifted(), Shifted()), torch.randn(64, 8)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    loss = kt.compile(model, backend="aot_eager", **limit)(x).sum()
    for block in model:
        (block.shift.data if in_silence else block.shift).add_(1)
    torch.testing.assert_close(torch.autograd.grad(loss, list(model.parameters())), expected)


@pytest.mark.parametrize(
    ("budget", "rule"), [(0.1, "wins over your share"), ("1 MB", "bytes wins")]
)
def test_a_regions_own_budget_gives_a_warning(budget, rule):
    model, x = perceptron(2)

    def forward(x):
        with torch.autograd.graph.region_activation_memory_budget(0.9):
            return model(x)

    with pytest.warns(PlanWarning, match=rule):
        kt.compile(forward, budget, backend="aot_eager")(x)


@pytest.mark.parametrize("limit", [{"budget": 0.5}, {"peak": "1 GB"}])
def test_the_wrapper_shows_the_signature_and_loads_both_spellings(limit):
    model, other = (build("Llama", width=32, layers=1)[0] for _ in range(2))
    step = kt.compile(model, **limit)
    assert inspect.signature(step.forward) == inspect.signature(model.forward)
    assert list(step.state_dict()) == [f"model.{key}" for key in model.state_dict()]
    for source in (other, kt.compile(other, **limit)):
        nn.init.normal_(other.lm_head.weight)
        step.load_state_dict(source.state_dict())
        torch.testing.assert_close(model.state_dict(), other.state_dict())


def test_a_rehearsal_that_runs_out_of_memory_aims_lower_and_pytorch_is_asked_once(monkeypatch):
    rehearse, ask, failures, asked = (
        within_peak._rehearse,
        JointGraph.stock_cuts,
        [torch.OutOfMemoryError()],
        [],
    )

    def short_of_memory(*arguments):
        if failures:
            raise failures.pop()
        return rehearse(*arguments)

    monkeypatch.setattr(within_peak, "_rehearse", short_of_memory)
    monkeypatch.setattr(JointGraph, "stock_cuts", lambda *a: asked.append(1) or ask(*a))
    model, x = perceptron(6)
    assert kt.measure_peak(within(model, "5 MB"), x) < 0.87 * 5e6
    assert asked == [1]


@pytest.mark.slow
def test_a_budget_in_bytes_under_fsdp2(tmp_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        model, x = build("Llama", width=32, batch=2, tokens=32, layers=2)
        expected = [each.clone() for each in train(model, x)[1].values()]
        model.zero_grad()
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=init_device_mesh("cpu", (1,)))
        step = kt.compile(model, budget="300 kB", backend="aot_eager")
        with warnings.catch_warnings(action="ignore"):
            found = [each.full_tensor() for each in train(step, x)[1].values()]
        torch.testing.assert_close(found, expected)
        assert sum(plan.saved_bytes for plan in step.plans) <= 300e3
        assert step.plans
    finally:
        dist.destroy_process_group()

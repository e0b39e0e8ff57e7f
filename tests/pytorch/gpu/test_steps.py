"""Plans for a loop of one's own, on a GPU: their peaks, gradients and times."""

import copy
from contextlib import nullcontext
from functools import partial

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")

import torch
from torch import nn
from transformers.models.llama import modeling_llama

import knaplab.pytorch as kt
from knaplab import PlanWarning
from knaplab.pytorch.measuring import seconds_of
from knaplab.pytorch.small_models import build
from tests.pytorch.gpu.by_address import rope_in_place
from tests.pytorch.gpu.devices import IS_REAL
from tests.pytorch.gpu.overruns import Leaky, next_peak
from tests.pytorch.gpu.training_runs import TOKENS, WORDS, llama
from tests.pytorch.runtime.models import distance
from tests.pytorch.training import peak, perceptron, planned_midway, train
from tests.support import needs_compiler

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error::knaplab.PlanWarning")]


def check(gpu, plan, model, plain, batch, figures, around=nullcontext):
    found, expected = (train(each, batch, around)[1] for each in (model, plain))
    error = float(distance(found, expected))
    del found, expected
    seconds = seconds_of(partial(train, model, batch, around), gpu.device)
    measured = peak(model, batch, around=around)
    figures.update(limit=plan.limit, predicted=plan.peak, measured=measured)
    figures.update(error=error, seconds=seconds)
    assert 0.97 * plan.peak <= measured <= plan.limit
    assert error <= (1e-5 if around is nullcontext else 2 * torch.finfo(gpu.half).eps)


def tokens(gpu):
    ids = torch.randint(2, WORDS, (2, TOKENS), device=gpu.device)
    return {"input_ids": ids, "labels": ids}


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "BERT", "ResNet"])
@pytest.mark.parametrize("bits", ["32 bits", "16 bits"])
def test_a_halfway_plan(gpu, bits, name, figures):
    model, batch = build(name, **{"width": 256, "tokens": 256} if IS_REAL else {"width": 64})
    model, batch = model.to(gpu.device), {key: each.to(gpu.device) for key, each in batch.items()}
    around = gpu.autocast if bits == "16 bits" else nullcontext
    with around():
        plan, plain = planned_midway(model, batch)
    check(gpu, plan, model, plain, batch, figures, around)


def test_chunks_and_tiles(gpu, figures):
    model, batch = llama(gpu, "full").train(), tokens(gpu)
    plain = copy.deepcopy(model)
    with gpu.autocast():
        limit = kt.checkpoint(model, batch, peak="min").limit - 1
        plan = kt.checkpoint(model, batch, peak=limit)
    assert any(plan.splits)
    check(gpu, plan, model, plain, batch, figures, gpu.autocast)


def test_a_batch_with_padding_and_one_without(gpu, figures):
    """Without a mask, a T4 has no fused kernel for grouped heads."""
    model, full = llama(gpu, "full").train(), tokens(gpu)
    full["attention_mask"] = torch.ones_like(full["labels"])
    padded = copy.deepcopy(full)
    padded["attention_mask"][1, -9:] = 0
    with gpu.autocast():
        plan, plain = planned_midway(model, padded, 0.2)
    larger = max((padded, full), key=partial(peak, model, around=gpu.autocast))
    check(gpu, plan, model, plain, larger, figures, gpu.autocast)


@pytest.mark.skipif(IS_REAL, reason="its kernel is the stand-in's")
def test_a_kernel_that_writes_through_an_address(gpu, figures, monkeypatch):
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", rope_in_place)
    model, batch = llama(gpu, "full").train(), tokens(gpu)
    plan, plain = planned_midway(model, batch, 0.3)
    offered = " ".join(plan.problem.names)
    assert ["v_proj" in offered, "q_proj" in offered, "k_proj" in offered] == [True, False, False]
    check(gpu, plan, model, plain, batch, figures)


def test_the_step_after_an_overrun(gpu, figures):
    model, batch = Leaky().to(gpu.device), torch.randn(512, 64, device=gpu.device)
    plan, _ = planned_midway(model, batch, 0.8)
    train(model, batch)
    model.extra = 10**6
    with pytest.warns(PlanWarning, match="over its limit"):
        next_peak(model, batch)
    figures.update(limit=plan.limit, measured=next_peak(model, batch))
    assert 0.9 * plan.limit <= figures["measured"] <= plan.limit


def test_a_wrong_recomputation_is_caught(gpu):
    model, batch = (each.to(gpu.device) for each in perceptron())
    model[2][1].register_forward_hook(lambda _, __, output: output * scale)
    scale = 1.0
    with gpu.autocast():
        kt.checkpoint(model, batch, peak="min")
    for _ in range(4):
        train(model, batch, gpu.autocast)
    with gpu.autocast():
        loss, scale = model(batch).sum(), 1.1
    with pytest.raises(kt.RecomputeError, match="block '2'"):
        loss.backward()


def test_measure_peak(gpu):
    x = torch.ones(1000, device=gpu.device, requires_grad=True)
    assert 8000 <= kt.measure_peak(lambda x: 2 * x, x) < 9000


@needs_compiler
@pytest.mark.parametrize("limit", [{"budget": 0.3}, {"peak": "4 MB"}], ids=["budget", "peak"])
def test_compile(gpu, limit, figures):
    model, x = (each.to(gpu.device) for each in perceptron())
    expected = train(model, x)[1]
    model.zero_grad()
    step = kt.compile(model, backend="aot_eager", **limit)
    found = dict(zip(expected, train(nn.Sequential(step), x)[1].values(), strict=True))
    model.zero_grad()
    figures.update(measured=kt.measure_peak(step, x), error=float(distance(found, expected)))
    assert figures["measured"] <= (4e6 if "peak" in limit else 0.7 * kt.measure_peak(model, x))
    assert figures["error"] <= 1e-5

"""On a GPU, each step is measured by the allocator's counters."""

import re

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import knaplab.pytorch as kt
from knaplab import PlanWarning
from tests.pytorch.gpu.overruns import Leaky, next_peak, step
from tests.pytorch.training import assert_trains_alike, perceptron, planned_midway, told

pytestmark = pytest.mark.filterwarnings("error::knaplab.PlanWarning")


def leaky():
    model, batch = Leaky(), torch.randn(512, 64)
    return model, batch, *planned_midway(model, batch, 0.8)


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
@pytest.mark.parametrize("is_applied", [False, True])
def test_an_overrun_is_told_with_both_figures_and_then_planned_for(card, backend, is_applied):
    card.backend = backend
    model, batch, plan, plain = leaky()
    if is_applied:
        kt.apply(model, plan)
    step(model, batch)
    model.extra = 10**6
    with pytest.warns(PlanWarning, match=rf"over its limit of .*\({plan.limit:,}\)") as caught:
        measured = next_peak(model, batch)
    (warning,) = caught
    said = int(re.search(r"\(([\d,]+) bytes", str(warning.message))[1].replace(",", ""))
    assert said == pytest.approx(measured, rel=0.01)
    step(model, batch)
    assert 0.9 * plan.limit <= next_peak(model, batch) <= plan.limit < measured
    assert_trains_alike(model, plain, batch)


def test_an_overrun_below_an_earlier_peak_is_seen_too(card):
    model, batch, plan, _ = leaky()
    torch.empty(10**8, dtype=torch.uint8)
    model.extra = 3 * 10**6
    with told("took at least .* over its limit"):
        for _ in range(3):
            step(model, batch)
    assert 0.9 * plan.limit <= next_peak(model, batch) <= plan.limit


def test_an_overrun_that_no_plan_can_meet_is_told_once(card):
    model, batch, *_ = leaky()
    model.extra = 10**8
    with told("over its limit", "may not hold.*lowest peak"):
        for _ in range(5):
            step(model, batch)


def test_a_step_neither_waits_nor_resets_the_users_statistics(card):
    model, batch, *_ = leaky()
    torch.empty(10**8, dtype=torch.uint8)
    before = torch.cuda.max_memory_allocated()
    card.calls.clear()
    for _ in range(3):
        step(model, batch)
    del card.calls["wait for a copy"]
    assert set(card.calls) == {"get_allocator_backend", "memory_stats_as_nested_dict"}
    assert torch.cuda.max_memory_allocated() == before


def test_sketches_are_read_once_the_backward_pass_has_launched_all_its_kernels(card):
    model, batch = perceptron()
    kt.checkpoint(model, batch, peak="min")
    waits = []
    model[0][0].weight.register_hook(lambda _: waits.append(card.calls["wait for a copy"]))
    step(model, batch)
    assert waits == [0]
    assert card.calls["wait for a copy"] > 0


def test_the_sketches_of_a_long_block_stay_within_the_limit(card):
    blocks = (nn.Sequential(nn.Linear(8, 8), *(nn.Tanh() for _ in range(300))) for _ in range(3))
    model, batch = nn.Sequential(*blocks), torch.randn(64, 8)
    plan = kt.checkpoint(model, batch, peak="min")
    step(model, batch)
    assert plan.peak < next_peak(model, batch) <= plan.limit


def test_planning_keeps_the_users_peak_and_gives_back_what_it_cached(card):
    model, batch = perceptron()
    torch.empty(10**5, dtype=torch.uint8)
    before = card.peak
    kt.checkpoint(model, batch, peak="min")
    assert (card.peak, card.cached) == (before, 0)


def test_a_whole_loop_is_no_alarm(card, traces):
    """The optimizer's state, cuBLAS's workspaces and an evaluation all move the counters."""
    card.workspace = 10**7
    model, batch = perceptron()
    kt.checkpoint(model, batch, peak="min")
    optimizer, kept = torch.optim.AdamW(model.parameters()), []
    for number in range(6):
        step(model, batch[: 512 - 50 * (number % 2)])
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            kept.append(model(batch.repeat(8, 1)))
    assert not traces


def test_a_pass_whose_result_is_dropped_does_not_count_as_waiting(card, traces):
    model, batch = perceptron()
    kt.checkpoint(model, batch, peak="min")
    model(batch)
    step(model, batch)
    assert not traces


def test_an_allocator_without_counters_is_watched_like_a_cpu(card):
    card.backend = "pluggable"
    model, batch = perceptron()
    kt.checkpoint(model, batch, peak="min")
    model[0].register_forward_pre_hook(lambda _, args: args[0].repeat(2, 1))
    with told("is given .* elements"):
        step(model, batch)

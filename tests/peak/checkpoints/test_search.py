"""The search against every possible choice, and against SciPy's integer programming."""

import itertools

import numpy as np
import pytest

pytest.importorskip("torch")


import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import knaplab.pytorch as kt
from knaplab.peak.checkpoints import selection
from knaplab.peak.checkpoints.candidates import Candidates
from knaplab.pytorch.guard.request import Options, Request
from knaplab.pytorch.small_models import build
from knaplab.pytorch.trace.batch import Batch
from tests.pytorch.training import (
    assert_trains_alike,
    peak,
    perceptron,
    planned_midway,
    saving_at_no_cost,
)


def random_menus(random, calls, choices):
    def menu():
        time, held, top = random.integers(1, 100, (3, choices))
        time[0], held[1], top[1] = 0, 0, top[1:].min()
        return Candidates(list(range(choices)), time, held - (np.arange(choices) == 0), top, [])

    return [menu() for _ in range(calls)]


@pytest.mark.parametrize("seed", range(40))
def test_a_proof_is_never_false_and_a_plan_is_never_missed(seed):
    random = np.random.default_rng(seed)
    candidates, limit = random_menus(random, 5, 4), int(random.integers(40, 300))
    fitting = [
        p for p in itertools.product(range(4), repeat=5) if selection._fits(candidates, p, limit)
    ]
    picks = selection.choose(candidates, range(5), limit)
    assert (picks is not None) == bool(fitting) == (selection.lowest_limit(candidates) <= limit)
    if fitting:
        assert selection._time(candidates, picks) == min(
            selection._time(candidates, p) for p in fitting
        )
        least = selection._time(candidates, picks)
        slower = sorted((selection._time(candidates, p), p) for p in fitting)
        runners_up = [p for time, p in slower if time > least][:10]
        assert runners_up or len(fitting) < 3
        assert not any(selection.is_best(candidates, p, limit) for p in runners_up)


def test_a_best_plan_is_proved_where_saving_raises_no_top():
    candidates = random_menus(np.random.default_rng(0), 8, 4)
    candidates = [menu._replace(window_peak=np.full(4, 10)) for menu in candidates]
    picks = selection.choose(candidates, range(8), 100)
    assert selection.is_best(candidates, picks, 100)
    assert not selection.is_best(candidates, [1] * 8, 100)


@pytest.mark.parametrize("seed", range(5))
def test_long_chains_agree_with_integer_programming(seed):
    candidates = random_menus(np.random.default_rng(seed), 30, 8)
    ours, theirs = (
        selection.choose(candidates, range(30), 700),
        selection._by_ilp(candidates, range(30), 700),
    )
    assert selection._time(candidates, ours) == selection._time(candidates, theirs)


@pytest.mark.parametrize("accumulate", [True, False])
@pytest.mark.parametrize("name", ["Llama", "T5", "ResNet"])
@saving_at_no_cost()
def test_the_menus_never_promise_less_than_the_simulation(name, accumulate):
    model, batch = build(name, width=64, batch=2, tokens=64, layers=4)
    request = Request.of(model, Options("min", accumulate=accumulate))
    planner, random = request.trace(model, Batch.of(batch)).planner.whole, np.random.default_rng(0)
    for _ in range(30):
        picks = [
            int(random.integers(len(m.choices)) * random.integers(2)) for m in planner.candidates
        ]
        simulated = planner.usage(planner._choices(picks)).peak
        assert not selection._fits(planner.candidates, picks, simulated - 1)
        assert selection._fits(planner.candidates, picks, int(1.06 * simulated))


def llava():
    """Its last vision layer runs, but the result is not used."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(
            num_hidden_layers=4, image_size=128, patch_size=8, **sizes
        ),
        text_config=transformers.LlamaConfig(num_hidden_layers=3, vocab_size=512, **sizes),
        image_token_index=1,
    )
    ids = torch.randint(3, 512, (2, 320))
    ids[:, :256] = 1
    batch = {"input_ids": ids, "labels": ids, "pixel_values": torch.randn(2, 3, 128, 128)}
    return transformers.LlavaForConditionalGeneration(config).train(), batch


def test_the_lowest_peak_of_llava_is_no_higher_than_hugging_faces():
    model, batch = llava()
    plan, plain = planned_midway(model, batch, 0)
    ours = peak(model, batch)
    assert 0.95 * plan.peak <= ours <= plan.limit
    assert_trains_alike(model, plain, batch)
    assert kt.checkpoint(model, batch, peak="1 GB").peak >= peak(model, batch)
    plain.activation_checkpointing_enable()
    assert ours <= peak(plain, batch)


@pytest.mark.parametrize("name", ["Llama", "GPT-2", "T5", "LLaVA", "two passes"])
@saving_at_no_cost()
def test_more_memory_never_gives_a_slower_plan(name):
    if name == "LLaVA":
        model, batch = llava()
    else:
        model, batch = perceptron() if name == "two passes" else build(name, 64, 2, 96, 4)
    request = Request.of(model, Options("min"))
    planner = request.trace(model, Batch.of(batch, passes=1 + (name == "two passes"))).planner.whole
    limits = np.linspace(planner.lowest_peak, planner.peak_without_checkpoints, 60)
    seconds = [planner.seconds(planner.choices_within(int(limit))) for limit in limits]
    assert seconds == sorted(seconds, reverse=True)
    assert len(set(seconds)) > 5
    assert planner.lowest_peak <= planner.peak_with_every_block


def test_one_block_repeated_in_a_sequential_is_found():
    model, batch = perceptron(1)
    model = nn.Sequential(*[model[0]] * 6)
    plan, plain = planned_midway(model, batch, 0)
    assert [(block.path, block.checkpoint) for block in plan.blocks] == [("0", True)]
    assert peak(model, batch) <= plan.limit < 0.7 * peak(plain, batch)


def test_the_random_states_of_a_models_own_checkpoints_are_counted():
    class Nested(nn.Sequential):
        def forward(self, hidden):
            for layer in [*self] * 10:
                hidden = checkpoint(layer, hidden, use_reentrant=False)
            return hidden

    model = nn.Sequential(*(Nested(nn.Linear(8, 8), nn.Dropout()) for _ in range(4)))
    batch = torch.randn(16, 8)
    for limit in ("min", "1 GB"):
        plan = kt.checkpoint(model, batch, peak=limit)
        assert peak(model, batch) <= min(plan.limit, 1.01 * plan.peak)

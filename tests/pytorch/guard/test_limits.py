"""A step holds its limit, or the user is told before it is passed. And nobody is told in vain."""

import copy
import random
import threading
from dataclasses import replace
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import knaplab.pytorch as kt
from knaplab import OutOfMemory
from tests.pytorch.training import (
    assert_trains_alike,
    peak,
    perceptron,
    planned_midway,
    small,
    told,
    train,
)

bfloat16 = partial(torch.autocast, "cpu", torch.bfloat16)
pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold)")


class Net(nn.Module):
    def __init__(self, runs=lambda: True):
        super().__init__()
        self.blocks, self.runs, self.loops = perceptron(8)[0], runs, 1

    def forward(self, hidden, wide=False, repeats=1, step=0, options=None):
        for block in [*self.blocks] * repeats * self.loops:
            if wide or (options and options["wide"]):
                hidden = hidden + hidden.repeat(1, 2).tanh()[:, :64]
            if self.runs():
                hidden = block(hidden)
        return hidden


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"wide": True}, "argument wide is True, and was left out"),
        ({"repeats": 2}, "argument repeats is a number"),
        ({"options": {"wide": True}}, r"argument options\.wide is True"),
    ],
)
def test_a_keyword_that_changes_the_path(keywords, words):
    model, batch = Net(), torch.randn(512, 64)
    plan, plain = planned_midway(model, batch, 0.7)
    changed = {"hidden": batch} | keywords
    with told(f"{words}.*planned anew"):
        assert peak(model, changed) <= plan.limit
        assert_trains_alike(model, plain, changed)
        assert peak(model, batch) <= plan.limit
    kt.apply(model, plan)
    with told(f"{words}.*may not hold.*predicted peak"):
        assert peak(model, changed) > plan.limit


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_keyword_without_effect_is_no_alarm_and_soon_costs_no_trace(is_applied, traces):
    model, batch = Net(), torch.randn(512, 64)
    plan, _ = planned_midway(model, batch)
    if is_applied:
        kt.apply(model, plan)
    model(batch, wide=False, repeats=1).sum().backward()
    assert not traces
    for step in range(1, 20):
        model(batch[: 512 - step % 3], step=step).sum().backward()
    assert 0 < len(traces) <= 6
    with told("argument wide is True"):
        model(batch, step=50, wide=True)


def test_a_number_that_matters_is_always_checked():
    model, batch = Net(), torch.randn(512, 64)
    kt.apply(model, kt.checkpoint(model, batch, peak="70 MB"))
    for repeats in range(2, 7):
        model(batch, repeats=repeats).sum().backward()
    with told("argument repeats is 9.*may not hold"):
        model(batch, repeats=9)


def three_passes(model, batch):
    return lambda: sum(model(batch * scale).sum() for scale in (1, 2, 3))


def test_several_forward_passes_can_be_planned_for():
    model, batch = perceptron()
    plan, plain = planned_midway(model, batch, passes=3)
    measured = kt.measure_peak(lambda: [model(batch) for _ in range(3)], accumulate=True)
    assert 0.95 * plan.peak <= measured <= plan.limit
    assert "3 before each backward pass" in str(plan)
    assert peak(model, batch) <= plan.limit
    ours = kt.compare(plain, batch, peak=plan.limit, passes=3, repeats=1).rows[-1]
    assert ours.peak == pytest.approx(measured, rel=0.01)


def test_forward_passes_that_were_not_planned_for():
    model, batch = perceptron()
    plan, _ = planned_midway(model, batch, 0.9)
    with told("2 forward passes.*planned anew.*passes=2", "3 forward passes.*passes=3"):
        assert kt.measure_peak(three_passes(model, batch)) <= plan.limit
    kt.apply(model, plan)
    with told("2 forward passes.*may not hold"):
        _first = model(batch)
        model(batch)


def test_passes_that_are_used_dropped_or_within_the_limit_are_no_alarm():
    model, batch = perceptron()
    planned_midway(model, batch)
    losses = []
    for _ in range(3):
        model(batch)
        losses.append(model(batch).sum())
        with torch.no_grad():
            model(batch)
        losses[-1].backward()
    kt.checkpoint(model, batch, peak="1 GB")
    assert kt.measure_peak(three_passes(model, batch)) < 1e9


def test_evaluation_mode_with_gradients():
    model, batch = small("GPT-2")
    plan, plain = planned_midway(model, batch, 0.2)
    assert peak(model.eval(), batch) <= plan.limit
    assert_trains_alike(model, plain.eval(), batch)
    with told("key-value cache.*eval.*use_cache=False"):
        for _ in range(2):
            assert model(batch["input_ids"]).past_key_values is not None


def test_evaluation_mode_that_needs_more():
    class Ensemble(Net):
        def forward(self, hidden):
            return super().forward(hidden, repeats=1 if self.training else 2)

    model, batch = Ensemble(), torch.randn(512, 64)
    plan, _ = planned_midway(model, batch, 0.7)
    with told("evaluation mode.*not training mode.*planned anew"):
        assert peak(model.eval(), batch) <= plan.limit


@pytest.mark.parametrize("through", ["keyword", "config"])
def test_output_attentions(through):
    model, batch = small("Llama")
    model.set_attn_implementation("eager")
    plan, _ = planned_midway(model, batch, 0.7)
    if through == "keyword":
        batch["output_attentions"] = True
    else:
        model.config.output_attentions = True
    with told("output_attentions is True.*planned anew"):
        assert peak(model, batch) <= plan.limit


def test_another_attention():
    model, batch = small("Llama")
    plan, _ = planned_midway(model, batch, 0.7)
    model.set_attn_implementation("eager")
    with told("eager attention, not sdpa attention.*planned anew"):
        assert peak(model, batch) <= plan.limit


@pytest.mark.parametrize(
    "runs",
    [
        lambda: torch.rand(()) < 0.9,
        lambda: torch.rand(()) > 0.1,
        lambda: torch.rand(1).item() < 0.9,
        lambda: torch.empty(8).uniform_()[0] > 0.1,
        lambda: torch.bernoulli(torch.tensor(0.9)),
        lambda: random.random() < 0.9,
        lambda: random.uniform(0, 10) > 1,
    ],
)
def test_layer_drop_is_planned_for_every_layer(runs):
    model, batch = Net(runs), torch.randn(512, 64)
    plan, _ = planned_midway(model, batch, 0.2)
    model.runs = lambda: True
    assert 0.9 * plan.peak <= peak(model, batch) <= plan.limit


def test_a_model_that_draws_until_it_is_content_is_traced():
    def runs():
        while random.random() > 0.5:
            pass
        return True

    model, batch = Net(runs), torch.randn(512, 64)
    assert kt.checkpoint(model, batch, peak="min").limit >= peak(model, batch)


def test_as_many_other_parameters_are_trained():
    model, batch = perceptron()
    model.requires_grad_(False)[-2].requires_grad_(True)
    plan = kt.checkpoint(model, batch, peak="3.5 MB")
    model.requires_grad_(False)[0].requires_grad_(True)
    with told("trained parameters.*planned anew"):
        assert peak(model, batch) <= plan.limit


def test_a_step_that_nothing_fits_is_told_and_runs_under_the_lowest_peak():
    model, batch = Net(), torch.randn(512, 64)
    planned_midway(model, batch, 0)
    with told("wide is True.*may not hold.*lowest peak"):
        measured = peak(model, {"hidden": batch, "wide": True})
    assert measured <= kt.checkpoint(model, {"hidden": batch, "wide": True}, peak="min").limit


def test_accumulation_that_was_ruled_out():
    model, batch = small("Llama", width=128, tokens=32)
    kt.checkpoint(model, batch, peak="min", accumulate=False)
    for _ in range(2):
        loss = model(**batch).loss
        model.zero_grad()
        loss.backward()
    with told("accumulate=False"):
        model(**batch).loss.backward()


def test_a_block_that_takes_anothers_place_is_checkpointed():
    model, batch = perceptron()
    plan, plain = planned_midway(model, batch, 0)
    model[2] = copy.deepcopy(plain[2])
    assert peak(model, batch) <= plan.limit


def test_a_call_that_passes_the_model_by():
    model, batch = perceptron()
    planned_midway(model, batch)
    with told(r"outside a call.*not model\.forward"):
        model.forward(batch).sum().backward()
        with pytest.raises(OutOfMemory, match=r"block '0'.*\[700, 64\].*\[512, 64\]"):
            model.forward(torch.randn(700, 64))


@pytest.mark.parametrize("whole", [True, False])
def test_torch_compile_is_told_once_for_each_model(whole):
    torch.compiler.reset()
    for _ in range(2):
        model, batch = perceptron(3)
        plan, plain = planned_midway(model, batch)
        selective = sum(bool(block.saved) for block in plan.blocks)
        for module in [model] if whole else model:
            module.compile(backend="aot_eager", fullgraph=True)
        with told(rf"torch.compile, selective checkpoints \({selective}\) become whole"):
            for rows in (512, 512):
                assert_trains_alike(model, plain, batch[:rows])


def test_data_parallels_replicas_run_their_own_weights_and_are_told_once():
    def replica_of(module):
        """As torch.nn.parallel.replicate makes one, which needs GPUs."""
        replica = module._replicate_for_data_parallel()
        replica._modules = {name: replica_of(child) for name, child in module._modules.items()}
        for name, parameter in module._parameters.items():
            setattr(replica, name, 2 * parameter)
        return replica

    def gradients(model):
        model.zero_grad()
        replica_of(model)(batch).sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    model, batch = perceptron()
    plain = copy.deepcopy(model)
    kt.checkpoint(nn.DataParallel(model), batch, peak="min")
    with told("DataParallel"):
        for _ in range(2):
            torch.testing.assert_close(gradients(model), gradients(plain))


def test_threads_are_told():
    model, batch = perceptron()
    planned_midway(model, batch)
    output = model(batch)
    with told("Several threads"):
        (thread := threading.Thread(target=model, args=(batch,))).start()
        thread.join()
    output.sum().backward()


@pytest.mark.parametrize("way", ["checkpoint", "apply", "apply without a signature"])
def test_accelerates_autocast_inside_forward_is_no_change(way):
    from accelerate.utils import convert_outputs_to_fp32

    model, batch = small("Llama")
    with bfloat16():
        plan, _ = planned_midway(model, batch)
    if way != "checkpoint":
        kt.apply(model, plan if way == "apply" else replace(plan, signature=None))
    model.forward = convert_outputs_to_fp32(bfloat16()(model.forward))
    assert peak(model, batch) <= plan.limit


def test_autocast_inside_forward_that_was_not_planned_for():
    model, batch = small("Llama")
    plan, _ = planned_midway(model, batch)
    model.model.forward = bfloat16()(model.model.forward)
    with told("bfloat16 autocast, not no autocast.*planned anew"):
        assert peak(model, batch) <= plan.limit


@pytest.mark.parametrize("way", ["checkpoint", "apply", "apply without a signature"])
@pytest.mark.parametrize("shape", [(512, 65), (512, 63), (2, 512, 70)])
def test_a_shape_error_is_the_models_own(way, shape):
    model, batch = perceptron()
    plan, _ = planned_midway(model, batch)
    if way != "checkpoint":
        kt.apply(model, plan if way == "apply" else replace(plan, signature=None))
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied") as raised:
        model(torch.randn(shape))
    assert not isinstance(raised.value, OutOfMemory)
    assert peak(model, batch) <= plan.limit


@pytest.mark.parametrize("is_applied", [False, True])
def test_a_module_list_of_experts_may_be_routed_any_way(is_applied):
    class Mixture(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(perceptron(4)[0])

        def forward(self, hidden):
            chosen, output = hidden[:, :4].argmax(1), torch.zeros_like(hidden)
            for number, expert in enumerate(self.experts):
                output[chosen == number] = expert(hidden[chosen == number])
            return output

    model = Mixture()
    plan, plain = planned_midway(model, torch.randn(2048, 64))
    if is_applied:
        kt.apply(model, plan)
    for _ in range(5):
        assert_trains_alike(model, plain, torch.randn(2048, 64))


def test_a_loss_that_cannot_follow_a_larger_batch():
    model, batch = perceptron()
    planned_midway(model, batch, loss=lambda output: (output - batch).square().mean())
    train(model, batch[:100])
    with pytest.raises(OutOfMemory, match=r"\[600, 64\].*could not be traced.*largest batch"):
        model(torch.randn(600, 64))


def test_edited_choices_are_not_trusted():
    model, batch = perceptron()
    plan, _ = planned_midway(model, batch)
    blocks = tuple(block._replace(checkpoint=False) for block in plan.blocks)
    kt.apply(model, replace(plan, blocks=blocks))
    with pytest.warns(UserWarning, match="edited the plan's choices.* may not hold"):
        model(batch)


def test_dropout_that_was_off_is_planned_anew():
    model, batch = perceptron(inside=lambda: nn.Dropout(0.0))
    plan = kt.checkpoint(model, batch, peak=int(1.05 * peak(model, batch)))
    for block in model:
        block[1].p = 0.1
    with pytest.warns(UserWarning, match="6 dropout rates above 0, not 0.* planned anew"):
        assert peak(model, batch) <= plan.limit

import copy
import inspect
import io
import subprocess
import sys
from functools import partial

import pytest

pytest.importorskip("torch")

import torch
from torch import nn

import knaplab
import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory
from knaplab.pytorch.small_models import ARCHITECTURES, build
from tests.pytorch.training import assert_trains_alike, peak, perceptron, planned_midway, train

small = partial(build, width=64, batch=2, tokens=96, layers=4)
bfloat16 = partial(torch.autocast, "cpu", torch.bfloat16)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_limit_holds_and_results_are_eager_modes(name):
    model, batch = small(name)
    keys, kind, signature = list(model.state_dict()), type(model), inspect.signature(model.forward)
    plan, eager = planned_midway(model, batch)
    assert sum(block.checkpoint for block in plan.blocks) > 0
    assert (list(model.state_dict()), type(model)) == (keys, kind)
    assert inspect.signature(model.forward) == signature
    measured = peak(model, batch)
    assert measured <= plan.limit
    assert plan.peak == pytest.approx(measured, rel=0.02)
    assert_trains_alike(model, eager, batch)


@pytest.mark.parametrize("name", ["Llama", "ResNet", "Mixtral"])
def test_planning_leaves_gradients_buffers_modes_and_the_random_state(name):
    model, batch = small(name)
    before = copy.deepcopy(train(model, batch)[1:])
    kt.checkpoint(model.eval(), batch, peak="min")
    gradients = {name: p.grad for name, p in model.named_parameters()}
    after = gradients, dict(model.named_buffers()), torch.get_rng_state()
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert not any(module.training for module in model.modules())


def test_one_plan_serves_twenty_lengths_with_padding(recwarn):
    model, batch = small("Llama")
    batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    plan, eager = planned_midway(model, batch, 0.3)
    for length in range(96, 16, -4):
        shorter = {name: tensor[:, :length].clone() for name, tensor in batch.items()}
        shorter["attention_mask"][1, length // 2 :] = 0
        assert peak(model, shorter) <= plan.limit
        assert_trains_alike(model, eager, shorter)
    assert not [each for each in recwarn if "planned anew" in str(each.message)]


def test_a_larger_batch_is_planned_anew_or_refused():
    model, batch = perceptron()
    plan, _ = planned_midway(model, batch, 0.8)
    larger = torch.randn(700, 64)
    with pytest.warns(UserWarning, match="planned anew"):
        assert peak(model, larger) <= plan.limit
    with pytest.raises(OutOfMemory, match=r"\[9000, 64\], is larger.*lowest peak"):
        model(torch.randn(9000, 64))
    kt.apply(model, plan)
    with pytest.raises(OutOfMemory, match=r"larger than.*\[700, 64\].*\[512, 64\]"):
        model(larger)
    with torch.no_grad():
        assert model(larger).shape == model.eval()(larger).shape


@pytest.mark.parametrize("name", ["Llama", "GPT-2"])
def test_autocast(name):
    model, batch = small(name)
    with bfloat16():
        plan, eager = planned_midway(model, batch)
    measured = peak(model, batch, around=bfloat16)
    assert 0.98 * plan.peak <= measured <= plan.limit
    assert_trains_alike(model, eager, batch, bfloat16)


def test_autocast_that_was_not_planned_for_is_planned_anew():
    model, batch = small("Llama")
    plan, _ = planned_midway(model, batch)
    with pytest.warns(UserWarning, match="planned anew"):
        assert peak(model, batch, around=bfloat16) <= plan.limit
    kt.apply(model, plan)
    with pytest.warns(UserWarning, match="bfloat16 autocast.*may not hold"), bfloat16():
        model(**batch)


def test_lora():
    import peft

    model, batch = small("Llama")
    options = {"target_modules": "all-linear", "lora_dropout": 0.1, "init_lora_weights": False}
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    plan, eager = planned_midway(model, batch)
    assert 0.98 * plan.peak <= peak(model, batch) <= plan.limit
    assert_trains_alike(model, eager, batch)


class Awkward(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.up, self.down = kind, nn.Linear(64, 256), nn.Linear(256, 64)
        self.lstm = nn.LSTM(64, 64) if kind == "lstm" else None
        self.register_buffer("count", torch.zeros(()))
        if kind == "spectral norm":
            nn.utils.parametrizations.spectral_norm(self.up)

    def forward(self, hidden):
        if self.kind == "rebinds a buffer":
            self.count = self.count + 1
        if self.kind == "lstm":
            hidden = self.lstm(hidden)[0]
        wide = self.up(hidden) * (1 + self.count)
        if self.kind == "in place":
            wide = self.up(hidden).relu_()
        if self.kind == "reads its data" and wide.sum().isfinite():
            wide = wide * (1 + wide[wide[:, 0] > wide[:, 0].mean()].mean())
        return self.down(wide.tanh().tanh())


@pytest.mark.parametrize(
    "kind", ["in place", "rebinds a buffer", "spectral norm", "reads its data", "lstm", "shared"]
)
def test_awkward_blocks(kind):
    torch.manual_seed(0)
    blocks = [Awkward(kind) for _ in range(4)]
    model, batch = nn.Sequential(*blocks, *blocks * (kind == "shared")), torch.randn(512, 64)
    plan, eager = planned_midway(model, batch)
    assert any(block.checkpoint for block in plan.blocks)
    assert peak(model, batch) <= plan.limit
    for _ in range(2):
        assert_trains_alike(model, eager, batch)


def test_a_block_that_changes_its_input_is_left_alone():
    model, batch = perceptron()
    model[3].insert(0, nn.ReLU(inplace=True))
    plan, eager = planned_midway(model, batch, 0)
    assert [block.checkpoint for block in plan.blocks[:5]] == [True, True, True, False, True]
    assert_trains_alike(model, eager, batch)


def test_without_accumulation_the_gradients_room_is_freed():
    model, batch = small("Llama", width=128, tokens=32)
    twice, once = (kt.checkpoint(model, batch, peak="min", accumulate=a) for a in (True, False))
    assert once.peak < twice.peak
    assert peak(model, batch, accumulate=False) <= once.limit < peak(model, batch)


def test_a_loss_outside_the_model_comes_under_the_limit():
    model, batch = perceptron()
    head = nn.Linear(64, 2000)

    def loss(output):
        return head(output).logsumexp(-1).mean()

    bare = kt.checkpoint(model, batch, peak="min")
    plan = kt.checkpoint(model, batch, peak="min", loss=loss, accumulate=False)
    assert head.weight.grad is None
    assert bare.limit < kt.measure_peak(lambda: loss(model(batch))) <= plan.limit


@pytest.mark.parametrize(
    "optimizer", ["adamw", torch.optim.AdamW, partial(torch.optim.Adam, foreach=True, amsgrad=True)]
)
def test_memory_is_the_whole_device(optimizer):
    from knaplab.pytorch.measuring import peak_of

    model, batch = perceptron(width=128)
    real = (torch.optim.AdamW if optimizer == "adamw" else optimizer)(model.parameters())
    plan = kt.checkpoint(
        model, batch, memory="24 MB", optimizer=optimizer if optimizer == "adamw" else real
    )
    assert not real.state
    assert any(block.checkpoint for block in plan.blocks)

    def loop():
        for _ in range(2):
            for _ in range(2):
                model(batch).sum().backward()
            real.step()
            real.zero_grad()

    used = peak_of(loop, batch.device) + sum(p.nbytes for p in model.parameters()) + batch.nbytes
    assert used <= 24e6 - plan.device.reserve
    assert plan.device.tensor_bytes(plan.peak) == pytest.approx(used, rel=0.03)


@pytest.mark.slow
def test_where_nothing_fits_the_error_helps_and_the_model_stays():
    model, batch = small("Llama")
    with pytest.raises(OutOfMemory, match=r"lowest peak.*of gradients.*smaller batch") as refusal:
        kt.checkpoint(model, batch, peak="100 kB")
    assert not any("forward" in vars(module) for module in model.modules())
    lowest = int(str(refusal.value).split("(")[1].split()[0].replace(",", ""))
    assert kt.checkpoint(model, batch, peak=lowest).peak <= lowest
    with pytest.raises(OutOfMemory, match="of optimizer state"):
        kt.checkpoint(model, batch, memory="2 MB")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "either peak="),
        ({"peak": 0.5}, "with a unit"),
        ({"peak": "1 GB", "optimizer": "sgd"}, "belongs to memory="),
        ({"memory": "1 GB", "optimizer": "lion"}, "choose from adamw"),
        ({"memory": "1 GB", "optimizer": ""}, "choose from adamw"),
        ({"peak": "1 GB", "blocks": ["nowhere"]}, "no part of this model"),
        ({"peak": "1 GB", "blocks": ["0", "0.0"]}, "lies inside"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(InvalidProblem, match=message):
        kt.checkpoint(*perceptron(), **options)


def test_blocks_can_be_named():
    model, batch = small("Llama")
    layers = model.model.layers
    for blocks in ("model.layers.*.mlp", type(layers[0].mlp), [layer.mlp for layer in layers]):
        plan = kt.checkpoint(model, batch, peak="min", blocks=blocks)
        assert [block.path for block in plan.blocks] == [f"model.layers.{n}.mlp" for n in range(4)]


def test_a_copy_and_a_pickle_run_their_own_weights():
    model, batch = perceptron()
    plan, eager = planned_midway(model, batch, loss=lambda output: output.sum())
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = [copy.deepcopy(model), torch.load(file, weights_only=False)]
    nn.init.zeros_(model[0][0].weight)
    for other in copies:
        assert_trains_alike(other, eager, batch)
        assert peak(other, batch) <= plan.limit


def test_a_plan_from_the_meta_device_is_a_file_and_plain_code(tmp_path):
    with torch.device("meta"):
        plan, _ = planned_midway(*small("Llama"))
    knaplab.write(plan, tmp_path / "plan.json")
    model, batch = small("Llama")
    eager, plain = copy.deepcopy(model), copy.deepcopy(model)
    assert kt.apply(model, tmp_path / "plan.json") == plan
    names = {}
    exec(plan.code(), names)
    names["apply"](plain)
    assert "knaplab" not in plan.code().split('"""', 2)[2]
    assert peak(model, batch) == peak(plain, batch) == pytest.approx(plan.peak, rel=0.02)
    assert_trains_alike(plain, eager, batch)
    kt.apply(model, None)
    assert peak(model, batch) == peak(eager, batch) > plan.limit
    assert knaplab.solve(knaplab.read(tmp_path / "plan.json")).problem == plan.problem


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda: perceptron(layers=5)[0], "has no block '5'"),
        (lambda: perceptron(width=32)[0], "parameters, not"),
        (lambda: perceptron()[0].bfloat16(), "another precision"),
        (lambda: perceptron(inside=nn.Tanh)[0], "other modules"),
    ],
)
def test_a_plan_for_another_model_is_refused(change, difference):
    with pytest.raises(InvalidProblem, match=f"another model.*{difference}"):
        kt.apply(change(), kt.checkpoint(*perceptron(), peak="min"))


def test_every_process_makes_the_same_plan():
    code = "from tests.pytorch.training import *; print(planned_midway(*perceptron())[0].blocks)"
    there = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert there.strip() == str(planned_midway(*perceptron())[0].blocks)


def test_hugging_faces_own_checkpointing_is_replaced():
    model, batch = small("Llama")
    model.activation_checkpointing_enable()
    with pytest.warns(UserWarning, match="this plan replaces it"):
        plan = kt.checkpoint(model, batch, peak="1 GB")
    assert peak(model, batch) == pytest.approx(plan.peak_without_checkpoints, rel=0.02)


@pytest.mark.parametrize("name", ["GPT-2", "ResNet"])
@pytest.mark.slow
def test_torch_compile_on_top_gives_right_gradients(name):
    model, batch = small(name, layers=2)
    _, eager = planned_midway(model, batch, 0.2)
    model.compile(backend="aot_eager")
    torch.testing.assert_close(train(model, batch)[:3], train(eager, batch)[:3])


def test_compare_measures_four_plans_and_leaves_the_model():
    model, batch = perceptron()
    plan, _ = planned_midway(model, batch)
    before = peak(model, batch)
    table = kt.compare(model, batch, peak=plan.limit, repeats=2)
    none, every, second, ours = table.rows
    assert every.peak < second.peak < none.peak
    assert ours.peak == before == peak(model, batch)
    assert all(p.grad is None for p in model.parameters())
    assert [line[:11] for line in str(table).splitlines()[2:4]] == ["every block", "every secon"]

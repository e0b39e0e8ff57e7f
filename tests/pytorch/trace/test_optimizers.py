"""An optimizer's memory, by its object or its name, against real steps of it."""

from functools import partial

import pytest

pytest.importorskip("bitsandbytes")

import bitsandbytes as bnb
import torch
import transformers as hf
from torch import nn, optim

import knaplab.pytorch as kt
from knaplab import InvalidProblem
from knaplab.peak import fit
from knaplab.pytorch.measuring import peak_of

pytestmark = pytest.mark.filterwarnings("ignore:Paged optimizers")
IDS = torch.zeros(2, 4, dtype=torch.long)


@pytest.fixture(autouse=True)
def no_overrides_left():
    yield
    bnb.optim.GlobalOptimManager.get_instance().initialize()


def network(dtype=torch.float32):
    layers = nn.Embedding(1500, 256), nn.Linear(256, 1100), nn.Linear(1100, 8), nn.Linear(8, 256)
    return nn.Sequential(*layers, nn.Linear(256, 1500)).to(dtype)


def really(model, optimizer):
    """The bytes of its state, and those of the gradients and temporaries in a step."""
    model(IDS).sum().backward()
    optimizer.step()
    values = (value for own in optimizer.state.values() for value in own.values())
    state = sum(each.nbytes for each in set(filter(torch.is_tensor, values)))
    gradients = sum(each.grad.nbytes for each in model.parameters())
    return state, gradients + peak_of(optimizer.step, IDS.device)


def assert_close(device, state, update):
    assert state - 2500 <= device.optimizer_state <= 1.01 * state + 12_000
    assert 0.999 * update <= device.update <= 1.25 * update


@pytest.mark.parametrize(
    "make",
    [
        bnb.optim.AdamW8bit,
        bnb.optim.PagedAdamW8bit,
        bnb.optim.Lion,
        partial(hf.Adafactor, lr=1e-3, relative_step=False, beta1=0.9),
        optim.Adafactor,
        optim.Adagrad,
        partial(optim.NAdam, foreach=True),
        lambda own: optim.AdamW([{"params": []}, {"params": own}], fused=True),
        lambda own: optim.Muon([each for each in own if each.ndim == 2]),
    ],
)
def test_an_optimizer_is_measured_and_left_alone(make):
    model = network()
    optimizer, steps = make(list(model.parameters())), []
    optim.lr_scheduler.StepLR(optimizer, 1)
    optimizer.register_step_post_hook(lambda *_: steps.append(1))
    weights, entries = [each.clone() for each in model.parameters()], len(optimizer.state)
    device = kt.checkpoint(model, IDS, memory="1 GB", optimizer=optimizer).device
    assert (steps, len(optimizer.state)) == ([], entries)
    assert all(map(torch.equal, weights, model.parameters()))
    assert_close(device, *really(model, optimizer))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "name",
    [
        *("adamw_torch", "adamw_torch_fused", "adafactor", "adamw_bnb_8bit", "adamw_8bit"),
        *("lion_8bit", "lion_32bit", "ademamix", "ademamix_8bit", "rmsprop_bnb"),
    ],
)
def test_a_name_of_the_trainers_costs_what_the_trainer_makes_of_it(name, dtype, tmp_path):
    model = network(dtype)
    trainer = hf.Trainer(model, hf.TrainingArguments(tmp_path, optim=name, use_cpu=True))
    devices = [
        kt.checkpoint(model, IDS, memory="1 GB", optimizer=each).device
        for each in (trainer.args.optim, trainer.create_optimizer())
    ]
    found = really(model, trainer.optimizer)
    for device in devices:
        assert_close(device, *found)


def test_paged_state_is_not_on_the_device():
    plan = kt.checkpoint(network(), IDS, memory="1 GB", optimizer="paged_adamw_32bit")
    small = 1100 + 1100 * 8 + 8 + 8 * 256 + 256 + 1500
    assert plan.device.optimizer_state == 8 * small
    assert "On a CPU, bitsandbytes pages nothing" in " ".join(plan.notes)


def test_fit_keeps_the_state_of_embeddings_in_float32():
    question = fit.Question("80 GB", optimizer="adamw_bnb_8bit")
    state = fit.Answer(fit.bundled_model("llama3-8b"), question).device.optimizer_state
    embedding, weights = 128_256 * 4096, 8_030_261_248
    assert state == pytest.approx(8 * embedding + 2 * (1 + 1 / 64) * (weights - embedding), 1e-4)


def test_optimizers_with_an_unusual_step():
    table = nn.Embedding(100, 8, sparse=True)
    sparse, lbfgs = optim.SparseAdam(table.parameters()), optim.LBFGS(table.parameters())
    plan = partial(kt.checkpoint, nn.Embedding(100, 8), IDS, memory="1 GB")
    assert plan(optimizer=sparse).device.optimizer_state == 2 * 3200
    assert plan(optimizer=lbfgs).device.optimizer_state > 200 * 3200

    class Closed(optim.SGD):
        def step(self, closure):
            return closure()

    with pytest.raises(InvalidProblem, match="trial step of Closed failed"):
        plan(optimizer=Closed(table.parameters()))

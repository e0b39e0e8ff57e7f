"""Each recipe of docs/planner/checkpoints.md. The one for FSDP2 runs in ranks.py."""

import gc
import shlex
from functools import partial

import pytest

pytest.importorskip("trl")

import accelerate
import datasets
import lightning
import torch
import trl
from torch import nn
from torch.utils.data import DataLoader

import knaplab.pytorch as kt
from knaplab.cli import main
from knaplab.peak.catalogue import CARDS
from knaplab.pytorch.building import RECIPES as MODELS
from knaplab.pytorch.measuring import peak_of
from tests.pytorch.trainers import setups
from tests.pytorch.trainers.recipes import RECIPES, with_limit
from tests.pytorch.training import perceptron

pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold|plan replaces)")


def measured(run):
    gc.collect()
    return peak_of(run, torch.device("cpu"))


def test_no_recipe_is_left_out():
    assert list(RECIPES) == [
        "The Hugging Face Trainer and TRL",
        "An accelerate loop",
        "Lightning",
        "FSDP2 and DDP",
        "Planning on a laptop for a cluster",
    ]


def test_the_trainer():
    for part in (model := setups.llama(), setups.tokenizer()):
        part.save_pretrained("model")
    names = {
        "kt": kt,
        "SFTTrainer": trl.SFTTrainer,
        "model": type(model).from_pretrained("model"),
        "config": setups.arguments(trl.SFTConfig),
        "data": datasets.Dataset.from_list([{"text": setups.text(n)} for n in setups.lengths()]),
    }
    exec(RECIPES["The Hugging Face Trainer and TRL"], names)
    assert names["plan"].device.memory == CARDS["L4"].memory
    assert names["trainer"].state.global_step == 2


def accelerate_loop(peak):
    """The peak of its loop, and its names."""
    model, rows = setups.llama(), [{"input_ids": setups.ids(n)} for n in (20, 64, 64, 30) * 2]
    collate = setups.plain().data_collator
    accelerate.state.AcceleratorState._reset_state(True)
    names = {
        "kt": kt,
        "Accelerator": partial(accelerate.Accelerator, cpu=True),
        "model": model,
        "optimizer": torch.optim.SGD(model.parameters(), 0.1),
        "loader": DataLoader(rows, 2, collate_fn=collate),
        "largest_batch": collate(rows[:2]),
    }
    planning, loop = with_limit(RECIPES["An accelerate loop"], peak).split("\n\n")
    exec(planning, names)
    return measured(partial(exec, loop, names)), names


def test_an_accelerate_loop():
    highest, plain = accelerate_loop(None)
    found, names = accelerate_loop(limit := int(0.75 * highest))
    assert names["plan"].autocast == "bfloat16"
    assert 0.8 * names["plan"].peak <= found <= limit
    torch.testing.assert_close(names["model"].state_dict(), plain["model"].state_dict())


def lightning_run(peak, precision):
    names = {"kt": kt, "torch": torch, "F": nn.functional, **vars(lightning)}
    exec(with_limit(RECIPES["Lightning"], peak), names)
    net, images = perceptron(width=16, inside=lambda: nn.Dropout(0.2))
    labels, peaks = torch.randint(16, (len(images),)), []
    module = names["Classifier"](net, (images, labels))
    options = {"accumulate_grad_batches": 2, "accelerator": "cpu", "precision": precision}
    trainer = lightning.Trainer(max_epochs=1, barebones=True, **options)
    steps = trainer.fit_loop.epoch_loop.automatic_optimization
    inner = steps.run
    steps.run = lambda *args: peaks.append(measured(partial(inner, *args))) or {}
    trainer.fit(module, DataLoader([*zip(images, labels, strict=True)] * 4, len(images)))
    # The second batch of a pair is the high one. The gradients that it adds to exist before it.
    return peaks[-1] + sum(each.nbytes for each in net.parameters()), module


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.slow
def test_lightning(precision):
    highest, plain = lightning_run(None, precision)
    found, module = lightning_run(limit := int(0.7 * highest), precision)
    assert 0.94 * module.plan.peak <= found <= limit  # The plan also holds the output throughout.
    torch.testing.assert_close(module.state_dict(), plain.state_dict())


def test_planning_on_a_laptop():
    assert main(shlex.split(RECIPES["Planning on a laptop for a cluster"])[1:]) == 0
    plan = kt.apply(MODELS["llama3-8b"].build()[0], "plan.json")
    assert (plan.shards, plan.kernels) == (8, "cuda")

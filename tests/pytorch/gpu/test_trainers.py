"""The Trainer and TRL on a GPU, beside their own checkpointing."""

from contextlib import suppress

import pytest

pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("accelerate")

import numpy as np
import torch

import knaplab.pytorch as kt
from tests.pytorch.gpu.training_runs import run, trainer_for, with_own_checkpoints

with suppress(ImportError):
    import trl  # noqa: F401  The stand-in changes only what has been imported.

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("error::knaplab.PlanWarning"),
    pytest.mark.usefixtures("fresh_accelerator"),
]

TRAINERS = ("Trainer", "SFT", "DPO", "GRPO")
SETUPS = [f"{name}, {weights}" for name in TRAINERS for weights in ("LoRA", "QLoRA")]


def compare(gpu, plan, ours, theirs, figures):
    error = np.linalg.norm(ours.gradients - theirs.gradients) / np.linalg.norm(theirs.gradients)
    figures.update(limit=plan.limit, predicted=plan.peak, measured=ours.peak, error=float(error))
    figures.update(own_peak=theirs.peak, seconds=ours.seconds, own_seconds=theirs.seconds)
    assert 0.95 * plan.peak <= ours.peak <= min(plan.limit, 1.02 * plan.peak)
    assert error <= 2 * torch.finfo(gpu.half).eps
    assert ours.losses == pytest.approx(theirs.losses, rel=torch.finfo(gpu.half).eps)


@pytest.mark.parametrize("setup", ["Trainer, full", *SETUPS])
def test_a_tight_limit(gpu, setup, figures):
    theirs = run(with_own_checkpoints(trainer_for(gpu, setup)))
    trainer = trainer_for(gpu, setup)
    plan = kt.checkpoint(trainer, peak=int(1.15 * theirs.peak))  # A plan has margins too.
    compare(gpu, plan, run(trainer), theirs, figures)
    assert plan.limit < plan.peak_without_checkpoints


@pytest.mark.parametrize("setup", [f"{name}, LoRA" for name in TRAINERS])
def test_the_default_limit(gpu, setup, figures):
    plan = kt.checkpoint(trainer := trainer_for(gpu, setup))
    ours = run(trainer)
    compare(gpu, plan, ours, run(with_own_checkpoints(trainer_for(gpu, setup))), figures)
    assert plan.recompute == 0
    assert plan.limit < torch.cuda.mem_get_info()[1]

"""The one line never stops a trainer that would have run."""

import pytest

pytest.importorskip("trl")

import torch

import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory
from knaplab.pytorch.trace.recorder import Recorder
from tests.pytorch.trainers.setups import plain, sft
from tests.pytorch.training import told

pytestmark = pytest.mark.usefixtures("card", "fresh_accelerator")


@pytest.fixture
def our_fault(monkeypatch):
    def record(*_):
        raise KeyError("a fault in the tracer")

    monkeypatch.setattr(Recorder, "_record", record)


def test_the_default_limit_is_what_is_free(card, capsys):
    trainer = plain()
    card.leave_free(13e6)
    with told("less than the usual reserve"):
        plan = kt.checkpoint(trainer)
    assert plan.recompute > 0
    trainer.train()
    assert not card.refusals


def test_memory_that_is_taken_before_training_starts_is_planned_around(card):
    trainer = plain()
    assert kt.checkpoint(trainer).recompute == 0
    card.leave_free(13e6)
    with told("has been taken since the plan was made", "less than the usual reserve"):
        trainer.train()
    assert not card.refusals


def test_a_default_limit_that_nothing_meets_gives_advice(card):
    trainer = plain()
    card.leave_free(5.8e6)
    with pytest.raises(OutOfMemory, match="would fit with per_device_train_batch_size"):
        kt.checkpoint(trainer)


@pytest.mark.usefixtures("our_fault")
def test_a_failure_of_ours_is_named_and_leaves_the_trainer_as_it_was():
    trainer = sft()
    before = set(vars(trainer)), set(vars(trainer.model))
    with pytest.raises(InvalidProblem, match=r"knaplab cannot trace.*a fault in the tracer"):
        kt.checkpoint(trainer)
    assert (set(vars(trainer)), set(vars(trainer.model))) == before
    assert trainer.train().global_step == 2


@pytest.mark.usefixtures("our_fault")
def test_a_failure_at_the_first_step_trains_on_unless_a_limit_was_given():
    pending = kt.checkpoint(trainer := sft(streamed=True, activation_checkpointing=False))
    with told("goes on with the trainer's own checkpointing.*a fault in the tracer"):
        assert trainer.train().global_step == 2
    assert trainer.model.is_activation_checkpointing
    assert "Planning failed" in repr(pending)
    kt.checkpoint(trainer := sft(streamed=True), peak="1 GB")
    with pytest.raises(InvalidProblem, match="a fault in the tracer"):
        trainer.train()


def test_mps_gets_advice(monkeypatch):
    trainer = plain()
    monkeypatch.setattr(type(trainer.args), "device", torch.device("mps"))
    with pytest.raises(InvalidProblem, match=r"runs on mps.*use_cpu=True"):
        kt.checkpoint(trainer)


def test_a_device_map_over_several_gpus_gets_advice(monkeypatch):
    trainer = plain()
    with torch._subclasses.FakeTensorMode():
        weights = [torch.empty(1, device=f"cuda:{number}") for number in range(2)]
    monkeypatch.setattr(trainer.model, "parameters", lambda: weights)
    with pytest.raises(InvalidProblem, match=r"cuda:0, cuda:1.*device_map=\{'': 0\}"):
        kt.checkpoint(trainer)

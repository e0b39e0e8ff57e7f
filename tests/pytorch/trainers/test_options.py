"""Limits, refusals, and trainers that users have changed."""

import copy
import gc
import random
import re
from functools import partial

import pytest

pytest.importorskip("trl")

import datasets
import numpy as np
import peft
import torch
import transformers as hf
from torch.nn import functional

import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory
from knaplab.pytorch.measuring import peak_of
from knaplab.pytorch.private.eager import tensors_in
from tests.pytorch.trainers.setups import LORA, arguments, dpo, ids, llama, plain, run, sft, text

pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold|plan replaces)")

EVEN = [{"input_ids": ids(64, seed)} for seed in range(48)]


def weight_bytes(model):
    return sum(each.nbytes for each in model.state_dict().values())


@pytest.mark.parametrize(
    "make",
    [
        partial(plain, rows=EVEN),
        partial(plain, rows=EVEN, optim="adafactor"),
        partial(plain, rows=EVEN, optim="adamw_bnb_8bit"),
        lambda: plain(llama(quantized=True), rows=EVEN, lora=True, optim="paged_lion_32bit"),
    ],
)
@pytest.mark.slow
def test_memory_is_all_that_a_whole_run_holds(make):
    plan = kt.checkpoint(trainer := make(), memory="9 MB")
    gc.collect()  # The Trainer collects too, and the profiler would subtract older garbage.
    used = weight_bytes(trainer.model) + peak_of(trainer.train, trainer.args.device)
    assert plan.device.tensor_bytes(plan.peak) == pytest.approx(used, rel=0.02)
    assert used <= 9e6 - plan.device.reserve
    state = sum(each.nbytes for each in tensors_in(list(trainer.optimizer.state.values())))
    tables = 2048 * len(trainer.optimizer.state) * ("8bit" in trainer.args.optim)
    assert state - tables - 200 <= plan.device.optimizer_state <= 1.01 * state


def test_a_reference_model_takes_room():
    with_one, without = (kt.checkpoint(dpo(lora=each), memory="1 GB") for each in (False, True))
    assert with_one.device.others - without.device.others == pytest.approx(
        weight_bytes(llama()), rel=0.01
    )


@pytest.mark.slow
def test_where_nothing_fits_the_advice_is_true_and_the_trainer_stays():
    make = partial(plain, rows=EVEN, per_device_train_batch_size=12, gradient_accumulation_steps=1)
    with pytest.raises(OutOfMemory, match="No plan fits") as refusal:
        kt.checkpoint(trainer := make(), peak="4 MB", chunks=False)
    assert not {"compute_loss", "forward"} & {*vars(trainer), *vars(trainer.model)}
    advice = {k: int(v) for k, v in re.findall(r"(\w+)=(\d+)", str(refusal.value))}
    assert advice == {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 3}
    kt.checkpoint(trainer := make(**advice), peak="4 MB", chunks=False)
    assert max(run(trainer).peaks) <= 4e6
    with pytest.raises(OutOfMemory, match="Even a batch size of 1") as refusal:
        kt.checkpoint(plain(rows=[{"input_ids": ids(4)}] * 2), peak="1 MB")
    assert "smaller batch" not in str(refusal.value)


def test_the_lowest_peak_that_a_refusal_gives_works_as_it_is_written():
    for rows in (2, 3):
        make = partial(plain, rows=EVEN[:rows])
        with pytest.raises(OutOfMemory) as refusal:
            kt.checkpoint(make(), memory="1 MB", chunks=False)
        assert "shorter sequences" not in str(refusal.value)  # The weights alone are too much.
        lowest = re.search(r"lowest peak is (.*?) \(", str(refusal.value))[1]
        kt.checkpoint(make(), peak=lowest, chunks=False)


@pytest.mark.slow
def test_the_lowest_plan_has_no_tiles_that_lower_no_peak():
    make = partial(sft, [{"text": text(211)}] * 8, max_length=256, per_device_train_batch_size=8)
    alone, lowest = (kt.checkpoint(make(), peak="min", chunks=each) for each in (False, True))
    assert lowest.peak == alone.peak and not lowest.tiles


def test_a_plan_that_is_put_off_refuses_before_the_first_step():
    kt.checkpoint(trainer := sft(streamed=True), peak="30 MB", chunks=False)
    with pytest.raises(OutOfMemory, match="size=2 and gradient_accumulation_steps=4"):
        trainer.train()
    assert all(each.grad is None for each in trainer.model.parameters())


def test_chunks_are_the_default_and_can_be_refused():
    make = partial(plain, rows=EVEN)
    assert kt.checkpoint(make(llama(vocabulary=4096)), peak="20 MB").chunks
    assert not kt.checkpoint(make(llama(vocabulary=4096)), peak="20 MB", chunks=None).chunks


class TwoPasses(hf.Trainer):
    """A loss of its own, with two passes, a metric and a log."""

    seen = 0

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        assert inputs.input_ids.ndim == 2  # The collator returns a BatchEncoding.
        first, second = (model(**inputs) for _ in range(2))
        distance = functional.mse_loss(first.logits, 0.5 * second.logits)
        self.seen += 1
        self.log({"distance": distance.item(), "seen": self.seen})
        return first.loss + distance


@pytest.mark.slow
def test_a_loss_of_the_users_own_is_planned_and_sees_nothing_of_it():
    make = partial(plain, rows=EVEN, kind=TwoPasses)
    expected = run(make())
    plan = kt.checkpoint(trainer := make(), peak=int(0.6 * max(expected.peaks)))
    found = run(trainer)
    assert 0.98 * plan.peak <= max(found.peaks) <= plan.limit
    assert found.logs == expected.logs


class Warming(hf.Trainer):
    """It needs the number of steps, and has a second pass from the second step on."""

    def compute_loss(self, model, inputs, **_):
        ramp, loss = self.state.global_step / self.state.max_steps, model(**inputs).loss
        return loss + ramp * model(**inputs).loss if ramp else loss


@pytest.mark.slow
def test_a_loss_that_needs_a_running_trainer_and_gains_a_pass():
    make = partial(plain, rows=EVEN, kind=Warming, max_steps=3)
    pending = kt.checkpoint(trainer := make(), peak="8 MB", chunks=False)
    assert "ZeroDivisionError" in repr(pending)
    with pytest.warns(UserWarning, match="2 forward passes.*passes=2"):
        assert max(run(trainer).peaks[3:]) <= 8e6
    kt.checkpoint(trainer := make(), peak="8 MB", chunks=False, passes=2)
    assert max(run(trainer).peaks) <= 8e6


GENERATOR, CALLS = np.random.default_rng(0), 0


def noise():
    return [int(GENERATOR.integers(3, 500)) for _ in range(16)]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, _):
        return {"input_ids": noise()}


class Counting(hf.Trainer):
    def compute_loss(self, *args, **kwargs):
        global CALLS
        CALLS += 1
        self.counts += 1
        return super().compute_loss(*args, **kwargs)


def test_planning_advances_no_generator_or_counter_of_the_users():
    calls, own, generator = 0, random.Random(0), torch.Generator()

    def loss(outputs, labels, **_):
        nonlocal calls
        calls += 1
        return outputs.logits.mean() * torch.rand((), generator=generator)

    def state():
        draws = GENERATOR.bit_generator.state, own.getstate(), generator.get_state().tolist()
        return *draws, calls, CALLS, trainer.counts.tolist()

    stored = datasets.Dataset.from_list(EVEN).with_transform(lambda rows: own.random() and rows)
    for rows in (torch.utils.data.Subset(Noisy(), range(8)), stored):
        trainer = plain(rows=rows, kind=Counting, given={"compute_loss_func": loss})
        trainer.counts = np.zeros(2)
        before = state()
        assert isinstance(kt.checkpoint(trainer, peak="1 GB"), kt.CheckpointPlan)
        assert state() == before


def test_a_model_that_takes_the_planned_ones_place_is_planned_too():
    kt.checkpoint(trainer := plain(rows=EVEN), peak="6 MB")
    trainer.model = trainer.model_wrapped = peft.get_peft_model(trainer.model, LORA())
    assert max(run(trainer).peaks) <= 6e6


def test_a_model_from_model_init_is_planned_when_it_exists():
    collator = plain().data_collator
    args = arguments(hf.TrainingArguments)
    trainer = hf.Trainer(None, args, collator, EVEN, model_init=lambda: llama())
    pending = kt.checkpoint(trainer, peak="6 MB", chunks=False)
    for _ in range(2):
        assert max(run(trainer).peaks) <= pending.limit < pending.peak_without_checkpoints


def test_a_second_call_replaces_the_first_and_none_gives_the_trainers_own_back():
    trainer = sft(activation_checkpointing=True)
    for limit in (60e6, 50e6):
        kt.checkpoint(trainer, peak=limit)
        assert max(run(trainer).peaks) <= limit
    kt.apply(trainer, None)
    run(trainer)
    assert trainer.model.is_activation_checkpointing


def test_a_copy_of_the_model_is_free_of_the_trainer():
    kt.checkpoint(trainer := plain(rows=EVEN), peak="6 MB")
    model, tokens = copy.deepcopy(trainer.model).train(), torch.ones(5, 64, dtype=torch.long)
    with pytest.warns(UserWarning, match="planned anew"):
        model(input_ids=tokens, labels=tokens).loss.backward()
    assert all(each.grad is None for each in trainer.model.parameters())
    assert all(each.grad is not None for each in model.parameters())


def test_a_step_that_never_calls_compute_loss_is_not_passed_over():
    class Own(hf.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            (loss := model(**inputs).loss).backward()
            return loss.detach()

    kt.checkpoint(trainer := plain(kind=Own, rows=EVEN), peak="1 GB")
    with pytest.raises(InvalidProblem, match="does not call compute_loss"):
        trainer.train()


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({}, {"peak": None}, "no GPU whose memory"),
        ({}, {"memory": "1 GB"}, "either peak="),
        ({}, {"loss": len}, "its own loss"),
        ({}, {"accumulate": False}, "its own loss"),
        ({}, {"batch": torch.ones(3)}, "dict that its collator returns"),
        ({}, {"batch": "5 MB", "peak": None}, "limit goes in peak="),
        ({}, {"chunks": 4}, "True, False or None"),
        ({"train_dataset": None}, {}, "no train_dataset"),
        ({"train_dataset": []}, {}, "no rows"),
        ({"is_deepspeed_enabled": True}, {}, "DeepSpeed"),
        ({"is_fsdp_enabled": True}, {}, "FSDP1"),
        ({"_n_gpu": 2}, {}, "DataParallel"),
        ({"torch_compile": True}, {}, "torch_compile"),
        ({"optim": "lomo"}, {"peak": None, "memory": "1 GB"}, "during the backward pass"),
    ],
)
def test_what_cannot_be_planned_is_refused_by_name(changes, options, cause):
    trainer = plain()
    for name, value in changes.items():
        setattr(trainer if hasattr(trainer, name) else trainer.args, name, value)
    with pytest.raises(InvalidProblem, match=cause):
        kt.checkpoint(trainer, **{"peak": "1 GB"} | options)

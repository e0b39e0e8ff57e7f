"""The batch that is planned for is no smaller than any that the trainer can draw."""

import random
from functools import partial

import pytest

pytest.importorskip("trl")

import datasets
import torch

import knaplab.pytorch as kt
from knaplab import OutOfMemory, write
from knaplab.pytorch.trainers import largest_batch
from tests.pytorch.trainers import setups
from tests.pytorch.trainers.setups import dpo, grpo, ids, lengths, plain, run, seq2seq, sft, text

pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold|plan replaces)")


LONGEST_PAIR_IN_NO_LONGEST_ROW = [(40, 1, 1), (1, 40, 1), (1, 1, 40), (30, 30, 1), (22, 22, 22)]


def planned_shapes(trainer):
    return kt.checkpoint(trainer, peak="10 GB", chunks=False).signature.shapes


def from_text():
    """The row with the most letters does not have the most tokens."""
    trainer = plain(rows=[{"text": "w100 " * 30}] * 7 + [{"text": "w3 " * 40}])
    encode = partial(setups.tokenizer(), padding=True, return_tensors="pt")

    def collate(examples):
        batch = encode([each["text"] for each in examples])
        return {**batch, "labels": batch["input_ids"]}

    trainer.data_collator, trainer.args.remove_unused_columns = collate, False
    return trainer


def transformed():
    data = datasets.Dataset.from_list([{"input_ids": ids(n)} for n in lengths()])
    return plain(rows=data.with_transform(lambda rows: {k: [2 * r for r in rows[k]] for k in rows}))


def selected():
    data = datasets.Dataset.from_list([{"input_ids": ids(n)} for n in lengths()])
    return plain(rows=data.shuffle(0).filter(lambda row: len(row["input_ids"]) < 96))


@pytest.mark.parametrize(
    "make",
    [
        plain,
        from_text,
        transformed,
        selected,
        partial(plain, rows=[{"input_ids": ids(9)}] * 3),
        partial(plain, rows=[{"input_ids": ids(8 + (n == 777))} for n in range(1000)]),
        seq2seq,
        partial(seq2seq, per_device_train_batch_size=1),
        partial(sft, pad_to_multiple_of=64),
        partial(sft, padding_free=True, max_length=None, per_device_train_batch_size=2),
        partial(dpo, LONGEST_PAIR_IN_NO_LONGEST_ROW, per_device_train_batch_size=1),
        partial(dpo, max_length=50),
    ],
)
def test_each_side_is_the_longest_that_is_ever_drawn(make):
    trainer = make()
    planned, longest = planned_shapes(trainer), {}
    loader = trainer.get_train_dataloader()
    for _ in range(1 + 2000 // len(loader.dataset)):
        for batch in loader:
            for name in planned:
                longest[name] = tuple(map(max, longest.get(name, (0, 0)), batch[name].shape))
    assert planned == longest


def test_planning_leaves_the_trainer_and_every_generator_alone():
    trainer = plain()
    trainer.data_collator = type(trainer.data_collator)(setups.tokenizer(mask_token="w3"), seed=3)
    before, names = (torch.get_rng_state(), random.getstate()), set(vars(trainer))
    kt.checkpoint(trainer, memory="1 GB")
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert trainer.data_collator.generator is None
    assert trainer.optimizer is None
    assert not trainer.model.training
    kt.apply(trainer, None)
    assert set(vars(trainer)) == names
    assert not any("forward" in vars(module) for module in trainer.model.modules())


def test_a_generated_batch_is_planned_for_the_longest_prompt_and_completion(capsys):
    pending = kt.checkpoint(trainer := grpo(max_steps=1), peak="1 GB")
    assert "when training starts, because the trainer generates" in capsys.readouterr().out
    assert pending.plan is None
    with pytest.raises(AttributeError, match="no peak yet"):
        _ = pending.peak
    trainer.train()
    shapes = pending.signature.shapes
    assert (shapes["prompt_ids"], shapes["completion_ids"]) == ((4, 64), (4, 16))
    assert repr(pending) == repr(pending.plan)
    assert "Generation is no part" in capsys.readouterr().out
    write(pending, "plan.json")
    assert kt.apply(trainer.model, "plan.json").signature == pending.signature


def stream(sizes):
    data = datasets.Dataset.from_list([{"input_ids": ids(n)} for n in sizes for _ in range(4)])
    return plain(rows=data.to_iterable_dataset(), max_steps=len(sizes) // 2)


@pytest.mark.slow
def test_a_stream_with_no_length_limit_is_planned_as_it_grows(capsys):
    kt.checkpoint(trainer := stream([16, 48, 32, 96]), peak="7 MB")
    assert max(run(trainer).peaks) <= 7e6
    assert "A later batch may be larger" in capsys.readouterr().out
    kt.checkpoint(trainer := stream([16, 900]), peak="3 MB", chunks=False)
    with pytest.raises(OutOfMemory, match=r"\[4, 900\]"):
        trainer.train()


def test_a_given_batch_plans_a_stream_at_once():
    trainer = stream([16, 96])
    plan = kt.checkpoint(trainer, trainer.data_collator([{"input_ids": ids(96)}] * 4), peak="7 MB")
    assert isinstance(plan, kt.CheckpointPlan)
    assert max(run(trainer).peaks) <= 7e6


def test_data_that_is_only_sampled_is_planned_for_its_length_limit(monkeypatch):
    monkeypatch.setattr(largest_batch, "_MOST_ROWS", 3)
    trainer = sft()
    trainer.train_dataset = list(trainer.train_dataset)
    assert planned_shapes(trainer)["input_ids"] == (4, 80)


def test_padding_that_was_not_foreseen_is_planned_for(monkeypatch):
    monkeypatch.setattr(largest_batch, "_MOST_HEAVY_ROWS", 2)
    masks = [[1] * 63 + [int(n != 5)] for n in range(16)]
    trainer = plain(rows=[{"input_ids": ids(64), "attention_mask": mask} for mask in masks])
    kt.checkpoint(trainer, peak="6 MB")
    with pytest.warns(UserWarning, match="padded or packed rows, not rows without padding"):
        assert max(run(trainer).peaks) <= 6e6


def test_a_packed_row_of_one_sequence_does_not_hide_the_mask_of_the_others():
    sizes = [200] + [40] * 10
    make = partial(sft, [{"text": text(n)} for n in sizes], packing=True, max_length=160)
    make = partial(make, per_device_train_batch_size=1)
    plan = kt.checkpoint(trainer := make(), peak="10 GB")
    packed = make()
    packed.train_dataset = packed.train_dataset.filter(lambda row: row["seq_lengths"] == [160])
    assert max(run(trainer).peaks) <= plan.peak + 4096
    assert kt.checkpoint(packed, peak="10 GB").peak < plan.peak

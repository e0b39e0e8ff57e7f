"""Real runs under a plan: within the limit, and otherwise like a run without one."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

pytest.importorskip("trl")

import datasets
import torch
import transformers as hf

import knaplab.pytorch as kt
from knaplab.pytorch.trace import tracing
from tests.pytorch.ranks import on_two_ranks
from tests.pytorch.trainers.setups import (
    distillation,
    dpo,
    grpo,
    ids,
    llama,
    plain,
    run,
    seq2seq,
    sft,
    with_checkpoints,
)

pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold|plan replaces)")

EVEN = [{"input_ids": ids(64, seed)} for seed in range(16)]
SETUPS = {
    "Trainer": plain,
    "Trainer, LoRA, bfloat16, NEFTune": partial(plain, lora=True, bf16=True, neftune_noise_alpha=5),
    "Trainer, QLoRA": lambda: plain(llama(quantized=True), lora=True),
    "Trainer, even rows": partial(plain, rows=EVEN, gradient_accumulation_steps=1),
    "Seq2SeqTrainer, smoothed": partial(seq2seq, label_smoothing_factor=0.1),
    "SFT, padded, bfloat16": partial(sft, bf16=True),
    "SFT, packed, LoRA": partial(sft, packing=True, lora=True),
    "SFT, QLoRA, bfloat16": partial(sft, quantized=True, bf16=True),
    "SFT, streamed": partial(sft, streamed=True),
    "DPO": dpo,
    "DPO, LoRA, bfloat16": partial(dpo, lora=True, bf16=True),
    "Distillation": distillation,
    "GRPO": grpo,
    "GRPO, LoRA, bfloat16": partial(grpo, lora=True, bf16=True, beta=0.1),
}


@pytest.fixture
def traces(monkeypatch):
    """Has an entry for each trace."""
    seen, trace = [], tracing.trace_step
    monkeypatch.setattr(tracing, "trace_step", lambda *a, **k: seen.append(1) or trace(*a, **k))
    return seen


def assert_alike(found, expected, tolerance):
    assert len(found.logs) == len(expected.logs)
    for mine, theirs in zip(found.logs, expected.logs, strict=True):
        assert mine == pytest.approx(theirs, rel=tolerance, abs=1e-5)
    assert torch.equal(found.random_state, expected.random_state)


@pytest.mark.parametrize("name", SETUPS)
@pytest.mark.slow
def test_a_run_holds_its_limit_and_is_otherwise_the_same(name, traces, capsys):
    make, marks = SETUPS[name], []
    expected, every = (run(with_checkpoints(make(), are_on)) for are_on in (False, True))
    limit = (2 * max(expected.peaks) + max(every.peaks)) // 3
    trainer = make()
    trainer.add_callback(marker := hf.TrainerCallback())
    marker.on_substep_end = marker.on_step_end = lambda *_, **__: marks.append(len(traces))
    plan = kt.checkpoint(trainer, peak=limit)
    at_once = len(traces)
    found = run(trainer)
    assert max(found.peaks) <= limit < max(expected.peaks)
    assert set(marks) == {at_once or marks[0]}, "it planned again"
    assert capsys.readouterr().out.count("This plan") == 1
    assert_alike(found, expected, 2e-2 if "bfloat16" in name else 1e-4)
    if "even" in name or "packed" in name:  # Its largest batch is sure to come.
        assert plan.peak == pytest.approx(max(found.peaks), rel=0.01)
    if name.startswith(("SFT", "DPO", "GRPO")):
        assert plan.chunks is None
        assert "the trainer fuses it" in " ".join(plan.notes)
        assert not trainer.model.is_activation_checkpointing
    if "GRPO" in name:  # Its losses are near 0 by design.
        assert expected.logs[0]["grad_norm"] > 0


@pytest.mark.slow
def test_the_summary_gives_what_the_trainers_own_checkpointing_takes(capsys):
    make = partial(plain, rows=EVEN, activation_checkpointing=True, lora=True)
    kt.checkpoint(make(), peak="6 MB")
    first, ours, theirs, bare, lowest = capsys.readouterr().out.splitlines()
    assert "input_ids [4, 64]" in first
    assert "within 6 MB" in ours and "more a step" in ours and "more a step" in theirs
    assert "No checkpoints: a peak of" in bare and "The lowest peak with" in lowest
    size = float(theirs.split("a peak of ")[1].split(" MB")[0])
    assert size * 1e6 == pytest.approx(max(run(make()).peaks), rel=0.02)


def test_evaluating_saving_and_resuming():
    make = partial(sft, max_steps=4, save_strategy="steps", save_steps=2, eval_on_start=True)
    make = partial(make, given={"eval_dataset": datasets.Dataset.from_list(EVEN[:4])})
    expected = run(theirs := make(output_dir="theirs"))
    limit = int(1.1 * max(expected.peaks))
    kt.checkpoint(ours := make(output_dir="ours"), peak=limit)
    assert_alike(run(ours), expected, 1e-4)
    assert ours.evaluate()["eval_loss"] == pytest.approx(theirs.evaluate()["eval_loss"])
    files = [sorted(Path(name, "checkpoint-2").iterdir()) for name in ("ours", "theirs")]
    assert [each.name for each in files[0]] == [each.name for each in files[1]]
    assert not any(b"knaplab" in each.read_bytes() for each in files[0])

    kt.checkpoint(resumed := make(output_dir="resumed"), peak=limit)
    found = run(resumed, resume_from_checkpoint="ours/checkpoint-2")
    assert len(found.peaks) == 4
    assert max(found.peaks) <= limit
    torch.testing.assert_close(found.weights, expected.weights)

    ours.save_model("saved")
    without = "import sys; sys.modules['knaplab'] = None; import transformers as hf; "
    load = "hf.LlamaForCausalLM.from_pretrained('saved')"
    subprocess.run([sys.executable, "-c", without + load], check=True)


@pytest.mark.slow
def test_ddp_and_fsdp2_on_two_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[3])
    (*first, recipe), (*second, _) = on_two_ranks("tests.pytorch.trainers.ranks", tmp_path)
    assert (recipe["shards"], recipe["warnings"]) == (2, [])
    assert recipe["peak"] == pytest.approx(recipe["predicted"], rel=0.1)
    for mine, theirs in zip(first, second, strict=True):
        assert mine["plan"] == theirs["plan"]
        share = 0.75 if "FSDP2" in mine["name"] else 0.99  # Its account of FSDP2 errs high.
        assert share * mine["predicted"] <= mine["peak"] <= mine["limit"] < mine["without"], mine
        assert mine["shards"] == 1 + ("FSDP2" in mine["name"])
        assert mine["losses"][0] == pytest.approx(mine["losses"][1], rel=1e-4)
        assert (mine["summaries"], theirs["summaries"]) == (1, 0)
        assert mine["warnings"] == theirs["warnings"] == []

"""Chunks and tiles as a part of a plan: the option, the file, the code and later steps."""

import copy
import json
import re
import subprocess
import sys

import pytest
import torch

import knaplab
import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory
from knaplab.peak.checkpoints.plan import read_plan
from tests.pytorch.runtime.models import SAMPLE, assert_agrees, assert_holds, gpt, lowest, shifted
from tests.pytorch.training import peak, told

pytestmark = [
    pytest.mark.filterwarnings("error:.*(planned|may not hold)"),
    pytest.mark.usefixtures("few_counts"),
]


def test_by_default_chunks_are_used_only_where_nothing_else_fits():
    model, batch = gpt(tokens=512)
    floor = lowest(model, batch)[0]
    whole = kt.checkpoint(model, batch, peak="min")
    assert not any(whole.splits)
    assert kt.checkpoint(model, batch, peak=whole.limit).blocks == whole.blocks
    assert kt.checkpoint(model, batch, peak=whole.limit, chunks=True).seconds < whole.seconds
    assert kt.checkpoint(model, batch, peak=whole.limit - 1).chunks
    with pytest.raises(OutOfMemory, match=rf"With chunks=True .* \({floor.limit:,} bytes"):
        kt.checkpoint(model, batch, peak=whole.limit - 1, chunks=False)
    with pytest.raises(OutOfMemory, match=rf"\({floor.limit:,} bytes.* with chunks and tiles"):
        kt.checkpoint(model, batch, peak=floor.limit - 1)
    with pytest.raises(InvalidProblem, match="chunks is 8: give True, False or None"):
        kt.checkpoint(model, batch, peak="min", chunks=8)


def test_a_whole_device_and_several_passes():
    model, batch = gpt(tokens=512)
    plan = kt.checkpoint(model, batch, memory="6 MB", passes=2)
    assert plan.chunks

    def step():
        return model(**batch)["loss"] + model(**batch)["loss"]

    assert kt.measure_peak(step, accumulate=True) <= plan.limit < 5e6


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda x, y: shifted(x - x.mean(1, keepdim=True), y), "mean needs all of the logits"),
        (None, "sum needs all of the logits at once. Give the labels, or your loss as loss="),
        (shifted, "'base_model.model.head' draws random numbers"),
    ],
)
def test_a_loss_that_cannot_be_chunked_says_why(loss, reason):
    model, batch = gpt(loss)
    if loss is None:
        del batch["labels"]
    if loss is shifted:
        import peft

        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["head"], lora_dropout=0.1)
        )
    plan, plain = lowest(model, batch)
    assert plan.chunks is None
    assert f"The loss cannot be chunked: {reason}" in repr(plan)
    assert peak(model, batch) <= plan.limit
    assert_agrees(model, plain, batch)


def test_the_text_the_file_the_code_and_the_comparison_are_one_plan(tmp_path):
    model, batch = gpt(tokens=512)
    plan, plain = lowest(model, batch)
    loss = f"{plan.chunks.pieces} chunks of {plan.chunks.rows} rows, from head"
    assert re.search(
        rf"loss: {loss}; tiles: {plan.tiles[0].pieces} in 3 blocks, for .*mlp", repr(plan)
    )
    measured = peak(model, batch)

    knaplab.write(plan, file := tmp_path / "plan.json")
    assert json.loads(file.read_text())["version"] == 4
    assert kt.apply(applied := copy.deepcopy(plain), file).splits == plan.splits
    assert peak(applied, batch) == pytest.approx(measured, rel=0.001)

    (source := tmp_path / "plan.py").write_text(code := plan.code())
    assert "knaplab" not in code.split('"""', 2)[2]
    ruff = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "F", source]
    subprocess.run(ruff, check=True)
    exec(code, names := {})
    names["apply"](exported := copy.deepcopy(plain))
    assert peak(exported, batch) == pytest.approx(measured, rel=0.001)
    assert_agrees(exported, plain, batch)

    comparison = kt.compare(plain, batch, peak="min", chunks=True, repeats=1)
    assert comparison.rows[-1].peak == pytest.approx(measured, rel=0.001)
    assert loss in repr(comparison).splitlines()[-1]


@pytest.mark.parametrize("version", [3, 4])
def test_a_stored_plan_with_chunks_opens(version):
    model, batch = gpt(tokens=512)
    plain, plan = copy.deepcopy(model), kt.apply(model, SAMPLE.with_stem(f"sample_plan_{version}"))
    assert bool(plan.signature.inputs) == (version == 4)
    assert plan.chunks.head == "head"
    assert len(plan.tiles) == 3
    assert_holds(plan, model, batch)
    assert_agrees(model, plain, batch)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (r'"rows": \d+', '"rows": 0', '"rows" is 0'),
        ('"head": "head"', '"head": "blocks.0.mlp"', "outside the blocks"),
        ('"head": "head"', '"head": "tail"', "splits 'tail', and the model has no such module"),
        ('"block": "blocks.1"', '"block": "blocks.0"', "listed twice"),
        ('"block": "blocks.1"', '"block": "norm"', "no block of the plan"),
        ('"mlp"]', '"mlp", "mlp.0"]', "do not overlap"),
        ('"mlp"]', '"ffn"]', "splits 'blocks.0.ffn'"),
    ],
)
def test_edited_splits_are_refused(old, new, message, tmp_path):
    (file := tmp_path / "plan.json").write_text(re.sub(old, new, SAMPLE.read_text()))
    with pytest.raises(InvalidProblem, match=message):
        kt.apply(gpt()[0], file)
    assert read_plan(SAMPLE).tiles


def test_a_larger_batch_is_planned_anew_with_chunks():
    model, batch = gpt(tokens=1024)
    short = {name: tensor[:, :256] for name, tensor in batch.items()}
    plain, plan = copy.deepcopy(model), kt.checkpoint(model, short, peak="7 MB")
    assert not any(plan.splits)
    with told("planned anew"):
        for each in (batch, short, batch):
            assert peak(model, each) <= plan.limit
            assert_agrees(model, plain, each)


def test_a_step_that_needs_the_logits_is_told():
    model, batch = gpt(tokens=512)
    plain = copy.deepcopy(model)
    kt.apply(model, SAMPLE)
    del batch["labels"]
    with told("labels is left out.* may not hold", "sum needs .* of logits at once"):
        assert_agrees(model, plain, batch)


def test_the_meta_device_gives_the_same_pieces():
    model, batch = gpt(tokens=512)
    plan, plain = lowest(model, batch)
    meta = {name: tensor.to("meta") for name, tensor in batch.items()}
    assert lowest(plain.to("meta"), meta)[0].splits == plan.splits


@pytest.mark.parametrize("is_exported", [False, True])
def test_chunks_and_tiles_outlast_the_compiler(is_exported):
    model, batch = gpt(tokens=512)
    plain, plan = copy.deepcopy(model), read_plan(SAMPLE)
    if is_exported:
        exec(plan.code(), names := {})
        names["apply"](model)
    else:
        kt.apply(model, plan)
    torch.compiler.reset()
    model.compile(backend="aot_eager")
    with told(*["torch.compile, chunks and tiles run outside the graph;"] * (not is_exported)):
        assert_agrees(model, plain, batch)
        assert_holds(plan, model, batch)


def test_one_whole_graph_has_no_room_for_pieces_and_says_so():
    model, batch = gpt(tokens=512)
    plain = copy.deepcopy(model)
    kt.apply(model, SAMPLE)
    torch.compiler.reset()
    model.compile(backend="aot_eager", fullgraph=True)
    with told("fullgraph=True drops chunks and tiles.*may not hold"):
        assert_agrees(model, plain, batch)

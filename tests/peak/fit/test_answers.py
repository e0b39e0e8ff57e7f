"""Answers for the bundled models, which need no torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import knaplab
from knaplab import InvalidProblem, OutOfMemory
from knaplab.cli import main
from knaplab.peak.catalogue import CARDS
from knaplab.peak.checkpoints.plan import read_plan
from knaplab.peak.fit import Answer, Question, bundled_model, model_names
from knaplab.peak.fit.families import FOLDER

PUBLISHED_PARAMETERS = {
    "llama3.2-1b": 1_235_814_400,
    "llama3.2-3b": 3_212_749_824,
    "llama3-8b": 8_030_261_248,
    "llama3.1-8b": 8_030_261_248,
    "llama3.1-70b": 70_553_706_496,
    "qwen2.5-7b": 7_615_616_512,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-0.6b": 596_049_920,
    "qwen3-8b": 8_190_735_360,
    "mistral-7b": 7_248_023_552,
    "gemma3-1b": 999_885_952,
    "gpt2": 124_439_808,
    "bert-base": 109_514_298,
    "vit-base": 86_567_656,
}


def ask(name, *args, **dials):
    return Answer(bundled_model(name), Question(*args, **dials))


@pytest.mark.parametrize("name", model_names())
def test_each_bundled_model_has_its_size_and_a_verdict_that_follows_from_its_figures(name):
    free = ask(name, "10 TB", 4, 512, optimizer="adamw-fused")
    assert free.planner.trace.parameters() == PUBLISHED_PARAMETERS[name]
    assert (free.recompute, free.bytes) == (0, free.bytes_without_checkpoints)
    for share in (0.5, 0.9, 1.0, 1.2):
        answer = free.but(memory=int(share * free.bytes))
        assert answer.fits == (answer.bytes + answer.device.reserve <= answer.question.memory)
        assert answer.model.title in answer.sentence(with_change=False)
        assert sum(answer.parts.values()) == answer.bytes
        assert ("does not fit" not in answer.sentence(with_change=False)) == answer.fits


def test_the_templates_are_small():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 4e6


def test_the_published_measurement():
    estimate = ask("llama3.2-3b", "80 GiB", 2, 4096, accumulate=False).bytes_without_checkpoints
    assert estimate == pytest.approx(60.0 * 2**30, rel=0.05)


def test_the_largest_batch_and_length_fit_and_one_more_does_not():
    answer = ask("qwen3-0.6b", "12 GB", 2, 1000)
    assert [answer.but(batch=answer.largest_batch + more).fits for more in (0, 1)] == [True, False]
    assert [answer.but(tokens=answer.longest_tokens + n).fits for n in (0, 1)] == [True, False]
    assert (ask("gpt2", "80 GB").longest_tokens, ask("vit-base", "80 GB").longest_tokens) == (
        1024,
        None,
    )


def test_the_smallest_card_fits_and_no_smaller_one_does():
    answer = ask("llama3.2-3b", "1 GB", 2, 4096)
    fitting = [name for name in CARDS if answer.but(memory=name).fits]
    assert answer.smallest_card == fitting[0] == "A100-40GB"
    assert ask("llama3.1-70b", "1 GB").smallest_card is None


def test_a_card_has_its_own_bytes_and_kernels():
    t4 = ask("llama3.2-1b", "nvidia t4", 1, 4096, lora=8)
    newer = t4.but(memory=15_640_000_001)
    assert (t4.question.card, t4.question.memory, newer.question.card) == ("T4", 15_640_000_000, "")
    scores = 16 * 32 * 4096**2 * 4  # For each layer and head, in float32.
    assert t4.bytes_without_checkpoints - newer.bytes_without_checkpoints > scores
    assert t4.but(batch=2).question.card == "T4"


@pytest.mark.parametrize(
    ("name", "tokens", "keeps_scores"),
    [("llama3.2-1b", 4096, True), ("gemma3-1b", 4096, True), ("gpt2", 1024, False)],
)
def test_padded_batches_are_planned_for_one_that_needs_no_padding(name, tokens, keeps_scores):
    padded = ask(name, "T4", 2, tokens, precision="fp16", lora=8, padded=True)
    full, newer = padded.but(padded=False), padded.but(memory="L4")
    assert padded.bytes_without_checkpoints >= full.bytes_without_checkpoints
    assert (padded.bytes_without_checkpoints > newer.bytes_without_checkpoints) == keeps_scores
    assert ("happens to need no padding" in " ".join(padded.assumptions())) == keeps_scores


def test_precisions_keep_weights_in_their_own_widths():
    weights, adapters = PUBLISHED_PARAMETERS["llama3.2-1b"], 16 * 8 * (2048 + 2048 + 2048 + 512)
    widths = {"bf16": (2, 2), "bf16-autocast": (2, 2), "fp16": (4, 2)}
    for precision, (trained, frozen) in widths.items():
        answer = ask("llama3.2-1b", "1 TB", precision=precision)
        assert answer.parts["weights"] == trained * weights
        lora = answer.but(lora=8, lora_targets=["v_proj", "q_proj"])
        assert lora.parts["weights"] == frozen * weights + 4 * adapters


def test_chunks_are_used_if_nothing_else_fits_or_if_they_are_allowed():
    answer = ask("llama3.1-8b", "A100-40GB", 1, 32_000, lora=16)
    assert (answer.fits, answer.but(chunks=False).fits) == (True, False)
    plan = answer.plan()
    assert plan.chunks == answer.splits.chunks is not None
    assert (plan.peak, plan.seconds, plan.recompute) == (
        answer.usage.peak,
        answer.seconds,
        answer.recompute,
    )
    assert answer.bytes < answer.but(chunks=False).bytes <= answer.bytes_with_all_checkpoints
    shorter = answer.but(tokens=8000)
    assert not shorter.splits.chunks
    assert shorter.but(chunks=True).seconds < shorter.seconds


@pytest.mark.parametrize(
    ("dials", "routes"),
    [
        ({"memory": "80 GB", "batch": 99, "tokens": 4096, "optimizer": "sgd"}, ["a batch of "]),
        ({"memory": "80 GB", "tokens": 2048}, ["fused AdamW", "LoRA of rank 16", "the H200"]),
        ({"memory": "24 GB"}, ["LoRA of rank 16", "4-bit QLoRA of rank 16", "the H200"]),
        ({"memory": "T4", "batch": 64, "chunks": False}, ["4-bit QLoRA of rank 16 with "]),
        ({"memory": "2 GB", "lora": 8}, ["4-bit weights on the T4", "the L4"]),
        (
            {"memory": "T4", "tokens": 8192, "lora": 16, "quantize": "4bit"},
            ["3,981 tokens", "the L4"],
        ),
    ],
)
def test_what_does_not_fit_offers_routes_that_do(dials, routes):
    answer = ask("llama3-8b", **dials)
    assert f"the nearest change that fits is {routes[0]}" in answer.sentence()
    assert [
        found.words[: len(words)] for found, words in zip(answer.routes, routes, strict=False)
    ] == routes
    assert all(answer.but(**route.changes).fits for route in answer.routes)
    with pytest.raises(OutOfMemory, match="does not fit"):
        answer.plan()


def test_the_optimizers_update_is_named():
    assert ask("llama3-8b", "80 GB", 1, 2048).parts["optimizer's update"] == 2 * 8_030_261_248


def test_the_largest_question_does_not_overflow():
    answer = ask("llama3.1-70b", "T4", 65_536, 131_072, chunks=False)
    assert not answer.fits
    assert answer.bytes_without_checkpoints > answer.bytes_with_all_checkpoints > 10**15


def test_with_no_memory_the_answer_is_for_the_smallest_card(capsys):
    assert main(["fit", "llama3.2-1b", "--lora", "8", "--tokens", "max", "--json"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert fields["fits"]
    assert fields["smallest_card"] == fields["question"]["card"] != "T4"
    assert fields["longest_tokens"] == fields["question"]["tokens"] == 131_072


def test_the_command_needs_no_torch(tmp_path):
    code = "import sys; sys.modules['torch'] = None; from knaplab.cli import main; sys.exit(main())"
    flags = ["fit", "llama3.2-3b", "--memory", "48G", "--batch", "2", "--tokens", "4096", "--json"]
    printed = subprocess.check_output(
        [sys.executable, "-c", code, *flags, "-o", tmp_path / "p.json"]
    )
    fields, answer = json.loads(printed), ask("llama3.2-3b", "48 GB", 2, 4096)
    for name in ("fits", "bytes", "bytes_without_checkpoints", "recompute", "largest_batch"):
        assert fields[name] == getattr(answer, name)
    assert read_plan(tmp_path / "p.json") == answer.plan()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("gpt2 --device cpu", "Give the memory"),
        ("gpt2 --memory A100", "A100-80GB"),
        ("gpt2 --memory T4 --device cpu", "T4 is a GPU"),
        ("llama3-8b --quantize 4bit", "train LoRA instead"),
        ("llama3-8b --lora-dropout 0.1", "--lora-dropout needs LoRA"),
        ("llama3-8b --lora 8 --lora-dropout 1", "dropout is 1.0"),
        ("llama3-8b --lora 8 --lora-targets q_proj;", "targets are 'q_proj;'"),
        ("llama3-8b --images 2", "takes no images"),
        ("vit-base --tokens max", "needs a length that can vary"),
        ("llama3:8b", "nearest bundled names are llama3-8b"),
        ("gpt2 --memory 24", "memory is 24 bytes"),
        ("gpt2 --memory 24G --tokens 2000", "at most 1,024 tokens"),
        ("gpt2 --memory 24G --batch 0", "batch is 0"),
        ("gpt2 --memory 24G --optimizer lion", "choose from adamw"),
        ("gpt2 --memory 24G -o plan.csv", ".json or .py"),
        ("missing.json --memory 24G", "No such file"),
        ("a/b/c --memory 24G", "no Hugging Face name"),
    ],
)
def test_bad_input_is_named(flags, message, capsys):
    assert main(["fit", *flags.split()]) == 2
    assert message in capsys.readouterr().err


SAMPLE = Path(__file__).parents[2] / "peak/checkpoints/samples/sample_plan.json"


def test_a_stored_plan_opens_whole(tmp_path):
    """Users have such files: add samples, and never rewrite this one."""
    plan = read_plan(SAMPLE)
    assert (plan.title, len(plan.blocks), plan.device.memory) == ("GPT-2", 12, 4 * 10**9)
    knaplab.write(plan, tmp_path / "again.json")
    stored, again = (json.loads(path.read_text()) for path in (SAMPLE, tmp_path / "again.json"))
    assert again == stored | {"version": 4, "signature": None, "chunks": None, "tiles": []}
    assert read_plan(tmp_path / "again.json") == plan
    compile(plan.code(), "plan", "exec")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peak": "1"}, '"peak" has .*: give a whole number'),
        ({"blocks": [{}]}, '"path"'),
        ({"kind": "step"}, "of the kind"),
        ({"version": 5}, "upgrade"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, change, message):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(InvalidProblem, match=f"plan.json: .*{message}"):
        read_plan(tmp_path / "plan.json")


def test_a_leaner_method_is_offered_only_where_it_helps():
    large = ask("llama3.1-70b", memory="RTX-4090").routes
    assert [route.words for route in large] == [
        "4-bit QLoRA of rank 16 on the RTX-A6000",
        "the A100-80GB with FSDP2 over 16 devices",
    ]
    assert not any("lora" in r.changes for r in ask("vit-base", memory="T4", batch=4000).routes)


def test_the_terminal_says_when_chunks_would_recompute_less(capsys):
    asked = ["fit", "llama3.2-3b", "--memory", "48 GB", "--batch", "2", "--tokens", "4096"]
    for flags, is_said in (([], True), (["--chunks"], False), (["--no-chunks"], False)):
        assert main([*asked, *flags]) == 0
        assert ("only 1.3% is recomputed" in capsys.readouterr().out) == is_said

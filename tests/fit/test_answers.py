"""Answers for the bundled models, which need no torch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import knaplab
from knaplab import InvalidProblem, OutOfMemory
from knaplab.cli import main
from knaplab.peak.checkpoints import read_plan
from knaplab.peak.fit import Answer, Question, bundled_model, model_names
from knaplab.peak.fit.models import FOLDER
from knaplab.units import parse_size

PUBLISHED_PARAMETERS = {
    "llama3.2-1b": 1_235_814_400,
    "llama3.2-3b": 3_212_749_824,
    "llama3-8b": 8_030_261_248,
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
    assert free.planning.record.parameters() == PUBLISHED_PARAMETERS[name]
    assert (free.recompute, free.bytes) == (0, free.bytes_without_checkpoints)
    for share in (0.5, 0.9, 1.0, 1.2):
        answer = free.but(memory=int(share * free.bytes))
        assert answer.fits == (answer.bytes + answer.device.reserve <= answer.question.memory)
        assert sum(answer.parts.values()) == answer.bytes
        assert ("does not fit" not in answer.sentence(with_change=False)) == answer.fits


def test_the_records_are_small():
    assert sum(path.stat().st_size for path in FOLDER.iterdir()) < 2e6


def test_the_published_measurement():
    estimate = ask("llama3.2-3b", "80 GiB", 2, 4096, accumulate=False).bytes_without_checkpoints
    assert estimate == pytest.approx(60.0 * 2**30, rel=0.05)


def test_the_largest_batch_fits_and_one_more_does_not():
    answer = ask("qwen3-0.6b", "24 GB", 1, 1000)
    assert [answer.but(batch=answer.largest_batch + more).fits for more in (0, 1)] == [True, False]


@pytest.mark.parametrize(
    ("dials", "change"),
    [
        ({"memory": "80 GB", "batch": 64, "optimizer": "sgd"}, "a batch of "),
        ({"memory": "80 GB"}, "fused AdamW"),
        ({"memory": "24 GB"}, "LoRA of rank 16"),
        ({"memory": "12 GB"}, "FSDP2 over 16 devices"),
        ({"memory": "2 GB"}, "a device of "),
    ],
)
def test_what_does_not_fit_names_the_nearest_change(dials, change):
    answer = ask("llama3-8b", **dials)
    assert f"the nearest change that fits is {change}" in answer.sentence()
    with pytest.raises(OutOfMemory, match="does not fit"):
        answer.plan()
    if "device of" in change:
        assert answer.but(memory=parse_size(answer.nearest_change[12:], "memory")).fits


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
        ("gpt2", "Give the memory"),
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


SAMPLE = Path(__file__).with_name("sample_plan.json")


def test_a_stored_plan_opens_whole(tmp_path):
    """Users have such files: add samples, and never rewrite this one."""
    plan = read_plan(SAMPLE)
    assert (plan.title, len(plan.blocks), plan.device.memory) == ("GPT-2", 12, 4 * 10**9)
    knaplab.write(plan, tmp_path / "again.json")
    stored, again = (json.loads(path.read_text()) for path in (SAMPLE, tmp_path / "again.json"))
    assert {key: again[key] for key in stored} == stored
    compile(plan.code(), "plan", "exec")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"peak": "1"}, '"peak" is missing or wrong'),
        ({"blocks": [{}]}, '"path"'),
        ({"kind": "step"}, "of the kind"),
        ({"version": 4}, "upgrade"),
    ],
)
def test_a_damaged_plan_is_refused(tmp_path, change, message):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(SAMPLE.read_text()) | change))
    with pytest.raises(InvalidProblem, match=f"plan.json: .*{message}"):
        read_plan(tmp_path / "plan.json")

"""Estimates against real training, and models that are not bundled."""

import http.server
import json
import os
import random
import subprocess
import sys
import threading
import warnings
from dataclasses import replace
from statistics import median

import pytest

pytest.importorskip("torch")

import torch

import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory, PlanWarning
from knaplab.cli import main
from knaplab.peak.checkpoints.choices import Splits
from knaplab.peak.checkpoints.plan import read_plan
from knaplab.peak.checkpoints.planner import Planner
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.fit import Answer, Question, loading, traced_model
from knaplab.peak.fit.families import FAMILIES
from knaplab.peak.fit.models import configured
from knaplab.pytorch import building
from knaplab.pytorch.fit_accuracy import (
    OPTIONS,
    PUBLISHED_RUNS,
    SMALL,
    real_error,
    real_model,
    really_used,
    some_member,
    template_errors,
    traced_here,
)
from knaplab.pytorch.trace import template_tracer

LONG = [pytest.mark.slow, pytest.mark.long]
NARROW = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "vocab_size": 500}
LLAVA = {
    "model_type": "llava",
    "image_token_index": 499,
    "text_config": NARROW | {"model_type": "llama", "num_hidden_layers": 3},
    "vision_config": NARROW
    | {
        "model_type": "clip_vision_model",
        "num_hidden_layers": 2,
        "image_size": 64,
        "patch_size": 8,
    },
}
EXPERTS = NARROW | {"model_type": "qwen3_moe", "num_hidden_layers": 3, "num_key_value_heads": 2}
EXPERTS |= {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 256}


@pytest.mark.parametrize(
    ("config", "dials"),
    [
        (SMALL["Llama"], {"precision": "mixed"}),
        (SMALL["GPT-2"], {"precision": "fp32"}),
        (SMALL["BERT"], {"precision": "fp32", "lora": 4}),
        (SMALL["ViT"], {"precision": "fp32"}),
        (EXPERTS, {"precision": "fp32", "lora": 4, "chunks": True}),
        *((SMALL["Llama"], OPTIONS[name]) for name in ("QLoRA", "Padded", "Chunks and tiles")),
    ],
    ids=lambda each: each.get("model_type") or " ".join(each),
)
def test_the_estimate_is_what_real_steps_take(config, dials):
    asked = Question("1 TB", 3, 100, kernels="cpu", **dials)
    assert abs(real_error(config, asked, traced_here(config, asked))) < 0.03


def test_an_estimate_in_16_bits_is_high_by_no_more_than_a_products_sums():
    asked = Question("1 TB", 3, kernels="cpu")
    estimate = Answer(traced_here(SMALL["ViT"], asked), asked).bytes
    with torch.backends.mkldnn.flags(enabled=False):  # Its scratch memory differs by processor.
        real = really_used(SMALL["ViT"], asked)
    sums = 4 * 3 * 65 * SMALL["ViT"]["intermediate_size"]
    assert 0 < estimate - real < 1.1 * sums


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_an_estimate_in_16_bits_covers_a_processor_that_sums_in_float32():
    code = (
        "from knaplab.pytorch.fit_accuracy import *\n"
        "asked = Question('1 TB', 32, kernels='cpu')\n"
        "print(real_error(SMALL['ViT'], asked, traced_here(SMALL['ViT'], asked)))"
    )
    limited = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE", "OMP_NUM_THREADS": "1"}
    error = subprocess.check_output([sys.executable, "-c", code], env=limited, text=True)
    assert abs(float(error)) < 0.01


@pytest.mark.parametrize(("precision", "is_warned"), [("mixed", True), ("fp32", False)])
def test_an_answer_for_a_cpu_says_that_16_bits_can_take_more(precision, is_warned):
    asked = Question("1 GB", 1, 100, precision, kernels="cpu")
    said = " ".join(Answer(traced_here(SMALL["ViT"], asked), asked).assumptions())
    assert ("depends on the processor" in said) == is_warned


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_template_is_a_fresh_trace_of_another_member(kind):
    model, asked = some_member(kind, random.Random(kind))
    layers = {"num_hidden_layers": max(2, model.config["num_hidden_layers"])}
    errors = template_errors(configured(kind, json.dumps(model.config | layers).encode()), asked)
    assert -0.005 < min(errors) <= max(errors) < 0.01


@pytest.mark.parametrize("kind", ["bert", "gpt2", "gemma2"])
def test_a_model_of_one_layer_is_estimated_at_most_one_hidden_state_too_high(kind):
    """A template frees the first layer's input in the second layer, which this model lacks."""
    model, asked = some_member(kind, random.Random(kind))
    variant, shape = model.variant(asked), template_tracer.Shape(asked.batch, asked.tokens)
    tracer = template_tracer.Tracer(model.config, variant, asked.lora)
    assert tracer.config.num_hidden_layers == 1
    traces = model.step(asked).trace(Splits()), tracer.trace(variant, shape, Splits())
    ours, real = (Planner(each, Loop()).peak_without_checkpoints for each in traces)
    assert 0 <= ours - real <= 4 * asked.batch * asked.tokens * tracer.config.hidden_size
    errors = template_errors(model, asked)  # With chunks and tiles too.
    assert -0.005 < min(errors) <= max(errors) < 0.02


def test_a_bundled_plan_applies_to_the_real_model():
    config = SMALL["Llama"] | {"max_position_embeddings": 8192}
    asked = Question("1.1 GB", 4, 4096, lora=8, quantize="4bit", chunks=True)
    plan = Answer(configured("small", json.dumps(config).encode()), asked).plan()
    assert kt.apply(real_model(config, asked), plan).recompute > 0


def test_a_plan_for_whisper_applies_to_the_loaded_model(tmp_path):
    config = {"model_type": "whisper", "d_model": 48, "encoder_layers": 2, "decoder_layers": 2}
    asked = Question("1 GB", 1, 32, "fp32", kernels="cpu")
    (built := real_model(config, asked)).save_pretrained(tmp_path)
    loaded = type(built).from_pretrained(tmp_path)
    plan = kt.apply(loaded, Answer(traced_here(config, asked), asked).plan())
    assert plan.model.gradient_bytes == sum(each.nbytes for each in loaded.parameters())


def test_only_a_few_layers_of_a_deep_model_are_traced(monkeypatch):
    depths, watched = [], template_tracer.traced_pass

    def counting(model, batch, paths, *args, **kwargs):
        depths.append(len(paths))
        return watched(model, batch, paths, *args, **kwargs)

    config = NARROW | {"model_type": "phi3", "num_hidden_layers": 9, "pad_token_id": 0}
    asked = Question("1 GB", 2, 77, "fp32", kernels="cpu")
    with monkeypatch.context() as patched:
        patched.setattr(template_tracer, "traced_pass", counting)
        model = traced_here(config, asked)
    assert max(depths) == 3
    other = Answer(model, asked).but(batch=5, tokens=1000).question
    assert template_errors(model, other) == pytest.approx([0] * 6, abs=1e-3)


def test_images_are_counted():
    asked = Question("1 GB", 3, 200, "fp32", kernels="cpu", images=2)
    answer = Answer(model := traced_here(LLAVA, asked), asked)
    real, ids = real_model(LLAVA, asked), torch.ones(3, 200, dtype=torch.long)
    ids[:, :128] = 499
    batch = {"input_ids": ids, "labels": ids, "pixel_values": torch.zeros(6, 3, 64, 64)}
    peak = kt.checkpoint(real, batch, peak="1 GB").peak
    assert answer.planner.peak_without_checkpoints == pytest.approx(peak, rel=0.03)
    assert "each with 2 images" in answer.snippet()
    assert not model.knows(Question("1 GB", 3, 200, "fp32", kernels="cpu", images=1))
    with pytest.raises(InvalidProblem, match=r"takes 64 of a sequence's tokens: give at least 129"):
        answer.but(tokens=128)


def qwen_vl(kind):
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    text = NARROW | {"num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 16}
    text |= {"rope_parameters": rope | {"partial_rotary_factor": 1.0}}
    text |= dict.fromkeys(("bos_token_id", "eos_token_id"), 0)
    vision = {"depth": 3, "num_heads": 2, "patch_size": 8, "hidden_size": 64, "embed_dim": 64}
    vision |= {"intermediate_size": 256, "out_hidden_size": 64, "window_size": 32}
    vision |= {"fullatt_block_indexes": [2], "deepstack_visual_indexes": [0, 1]}
    if kind != "qwen2_5_vl":
        del vision["window_size"]
    return {"model_type": kind, "image_token_id": 499, "text_config": text, "vision_config": vision}


@pytest.mark.parametrize(
    "kind",
    [
        "qwen2_5_vl",
        *(pytest.param(each, marks=LONG) for each in ("qwen2_vl", "qwen3_vl", "qwen3_5")),
    ],
)
def test_qwens_images_are_counted_at_their_size(kind):
    asked = Question("1 GB", 3, 200, "fp32", kernels="cpu", images=2, image_size=130)
    answer = Answer(model := traced_here(qwen_vl(kind), asked), asked)
    real, ids = real_model(qwen_vl(kind), asked), torch.ones(3, 200, dtype=torch.long)
    ids[:, :64] = ids[:, 65:129] = 499
    batch = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 499).long()}
    batch |= {"pixel_values": torch.zeros(6 * 256, 384)}
    batch |= {"image_grid_thw": torch.tensor([[1, 16, 16]] * 6), "use_cache": False}
    peak = kt.measure_peak(real, accumulate=True, **batch)
    assert answer.planner.peak_without_checkpoints == pytest.approx(peak, rel=0.03)
    assert "each with 2 images of 130 x 130 pixels" in answer.snippet()
    assert not model.knows(replace(asked, image_size=112))
    tight = answer.but(memory=int(0.7 * (answer.bytes + answer.reserve)))
    plan = kt.apply(real, tight.plan())
    with warnings.catch_warnings(action="error", category=PlanWarning):
        assert kt.measure_peak(real, accumulate=True, **batch) <= plan.limit


def test_a_model_with_inputs_that_are_not_supplied_is_answered_for_text_alone():
    model = traced_here({"model_type": "qwen2_audio"}, asked := Question("10 TB", images=None))
    with pytest.raises(InvalidProblem, match="also takes images or sound"):
        Answer(model, Question("10 TB", images=1))
    assert ", on text alone," in Answer(model, asked).sentence()


@pytest.mark.parametrize(
    "config",
    [
        {
            "model_type": "opt",
            "num_hidden_layers": 2,
        },  # It counts positions along a mask of floats.
        {"model_type": "cpmant", "num_hidden_layers": 2},  # It passes use_cache by position.
    ],
    ids=lambda config: config["model_type"],
)
def test_models_with_habits_of_their_own_are_answered(config):
    asked = Question("1 TB", 8, 256, kernels="cpu")
    assert Answer(traced_here(config, asked), asked).fits


@pytest.mark.parametrize(
    ("config", "lora", "reason"),
    [
        ({"model_type": "phimoe"}, 4, "fails once LoRA wraps these layers .* --lora-targets"),
        ({"model_type": "xmod"}, 0, "its own code fails .*Input language unknown"),
        ({"model_type": "jetmoe"}, 0, "reads the values of a tensor"),
    ],
    ids=["phimoe", "xmod", "jetmoe"],
)
def test_a_refusal_gives_the_true_reason(config, lora, reason):
    with pytest.raises(InvalidProblem, match=reason):
        traced_here(config | {"num_hidden_layers": 2}, Question("1 TB", 1, 64, lora=lora))


SCANS = {
    "a loop over chunks": pytest.param({"model_type": "qwen3_5_text"}, marks=LONG),
    "padding to a chunk": {"model_type": "nemotron_h"},
}


@pytest.mark.parametrize("config", SCANS.values(), ids=SCANS)
def test_a_scan_is_not_extrapolated_to_other_lengths(config):
    asked = Question("H100", 1, 128, images=0)
    answer = Answer(model := traced_here(config, asked), asked)
    assert not model.knows(replace(asked, tokens=2048))
    assert answer.longest_tokens is None
    assert "for 128 tokens alone" in " ".join(answer.assumptions())


def test_layers_whose_types_are_derived_are_shortened_too():
    config = NARROW | {"model_type": "jamba", "num_key_value_heads": 2, "num_experts": 2}
    asked = Question("1 GB", 2, 16, "fp32")
    variant = configured("", json.dumps(config).encode()).variant(asked)
    tracer = template_tracer.Tracer(config, variant, 0, lambda stack: stack.samples)
    assert tracer.paths == tracer.layers == [f"model.layers.{n}" for n in range(4)]
    assert len(tracer.trace(variant, template_tracer.Shape(2, 16), Splits()).structure.calls) == 4


def test_a_refusal_for_the_shape_does_not_trace_every_layer(monkeypatch):
    depths, watched = [], template_tracer.traced_pass

    def counting(model, batch, paths, *args, **kwargs):
        depths.append(len(paths))
        return watched(model, batch, paths, *args, **kwargs)

    monkeypatch.setattr(template_tracer, "traced_pass", counting)
    with pytest.raises(InvalidProblem, match="follow no formula, and at a batch of 1"):
        traced_here({"model_type": "gpt_neox_japanese"}, Question("H100", 1, 128, lora=8))
    assert max(depths) <= 4


def test_a_model_with_no_longest_sequence_still_has_tokens():
    asked = Question("1 TB", 1, 100, kernels="cpu")
    answer = Answer(traced_here({"model_type": "xlnet", "n_layer": 2}, asked), asked)
    scores = 16 * 10_000**2 * 2
    assert answer.but(tokens=10_000).bytes_without_checkpoints > answer.bytes + 2 * scores


def test_default_targets_that_peft_refuses_are_answered_with_the_flag():
    config = {"model_type": "falcon_mamba", "num_hidden_layers": 2, "hidden_size": 32}
    with pytest.raises(InvalidProblem, match=r"out_proj.*--lora-targets"):
        traced_here(config, Question("1 GB", tokens=16, lora=4))


def test_a_target_that_names_no_layer_is_refused():
    with pytest.raises(InvalidProblem, match="'w_proj' names no layer"):
        traced_here(SMALL["Llama"], Question("1 GB", lora=4, lora_targets="q_proj,w_proj"))


@pytest.mark.slow
def test_a_downloaded_plan_really_trains_within_its_limit(tmp_path, capsys):
    config = SMALL["Llama"] | {
        "auto_map": {"AutoConfig": "theirs.Config"},
        "attn_implementation": "their/kernel",
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--memory 40MB --batch 4 --tokens 200 --precision fp32 --device cpu"
    flags += f" --json -o {tmp_path}/plan.json"
    assert main(["fit", str(tmp_path), *flags.split()]) == 0
    answer, asked = json.loads(capsys.readouterr().out), Question("40 MB", 4, 200, "fp32")
    used = really_used(SMALL["Llama"], asked, lambda model: kt.apply(model, tmp_path / "plan.json"))
    plan = read_plan(tmp_path / "plan.json")
    assert used <= 40e6 - plan.device.reserve < 0.9 * really_used(SMALL["Llama"], asked)
    assert answer["bytes"] == pytest.approx(used, rel=0.03)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A stand-in for the Hub, which keeps the paths that were asked for."""
    asked, body = [], json.dumps(SMALL["Llama"]).encode()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            error = {"gated": "GatedRepo", "unknown": "RepoNotFound"}.get(self.path.split("/")[2])
            error = "RepoNotFound" if "someone" not in self.path else error
            self.send_response(403 if error == "GatedRepo" else 404 if error else 200)
            headers = (
                {"X-Error-Code": error} if error else {"ETag": '"1"', "X-Repo-Commit": "0" * 40}
            )
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield asked
        server.shutdown()


def test_only_a_configuration_is_fetched_and_a_family_needs_no_torch(hub):
    code = "import sys; sys.modules['torch'] = None; from knaplab.cli import main; sys.exit(main())"
    assert b"It fits" in subprocess.check_output(
        [sys.executable, "-c", code, "fit", "someone/open"]
    )
    assert {path for path in hub if "someone" in path} == {"/someone/open/resolve/main/config.json"}


@pytest.mark.parametrize(
    ("name", "message"), [("someone/gated", "is gated"), ("someone/unknown", "unknown or private")]
)
def test_a_model_that_cannot_be_fetched_says_why(hub, name, message):
    with pytest.raises(InvalidProblem, match=f"{message}.*give its config.json"):
        traced_model(name, Question("1 GB"))


def test_a_mistyped_name_lists_the_near_ones(hub):
    with pytest.raises(InvalidProblem, match=r"nearest bundled names are llama3-8b, llama3\.1-8b"):
        traced_model("lama3-8b", Question("1 GB"))


def test_published_runs_on_gpus():
    errors = [abs(run.estimate() / run.bytes - 1) for run in PUBLISHED_RUNS]
    assert median(errors) < 0.03
    assert max(errors) < 0.1


def test_an_unknown_type_is_refused_without_running_its_code():
    with pytest.raises(InvalidProblem, match="never runs a model's own code"):
        building.config_of({"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}})


@pytest.mark.parametrize(
    ("limit", "error"), [("TRACE_SECONDS", InvalidProblem), ("TRACE_BYTES", OutOfMemory)]
)
def test_a_trace_has_limits(monkeypatch, limit, error):
    monkeypatch.setattr(loading, limit, 0)
    with pytest.raises(error, match="Tracing took more than 0"):
        traced_model("gpt2", Question("1 GB", kernels="cpu"))


DEEP = NARROW | {"model_type": "llama", "num_hidden_layers": 12}
LATE_LAYERS_KEPT = {
    "load_in_4bit": True,
    "bnb_4bit_compute_dtype": "bfloat16",
    "llm_int8_skip_modules": ["lm_head", *(f"model.layers.{n}.mlp" for n in (4, 6, 7, 8, 10))],
}


@pytest.mark.parametrize(
    ("fields", "dials"),
    [
        ({"quantization_config": LATE_LAYERS_KEPT}, {}),
        ({}, {"lora_targets": "layers.1.mlp.up_proj,layers.7.mlp.up_proj"}),
    ],
    ids=["unquantized", "LoRA"],
)
@pytest.mark.slow
def test_a_setting_that_names_some_layers_counts_for_just_those(fields, dials):
    asked = Question("L4", 2, 100, lora=4, kernels="cuda", **dials)
    model = traced_here(DEEP | fields, asked)
    assert template_errors(model, asked) == pytest.approx([0] * 6, abs=0.005)


def test_a_configuration_that_asks_for_eager_attention_gets_it():
    asked = Question("L4", 2, 2000)
    fused, eager = (
        Answer(traced_here(DEEP | fields, asked), asked).bytes_without_checkpoints
        for fields in ({}, {"attn_implementation": "eager"})
    )
    scores = 2 * 4 * 2000**2
    assert eager - fused > 12 * 4 * scores


@pytest.mark.slow
@pytest.mark.long
def test_the_most_tokens_are_found_when_images_take_more_than_the_default(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(LLAVA))
    options = ["--memory", "20 GB", "--device", "cpu", "--images", "17", "--json"]
    assert main(["fit", str(tmp_path), *options, "--tokens", "max"]) == 0
    assert json.loads(capsys.readouterr().out)["question"]["tokens"] == 2048

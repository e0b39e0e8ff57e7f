"""Estimates against real training, and models that are not bundled."""

import http.server
import json
import threading

import pytest

pytest.importorskip("torch")

import torch

import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory
from knaplab.bench.fit import SMALL, formula_error, really_used, small_model
from knaplab.cli import main
from knaplab.peak.checkpoints import read_plan
from knaplab.peak.fit import Answer, Question, bundled_model, models, traced_model
from knaplab.pytorch.huggingface import configs


@pytest.mark.parametrize(
    ("name", "precision", "rank"),
    [("Llama", "mixed", 0), ("GPT-2", "fp32", 0), ("BERT", "fp32", 4), ("ViT", "bf16", 0)],
)
def test_the_estimate_is_what_real_steps_take(name, precision, rank):
    asked = Question("1 TB", 3, 100, precision, lora=rank, kernels="cpu")
    estimate = Answer(small_model(SMALL[name], [asked.variant]), asked).bytes
    assert estimate == pytest.approx(really_used(SMALL[name], asked), rel=0.03)


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("gemma3-1b", Question("1 GB", 3, 511)),
        ("gemma3-1b", Question("1 GB", 1, 512, "mixed")),
        ("llama3.2-1b", Question("1 GB", 5, 3001, lora=64)),
        ("bert-base", Question("1 GB", 1, 77, "fp32")),
    ],
)
def test_a_bundled_record_is_a_fresh_trace(name, asked):
    assert formula_error(name, asked) < 0.005


def test_a_bundled_plan_applies_to_the_real_model():
    model = bundled_model("llama3.2-1b")
    with torch.device("meta"):
        real = configs.build(configs.config_of(model.config), "bf16", 8)
    assert kt.apply(real, Answer(model, Question("12 GB", 1, 4096, lora=8)).plan()).recompute > 0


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
    asked, body = [], json.dumps(SMALL["ViT"]).encode()

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            error = {"gated": "GatedRepo", "unknown": "RepoNotFound"}.get(self.path.split("/")[2])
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


def test_only_a_configuration_is_fetched(hub):
    asked = Question("1 GB")
    assert Answer(traced_model("someone/open", asked), asked).fits
    assert {path for path in hub if "someone" in path} == {"/someone/open/resolve/main/config.json"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("gated", "is gated"), ("unknown", "unknown or private")]
)
def test_a_model_that_cannot_be_fetched_says_why(hub, name, message):
    with pytest.raises(InvalidProblem, match=f"{message}.*upload its config.json"):
        traced_model(f"someone/{name}", Question("1 GB"))


def test_an_unknown_type_is_refused_without_running_its_code():
    with pytest.raises(InvalidProblem, match="never runs a model's own code"):
        configs.config_of({"model_type": "theirs", "auto_map": {"AutoConfig": "theirs.Config"}})


@pytest.mark.parametrize(
    ("limit", "error"), [("TRACE_SECONDS", InvalidProblem), ("TRACE_BYTES", OutOfMemory)]
)
def test_a_trace_has_limits(monkeypatch, limit, error):
    monkeypatch.setattr(models, limit, 0)
    with pytest.raises(error, match="Tracing took more than 0"):
        traced_model("gpt2", Question("1 GB", kernels="cpu"))

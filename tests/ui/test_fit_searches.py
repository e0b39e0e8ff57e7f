"""The searches and the dials of "Will it fit?", where memory is not a simple slope."""

import asyncio
import json
from dataclasses import replace

import httpx2 as httpx
import pytest
from huggingface_hub import errors

from knaplab.peak import fit
from knaplab.peak.catalogue import CARDS, MODELS
from knaplab.peak.fit import loading, models
from knaplab.ui import FitPanel
from knaplab.ui.fit.state import NOT_AT_ALL, UNTRACED, FitDetails, fill_details
from tests.ui.panels import page

LLAMA = MODELS["llama3.2-1b"].config


def configured(config):
    return models.configured("config.json", json.dumps(config).encode())


def in_a_kernel(use):
    """With an event loop, the slower figures wait until the dials rest."""

    async def opened():
        use(FitPanel())

    asyncio.run(opened())


def test_memory_may_fall_at_the_sliding_window():
    mistral = configured(MODELS["mistral-7b"].config | {"sliding_window": 4096})
    asked = fit.Question("T4", 4, 4096, "fp16", lora=16, quantize="4bit", chunks=True)
    answer = fit.Answer(mistral, asked)
    assert answer.fits and not answer.but(tokens=4095).fits
    assert answer.but(tokens=1024).longest_tokens == answer.longest_tokens >= 4096
    assert not answer.but(tokens=answer.longest_tokens + 1).fits
    list(fill_details(answer, details := FitDetails()))
    assert details.verdicts[4, 4096] != NOT_AT_ALL != details.verdicts[4, 8192 // 8]
    assert UNTRACED not in details.verdicts.values()


def test_a_refusal_gives_the_shortfall():
    answer = fit.Answer(fit.bundled_model("llama3.2-1b"), fit.Question("L4", chunks=False))
    over = answer.but(batch=answer.largest_batch + 1)
    assert over.shortfall == over.bytes + over.reserve - CARDS["L4"].memory > 0
    assert "too much" in over.sentence(with_change=False) and not answer.shortfall


def test_what_needs_a_trace_is_not_called_too_large():
    bundled, asked = fit.bundled_model("llama3.2-3b"), fit.Question("L4")
    variant = bundled.variant(asked)._replace(is_tied=False)
    step = bundled.step(asked)
    traced = replace(bundled, member=None, traced={variant: (step.template, step.layers)})
    object.__setattr__(traced, "step", lambda question: bundled.step(question))
    assert "LoRA of rank 16 needs a new trace, and may fit" in fit.Answer(traced, asked).sentence()
    assert "needs a new trace" not in fit.Answer(bundled, asked).sentence()


def test_the_dials_take_what_people_type():
    def use(panel):
        state = panel.state
        state.turn(model="gpt2")
        assert (state.error, panel.answer.question.tokens) == ("", 1024)
        state.turn(model="llama3.2-1b", memory="L4")
        assert state.tokens == "4,096"
        state.turn(tokens="2,000")
        state.turn(model="gpt2")
        assert "'2,000'" in state.error
        state.turn(batch="Max", tokens="512")
        assert (
            panel.answer.fits and not panel.answer.but(batch=panel.answer.question.batch + 1).fits
        )
        state.turn(batch="64", tokens="max")
        assert panel.answer.question.tokens == panel.answer.longest_tokens
        state.turn(batch="1", tokens="512")
        panel._card.value = ""
        assert (panel._card.value, panel.answer.question.memory) == ("", CARDS["L4"].memory)

    in_a_kernel(use)


def test_a_link_to_an_upload_notices_another_file():
    def use(panel):
        panel.state.upload("a.json", first := json.dumps(LLAMA).encode())
        for data, is_named in ((first, False), (first.replace(b"2048", b"1024"), True)):
            other = FitPanel()
            other.state.restore(panel.state.link())
            other.state.upload("b.json", data)
            assert ("is not the file that this link was made for" in page(other)) == is_named

    in_a_kernel(use)


@pytest.mark.parametrize(
    "address",
    [
        "https://huggingface.co/Qwen/Qwen3-4B",
        "huggingface.co/Qwen/Qwen3-4B/tree/main",
        "https://hf.co/Qwen/Qwen3-4B/blob/main/config.json?download=true",
    ],
)
def test_a_pasted_address_is_a_name(address):
    assert loading._by_path_or_name(address).name == "Qwen/Qwen3-4B"


@pytest.mark.parametrize(
    ("status", "is_offline", "words"),
    [(403, False, "refused"), (429, False, "limiting"), (503, False, "503"), (0, True, "offline")],
)
def test_each_failure_of_the_hub_has_its_own_advice(status, is_offline, words, monkeypatch):
    def download(*_):
        response = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1/"))
        raise errors.LocalEntryNotFoundError("") from errors.HfHubHTTPError("", response=response)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
    assert words in str(loading._download_config("some/model", None))


def test_the_seven_projections_and_stored_formats_need_no_trace():
    seven = "up_proj q_proj k_proj v_proj o_proj gate_proj down_proj"
    asked = fit.Question("L4", lora=8)
    plain = fit.Answer(configured(LLAMA), asked)
    assert plain.but(lora_targets=seven).bytes == plain.bytes
    assert not fit.bundled_model("qwen3-30b-a3b").knows(replace(asked, lora_targets=seven))
    stored = fit.Answer(configured(LLAMA | {"quantization_config": {"quant_method": "fp8"}}), asked)
    assert stored.bytes == plain.bytes and "dequantized" in stored.sentence()
    assert "FineGrainedFP8Config(dequantize=True)" in stored.snippet()


def test_the_time_limit_covers_the_answer_too(monkeypatch, capsys):
    from knaplab.cli import main

    monkeypatch.setattr(loading, "TRACE_SECONDS", 0)
    assert main(["fit", "qwen3-14b", "--memory", "L4", "--tokens", "777"]) != 0
    assert "took more than 0 s" in capsys.readouterr().err

"""The tab's state and charts. No torch is needed."""

import asyncio
import json
import threading

import numpy as np
import pytest

from knaplab.peak import fit
from knaplab.peak.catalogue import MODELS
from knaplab.ui import FitPanel
from knaplab.ui.fit import charts
from tests.ui.panels import page

LLAMA = MODELS["tiny-llama"].config | {"max_position_embeddings": 8192}


def in_a_kernel(test):
    """With an event loop, the slower figures wait until the dials rest."""

    def run(monkeypatch):
        async def opened():
            await test(FitPanel(), monkeypatch)

        asyncio.run(opened())

    return run


def upload(state, config):
    with state.reporting():
        state.upload("config.json", json.dumps(config).encode())


@pytest.mark.parametrize("optimizer", ["adamw", "adamw-fused"])
def test_the_timeline_passes_the_cards_line_only_if_it_does_not_fit(optimizer):
    asked = fit.Question("80 GB", 1, 2048, optimizer=optimizer)
    answer = fit.Answer(fit.bundled_model("llama3-8b"), asked)
    figure = charts.timeline(answer)
    stacked = {each["name"]: each["y"] for each in figure["data"] if "stackgroup" in each}
    top = np.sum(list(stacked.values()), axis=0).max()
    assert top == answer.bytes + answer.device.reserve
    assert [line["y0"] for line in figure["layout"]["shapes"] if line.get("xref")] == [80e9]
    assert (top <= 80e9) == answer.fits == ("optimizer's update" not in stacked)


@in_a_kernel
async def test_each_suggestion_is_one_click_from_fitting(panel, _):
    state = panel.state
    for number in range(3):
        state.turn(model="llama3-8b", memory="RTX-4090", method="full", targets="?", batch="2")
        state.turn(tokens="1024", optimizer="adamw")
        suggestions = state.details.suggestions = state.answer.routes
        state.changed()
        assert panel._suggestions[number].description == suggestions[number].words
        expected = state.answer.but(**suggestions[number].changes).question
        panel._suggestions[number].click()
        assert state.question == expected
        assert "It fits" in page(panel)


@in_a_kernel
async def test_a_link_never_shows_another_models_verdict(panel, _):
    state = panel.state
    state.restore({"model": "someone/their-model", "batch": "3"})
    assert (state.hub_name, state.batch, state.running) == ("someone/their-model", "3", False)
    assert "has not been fetched" in page(panel)
    assert "It fits" not in page(panel)
    assert state.link()["model"] == "someone/their-model"

    upload(other := FitPanel().state, LLAMA)
    state.restore(other.link())
    assert "This link is for an uploaded file" in state.error
    assert "It fits" not in page(panel)
    upload(state, LLAMA)
    assert state.answer.sentence() == other.answer.sentence()


@in_a_kernel
async def test_uploads_are_told_apart_and_a_failed_one_has_no_verdict(panel, _):
    state = panel.state
    upload(state, LLAMA)
    upload(state, LLAMA | {"num_hidden_layers": 5})
    assert "Upload 2: llama, config.json needs" in page(panel)
    labels = [label for label, _ in state.choices("model")]
    assert len(set(labels)) == len(labels) == len(fit.model_names()) + 2
    upload(state, [])
    assert state.error == "config.json is not a JSON object: give a Hugging Face config.json."
    assert "It fits" not in page(panel)
    state.model = "llama3.2-1b"
    assert [label for label, _ in state.choices("model")] == labels


@in_a_kernel
async def test_a_trace_shows_no_old_verdict_and_leaves_the_menu_alone(panel, monkeypatch):
    state, may_end = panel.state, threading.Event()

    def slow_trace(*_, **__):
        may_end.wait()
        return fit.bundled_model("qwen3-0.6b")

    monkeypatch.setattr(fit, "traced_model", slow_trace)
    upload(state, {"model_type": "phi3"})
    during, uploaded = page(panel), state.model
    state.model = "llama3.2-1b"
    may_end.set()
    await state.task
    assert "Tracing Upload 1" in during
    assert "It fits" not in during
    assert (state.model, state.answer.model.title) == ("llama3.2-1b", "Llama 3.2 1B")
    state.model = uploaded
    assert state.answer is not None

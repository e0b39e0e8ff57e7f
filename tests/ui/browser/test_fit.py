import json

import pytest


def test_will_it_fit(dashboard):
    dashboard.tab("Will it fit?")
    dashboard.text("It fits with")
    dashboard.trace("Which batches", "does not fit", lambda trace: trace["x"])
    ours, usual = (dashboard.trace("against memory", name) for name in ("this plan", "every block"))
    assert 0 < ours["y"][0] < usual["y"][0]
    plan = json.loads(dashboard.download("Plan JSON"))
    assert 1000 * plan["seconds"] == pytest.approx(ours["y"][0])
    assert b"def apply(model" in dashboard.download("Plain code")
    dashboard.check_looks("fit")

    dashboard.field("Card").select_option(label="RTX-4090, 25.3 GB")
    dashboard.text("the nearest change that fits is")
    assert dashboard.button("Plan JSON").is_disabled()
    dashboard.check_looks("fit-routes")
    dashboard.button("LoRA of rank 16").click()
    dashboard.text("peft.LoraConfig(r=16")
    dashboard.button("Race this knapsack").click()
    dashboard.text("Checkpoints of Llama 3.2 3B: ")


@pytest.mark.slow
def test_a_model_is_named_or_uploaded(dashboard):
    pytest.importorskip("transformers")
    config = {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 100}
    dashboard.tab("Will it fit?")
    dashboard.type("Tokens", "128")
    dashboard.field("Hugging Face name").fill("Qwen/Qwen3-0.6B")
    dashboard.field("Hugging Face name").press("Enter")
    dashboard.text("Qwen3 0.6B needs")
    dashboard.upload("config.json", b"{}", "Upload a config.json")
    dashboard.text('has no "model_type"')
    dashboard.upload("config.json", json.dumps(config).encode(), "Upload a config.json")
    dashboard.text("It fits as it is: Upload 1")
    dashboard.field("Kernels").select_option(label="The CPU's")
    dashboard.button("Trace").click()
    dashboard.button("Stop").click()
    dashboard.text("These dials need a new trace")

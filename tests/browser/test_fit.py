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

    dashboard.field("Card").select_option(label="24 GB: RTX 4090, L4")
    dashboard.text("the nearest change that fits is")
    assert dashboard.button("Plan JSON").is_disabled()
    dashboard.field("Train").select_option(label="LoRA")
    dashboard.type("Tokens", "2048")
    dashboard.text("It fits with")
    dashboard.type("Batch", "1")
    dashboard.button("Use the largest batch").click()
    dashboard.text("# batch: 3 x 2,048 tokens")
    dashboard.button("Race this knapsack").click()
    dashboard.text("Checkpoints of Llama 3.2 3B: ")


def test_a_configuration_is_uploaded_and_traced(dashboard):
    pytest.importorskip("transformers")
    config = {"model_type": "llama", "hidden_size": 256, "num_hidden_layers": 2, "vocab_size": 100}
    dashboard.tab("Will it fit?")
    dashboard.type("Tokens", "128")
    dashboard.upload("config.json", b"{}", "Upload a config.json")
    dashboard.text('has no "model_type"')
    dashboard.upload("config.json", json.dumps(config).encode(), "Upload a config.json")
    dashboard.text("It fits as it is")
    dashboard.field("Precision").select_option(label="float32")
    dashboard.button("Trace").click()
    dashboard.button("Stop").click()
    dashboard.text("These dials need a new trace")

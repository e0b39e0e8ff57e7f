import pytest


@pytest.mark.slow
def test_peak(dashboard):
    def highest(trace):
        return max(trace["y"])

    dashboard.tab("Peak")
    dashboard.type("Peak limit", "25 MB")
    dashboard.trace("Memory through", "total", lambda trace: 20e6 < highest(trace) <= 25e6)
    assert highest(dashboard.trace("Memory through", "recomputed")) > 0
    simulated = dashboard.trace("against peak", "PyTorch's budgets, simulated")
    measured = dashboard.trace("against peak", "PyTorch's budgets, measured")
    assert len(simulated["x"]) == 21
    assert simulated["marker"]["symbol"] != measured["marker"]["symbol"]
    dashboard.page.get_by_text("Searching for plans").wait_for(state="hidden")
    dashboard.check_looks("peak")

    dashboard.page.get_by_role("slider").locator("visible=true").press("End")
    dashboard.trace("Memory through", "recomputed", lambda trace: highest(trace) == 0)
    dashboard.type("Peak limit", "1 MB")
    dashboard.text("No plan found fits in 1 MB")
    warning = dashboard.page.get_by_text("No plan found fits").bounding_box()
    assert warning["y"] + warning["height"] < 800
    dashboard.screenshot("peak-no-plan")
    dashboard.type("Peak limit", "plenty")
    dashboard.text("Peak limit is 'plenty'")

    dashboard.field("Training step").select_option(label="Llama-3 8B")
    dashboard.button("Stop").click()
    dashboard.text("of the curve searched")
    dashboard.type("Device size", "80 GB")
    dashboard.text("5.05 GB too much")
    dashboard.screenshot("peak-llama-too-much")
    dashboard.type("Device size", "H200")
    dashboard.button("Fit the device").click()
    dashboard.text("to spare")
    dashboard.trace("On the device", "parameters", lambda trace: 16e9 < trace["x"][0] < 16.1e9)
    dashboard.screenshot("peak-llama")

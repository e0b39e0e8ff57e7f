import asyncio
import re

import pytest

from knaplab import InvalidProblem
from knaplab.peak import fit, simulate
from knaplab.ui.peak import PeakPanel, charts
from knaplab.ui.peak.state import PeakState
from knaplab.units import format_size
from tests.peak.graph.toy_steps import chain
from tests.ui.panels import page


def test_the_plan_follows_the_limit():
    panel = PeakPanel(chain())
    panel.limit = 1000
    assert panel.state.plan.flops == 0
    panel.limit = "100 B"
    assert panel.state.plan.peak <= 100
    assert panel.state.plan.flops > 0
    assert "peak=&quot;100 B&quot;" in panel._snippet.value
    panel.limit = 5
    assert "No plan found fits in 5 B" in page(panel)
    assert not panel._snippet.value
    with pytest.raises(InvalidProblem, match="Peak limit is 'lots'"):
        panel.limit = "lots"


@pytest.fixture
def unsearched(monkeypatch):
    """A panel with only the starting plans."""
    monkeypatch.setattr(PeakState, "search", lambda _: None)
    return PeakPanel()


def bars(panel):
    return {bar["name"]: bar["x"][0] for bar in panel._device.figure["data"]}


@pytest.mark.parametrize(("tensors", "state_bytes"), [("0", 0), ("1", 1), ("2", 2)])
def test_the_limit_is_what_the_weights_the_optimizer_and_the_reserve_leave(tensors, state_bytes):
    state = PeakState(chain(parameter_bytes=500))  # It has one byte of gradients.
    assert state.restore({"device": "1 GB", "optimizer_tensors": tensors}) == []
    state.fit_device()
    assert state.limit == 10**9 - 750 * 10**6 - 50 * 10**6 - 500 - state_bytes


@pytest.mark.parametrize(("tensors", "name"), [(0, "sgd"), (1, "sgd-momentum"), (2, "adam")])
def test_the_device_is_that_of_will_it_fit_without_the_batch(unsearched, tensors, name):
    unsearched.state.turn(source="llama3-8b", optimizer_tensors=tensors)
    question = fit.Question("80 GB", 1, 4096, optimizer=name)
    expected = fit.Answer(fit.bundled_model("llama3-8b"), question).bare._replace(others=0)
    assert unsearched.state.gpu(80 * 10**9) == pytest.approx(expected, rel=1e-6)


def test_llama_with_adam_does_not_fit_80_gb(unsearched):
    panel, weights = unsearched, 16.0605e9
    panel.state.turn(source="llama3-8b", device="80 GB")
    assert bars(panel) == pytest.approx(
        {
            "parameters": weights,
            "optimizer state": 2 * weights,
            "optimizer's update": 2 * weights,
            "reserve": 4.75e9,
        },
        rel=1e-5,
    )
    assert "85.1 GB 5.05 GB too much" in " ".join(page(panel).split())
    assert "does not fit the device" in panel._verdict.value
    with pytest.raises(ValueError, match=r"80\.3 GB of tensors and a reserve of 4\.75 GB"):
        panel.state.fit_device()

    panel.state.optimizer_tensors = 1
    assert bars(panel)["peak of the step"] == panel.state.plan.peak
    assert "optimizer's update" not in bars(panel)
    assert f"{format_size(80e9 - sum(bars(panel).values()))} to spare" in page(panel)
    assert not panel._verdict.value


@pytest.mark.parametrize(("source", "device"), [("small-llama", "900 MB"), ("llama3-8b", "90 GB")])
def test_the_suggested_device_holds_the_update_and_the_reserve(unsearched, source, device):
    unsearched.state.source = source
    assert unsearched.state.device == device
    assert "to spare" in page(unsearched)


def test_a_reserve_that_would_hide_a_small_step_is_taken_off_the_device(unsearched):
    layout = unsearched._device.figure["layout"]
    assert "900 MB, less a reserve of 795 MB" in layout["title"]["text"]
    assert layout["shapes"][0]["x0"] == 105e6
    assert sum(bars(unsearched).values()) > 0.4 * layout["xaxis"]["range"][1]
    unsearched.state.device = "60 MB"
    assert bars(unsearched)["reserve"] == 753e6


def test_no_plan_is_said_first_and_nothing_is_then_to_spare(unsearched):
    unsearched.state.turn(limit_text="1 MB", device="80 GB")
    text = page(unsearched)
    assert text.index("No plan found fits in 1 MB") < text.index("Simulated peak")
    assert "to spare" not in text
    assert "at a peak of" not in text


@pytest.mark.parametrize("wide", [12_341, 999_001, 1_000_001, 17_144_750_084])
def test_the_lowest_peak_is_accepted_wherever_it_is_read(wide):
    panel = PeakPanel(chain(1, wide=wide))
    panel.limit = 5
    text, size = page(panel), r"([\d.]+ \w?B)"
    shown = {
        re.search(f"the lowest, at {size}", text)[1],
        re.search(f"Simulated peak {size}", text)[1],
        re.search(f"peak, {size}", str(panel._timeline.figure))[1],
        *next(bar["text"] for bar in panel._device.figure["data"] if "peak" in bar["name"]),
        re.search(size, panel._curve.figure["data"][0]["text"][0])[1],
    }
    for typed in shown:
        panel.state.limit_text = typed
        assert panel.state.plan.peak <= panel.state.limit < 1.01 * panel.state.plan.peak


def test_what_a_rival_needs_is_enough_for_it(unsearched):
    for source in ("small-llama", "gpt2", "resnet50"):
        unsearched.state.turn(source=source, limit_text="1 MB")
        rivals = re.findall(r"(\w+) does not fit +needs (\S+ \w+)", page(unsearched))
        assert rivals
        for name, typed in rivals:
            unsearched.limit = typed
            assert f"{name} does not fit" not in page(unsearched)


@pytest.mark.parametrize(
    ("dial", "label"), [("device", "Device size"), ("limit_text", "Peak limit")]
)
@pytest.mark.parametrize("typed", ["80", " 15.5 "])
@pytest.mark.slow
def test_a_size_with_no_unit_is_refused(dial, label, typed):
    panel = PeakPanel(chain())
    panel.state.set_trait(dial, typed)
    assert re.match(f"{label} is .*such as '\\d+ GB'", panel.state.dial_error)
    with pytest.raises(InvalidProblem, match="Peak limit is"):
        panel.limit = typed


@pytest.mark.parametrize(
    ("typed", "memory"),
    [("A100-80GB", 85e9), ("a100 80gb", 85e9), ("4090", 25.3e9), ("1,500 MB", 1.5e9)],
)
@pytest.mark.slow
def test_a_device_is_a_card_or_a_size(typed, memory):
    state = PeakState(chain())
    state.device = typed
    assert (state.dial_error, state.capacity) == ("", memory)


def test_a_search_can_be_stopped_and_carried_on():
    async def use():
        state = PeakState(chain())
        state.stop()
        await state.task
        assert state.curve_search.progress < 1
        assert state.plan.peak <= state.limit
        state.search()
        await state.task
        assert (state.curve_search.progress, state.error) == (1, "")

    asyncio.run(use())


def test_a_thinned_timeline_keeps_its_peak():
    step = chain(layers=400)
    plan = simulate(step, range(1, 800, 2))
    *kinds, total, _ = charts.timeline(step, plan.timeline(), 0, 0)["data"]
    assert len(total["y"]) < len(plan.timeline().order)
    assert max(total["y"]) == max(map(sum, zip(*(k["y"] for k in kinds), strict=True))) == plan.peak


def test_names_stay_text():
    tag = "<a href='x'>"
    panel = PeakPanel(
        chain(1, modules=[tag] * 5, about={"inputs": tag}, measurements=[(tag, tag, 1, 1)])
    )
    for chart in (panel._timeline, panel._curve, panel._alive):
        assert "&lt;a href" in str(chart.figure)
        assert "<a href" not in str(chart.figure)
    assert "&lt;a href" in panel._notes.value

import asyncio

import pytest

from knaplab import InvalidProblem
from knaplab.peak import simulate
from knaplab.peak.tabs.peak import charts
from knaplab.peak.tabs.peak.panel import PeakPanel
from knaplab.peak.tabs.peak.state import PeakState
from tests.peak.toy_steps import chain


def test_the_plan_follows_the_limit():
    panel = PeakPanel(chain())
    panel.limit = 1000
    assert panel.state.plan.flops == 0
    panel.limit = "100 B"
    assert panel.state.plan.peak <= 100
    assert panel.state.plan.flops > 0
    assert "peak=&quot;100 B&quot;" in panel._snippet.value
    panel.limit = 5
    assert "No plan found fits in 5 B" in panel._notes.value
    assert not panel._snippet.value
    with pytest.raises(InvalidProblem, match="Peak limit is 'lots'"):
        panel.limit = "lots"


def test_the_device_leaves_room_for_parameters_and_optimizer_state():
    state = PeakState(chain(parameter_bytes=500))
    state.device = "600 B"
    state.fit_device()
    assert state.limit == 600 - 500 - 2
    state.device = "400 B"
    with pytest.raises(ValueError, match="alone take 502 B"):
        state.fit_device()


def test_a_search_can_be_stopped_and_carried_on():
    async def use():
        state = PeakState(chain())
        state.stop()
        await state.task
        assert state.survey.progress < 1
        assert state.plan.peak <= state.limit
        state.search()
        await state.task
        assert (state.survey.progress, state.error) == (1, "")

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

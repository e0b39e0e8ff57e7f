"""Panels as a student's notebook uses them, and the charts that they share with results."""

import asyncio
from dataclasses import replace

import ipywidgets as widgets
import pytest
from traitlets import TraitError

import knaplab
from knaplab import InvalidProblem, Outcome, Problem, Run
from knaplab.experiments.display import sweep_charts
from knaplab.ui import FitPanel, PeakPanel, RacePanel, ScalingPanel, TradeoffPanel, WalkthroughPanel
from knaplab.ui.race.state import RaceState
from tests.ui.panels import check_figures, finish, page

TINY = Problem([4, 2, 3], [10, 7, 8], 5, ["a", "b", "c"])


def watched(panel, name):
    changes = []
    panel.observe(changes.append, name)
    return changes


def test_a_budget_is_observed_and_linked():
    panel, slider = TradeoffPanel(TINY), widgets.IntSlider()
    changes = watched(panel, "budget")
    widgets.link((panel, "budget"), (slider, "value"))
    panel.state.budget_text = "7"
    assert slider.value == 7
    panel.state.budget_text = "nonsense"
    slider.value = 3
    panel.budget = 3
    assert [(each.old, each.new) for each in changes] == [(5, 7), (7, 3)]


def test_an_observers_error_is_shown_as_its_own():
    panel = TradeoffPanel(TINY)
    panel.observe(lambda change: 1 / 0, "budget")
    panel.budget = 6
    assert "An observer of budget raised ZeroDivisionError" in page(panel)


def test_a_limit_and_an_answer_are_observed():
    async def unsearched():  # With no event loop, it would search its whole curve at once.
        panel = PeakPanel()
        panel.state.stop()
        await panel.state.task
        return panel

    peak, fit = asyncio.run(unsearched()), FitPanel()
    limits, answers = watched(peak, "limit"), watched(fit, "answer")
    peak.limit, fit.state.batch = "30 MB", "1"
    assert (limits[-1].new, [each.new for each in answers]) == (30_000_000, [fit.answer])
    with pytest.raises(TraitError, match="read-only"):
        fit.answer = None


def test_results_are_observed():
    race, scaling = RacePanel(TINY, solvers="greedy"), ScalingPanel("greedy")
    scaling.state.turn(items="10", repeats="1")
    for panel, start in ((race, race.state.run), (scaling, scaling.state.run_sweep)):
        changes = watched(panel, "results")
        finish(panel.state, start)
        assert changes[-1].new == panel.results and len(panel.results) == 1


@pytest.mark.parametrize("names", [None, ["total", "=b, c", "Total"], ["", "1", "# x"]], ids=repr)
def test_the_walkthrough_opens_on_a_teachers_example(names):
    panel = WalkthroughPanel(Problem([30, 10, 40], [60, 100, 160], 50.5, names), part="bounds")
    assert panel.state.problem.memory.tolist() == [30, 10, 40]
    for position in range(panel.state.last + 1):
        panel.state.position = position
        check_figures(panel)
    assert "260 is the optimum" in page(panel)


@pytest.mark.parametrize(
    ("problem", "cause"),
    [
        (knaplab.example("gpt2"), "give from 1 to 12"),
        (Problem([0.5], [1], 1), "whole numbers"),
        (TINY.with_budget(201), "from 1 to 200"),
        ([(4, 10)], "give a knaplab.Problem"),
    ],
)
def test_an_example_that_cannot_be_shown_is_refused(problem, cause):
    with pytest.raises(InvalidProblem, match=cause):
        WalkthroughPanel(problem)


def test_problems_and_solutions_are_frames():
    frame = knaplab.solve(replace(TINY, random=[2])).to_pandas()
    assert frame.to_dict("list") == {
        "name": ["a", "b", "c"],
        "memory": [4, 2, 3],
        "runtime": [10, 7, 8],
        "random": [False, False, True],
        "saved": [False, True, True],
    }
    frame.loc[0, ["memory", "saved"]] = 9, True
    assert TINY.to_pandas().memory.tolist() == [4, 2, 3]
    assert list(Problem([], [], 0).to_pandas()) == ["memory", "runtime"]


def test_solutions_and_frontiers_have_the_tabs_charts():
    assert knaplab.solve(TINY).plot().data[0].x == (0, 2, 3)
    drawn = TradeoffPanel(TINY)._curve.figure["data"][0]
    curve = knaplab.frontier(TINY).plot().data[0]
    assert (list(curve.x), list(curve.y)) == (drawn["x"], drawn["y"])
    empty = Problem([], [], 0)
    assert knaplab.solve(empty).plot().layout.title and knaplab.frontier(empty).plot().data


def test_a_maps_cell_never_blames_its_winner_and_is_never_blank():
    plan = knaplab.solve(TINY)
    runs = [Run(TINY, "hirschberg", Outcome.DONE, 0.0021, solution=plan)]
    runs.append(Run(TINY, "torch-hirschberg", Outcome.TIMED_OUT, 5))
    trace = sweep_charts.winners(runs, ["hirschberg", "torch-hirschberg"])["data"][0]
    assert [texts[0] for _, texts in trace["meta"]["shorterTexts"]] == [
        "<b>hirschberg</b><br>2.1 ms<br>1 ruled out",
        "2.1 ms<br>1 ruled out",
        "2.1 ms",
    ]


def test_the_compile_preset_ticks_pytorchs_solvers_if_they_are_there(monkeypatch):
    state = RaceState()
    for has_torch, count in ((True, 9), (False, 5)):
        monkeypatch.setattr("knaplab.solvers.registry.has_torch", lambda given=has_torch: given)
        state.apply_preset("Inside torch.compile")
        assert len(state.solvers) == count


def test_the_claims_get_a_longer_time_limit(monkeypatch):
    limits, state = [], ScalingPanel().state
    monkeypatch.setattr(
        "knaplab.experiments.claims.check_claims", lambda _, s: limits.append(s) or []
    )
    for typed in ("5", "90"):
        state.time_limit = typed
        finish(state, state.check_claims)
    assert limits == [30, 90]

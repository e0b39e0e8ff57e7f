"""The Trade-off tab's grid and snippets, and our plans on the Peak tab."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

from knaplab import Problem, example, example_names, generate, solve
from knaplab.peak import example_step, simulate
from knaplab.ui import PeakPanel, TradeoffPanel
from knaplab.ui.shared.browser import Chart
from tests.ui.panels import check_figures, downloaded, page, parts


def figure(panel, title):
    charts = (chart.figure for chart in parts(panel, Chart) if chart.figure)
    return next(each for each in charts if title in each["layout"]["title"]["text"])


def cells(panel):
    return [text for row in figure(panel, "The plan")["data"][0]["text"] for text in row if text]


def test_the_grid_the_files_and_solve_give_one_plan():
    panel, best = TradeoffPanel(), solve(example("llama3-8b"))
    shown = {text.split("<br>")[-4] for text in cells(panel) if "<b>saved" in text}
    assert shown == {best.problem.names[item] for item in best.saved}
    assert downloaded(panel, "Plan JSON")["saved"] == list(best.saved)
    first = figure(panel, "The plan")["data"][0]["text"][0][5]
    assert "layers.5.mlp.down_proj" in first
    assert "33.6 MB, 481 GFLOPs<br>14,336 FLOPs per byte" in first and "tie" not in first
    assert "kt.compile chooses among them by the peak" in page(panel)


def test_the_grid_shows_what_the_last_move_changed_and_what_ties():
    panel = TradeoffPanel(Problem([4, 2, 3, 3], [10, 7, 8, 8], 4, ["a", "b", "c", "d"]))
    panel.budget = 5
    states = {text[0]: text.partition("<b>")[2].removesuffix("</b>") for text in cells(panel)}
    assert (states["a"], states["b"]) == ("newly recomputed", "newly saved")
    assert {states["c"], states["d"]} == {"newly saved, in a tie", "recomputed, in a tie"}
    assert "2 of 4 items tie" in page(panel) and "kt.compile" not in page(panel)


@pytest.mark.parametrize("name", example_names())
def test_each_item_of_a_model_has_one_cell(name):
    panel = TradeoffPanel(problem := example(name))
    assert figure(panel, "by layer and operation")
    assert Counter(text.split("<br>")[-4] for text in cells(panel)) == Counter(problem.names)


@pytest.mark.parametrize(
    "problem",
    [
        Problem([], [], 0),
        Problem([0, 1], [0, -1], 1),
        Problem(np.ones(60), np.ones(60), 9, [f"<b>l.{n // 3}.{'xyz'[n % 3]}" for n in range(60)]),
        generate("transformer-like", 3000),
    ],
    ids=len,
)
def test_any_problem_gets_a_grid(problem):
    check_figures(panel := TradeoffPanel(problem))
    assert len(cells(panel)) == (len(problem) if len(problem) < 3000 else 1500)
    assert not any("<b>l" in text for text in cells(panel))


def test_a_plan_that_saves_random_operations_first_is_not_stored_as_the_optimum():
    stored, best = downloaded(TradeoffPanel(example("gpt2")), "Plan JSON"), solve(example("gpt2"))
    assert (stored["status"], stored["bound"]) == ("feasible", best.runtime_saved)
    assert stored["runtime_saved"] < best.runtime_saved


def test_the_stock_snippet_runs_in_a_new_process():
    pytest.importorskip("torch")
    snippet = TradeoffPanel(example("vit-base")).state.stock_snippet()
    subprocess.run([sys.executable, "-c", f"model = abs\n{snippet}"], check=True)


def test_the_stock_snippet_has_the_same_budget_and_warns_of_dropout():
    panel = TradeoffPanel(example("gpt2"))
    panel.budget = "45%"
    assert "config.activation_memory_budget = 0.45\nstep = torch.compile(model," in page(panel)
    assert "redraws dropout" in page(panel) and "redraws dropout" not in page(TradeoffPanel())


def test_the_peak_tab_draws_our_plans_at_pytorchs_budgets(monkeypatch):
    monkeypatch.setattr("knaplab.ui.peak.state.CURVE_MOVES", 4)
    panel, step = PeakPanel(), example_step("small-llama")
    traces = figure(panel, "Recompute against peak")["data"]
    (ours,) = (trace for trace in traces if trace["name"].startswith("Ours at those budgets"))
    assert list(step.ours) == list(step.stock)
    assert ours["x"] == [simulate(step, saved).peak for saved in step.ours.values()]
    assert "where PyTorch's plan takes" in page(panel)

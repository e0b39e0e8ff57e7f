"""Panels take problems and functions, give results, and share what is uploaded."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import knaplab
from knaplab import InvalidProblem, Problem, formats, ui
from knaplab.solvers import functions
from tests.ui.panels import check_figures, download, finish, page

SAMPLES = Path(__file__).parents[1] / "formats" / "samples"
TINY = Problem([4, 2, 3], [10, 7, 8], 5, title="Tiny")


def everything(problem):
    return range(len(problem))


def test_a_race_opens_on_a_problem_and_functions_and_gives_its_results(tmp_path):
    panel = ui.RacePanel(TINY, solvers=[everything, "dp"])
    assert len(panel.results) == 0
    assert panel._forecast.figure["data"][0]["text"][0] == "not known until it runs"
    finish(panel.state, panel.state.run)
    assert [(run.problem, run.solver, run.within_budget) for run in panel.results] == [
        (TINY, "everything", False),
        (TINY, "dp", True),
    ]
    assert "everything went over budget by 80%" in page(panel)
    (tmp_path / "runs.json").write_bytes(download(panel, "Runs JSON")[1])
    assert knaplab.read_runs(tmp_path / "runs.json") == panel.results
    assert panel.results.plot().data[0].y == tuple(panel._view.charts[0].figure["data"][0]["y"])
    assert b"def everything" in download(panel, "Report")[1]
    check_figures(panel)
    panel.state.apply_preset("2,000 items")
    assert "everything" in panel.state.solvers


def test_scaling_opens_on_functions_and_marks_overspending():
    panel = ui.ScalingPanel(solvers=[everything, "greedy"])
    panel.state.turn(items="30", cells="10,000", repeats="1")
    finish(panel.state, panel.state.run_sweep)
    assert [run.solver for run in panel.results] == ["everything", "greedy"] * 2
    finish(panel.state, panel.state.draw_map)
    assert all(
        "✕ everything: over budget" in cell for cell in panel._view._map.figure["data"][0]["text"]
    )
    assert "everything went over budget" in page(panel)
    check_figures(panel)


def test_a_cell_that_is_run_again_gives_the_panel_its_new_function(monkeypatch):
    notebook = vars(sys.modules["__main__"])
    versions = [{}, {}]
    for names, plan in zip(versions, ([0], [1, 2]), strict=True):
        exec(f"def mine(problem): return {plan}", names)
    monkeypatch.setitem(notebook, "mine", versions[0]["mine"])
    panel = ui.RacePanel(TINY, solvers=[notebook["mine"]])
    notebook["mine"] = versions[1]["mine"]
    finish(panel.state, panel.state.run)
    assert panel.results[0].solution.saved == (1, 2)


@pytest.mark.parametrize("panel", [ui.RacePanel, ui.TradeoffPanel])
@pytest.mark.parametrize(
    ("wrong", "advice"),
    [
        ("ops.csv", "knaplab.read"),
        (Path("ops.csv"), "knaplab.read"),
        ([TINY], "one of the list"),
        (SimpleNamespace(problems=[TINY]), r"each of its \.problems"),
        (knaplab.solve(TINY), r"its \.problem\."),
    ],
)
def test_a_wrong_problem_gets_advice(panel, wrong, advice):
    with pytest.raises(InvalidProblem, match=f"give a knaplab.Problem.*{advice}"):
        panel(wrong)


@pytest.mark.parametrize("panel", [ui.RacePanel, ui.ScalingPanel])
@pytest.mark.parametrize("wrong", [["magic"], [], TINY, ["mine.py:solve"]])
def test_wrong_solvers_are_named(panel, wrong):
    with pytest.raises(InvalidProblem, match="solver"):
        panel(solvers=wrong)


def opened(board, title):
    board.tabs.selected_index = board.tabs.titles.index(title)
    return board.panels[title]


def test_an_upload_on_one_tab_is_on_offer_on_the_others():
    board = ui.Dashboard()
    race, walk = board.panels["Race"].state, opened(board, "How it works").state
    finish(race, lambda: race.upload("ops.csv", b'name,memory,runtime\n"a, b",4,10\nc,2,7\n'))
    curve = opened(board, "Trade-off").state
    assert curve.source == "llama3-8b"
    curve.turn(source=dict(curve.sources())["ops.csv"], budget_text="5")
    assert (curve.problem.names, curve.solution.saved) == (("a, b", "c"), (0,))
    walk.use_upload("ops.csv")
    assert walk.problem.names == ("a, b", "c")

    finish(race, lambda: race.upload("ops.csv", b"name,memory,runtime\na,4,1\nc,2,7\n"))
    assert curve.solution.saved == (1,)
    finish(curve, lambda: curve.upload("big.json", formats.dumps(knaplab.example("gpt2"))))
    race.source = dict(race.sources())["big.json"]
    assert race.setup.problem == knaplab.example("gpt2")
    with pytest.raises(InvalidProblem, match=r"big\.json: There are 117 items"):
        walk.use_upload("big.json")
    assert walk.problem.names == ("a, b", "c")


def test_released_files_of_runs_open_on_the_tab_that_shows_them():
    board = ui.Dashboard()
    race = board.panels["Race"]
    for name in ("runs_of_the_race_tab.json", "runs_of_the_scaling_tab.json"):
        finish(race.state, lambda name=name: race.state.upload(name, (SAMPLES / name).read_bytes()))
    assert "see the Scaling tab" in race.state.error
    assert [run.solver for run in race.results] == ["dp", "greedy", "torch-hirschberg"]
    assert "From runs_of_the_race_tab.json" in page(race)
    assert (download(race, "Plan JSON"), download(race, "Problem JSON")) == (None, None)
    scaling = opened(board, "Scaling")
    assert scaling.results == knaplab.read_runs(SAMPLES / "runs_of_the_scaling_tab.json")
    assert len(scaling._view._map.figure["data"][0]["text"]) == 4
    check_figures(scaling)

    state = scaling.state
    state.turn(items="30", cells="10,000", repeats="1", solvers=("greedy",))
    finish(state, state.run_sweep)
    state.lay_beside(state.measurements[0])
    mine, theirs = (
        chart.figure["layout"] for chart in (scaling._view._time, scaling._view._other_time)
    )
    assert mine["yaxis"]["range"] == theirs["yaxis"]["range"]
    assert mine["title"]["text"] != theirs["title"]["text"]


def test_a_link_cannot_name_a_file_and_a_broken_one_is_left_out(tmp_path, monkeypatch):
    (tmp_path / "trap.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "unfinished.py").write_text("def mine(:")
    monkeypatch.setenv(functions.SERVED, json.dumps([f"{tmp_path}/unfinished.py:mine"]))
    board = ui.Dashboard()
    board._restore(f"tab=race&solvers={tmp_path}/trap.py:f")
    assert "This page has no solvers" in page(board)
    assert "unfinished.py raised SyntaxError" in page(board)
    assert not (tmp_path / "ran").exists()

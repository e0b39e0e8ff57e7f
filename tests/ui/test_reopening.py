"""Runs that are reopened, and their report, say what the page said when it measured them."""

from dataclasses import replace
from html import unescape

import pytest

import knaplab
from knaplab import Outcome, Problem, Results, Run, ui
from knaplab.experiments import claims
from knaplab.experiments.display import claims_table
from knaplab.experiments.run import Origin
from knaplab.experiments.runs_file import parse_runs
from knaplab.solvers.registry import TORCH_SOLVERS
from tests.ui.panels import download, finish, page

TINY = Problem([4, 2, 3], [10, 7, 8], 5)
MODE = "first"


def theirs(memory, runtime, max_memory):
    return 0, [0], []


def by_mode(problem):
    return [0] if MODE == "first" else [1]


def reopen(panel, into=None):
    data, into = download(panel, "Runs JSON")[1], into or panel
    finish(into.state, lambda: into.state.open_runs("runs.json", data))
    assert into.state.error == ""
    return into


def report_of(panel):
    return unescape(download(panel, "Report")[1].decode().partition("</main>")[0])


@pytest.mark.parametrize("solvers", [[theirs, "dp"], TORCH_SOLVERS], ids=["yours", "pytorchs"])
def test_a_reopened_race_differs_in_nothing(solvers):
    if solvers is TORCH_SOLVERS:
        pytest.importorskip("torch")
    panel = ui.RacePanel(TINY, solvers=solvers)
    panel.state.threads = "2"
    finish(panel.state, panel.state.run)
    measured, again = reopen(panel).state.races
    assert again.changes_from(measured) == ""
    assert (again.results, again.summary()) == (measured.results, measured.summary())
    assert "not those of the dials" not in page(panel)


def test_a_real_change_of_grid_is_still_told():
    panel = ui.RacePanel(Problem([40_001, 20_000], [1, 2], 50_000), solvers=[theirs])
    state = panel.state
    for cells in ("exact", "7"):
        state.cells = cells
        finish(state, state.run)
    data = knaplab.formats.dumps(knaplab.race(state.setup.problem, theirs, ram_cap="640 MB"))
    finish(state, lambda: state.open_runs("library.json", data))
    assert [race.changes_from(state.races[0]) for race in state.races[1:]] == [
        "grid from exact grid to at most 7 cells",
        "grid from exact grid to torch.compile's grid for theirs",
    ]


def test_values_that_are_left_out_are_not_said_to_be_the_same():
    state = ui.RacePanel(TINY, solvers=[by_mode]).state
    finish(state, state.run)
    assert "perhaps the values that by_mode uses" in state.shown.changes_from(state.shown)


def test_a_stopped_race_keeps_who_was_not_run():
    panel = ui.RacePanel(TINY, solvers=["dp", "greedy", theirs])
    finish(panel.state, panel.state.run, panel.state.stop)
    measured, again = reopen(panel).state.races
    assert again.changes_from(measured) == ""
    for text in (page(panel), report_of(panel), repr(panel.results)):
        assert "Not run: greedy, theirs." in text
        assert text.count("not run") == 2
    assert "['dp', 'greedy']" in panel.results.code()


def test_the_report_warns_of_wrong_gradients():
    for random, is_wrong in (([0], True), ([1], False)):
        panel = ui.RacePanel(replace(TINY, random=random), solvers=["dp"])
        finish(panel.state, panel.state.run)
        for text in (page(panel), report_of(panel), repr(panel.results)):
            assert ("would give wrong gradients" in text) == is_wrong


@pytest.mark.parametrize(
    "solvers",
    [("greedy",), pytest.param(TORCH_SOLVERS, marks=pytest.mark.slow)],
    ids=["ours", "pytorchs"],
)
def test_a_map_is_called_a_map(solvers):
    if solvers is TORCH_SOLVERS:
        pytest.importorskip("torch")
    panel = ui.ScalingPanel(solvers)
    panel.state.turn(items="30", cells="1,000")
    finish(panel.state, panel.state.draw_map)
    assert set(panel.results.to_pandas().experiment) == {"map"}
    assert "<h2>Map. " in report_of(panel)
    assert "The fastest solver to reach" in report_of(panel)
    other = reopen(panel, ui.ScalingPanel())
    assert list(other.state.shown) == ["map"]
    assert other._view._map.figure == panel._view._map.figure


@pytest.mark.parametrize("kept", [16, 5], ids=["whole", "stopped"])
def test_reopened_claims_keep_their_verdicts(kept, monkeypatch):
    origin = Origin({"torch": "2.13.0"}, "claims", "2026-01-02T03:04:05")

    def run(problem, solver, cap, grid):
        is_table = solver.endswith("dp")
        outcome = Outcome.OUT_OF_MEMORY if is_table and cap < 10**9 else Outcome.DONE
        seconds = next(clock) / 1000 + (1.2 if is_table else 1)
        return Run(problem, solver, outcome, seconds, ram_cap=cap, cells=grid, origin=origin)

    clock = iter(range(1000))
    findings = list(claims._all_findings(run, with_torch=True))[:kept]
    assert len({finding.holds for finding in findings}) > 1
    monkeypatch.setattr(claims, "check_claims", lambda *_: findings)
    monkeypatch.setattr(claims, "has_torch", lambda: False)  # The reader's machine has none.
    panel = ui.ScalingPanel()
    finish(panel.state, panel.state.check_claims)
    other, table = reopen(panel, ui.ScalingPanel()), claims_table.as_html(findings)
    assert other._view._claims.value == panel._view._claims.value == table
    assert ("stopped after 5 of its 16" in page(other)) == (kept == 5)
    assert report_of(other).count(unescape(table)) == 1
    assert findings[0].evidence in repr(Results(parse_runs(download(other, "Runs JSON")[1])))

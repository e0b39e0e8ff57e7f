import asyncio
import csv
import os

import psutil
import pytest

from knaplab import Problem, example, formats, solve, ui
from knaplab.ui.race.state import PRESETS, RaceState
from knaplab.ui.tradeoff.state import TradeoffState
from tests.support import descendants
from tests.ui.panels import check_figures, finish


def controls(widget):
    if hasattr(widget, "children"):
        for child in widget.children:
            yield from controls(child)
    elif hasattr(widget, "disabled") and hasattr(widget, "description"):
        yield widget


@pytest.mark.parametrize("name", [name for name in ui.__all__ if name.endswith("Panel")])
@pytest.mark.slow
def test_every_control_has_a_label_and_a_tooltip(name):
    panel = getattr(ui, name)()
    shown = [one for one in controls(panel) if one.layout.display != "none"]
    assert shown
    assert [one for one in shown if not (one.description and one.tooltip)] == []
    check_figures(panel)


def test_a_tab_is_built_when_first_opened_and_then_kept():
    board = ui.Dashboard()
    assert list(board.panels) == ["Race"]
    race = board.panels["Race"]
    board.tabs.selected_index = 2
    board.tabs.selected_index = 0
    assert board.panels == {"Race": race, "Scaling": board.panels["Scaling"]}


@pytest.mark.parametrize(
    ("dial", "value", "cause"),
    [
        ("items", "9", "Items is '9'"),
        ("items", "1e9", "Items"),
        ("budget_text", "-1", "RAM budget is -1"),
        ("budget_text", "inf", "RAM budget"),
        ("cells", "0", "Grid cells"),
        ("ram_cap", "", "Solver RAM cap"),
        ("time_limit", "nan", "Time limit"),
        ("seed", "x", "Seed"),
        ("threads", "0", "Threads"),
        ("solvers", (), "No solver"),
    ],
)
def test_a_wrong_dial_is_named_and_starts_nothing(dial, value, cause):
    state = RaceState()
    good = getattr(state, dial)
    setattr(state, dial, value)
    assert cause in state.error
    with pytest.raises(ValueError, match=cause):
        state.run()
    setattr(state, dial, good)
    assert state.error == ""


def test_every_source_and_preset_gives_a_forecast():
    panel = ui.RacePanel()
    for _, source in panel.state.sources():
        panel.state.source = source
        assert panel.state.forecast["dp"] > panel.state.forecast["hirschberg"] > 0
    fits = []
    for preset in PRESETS:
        panel.state.apply_preset(preset)
        fits.append([panel.state.forecast[name] < 640e6 for name in ("dp", "hirschberg")])
        check_figures(panel)
    assert fits == [[False, True], [False, True], *[[True, True]] * 3, [False, True]]


@pytest.mark.parametrize(
    "dials",
    [
        {"items": "10", "budget_text": "0", "ram_cap": "1 B", "cells": "1"},
        {"items": "10", "budget_text": "100 GB", "ram_cap": "1 MB", "time_limit": "0.001"},
        {"items": "1,000,000", "budget_text": "1 kB", "ram_cap": "100 GB", "time_limit": "0.2"},
    ],
)
def test_dials_at_their_ends_give_named_outcomes(dials):
    panel = ui.RacePanel()
    panel.state.turn(**dials)
    finish(panel.state, panel.state.run)
    assert [run.outcome != "crashed" for run in panel.state.shown.results] == [True] * 5
    assert panel.state.shown.summary().endswith(".")
    check_figures(panel)


def test_a_second_click_starts_no_second_race():
    state = RaceState()
    state.turn(budget_text="5 kB", solvers=("greedy",))
    tasks = []
    finish(state, *[state.run, lambda: tasks.append(state.task)] * 2)
    assert tasks[0] is tasks[1]
    assert len(state.races) == 1


@pytest.mark.slow
def test_fifty_runs_leave_memory_and_children_flat():
    panel, process = ui.RacePanel(), psutil.Process()
    state, readings = panel.state, []
    state.turn(items="20,000", solvers=("greedy",))
    for number in range(50):
        state.seed = str(number)
        # A stopped race still starts and ends a worker, without waiting for it to load numba.
        finish(state, state.run, *[state.stop] * (number % 10 != 0))
        readings.append((process.memory_info().rss, len(descendants(os.getpid(), "worker"))))
    assert readings[-1][0] - readings[14][0] < 5e6
    assert {children for _, children in readings} == {0}
    assert process.num_threads() < 40


@pytest.mark.parametrize("make", [RaceState, TradeoffState])
def test_a_failed_upload_changes_nothing(make):
    state = make()
    finish(state, lambda: state.upload("a.csv", b"name,memory,runtime\na,4,10\nb,2,7\n"))
    good = state.own
    assert (state.source, good.names) == ("own", ("a", "b"))
    finish(state, lambda: state.upload("b.csv", b"name,memory,runtime\na,4,\n"))
    assert "b.csv" in state.error
    assert state.own is good


def test_each_source_gets_a_budget_that_suits_it():
    state, table = RaceState(), b"memory,runtime\n60,1\n40,1\n"
    finish(state, lambda: state.upload("a.csv", table))
    assert state.setup.problem.budget == 30
    state.budget_text = "1,000"
    state.source = "gpt2"
    assert state.setup.problem == example("gpt2")
    state.source = "own"
    assert state.setup.problem.budget == 1000
    finish(state, lambda: state.upload("b.csv", table))
    assert state.setup.problem.budget == 30


def test_the_last_of_several_quick_choices_of_instance_wins():
    state = RaceState()
    many = formats.dumps([Problem([2, 3], [1, 1], n, title=f"p{n}") for n in (1, 2, 3, 4)])
    finish(state, lambda: state.upload("many.json", many))

    async def choose():
        for name in ("p2", "p3", "p4"):
            state.choose_instance(name)
        while state.running:
            await state.task
            await asyncio.sleep(0)

    asyncio.run(choose())
    assert (state.parsed.file.instance, state.setup.problem.budget, state.error) == ("p4", 4, "")


def test_an_upload_over_the_limit_says_so():
    panel = ui.RacePanel()
    upload = panel._source.children[-1]
    upload._handle_custom_msg({"name": "huge.csv", "size": upload.limit + 1, "start": 0}, [])
    assert "huge.csv is 268 MB, over the limit" in panel.state.error


def test_a_drag_solves_nothing_until_it_rests(monkeypatch):
    panel, calls = ui.TradeoffPanel(), []
    monkeypatch.setattr(
        "knaplab.ui.tradeoff.state.solve", lambda *a, **k: calls.append(a) or solve(*a, **k)
    )

    async def drag():
        for percent in range(5, 35, 5):
            panel.budget = f"{percent}%"
        assert calls == []
        await panel.state.follow_up

    asyncio.run(drag())
    llama = example("llama3-8b").with_budget("30%")
    best = solve(llama).runtime_saved
    assert (len(calls), panel.state.solution.runtime_saved) == (2, best)
    assert panel.state.losses["greedy"] == (best - solve(llama, "greedy").runtime_saved) / best


def test_random_operations_come_off_the_budget_first():
    state = TradeoffState(Problem([4, 2, 3], [1, 7, 8], 7, random=[0]))
    assert state.solution.saved == (0, 2)
    state.move(1)
    assert state.solution.saved == (0,)
    state.keep_random = False
    state.move(7)
    assert state.solution.saved == (1, 2)


@pytest.mark.parametrize(
    "problem", [Problem([], [], 0), Problem([0, 0], [1, -1], 0), Problem([0.1, 0.2], [1, 1], 0.3)]
)
def test_the_trade_off_takes_degenerate_problems(problem):
    panel = ui.TradeoffPanel(problem)
    panel.budget = problem.budget
    assert panel.state.solution.runtime_saved == solve(problem).runtime_saved
    check_figures(panel)


def test_every_view_of_the_walkthrough_draws():
    panel = ui.WalkthroughPanel()
    for table in (panel.state.table, "memory,runtime\n0,0"):
        panel.state.table = table
        for view in ("table", "window", "hirschberg"):
            panel.state.view = view
            for by in (2, 1000):
                panel.state.step(by)
                check_figures(panel)
            assert panel.state.frame.best == solve(panel.state.problem).runtime_saved


def test_sweep_and_map_draw_what_was_measured():
    panel = ui.ScalingPanel()
    state = panel.state
    state.axis, state.items, state.cells, state.ram_cap = "cells", "100", "100,000", "20 MB"
    state.solvers, state.repeats = ("dp", "hirschberg"), "2"
    finish(state, state.run_sweep)
    finish(state, state.draw_map)
    check_figures(panel)
    traces = {trace["name"]: trace for trace in panel._view._memory.figure["data"]}
    assert traces["dp"]["x"] == [1000, 3000, 10_000, 30_000]
    assert traces["dp: out of memory"]["x"] == [100_000]
    assert len(state.shown["map"].results) == 12
    assert panel._view._time.figure["layout"]["title"]["text"] == "Time: uncorrelated, 100 items"
    rows = list(csv.DictReader(formats.dumps(state.results, "csv").decode().splitlines()))
    assert len({(row["experiment"], row["date"]) for row in rows}) == 2
    assert all(row["cells"] == row["budget"] for row in rows)

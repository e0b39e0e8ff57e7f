"""What runs is what the menus and dials show, whatever happens to an upload."""

import asyncio
from functools import partial

import pytest

from knaplab import ui
from knaplab.ui.race.state import RaceState
from knaplab.ui.shared.panel_state import SharedUploads
from knaplab.ui.tradeoff.state import TradeoffState
from tests.ui.panels import download, page

TABLE = b"name,memory,time,again,kind\na,4,1,20,mm\nb,2,2,30,add\n"
OWN_WORDS = b"part,held,again\na,500,1\nb,400,2\n"
FRACTIONS = b"name,memory,time,whole\na,0.5,1,5\nb,0.3,2,3\nc,0.4,1,4\n"
both_states = pytest.mark.parametrize("make", [RaceState, TradeoffState])


def settle(state, *actions):
    """Act with no pause, and wait for all the work that follows."""

    async def act():
        for action in actions:
            action()
        while state.running:
            await state.task

    asyncio.run(act())


def uploaded(state, data):
    settle(state, lambda: state.upload("ops.csv", data))
    return state


def problem_of(state):
    state.check_dials()
    return state.setup.problem if isinstance(state, RaceState) else state.problem


def test_a_choice_during_a_race_is_used_by_the_next():
    state = uploaded(RaceState(solvers="greedy"), TABLE)
    settle(state, state.run, lambda: state.choose_column("runtime", "again"), state.stop, state.run)
    assert state.races[0].setup.problem.runtime.tolist() == [1, 2]
    assert (problem_of(state).runtime.tolist(), len(state.races)) == ([20, 30], 1)


def test_an_upload_during_a_race_waits_and_leaves_a_later_source_alone():
    state = RaceState(solvers="greedy")
    upload, leave = lambda: state.upload("ops.csv", TABLE), lambda: state.turn(source="gpt2")
    settle(state, state.run, upload, leave, state.stop)
    assert (state.source, list(state.uploads.files)) == ("gpt2", ["ops.csv"])


@pytest.mark.parametrize(("column", "raced"), [("again", [[20, 30]]), ("kind", [])])
def test_run_waits_for_a_file_that_is_being_read(column, raced):
    state = uploaded(RaceState(solvers="greedy"), TABLE)
    settle(state, lambda: state.choose_column("runtime", column), state.run)
    assert [race.setup.problem.runtime.tolist() for race in state.races] == raced


@both_states
def test_quick_choices_all_count(make):
    state = uploaded(make(), OWN_WORDS)
    choose = state.choose_column
    settle(state, lambda: choose("memory", "held"), lambda: choose("runtime", "again"))
    assert problem_of(state).memory.tolist() == [500, 400]


@pytest.mark.parametrize("make", [ui.RacePanel, ui.TradeoffPanel])
@pytest.mark.parametrize("fault", ["column", "cell", "no table", "too large"])
def test_nothing_stands_in_for_a_refused_file(make, fault):
    panel = make()
    state = uploaded(panel.state, TABLE)
    if fault == "column":
        settle(state, lambda: state.choose_column("runtime", "kind"))
    elif fault == "too large":
        piece = {"name": "ops.csv", "size": 2**30, "start": 0}
        panel._source.children[1]._handle_custom_msg(piece, [])
    else:
        uploaded(state, TABLE.replace(b",4,", b",,") if fault == "cell" else b"%PDF-")
    state.budget_text = "5"
    assert state.error == state.dial_error != ""
    assert download(panel, "Problem JSON") is None
    menu = panel._source.children[0]
    assert menu.label == "ops.csv (not read)"
    menu.label = "ops.csv"
    assert problem_of(state).runtime.tolist() == [1, 2]


@both_states
def test_a_budget_typed_before_the_columns_are_chosen_stays(make):
    state = uploaded(make(), OWN_WORDS)
    state.budget_text = "800"
    settle(state, lambda: state.choose_column("memory", "held"))
    settle(state, lambda: state.choose_column("runtime", "again"))
    assert problem_of(state).budget == 800
    settle(state, lambda: state.choose_unit("MB"))
    assert (state.budget_text, problem_of(state).budget) == ("800 MB", 800e6)


@both_states
def test_a_budget_typed_while_a_file_is_read_is_for_that_file(make):
    state = make()
    settle(state, lambda: state.upload("ops.csv", TABLE), lambda: state.turn(budget_text="5"))
    assert problem_of(state).budget == 5


def test_a_size_does_not_become_a_share_on_any_tab():
    race, curve, uploads = RaceState(), TradeoffState(), SharedUploads()
    for state in (race, curve):
        state.share(uploads)
        uploaded(state, FRACTIONS).budget_text = "0.8"
    settle(race, lambda: race.choose_unit("MB"))
    assert problem_of(race).budget == problem_of(curve).budget == 800_000


def test_a_share_does_not_become_a_size():
    state = uploaded(RaceState(), FRACTIONS)
    settle(state, lambda: state.choose_column("memory", "whole"))
    state.budget_text = "0.5"
    settle(state, lambda: state.choose_column("memory", "memory"))
    assert (state.budget_text, problem_of(state).budget) == ("50%", 0.6)


def test_a_corrected_file_drops_the_choices_that_it_has_no_column_for():
    panel = ui.RacePanel()
    state = uploaded(panel.state, OWN_WORDS)
    settle(state, lambda: state.choose_column("memory", "held"), lambda: state.choose_unit("MB"))
    uploaded(state, b"part,memory,time\na,500,1\n")
    assert problem_of(state).memory.tolist() == [500]
    assert "no longer has 'held'" in page(panel)
    assert not {"memory_column", "unit"} & state.link().keys()


def test_the_unit_menu_gives_way_to_a_heading():
    panel = ui.RacePanel()
    state = uploaded(panel.state, b"size,time\n240,1\n")
    settle(state, lambda: state.choose_unit("MB"))
    uploaded(state, b"size (KiB),time\n240,1\n")
    assert problem_of(state).memory.tolist() == [240 * 1024]
    assert (panel._source._unit.label, panel._source._unit.disabled) == ("KiB, as headed", True)
    assert "was not used" not in page(panel)


@both_states
def test_a_bare_budget_follows_every_choice_of_unit(make):
    state = uploaded(make(), FRACTIONS)
    state.budget_text = "0.8"
    for unit, budget in ("GB", 800e6), ("MB", 800e3), ("", 0.8), ("kB", 800):
        settle(state, partial(state.choose_unit, unit))
        assert problem_of(state).budget == budget
    state.budget_text = "0.9 kB"
    settle(state, lambda: state.choose_unit("MB"))
    assert problem_of(state).budget == 900


@pytest.mark.parametrize(
    ("corrected", "budget"),
    [
        (b"memory (MB),time\n4000,1\n2000,2\n", "5000 MB"),
        (b"memory (kB),time\n4,1\n2,2\n", "5000"),
    ],
)
def test_a_bare_budget_keeps_its_meaning_when_the_heading_gains_a_unit(corrected, budget):
    state = uploaded(RaceState(), b"memory,time\n4000,1\n2000,2\n")
    state.budget_text = "5000"
    assert uploaded(state, corrected).budget_text == budget

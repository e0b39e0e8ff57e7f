"""A link, a reload or an upload never shows one thing in the place of another."""

from urllib.parse import parse_qsl

import pytest

from knaplab import generate, ui
from knaplab.ui.race.state import RaceState
from tests.ui.panels import finish, page

TABLE = b"memory,runtime\n60,1\n40,1\n"
WRITTEN = {
    "Race": "tab=race&source=odd-one-out&items=50&total=2+MB&budget_text=777+kB&cells=exact"
    "&ram_cap=64+MB&time_limit=6&seed=3&threads=1&solvers=dp%2Ccore",
    "How it works": "tab=how-it-works&table=memory%2Cruntime%0A1%2C2&budget=9&view=window",
    "Scaling": "tab=scaling&axis=cells&family=subset-sum&items=30&cells=1%2C000&repeats=2"
    "&ram_cap=64+MB&time_limit=6&seed=3&solvers=greedy",
    "Trade-off": "tab=trade-off&source=gpt2&budget_text=10%25&keep_random=no",
    "Will it fit?": "tab=will-it-fit&model=gpt2&batch=4&tokens=512&images=1&padded=yes"
    "&precision=bf16&optimizer=sgd&method=full&rank=16&targets=all-linear&dropout=0&chunks=no"
    "&accumulate=no&memory=24+GB&devices=1&kernels=cuda",
    "Peak": "tab=peak&source=small-llama&limit_text=30+MB&optimizer_tensors=1&device=2+GB",
}


@pytest.mark.parametrize(("tab", "link"), WRITTEN.items())
def test_a_link_that_a_release_wrote_sets_every_dial(tab, link):
    board = ui.Dashboard()
    board._restore(link)
    later_dials = {"image_size": "448"} if tab == "Will it fit?" else {}
    assert dict(parse_qsl(board._page.query)) == dict(parse_qsl(link)) | later_dials
    assert board.panels[tab].state.error == ""


def test_a_link_gives_the_problem_that_it_gave():
    state = RaceState()
    state.restore(dict(parse_qsl(WRITTEN["Race"])))
    assert state.setup.problem == generate("odd-one-out", 50, "777 kB", 3, total=2 * 10**6)


@pytest.mark.parametrize(
    ("tab", "link"),
    [
        ("Race", "tab=race&source=own&budget_text=77"),
        ("Trade-off", "tab=trade-off&source=own&file=ops.csv&budget_text=77"),
        ("Peak", "tab=peak&source=own&limit_text=77+MB"),
        ("Will it fit?", "tab=will-it-fit&model=upload+10"),
    ],
)
@pytest.mark.slow
@pytest.mark.long
def test_a_link_whose_data_is_missing_asks_for_it(tab, link):
    board = ui.Dashboard()
    board._restore(link)
    panel = board.panels[tab]
    assert "Upload it to go on" in page(panel)
    assert not any(words in page(panel) for words in ("100 items", "Saved", "It fits", "Simulated"))
    assert set(link.replace("upload+10", "own").split("&")) <= set(board._page.query.split("&"))
    subject = panel.state.SUBJECT
    panel.state.turn(**{subject: getattr(panel.state, subject)})
    assert panel.state.dial_error == ""


def test_a_links_budget_goes_to_its_file_and_to_nothing_else():
    waiting, leaving = RaceState(), RaceState()
    for state in (waiting, leaving):
        state.restore({"source": "own", "file": "ops.csv", "budget_text": "77"})
    finish(waiting, lambda: waiting.upload("ops.csv", TABLE))
    leaving.turn(source="uncorrelated")
    assert (waiting.setup.problem.budget, leaving.budget_text) == (77, "3.8 MB")
    waiting.restore({"source": "own", "file": "other.csv", "budget_text": "5"})
    assert "This link is for 'other.csv'" in waiting.dial_error


def test_a_reloaded_page_is_sent_every_widget_again(monkeypatch):
    board, sent = ui.Dashboard(), []
    board._restore("tab=race")
    run = board.panels["Race"]._run
    monkeypatch.setattr(run, "send_state", sent.extend)
    board._restore("tab=scaling", is_reload=True)
    assert ("disabled" in sent, board.tabs.selected_index) == (True, 0)


def test_a_models_numbers_say_what_they_are_for():
    panel = ui.TradeoffPanel()
    for words in (
        "batch 1, 4,096 tokens, bfloat16",
        "share of 21.1 GB",
        "Inductor",
        "budget=0.300",
    ):
        assert words in page(panel)
    panel.budget = "80 GB"
    assert "more than PyTorch ever saves" in page(panel)
    assert "3.799" not in page(panel)


def test_sweeps_that_differ_have_different_names():
    state = ui.ScalingPanel(solvers="greedy").state
    for cap in ("10 MB", "20 MB"):
        state.turn(items="10", repeats="1", ram_cap=cap)
        finish(state, state.run_sweep, state.stop)
    first, second = (str(each)[3:] for each in state.measurements)
    assert first != second
    assert first.startswith("sweep, stopped")


def test_a_file_keeps_its_choices_and_is_the_same_on_every_tab():
    board, table = ui.Dashboard(), b"name,memory,time,bwd\na,4,1,20\nb,2,2,30\n"
    board.tabs.selected_index = 3
    race, curve = (board.panels[title].state for title in ("Race", "Trade-off"))
    finish(race, lambda: race.upload("two.csv", table))
    finish(race, lambda: race.choose_column("runtime", "bwd"))
    race.budget_text = "5"
    finish(race, lambda: race.upload("other.csv", TABLE))
    race.source = dict(race.sources())["two.csv"]
    assert (race.parsed.layout.runtime, race.budget_text) == ("bwd", "5")
    finish(race, lambda: race.upload("two.csv", table))
    finish(curve, lambda: curve.upload("two.csv", table + b"c,1,3,40\n"))
    assert race.setup.problem.runtime.tolist() == curve.problem.runtime.tolist() == [20, 30, 40]
    assert race.setup.problem.budget == 5
    assert "two.csv was read as 3 items" in page(board.panels["Race"])


def test_a_refused_file_goes_when_another_source_is_chosen():
    panel = ui.RacePanel()
    finish(panel.state, lambda: panel.state.upload("ops.csv", b"a,b\n1,2\n"))
    assert "ops.csv was not read" in page(panel)
    panel.state.source = "subset-sum"
    assert "ops.csv" not in page(panel)


def test_scaling_says_when_the_dials_have_moved_on():
    panel = ui.ScalingPanel(solvers="greedy")
    panel.state.turn(items="10", repeats="1")
    finish(panel.state, panel.state.run_sweep)
    panel.state.items = "1e1"
    assert "The dials are not" not in page(panel)
    panel.state.family = "subset-sum"
    assert "The dials are not those of sweep 1" in page(panel)

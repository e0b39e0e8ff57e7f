"""A race is on what the source's menus and the dials show."""

import json

import pytest

TABLE = b"Part,Held,Forward,Again,Kind\nqkv,0.5,1,20,mm\nup,0.3,2,30,mm\nnorm,0.4,4,50,add\n"
LONG = b"memory,time,again\n" + b"".join(
    b"%d,%d,%d\n" % (10**6 + n * 7919 % 10**6, n % 9 + 1, n % 7 + 10) for n in range(3000)
)


def raced(board, number):
    """Run a race, and return its problem."""
    board.button("Run").click()
    board.text(f"Race {number}. ")
    return json.loads(board.download("Problem JSON"))


def test_a_refused_file_is_never_raced_and_its_budget_keeps_its_meaning(dashboard):
    dashboard.page.set_viewport_size({"width": 1280, "height": 800})
    dashboard.upload("ops.csv", TABLE)
    dashboard.text("ops.csv was not read")
    dashboard.type("RAM budget", "0.8")
    dashboard.button("Run").click()
    dashboard.field("Memory column").select_option("Held")
    dashboard.field("Runtime column").select_option("Again")
    dashboard.text("RAM budget 0.8 B")
    dashboard.field("Unit of bare sizes").select_option("MB")
    dashboard.text("RAM budget 800 kB")
    for part in (dashboard.text("ops.csv was read as"), dashboard.field("RAM budget")):
        assert part.bounding_box()["y"] < 770

    dashboard.field("Runtime column").select_option("Kind")
    dashboard.button("Run").click()
    dashboard.text("'mm' is not a number")
    dashboard.screenshot("refused")
    dashboard.upload("ops.csv", b"Part,Size (KiB),Time\nqkv,240,1\nup,700,2\n")
    dashboard.text("no longer has 'Held', 'Kind'")
    problem = raced(dashboard, 1)
    assert (problem["memory"], problem["budget"]) == ([245_760, 716_800], 800_000)
    assert dashboard.field("Unit of bare sizes").is_disabled()


@pytest.mark.slow
def test_a_column_chosen_during_a_race_is_raced_next(dashboard):
    dashboard.upload("long.csv", LONG)
    dashboard.text("long.csv was read as")
    dashboard.field("dp").uncheck()
    dashboard.type("RAM budget", "30 MB")
    assert raced(dashboard, 1)["runtime"][0] == 1
    dashboard.field("Runtime column").select_option("again")
    dashboard.text("long.csv will be read when")
    dashboard.screenshot("waiting")
    dashboard.button("Stop").click()
    assert raced(dashboard, 2)["runtime"][0] == 10
    dashboard.button("Stop").click()


@pytest.mark.slow
def test_the_trade_off_follows_the_same_menus(dashboard):
    dashboard.tab("Trade-off")
    dashboard.figure("What each budget buys")
    dashboard.upload("ops.csv", TABLE)
    dashboard.text("The results return once")
    dashboard.type("RAM budget", "0.8")
    for label, choice in (("Memory column", "Held"), ("Runtime column", "Again")):
        dashboard.field(label).select_option(choice)
    dashboard.field("Unit of bare sizes").select_option("MB")
    dashboard.text("1.2 MB of memory")
    assert json.loads(dashboard.download("Plan JSON"))["budget"] == 800_000
    dashboard.check_looks("trade-off-upload")
    dashboard.tab("Race")
    dashboard.field("Source").select_option("ops.csv")
    dashboard.text("1.2 MB of memory")
    dashboard.check_looks("race-upload")

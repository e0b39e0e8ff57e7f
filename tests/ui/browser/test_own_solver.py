import pytest

import knaplab
from tests.ui.browser.driving import MEMORY, SCROLLS_SIDEWAYS, Dashboard, Server

SOLVER = """
import time

def mine(problem):
    rows = []
    for _ in range(len(problem)):
        rows.append(bytearray(b"x") * 10**6)
        time.sleep(0.005)
    print("<img src=x onerror=alert(1)>")
    return {plan}
"""


def open_offline(context, path):
    """A file in a new page, which fails the test if it asks for anything."""
    offline = context.browser.new_context(offline=True, viewport={"width": 1280, "height": 900})
    report = Dashboard(offline.new_page())
    report.page.on("request", lambda r: r.url == path.as_uri() or report.errors.append(r.url))
    report.page.on("dialog", lambda dialog: report.errors.append("a name ran as a script"))
    report.page.on("console", lambda line: line.type == "error" and report.errors.append(line.text))
    report.page.goto(path.as_uri())
    return report


@pytest.mark.slow
def test_a_function_is_raced_reported_and_reopened(context, tmp_path):
    (tmp_path / "own.py").write_text(SOLVER.format(plan="range(len(problem))"))
    with Server(["--solver", "own.py:mine"], tmp_path) as server:
        board = Dashboard(context.new_page()).open(server.address)
        assert board.field("mine").is_checked()
        board.button("Run").click()
        board.text("mine went over budget")
        board.button("Run").click(trial=True)
        climb = board.trace(MEMORY, "mine")["y"]
        assert 95e6 < climb[-1] < 110e6
        assert any(20e6 < size < 80e6 for size in climb)
        (tmp_path / "report.html").write_bytes(board.download("Report"))
        first = board.download("Runs JSON")

        (tmp_path / "own.py").write_text(SOLVER.format(plan="problem.missing"))
        board.button("Run").click()
        board.text("return problem.missing")
        board.button("Run").click(trial=True)
        board.upload("monday.json", first, "Open runs")
        board.text("From monday.json")
        board.figure("of 100 items saved")
        board.field("Compare with").select_option(index=1)
        board.text("the code of mine")
        board.check_looks("own-solver")

        board.tab("Scaling")
        board.button("Run sweep").wait_for()
        (tmp_path / "own.py").write_text(SOLVER.format(plan="range(len(problem))"))
        board.type("Items", "30")
        board.type("Repeats", "1")
        board.button("Run sweep").click()
        board.trace("Time", "mine", lambda trace: trace["x"] == [10, 30])
        board.button("Run sweep").click(trial=True)
        board.upload("tuesday.json", board.download("Runs JSON"), "Open runs")
        board.field("Compare with").select_option(index=1)
        board.figure("(sweep 1)")
        board.figure("(sweep 2)")
        board.check_looks("own-sweep")
        (tmp_path / "scaling.html").write_bytes(board.download("Report"))
        assert board.errors == []

    report = open_offline(context, tmp_path / "report.html")
    assert report.trace(MEMORY, "mine")["y"] == climb
    for words in ("over budget by", "Solver RAM cap", "processor", "knaplab.race(", "def mine"):
        report.text(words)
    report.page.locator(".js-plotly-plot .legendtoggle").first.click()
    report.trace(MEMORY, "dp", lambda trace: trace.get("visible") == "legendonly")
    with report.page.expect_download() as download:
        report.page.get_by_role("link", name="Save the runs").click()
    assert knaplab.read_runs(download.value.path())[-1].solver == "mine"
    report.screenshot("report")
    report.page.set_viewport_size({"width": 390, "height": 900})
    report.figure(MEMORY.split()[0], lambda figure: figure["layout"]["width"] < 390)
    assert not report.page.evaluate(SCROLLS_SIDEWAYS)
    sweep = open_offline(context, tmp_path / "scaling.html")
    sweep.trace("Peak RAM", "mine")
    sweep.screenshot("report-sweep")
    assert report.errors == sweep.errors == []

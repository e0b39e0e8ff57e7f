"""What a teacher does in front of a class, in Voila and in JupyterLab."""

import json
import re

import pytest

from knaplab.ui import NOTEBOOKS
from tests.support import wait_until
from tests.ui.browser.driving import MEMORY, Dashboard, Server, jupyterlab, run_all

CUT_OFF = """() => [...document.querySelectorAll(".knap-line p, .knap-wide select")].filter(e => {
  if (!e.offsetParent) return false;
  if (!e.selectedOptions) return e.scrollWidth > e.clientWidth;
  const pen = document.createElement("canvas").getContext("2d");
  pen.font = getComputedStyle(e).font;
  return pen.measureText(e.selectedOptions[0].text).width > e.clientWidth - 24;
}).map(e => e.textContent)"""
# The test sets the page's clock, so that a slow machine misses no frame.
HOLD_CLOCK = "ms => { performance.now = () => ms }"
TEXTBOOK = """
def knapsack(W, wt, val, n):
    best = [0] * (W + 1)
    for i in range(n):
        for room in range(W, wt[i] - 1, -1):
            best[room] = max(best[room], best[room - wt[i]] + val[i])
    return best[W]
"""


def watch_a_replay(board):
    """Each solver's line grows along its stored samples, and the table's cross comes last."""
    whole = board.trace(MEMORY, "dp")
    assert board.figure(MEMORY)["layout"]["xaxis"]["type"] == "linear"
    board.page.evaluate(HOLD_CLOCK, 0)
    board.button("Replay").click()
    board.text("The solvers were measured one after another")
    title = board.figure("over time (replay, ")["layout"]["title"]["text"]
    times, way = re.search(r"replay, (?:(\d+)× (\w+)|at real speed)", title).groups("1")
    speed = 1 / int(times) if way == "slower" else int(times)
    for share in (0.3, 0.9):
        moment = pytest.approx(share * whole["x"][-1])
        board.page.evaluate(HOLD_CLOCK, 1000 * moment.expected / speed)
        frame = board.figure(MEMORY, lambda figure, at=moment: figure["data"][0]["x"][-1] == at)
        table, cross = frame["data"][:2]
        assert table["x"][:-1] == whole["x"][: len(table["x"]) - 1] and cross["x"] == [None]
    board.page.evaluate("() => delete performance.now")
    assert board.figure("over time (measured)")["data"][0]["x"] == whole["x"]
    board.field("Time axis").select_option("logarithmic")
    for title in (MEMORY, "Elapsed"):
        board.figure(title, lambda figure: figure["layout"]["xaxis"]["type"] == "log")
    board.field("Time axis").select_option("linear")


def test_a_race_is_replayed_and_compared(dashboard, context, tmp_path):
    for hidden in (dashboard.field("Total size"), dashboard.button("Problem CSV")):
        assert not hidden.count()
    dashboard.text("Sliding window + Hirschberg")
    forecast = dashboard.figure("will need")
    assert min(forecast["data"][1]["x"]) >= forecast["layout"]["shapes"][0]["x0"]
    for typed, advice in (("0", "give a size above 0"), ("640", "give a unit")):
        dashboard.type("Solver RAM cap", typed)
        dashboard.text(advice)
    dashboard.type("Solver RAM cap", "640 MB")
    dashboard.button("Run").click()
    dashboard.text("dp ran out of memory")
    (tmp_path / "report.html").write_bytes(dashboard.download("Report"))
    dashboard.upload("old.json", dashboard.download("Runs JSON"), "Open runs")
    dashboard.text("From old.json")
    watch_a_replay(dashboard)

    dashboard.button("The ILP is fastest").click()
    dashboard.text("RAM budget 10 MB")
    dashboard.type("Solver RAM cap", "2 GB")
    dashboard.text("cap 2 GB")
    assert dashboard.page.evaluate(CUT_OFF) == []
    dashboard.button("Run").click()
    dashboard.text("Race 3.")
    dashboard.text("was the fastest to find")
    dashboard.field("Compare with").select_option(index=2)
    dashboard.text("What changed from race 1 to race 3")
    ranges = """() => [...document.querySelectorAll(".knap-timed .js-plotly-plot")].map(
      ({layout: {xaxis: x, yaxis: y}}) => JSON.stringify([x.range, y.title.text && y.range]))"""
    wait_until(lambda: (four := dashboard.page.evaluate(ranges))[:2] == four[2:])
    assert dashboard.field("Compare with").input_value().startswith("1. 100 items, budget 3.8 MB")

    report = Dashboard(context.new_page())
    report.page.goto((tmp_path / "report.html").as_uri())
    watch_a_replay(report)
    assert report.errors == []


def step_through_bounds(board, optimum):
    for _ in range(2):
        board.button("Step").click()
    board.figure("The relaxation", lambda figure: len(figure["data"][0]["x"]) == 2)
    board.page.get_by_role("slider", name="Step slider").press("End")
    board.text(f"{optimum} is the optimum")
    best = board.trace("The search", "a whole plan", lambda trace: str(optimum) in trace["text"])
    board.figure("The search", lambda figure: figure["data"][1]["x"][-2] == best["x"][-1])
    assert board.trace("The search", "pruned", lambda trace: trace["x"] != [None])["text"]


def test_bounds_reach_the_tables_optimum(dashboard):
    dashboard.tab("How it works")
    dashboard.button("5. Bounds").click()
    dashboard.text("HiGHS")
    step_through_bounds(dashboard, 27)
    assert re.search(
        r"Nodes visited\s+7\s+the full table computes 104", dashboard.page.inner_text("body")
    )
    dashboard.check_looks("bounds")
    dashboard.button("2. The full table").click()
    dashboard.text("1 of 113")
    dashboard.page.get_by_role("slider").locator("visible=true").press("End")
    dashboard.text("113 of 113")


@pytest.mark.slow
def test_a_textbooks_solver_races_and_pytorchs_table_dies_at_the_cap(context, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "book.py").write_text(TEXTBOOK)
    with Server(["--solver", "book.py:knapsack"], tmp_path) as server:
        board = Dashboard(context.new_page()).open(server.address)
        board.type("RAM budget", "40 kB")
        board.type("Solver RAM cap", "10 MB")
        board.text("cap 10 MB")
        board.field("torch-dp").check()
        board.figure("will need", lambda figure: "torch-dp" in figure["data"][0]["y"])
        board.button("Run").click()
        board.text("no plan, and its value is the optimum")
        assert board.trace(MEMORY, "torch-dp out of memory")["y"] == [10**7]
        assert "Traceback" not in board.page.content()


@pytest.mark.slow
@pytest.mark.long
def test_the_students_dial_in_voila(context, tmp_path):
    lesson = "07_your_own_dials.ipynb"
    (tmp_path / lesson).write_bytes((NOTEBOOKS / lesson).read_bytes())
    assert f"voila {lesson} --token" in (tmp_path / lesson).read_text()
    with Server([lesson, "--token"], tmp_path, module="voila") as server:
        page = context.new_page()
        page.goto(server.address)
        page.get_by_role("slider").press("End")
        frames, picture = set(), page.locator(".widget-output img")
        wait_until(
            lambda: (
                frames.update(picture.evaluate_all("all => all.map(e => e.src)")) or len(frames) > 2
            ),
            120,
        )
        assert "ThreadPoolExecutor" not in page.inner_text("body")


CELLS = """from knaplab.ui import *
import time, ipywidgets, knaplab
---
WalkthroughPanel(knaplab.Problem([10, 20, 30], [60, 100, 120], 50), part="bounds")
---
panel, label = TradeoffPanel(), ipywidgets.Label()
panel.observe(lambda change: setattr(label, "value", f"seen {change.new}"), "budget")
ipywidgets.VBox([label, panel])
---
ScalingPanel(["dp", "hirschberg"])
---
def a_long_name_for_a_slow_solver(problem):
    time.sleep(5 * (len(problem) > 3))
    return []

knaplab.race(knaplab.generate("uncorrelated"), a_long_name_for_a_slow_solver)"""


@pytest.mark.slow
@pytest.mark.long
def test_a_teachers_notebook(context, tmp_path):
    blank = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    notebook = json.loads((NOTEBOOKS / "dashboard.ipynb").read_text())
    notebook["cells"] = [
        blank | {"id": f"c{n}", "source": c} for n, c in enumerate(CELLS.split("\n---\n"))
    ]
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/class.ipynb").write_text(json.dumps(notebook))
    with jupyterlab(tmp_path) as lab:
        board = Dashboard(context.new_page())
        board.page.set_viewport_size({"width": 1280, "height": 4200})
        run_all(board, lab, "class.ipynb")
        board.text("of 1 runs")
        board.text("short of the optimum")
        assert "of 1 runs" not in board.page.inner_text("body")
        errors = board.page.locator("[data-mime-type='application/vnd.jupyter.stderr']")
        assert all(text.strip() for text in errors.all_inner_texts())
        step_through_bounds(board, 220)
        budget = board.field("RAM budget").nth(1)
        budget.fill("2 GB")
        budget.blur()
        board.text("seen 2000000000")
        board.button("Draw map").click()
        cells = board.figure("fastest", lambda f: f["data"] and len(f["data"][0]["text"]) > 4)
        assert all(cells["data"][0]["text"])

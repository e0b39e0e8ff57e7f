"""Dials that mean what they say, and a page that holds still."""

import csv
import io
import json
from itertools import pairwise

import pytest

from knaplab import generate
from knaplab.solvers.registry import TORCH_SOLVERS
from tests.formats.workbooks import workbook
from tests.ui.browser.driving import MEMORY, Dashboard

OWN = [
    ["Step time per op"],
    ["Tensor", "Kind", "Footprint", "Redo cost", "Calls"],
    ["embed", "lookup", 12, 3, 9],
    ["qkv", "mm", 40, 10, 2],
    ["scores", "bmm", 64, 4, 30],
]
LABELS = """selector => [...document.querySelectorAll(".js-plotly-plot")]
  .filter(p => p.offsetParent)
  .map(p => [...p.querySelectorAll(selector)].map(e => e.getBoundingClientRect().toJSON()))"""


def race(board, number):
    board.button("Run").click()
    board.text(f"Race {number}.")
    board.button("Run").click(trial=True)


def only(board, *solvers):
    for name in solvers:
        board.field(name).check()
    for name in {"dp", "hirschberg", "ilp", "greedy", "core"} - set(solvers):
        if board.field(name).is_checked():
            board.field(name).uncheck()


def touching(board, selector):
    def overlap(a, b):
        return all(
            a[lo] < b[hi] and b[lo] < a[hi] for lo, hi in (("left", "right"), ("top", "bottom"))
        )

    board.page.wait_for_timeout(700)
    plots = board.page.evaluate(LABELS, selector)
    assert plots
    return [pair for boxes in plots for pair in pairwise(boxes) if overlap(*pair)]


def is_in_view(board, element):
    box = element.bounding_box()
    return box["y"] >= 0 and box["y"] + box["height"] <= board.page.viewport_size["height"]


def chart(board, title):
    board.figure(title, lambda figure: figure["data"])
    return board.page.get_by_role("img", name=title).locator("visible=true").first


@pytest.mark.slow
@pytest.mark.long
def test_the_budget_moves_over_the_same_items(dashboard, voila, context):
    only(dashboard, "core")
    plans = []
    for number, budget in enumerate(("4.1 MB", "4.2 MB", "4,204,000"), start=1):
        dashboard.type("RAM budget", budget)
        race(dashboard, number)
        plans.append(json.loads(dashboard.download("Plan JSON")))
    assert plans[0]["problem"]["memory"] == plans[1]["problem"]["memory"]
    assert plans[0]["runtime_saved"] < plans[1]["runtime_saved"]
    dashboard.text("53% of the items' 7.89 MB")
    dashboard.field("Compare with").select_option(index=1)
    dashboard.text("from race 2 to race 3: RAM budget from 4,200,000 B to 4,204,000 B.")
    dashboard.field("Race shown").select_option(index=2)
    dashboard.text("from race 1 to race 2: RAM budget from 4.1 MB to 4.2 MB.")

    linked = Dashboard(context.new_page()).open(
        f"{voila.address}&tab=race&source=subset-sum&items=40&total=10+MB&budget_text=5+MB&seed=2"
    )
    linked.text("40 items, RAM budget 5 MB")
    problem = json.loads(linked.download("Problem JSON"))
    assert problem["memory"] == generate("subset-sum", 40, "5 MB", 2).memory.tolist()


@pytest.mark.slow
def test_an_upload_in_its_own_words_and_a_link_to_it(dashboard, context):
    def book(rows):
        return workbook(plain=[["memory", "time"], [1, 2]], own=rows)

    only(dashboard, "core")
    dashboard.upload("ops.xlsx", book(OWN))
    dashboard.field("Instance").select_option("own")
    dashboard.text("choose one in the Memory column menu")
    dashboard.field("Memory column").select_option("Footprint")
    dashboard.text("choose one in the Runtime column menu")
    dashboard.field("Runtime column").select_option("Redo cost")
    dashboard.text("scores")
    dashboard.type("RAM budget", "110")
    race(dashboard, 1)
    dashboard.field("Name column").select_option("Kind")
    dashboard.text("lookup")
    dashboard.field("Runtime column").select_option("Calls")
    dashboard.text("a runtime of 41")
    dashboard.text("These are race 1's results")
    race(dashboard, 2)
    dashboard.field("Compare with").select_option(index=1)
    dashboard.text("race 2: the items' runtimes and names.")
    dashboard.screenshot("own-words")

    edited = book([*OWN[:-1], ["scores", "bmm", 64, 4, 31]])
    dashboard.upload("ops.xlsx", edited)
    dashboard.text("a runtime of 42")
    dashboard.text("These are race 2's results")
    assert dashboard.field("RAM budget").input_value() == "110"

    dashboard.page.wait_for_url("**/*budget_text=110*")
    other = Dashboard(context.new_page())
    other.page.goto(dashboard.page.url)
    other.text("This link is for 'ops.xlsx, own'")
    assert not other.page.get_by_text("100 items").is_visible()
    other.button("Download").click()
    assert other.button("Problem JSON").is_disabled()
    other.screenshot("missing")
    other.upload("ops.xlsx", edited)
    other.text("3 items, RAM budget 110 B")
    other.text("a runtime of 42")


@pytest.mark.parametrize("size", [(1280, 800), (1366, 650)], ids=str)
@pytest.mark.slow
@pytest.mark.long
def test_dials_and_the_running_chart_are_in_view_together(dashboard, size):
    dashboard.page.set_viewport_size(dict(zip(("width", "height"), size, strict=True)))
    dashboard.button("Run").click()
    dials = ("Source", "Items", "Total size", "RAM budget", "Solver RAM cap", "torch-greedy")
    parts = [chart(dashboard, MEMORY), chart(dashboard, "Elapsed"), *map(dashboard.field, dials)]
    assert all(is_in_view(dashboard, part) for part in [*parts, dashboard.button("Stop")])
    dashboard.button("Run").click(trial=True)
    dashboard.type("Threads", "none")
    dashboard.button("Problem CSV").scroll_into_view_if_needed()
    assert is_in_view(dashboard, dashboard.text("Threads is 'none'"))
    dashboard.tab("Scaling")
    dashboard.button("Run sweep").wait_for()
    dashboard.type("Grid cells", "10,000")
    dashboard.type("Repeats", "1")
    for label, title in (
        ("Run sweep", "Peak RAM"),
        ("Draw map", "fastest"),
        ("Run sweep", "Time:"),
    ):
        dashboard.button(label).click()
        dashboard.text("Sweeping" if label == "Run sweep" else "Mapping")
        dashboard.button(label).click(trial=True)
        parts = [chart(dashboard, title), dashboard.field("Items"), dashboard.button(label)]
        assert all(is_in_view(dashboard, part) for part in parts)


@pytest.mark.parametrize(
    ("tab", "dial", "right"),
    [
        ("Race", "RAM budget", "4 MB"),
        ("Scaling", "Items", "30"),
        ("Trade-off", "RAM budget", "20%"),
        ("How it works", "RAM budget", "12"),
    ],
)
@pytest.mark.slow
@pytest.mark.long
def test_a_message_moves_no_button(dashboard, tab, dial, right):
    def places():
        dashboard.page.wait_for_timeout(500)
        buttons = dashboard.page.locator("button:not(.knap-chart *)").locator("visible=true")
        return {button.inner_text(): button.bounding_box() for button in buttons.all()}

    if tab == "Race":
        only(dashboard, "core")
        race(dashboard, 1)
    dashboard.tab(tab)
    dashboard.text({"Scaling": "Run sweep", "How it works": "1. Pick"}.get(tab, "Download"))
    before = places()
    dashboard.type(dial, "lots")
    dashboard.text("is 'lots'")
    during = places()
    assert during == {label: before[label] for label in during}
    dashboard.field(dial).fill(right)
    if tab == "Race":  # Leaving the field clears the message while the button is down.
        dashboard.button("Run").click(delay=600)
        dashboard.text("Race 2.")


@pytest.mark.slow
def test_pytorchs_solvers_get_one_verdict_everywhere(dashboard):
    pytest.importorskip("torch")
    dashboard.button("Llama-3 8B").click()
    dashboard.text("batch 1, 4,096 tokens, bfloat16")
    dashboard.type("Grid cells", "3,000")
    dashboard.type("Time limit (s)", "1,000")
    only(dashboard, "ilp", *TORCH_SOLVERS)
    race(dashboard, 1)
    rows = list(csv.DictReader(io.StringIO(dashboard.download("Runs CSV").decode("utf-8-sig"))))
    assert len(rows) == 5
    for row in rows:
        shown = dashboard.page.get_by_role("row").filter(has_text=row["solver"]).first.inner_text()
        assert row["verdict"].replace("_", " ") in shown
        assert (row["status"] == "optimal") == (row["verdict"] == "optimal")
        assert row["bound"] in ("", row["best_known"])

    dashboard.tab("Scaling")
    dashboard.button("Run sweep").wait_for()
    dashboard.type("Grid cells", "1,000")
    dashboard.type("Repeats", "1")
    only(dashboard, "torch-hirschberg")
    dashboard.button("Run sweep").click()
    dashboard.figure(
        "Time:", lambda f: any("over budget" in t["name"] and t["x"] == [3000] for t in f["data"])
    )
    dashboard.button("Draw map").click()
    cells = dashboard.figure("fastest", lambda f: f["data"] and len(f["data"][0]["x"]) == 4)[
        "data"
    ][0]
    assert "over budget" in cells["text"][-1]
    assert "none finished" not in str(cells["text"])


@pytest.mark.slow
@pytest.mark.long
def test_crowded_charts_stay_legible(dashboard):
    dashboard.tab("Scaling")
    dashboard.button("Run sweep").wait_for()
    only(dashboard, "hirschberg", "greedy")
    dashboard.type("Items", "100")
    dashboard.type("Grid cells", "1e10")
    dashboard.type("Solver RAM cap", "20 MB")
    dashboard.button("Draw map").click()
    dashboard.figure("fastest", lambda f: f["data"] and len(f["data"][0]["x"]) == 16)
    dashboard.button("Draw map").click(trial=True)
    assert touching(dashboard, ".textpoint") == []
    chart(dashboard, "fastest").hover()
    assert "greedy: done after" in dashboard.page.locator(".hovertext").text_content()
    dashboard.screenshot("map")

    dashboard.tab("How it works")
    dashboard.button("4. Hirschberg's recursion").click()
    rows = "".join(f"\nmodel.layers.{n}.self_attention.output_projection, 1, 5" for n in range(12))
    dashboard.type("Items", f"Operation, memory, runtime{rows}")
    dashboard.figure("recursion", lambda f: len(f["layout"]["xaxis"]["tickvals"]) == 12)
    dashboard.page.get_by_role("slider", name="Step slider").press("End")
    dashboard.text("and 8 more")
    assert dashboard.figure("recursion")["layout"]["xaxis"]["ticktext"][11].count("layers.11")
    dashboard.screenshot("long-names")

    dashboard.page.set_viewport_size({"width": 390, "height": 900})
    for tab in ("How it works", "Scaling", "Trade-off", "Race"):
        dashboard.tab(tab)
        dashboard.page.locator(".xtick").locator("visible=true").first.wait_for()
        assert touching(dashboard, ".xtick text") == touching(dashboard, ".textpoint") == []

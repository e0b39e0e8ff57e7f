import json
import re

from knaplab import example, solve


def test_how_it_works(dashboard):
    dashboard.tab("How it works")
    dashboard.button("logits: memory 7, runtime 14").click()
    dashboard.text("spares 14: 13 short of the optimum, 27")
    dashboard.check_looks("pick")

    dashboard.button("2. The full table").click()
    dashboard.button("Play").click()
    dashboard.figure("most runtime saved", lambda figure: figure["data"][0]["z"][1][5] == 7)
    dashboard.button("Pause").click()
    dashboard.button("Play").wait_for()
    dashboard.screenshot("table")

    dashboard.button("3. The sliding window").click()
    for label in ("Step", "Step", "Step", "Step", "Back"):
        dashboard.button(label).click()
    dashboard.text("4 of 10")
    dashboard.figure(
        "most runtime saved",
        lambda figure: (
            [row[-1] for row in figure["data"][0]["z"][:5]] == [None, None, 15, 20, None]
        ),
    )

    dashboard.button("4. Hirschberg's recursion").click()
    dashboard.text("1 of 29")
    dashboard.button("Step").press("Enter")
    dashboard.button("Step").press("Enter")
    assert max(dashboard.trace("profiles", "sum")["y"]) == 27
    for _ in range(15):
        dashboard.button("Step").click()
    dashboard.check_looks("recursion")

    dashboard.tab("Race")
    dashboard.tab("How it works")
    dashboard.text("18 of 29")
    dashboard.type("Items", "name, memory, runtime\na, 1.5, 2")
    dashboard.text("Item 1 has memory 1.5")
    dashboard.type("Items", "name, memory, runtime\na, 1, 2\nb, 2, 1")
    dashboard.text(re.compile(r"^1 of \d+$"))


def test_scaling(dashboard):
    dashboard.tab("Scaling")
    dashboard.button("Run sweep").wait_for()
    dashboard.type("Items", "300")
    dashboard.type("Solver RAM cap", "200 MB")
    dashboard.button("Run sweep").click()
    window = dashboard.trace("Peak RAM", "hirschberg", lambda trace: len(trace["x"]) == 4)
    assert window["x"] == [10, 30, 100, 300]
    assert max(window["y"]) < 12e6
    assert dashboard.trace("Peak RAM", "dp: out of memory")["x"] == [100]
    assert dashboard.trace("Time", "dp")["x"] == [10, 30]

    dashboard.button("Draw map").click()
    dashboard.figure("fastest", lambda f: f["data"] and len(f["data"][0]["text"]) == 12)
    dashboard.button("Draw map").click(trial=True)
    cells = dashboard.figure("fastest")
    assert any("✕ dp" in text for text in cells["data"][0]["text"])
    assert "✕" not in cells["data"][0]["text"][0]

    dashboard.button("Check the published claims").click()
    dashboard.text("hirschberg's plan is optimal")
    dashboard.button("Stop").click()
    dashboard.text("This check was stopped after")
    dashboard.text("The published claims for the sliding-window")
    dashboard.button("Run sweep").click(trial=True)
    assert "holds" in dashboard.page.get_by_role("row").filter(has_text="20 times").inner_text()
    dashboard.check_looks("scaling")
    assert b"out_of_memory" in dashboard.download("Runs CSV")


def test_trade_off(dashboard):
    dashboard.tab("Trade-off")
    dashboard.figure("each budget buys")
    dashboard.type("RAM budget", "10%")
    best = solve(example("llama3-8b").with_budget("10%"))
    point = dashboard.trace("buys", "your budget", lambda t: t["x"] == [best.problem.budget])
    assert abs(point["y"][0] - (1 - best.runtime_saved / best.problem.runtime.sum())) < 1e-9
    dashboard.figure(
        "by layer",
        lambda grid: (
            sum(row.count(0) + row.count(2) for row in grid["data"][0]["z"]) == len(best.saved)
        ),
    )
    assert json.loads(dashboard.download("Plan JSON"))["runtime_saved"] == best.runtime_saved

    slider = dashboard.page.get_by_role("slider").locator("visible=true")
    slider.press("PageUp")
    dashboard.trace("buys", "your budget", lambda trace: trace["y"][0] < point["y"][0])
    dashboard.text("not the training peak")
    dashboard.text("kt.compile(model")
    dashboard.page.wait_for_function(
        "!document.querySelector('.knap-tiles').innerText.includes('…')"
    )
    dashboard.check_looks("tradeoff")

    dashboard.field("Model").select_option(label="GPT-2")
    dashboard.trace("by layer", "random, saved")
    dashboard.screenshot("tradeoff-random")
    dashboard.upload("ops.csv", b"name,memory,runtime\n<b>a</b>,4,10\nb,2,7\nc,3,8\n")
    dashboard.trace("buys", "best plan for each budget", lambda t: t["x"][:4] == [0, 2, 3, 4])
    dashboard.text("<b>a</b>")

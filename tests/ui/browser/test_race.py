import csv
import io
import json
from pathlib import Path

import pytest

from tests.support import wait_until
from tests.ui.browser.driving import MEMORY, Dashboard, jupyterlab, run_all, start_a_long_race

MESSY = (
    "\ufeffActivations of one block\r\n\r\nName;Memory (MiB);Runtime\r\n"
    "<img src=x onerror=alert(1)>;48;7,5\r\n=attn_out;16;4,25\r\nmlp_up;64;16,0\r\n"
    "mlp_down;32;3,5\r\nnorm;0,5;1,5\r\nlogits;128;20,0\r\n;;\r\n"
).encode()
# A slow browser misses anywidget's 2 s only now and then. With no time at all, it always does.
IMPATIENT_ANYWIDGET = """{
  const timeout = AbortSignal.timeout.bind(AbortSignal);
  AbortSignal.timeout = ms => {
    if (ms !== 2000) return timeout(ms);
    const controller = new AbortController();
    queueMicrotask(() => controller.abort());
    return controller.signal;
  };
}"""


def watch_the_table_die(board):
    board.button("Run").click()
    death = board.trace(MEMORY, "dp out of memory")
    assert 600e6 < death["y"][0] < 645e6
    assert "hirschberg finished in" in board.text("dp ran out of memory").inner_text()
    assert max(board.trace(MEMORY, "hirschberg")["y"]) < 40e6
    row = board.page.get_by_role("row").filter(has_text="hirschberg").first.inner_text()
    assert "done" in row
    assert "optimal" in row


def test_the_opening_race_and_llama(dashboard):
    forecast = dashboard.figure("will need")["data"][0]
    assert forecast["text"][:2] == ["1.54 GB: will not fit", "30.4 MB"]
    assert "import" not in dashboard.page.inner_text("body")
    watch_the_table_die(dashboard)
    dashboard.check_looks("race")
    assert len(json.loads(dashboard.download("Runs JSON"))["runs"]) == 5

    dashboard.button("Llama-3 8B").click()
    dashboard.text("328 items")
    dashboard.button("Run").click()
    dashboard.text("Race 2. Llama-3 8B")
    dashboard.button("Run").click(trial=True)
    dashboard.trace(MEMORY, "dp out of memory")
    plan = dashboard.figure("of 328 items saved")
    assert "down_proj: mm" in plan["layout"]["yaxis"]["ticktext"]
    dashboard.field("Compare with").select_option(index=1)
    dashboard.text("What changed from race 1 to race 2: problem from uncorrelated")
    dashboard.check_looks("races")
    with dashboard.page.expect_download() as picture:
        dashboard.button("Save as PNG: Elapsed time (measured)").first.press("Enter")
    assert Path(picture.value.path()).read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_pytorchs_own_solvers_join_the_race(dashboard):
    pytest.importorskip("torch")
    dashboard.button("Inside torch.compile").click()
    dashboard.text("117 items")
    dashboard.figure("will need", lambda figure: len(figure["data"][0]["y"]) == 9)
    dashboard.button("Run").click()
    dashboard.figure("far below the cap", lambda figure: len(figure["data"]) == 9)
    assert dashboard.field("Items").input_value() == "117"
    assert dashboard.page.get_by_role("slider", name="RAM budget slider").is_visible()
    dashboard.screenshot("torch")


@pytest.mark.slow
def test_live_points_stop_and_an_impatient_user(dashboard, voila):
    wait_until(lambda: not voila.workers())  # A closed tab's warm process ends with its kernel.
    early = start_a_long_race(dashboard)
    dashboard.trace(MEMORY, "hirschberg", lambda trace: trace["x"][-1] > early["x"][-1])
    assert dashboard.button("Run").is_disabled()
    dashboard.type("RAM budget", "nan")
    dashboard.text("RAM budget is 'nan'")
    dashboard.type("RAM budget", "3.8 MB")
    dashboard.tab("Scaling")
    dashboard.button("Run sweep").click()
    dashboard.text("Another panel is measuring")
    dashboard.tab("Race")
    dashboard.page.reload()
    dashboard.text("Running hirschberg")
    dashboard.button("Stop").click()
    dashboard.text("hirschberg was stopped")
    dashboard.trace(MEMORY, "dp out of memory")
    assert not voila.workers()

    start_a_long_race(dashboard)
    dashboard.text("Running hirschberg")
    voila.workers()[0].kill()
    dashboard.trace(MEMORY, "hirschberg crashed")
    dashboard.button("Stop").click()
    dashboard.text("killed by signal 9")


def test_a_messy_upload_then_a_broken_one(dashboard):
    dashboard.page.on("dialog", lambda dialog: dashboard.errors.append("a name ran as a script"))
    dashboard.upload("ops.csv", MESSY)
    dashboard.text("6 items")
    dashboard.type("RAM budget", "100 MiB")
    dashboard.text("RAM budget 105 MB")
    dashboard.button("Run").click()
    dashboard.text("to find the optimum, in")
    assert "&lt;img" in str(dashboard.figure("3 of 6 items saved")["data"][1]["hovertext"])
    plan = dashboard.download("Plan CSV").decode("utf-8-sig")
    assert "mlp_up" in plan
    assert not any(cell.startswith("=") for row in csv.reader(io.StringIO(plan)) for cell in row)

    dashboard.upload("broken.csv", b"name,memory,runtime\na,1,2\nb,,3\n")
    assert "line 3" in dashboard.page.get_by_role("alert").inner_text().lower()
    dashboard.text("21.75")
    dashboard.text("6 items")
    dashboard.screenshot("upload")

    # More than one message of the server's may hold.
    dashboard.upload("big.csv", b"name,memory,runtime\n" + (b"x" * 110 + b",2,3\n") * 100_000)
    dashboard.text("100,000 items")


@pytest.mark.slow
@pytest.mark.long
def test_the_same_race_in_jupyterlab_on_a_busy_machine(context, tmp_path):
    with jupyterlab(tmp_path) as lab:
        board = Dashboard(context.new_page())
        board.page.set_viewport_size({"width": 1400, "height": 2600})
        board.page.add_init_script(IMPATIENT_ANYWIDGET)
        run_all(board, lab, "01_race.ipynb")
        board.figure("will need")
        watch_the_table_die(board)
        board.screenshot("jupyterlab")
        assert json.loads(board.download("Plan JSON"))["status"] == "optimal"
        assert not board.page.get_by_text("run knaplab lab").is_visible()
        cells = board.page.locator(".jp-Cell").count()
        board.field("Source").press("b")
        board.text("bandwidth-bound, seed 0")
        assert board.page.locator(".jp-Cell").count() == cells
        assert any("Failed to initialize model" in error for error in board.errors)
        assert all("Failed to initialize model" in error for error in board.errors)
        wait_until(lambda: not lab.workers())

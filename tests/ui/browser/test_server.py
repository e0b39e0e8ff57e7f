import http.client
import time

import pytest

from knaplab.cli import main
from tests.support import descendants, is_gone, wait_until
from tests.ui.browser.driving import FIGURE, MEMORY, Dashboard, Server, start_a_long_race


def status(port, path, host):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", path, headers={"Host": f"{host}:{port}"})
    code = connection.getresponse().status
    connection.close()
    return code


def kernel_of(board, server):
    (kernel,) = descendants(server.process.pid, board.page.url.split("?")[0].split("/")[-1])
    return kernel


def test_only_loopback_names_are_served(voila):
    script = "/voila/static/voila.js"
    assert status(voila.port, script, "localhost") == 200
    for path in ("/", script):
        for host in ("rebound.example", "localhost.example"):
            assert status(voila.port, path, host) == 403
    assert status(voila.port, "/voila/files/01_race.ipynb", "localhost") == 403


@pytest.mark.slow
def test_any_other_address_gets_a_token(context, tmp_path):
    with Server(["--host", "0.0.0.0"], tmp_path) as server:
        assert status(server.port, "/", "localhost") == 302
        wait_until(lambda: "token=" in server.log.read_text())
        token = server.log.read_text().split("token=")[1].split()[0]
        Dashboard(context.new_page()).open(f"{server.url}?token={token}")


@pytest.mark.slow
def test_tabs_are_apart_and_take_their_kernels_with_them(voila, context):
    requests, bundles = [], []
    context.on("request", lambda request: requests.append(request.url))
    page = context.new_page()
    page.on(
        "websocket", lambda socket: socket.on("framereceived", lambda f: bundles.append(len(f)))
    )
    first = Dashboard(page).open(voila.url)
    start_a_long_race(first)
    first.page.wait_for_url("**/*items=300*")
    second = Dashboard(context.new_page()).open(first.page.url)
    second.text("300,000 items")
    second.text("not kept in a link")
    assert second.page.evaluate(FIGURE, MEMORY) is None
    assert sum(size > 10**6 for size in bundles) == 1
    assert all(url.startswith((voila.url, "blob:", "data:")) for url in requests)

    processes = [kernel_of(first, voila), kernel_of(second, voila), *voila.workers()]
    assert len(set(processes)) == 3
    first.page.close()
    second.page.close()
    assert wait_until(lambda: all(map(is_gone, processes)), 90)


@pytest.mark.slow
def test_ten_tabs_opened_and_closed_leave_only_the_warm_kernel(voila, context):
    for _ in range(10):
        page = context.new_page()
        page.goto(voila.url)  # Closed before its widgets have loaded.
        page.close()
    Dashboard(context.new_page()).open(voila.url).page.close()
    assert wait_until(lambda: len(descendants(voila.process.pid, "ipykernel")) == 1, 180)


@pytest.mark.slow
def test_back_returns_to_the_last_dials_and_tab(dashboard):
    dashboard.page.wait_for_url("**/*tab=race*")
    dashboard.type("Items", "250")
    dashboard.page.wait_for_url("**/*items=250*")
    dashboard.page.get_by_role("tab", name="Race").press("ArrowRight")
    dashboard.page.keyboard.press("Enter")
    dashboard.page.wait_for_url("**/*tab=how-it-works*")
    dashboard.page.go_back()
    dashboard.text("250 items")
    dashboard.page.go_back()
    dashboard.text("100 items")
    assert b"# " in dashboard.download("Notebook")


@pytest.mark.slow
def test_a_dead_server_does_not_look_alive_and_there_is_a_way_back(context, tmp_path):
    with Server([], tmp_path) as server:
        board = Dashboard(context.new_page()).open(server.url)
        start_a_long_race(board)
        board.page.wait_for_url("**/*items=300*")
    board.text("The connection to the server is lost")
    assert not board.page.get_by_text("Running hirschberg").is_visible()
    assert board.page.locator(".knap-tabs").evaluate("tabs => tabs.inert")
    board.screenshot("lost")
    board.button("Reconnect").click()
    board.text("The server is not running")
    with Server([], tmp_path, port=server.port):
        board.button("Reconnect").click()
        board.text("not kept in a link")
        board.text("300,000 items")


def test_a_busy_port_is_named(voila, capsys):
    assert main(["--port", str(voila.port), "--no-browser"]) == 2
    assert f"Port {voila.port} on 127.0.0.1 is in use" in capsys.readouterr().err


@pytest.mark.slow
def test_a_killed_kernel_gives_a_fresh_page_with_the_same_dials(dashboard, voila):
    dashboard.tab("Trade-off")
    dashboard.field("Model").select_option(label="GPT-2")
    dashboard.text("batch 8, 1,024 tokens")
    dashboard.tab("Race")
    for items, come_back in (
        ("250", dashboard.button("Reconnect").click),
        ("60", dashboard.page.reload),
    ):
        dashboard.type("Items", items)
        dashboard.page.wait_for_url(f"**/*items={items}*")
        kernel_of(dashboard, voila).kill()
        dashboard.text("The connection to the server is lost")
        come_back()
        dashboard.text("not kept in a link")
        dashboard.text(f"{items} items")
    dashboard.button("Run").click()
    dashboard.text("to find the optimum, in")
    dashboard.tab("Trade-off")
    dashboard.text("batch 8, 1,024 tokens")


@pytest.mark.slow
def test_a_slow_reload_sends_nothing_and_an_old_address_undoes_nothing(dashboard):
    dashboard.tab("How it works")
    dashboard.button("3. The sliding window").click()
    dashboard.text("1 of 10")
    dashboard.button("Step").click()
    dashboard.text("2 of 10")
    # The address stays behind, as it does for a moment after any change.
    dashboard.page.evaluate(
        """history.replaceState(null, "", "?tab=scaling");
        history.pushState = history.replaceState = () => {};"""
    )
    dashboard.page.route("**/tab/*", lambda route: (time.sleep(2.2), route.continue_()), times=1)
    dashboard.page.reload()
    dashboard.page.wait_for_url("**/*view=window*")
    dashboard.text("2 of 10")

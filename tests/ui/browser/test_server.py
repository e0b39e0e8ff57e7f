import http.client
import json
import stat
import time
from pathlib import Path

import psutil
import pytest

from knaplab.cli import main
from tests.support import descendants, is_gone, wait_until
from tests.ui.browser.driving import FIGURE, MEMORY, Dashboard, Server, start_a_long_race

KERNEL = "sessionStorage.knaplabKernel"
OPENS = """address => new Promise(answer => {
  const socket = new WebSocket(address);
  socket.onopen = () => answer(true);
  socket.onerror = () => answer(false);
})"""


def status(port, path, host):
    connection = http.client.HTTPConnection("127.0.0.1", port)
    connection.request("GET", path, headers={"Host": f"{host}:{port}"})
    code = connection.getresponse().status
    connection.close()
    return code


def is_private(folder):
    return not folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO)


def kernel_of(board, server):
    (kernel,) = descendants(server.process.pid, board.page.evaluate(KERNEL))
    return kernel


def test_only_loopback_names_are_served(voila):
    script = "/voila/static/voila.js"
    assert status(voila.port, script, "localhost") == 200
    for path in ("/", script):
        for host in ("rebound.example", "localhost.example"):
            assert status(voila.port, path, host) == 403
    assert status(voila.port, "/voila/files/01_race.ipynb", "localhost") == 403


def test_a_browser_needs_the_token_once_and_no_link_holds_it(voila, context):
    token, board = voila.address.partition("=")[2], Dashboard(context.new_page())
    assert board.page.goto(f'{voila.url}tab/?tab=race&items=250&x="><b>bold').status == 403
    board.text("The terminal in which knaplab runs shows the right address")
    assert board.page.locator("b").count() == 0
    board.field("Token").fill("guess")
    board.button("Open").click()
    board.text("That token is wrong")
    board.field("Token").fill(token)
    board.button("Open").click()
    board.text("250 items")

    first = Dashboard(context.new_page()).open(voila.address)
    first.page.wait_for_url("**/*items=100*")
    kernel = first.page.evaluate(KERNEL)
    assert token not in first.page.url + first.page.content()
    assert kernel not in first.page.url
    assert token not in str(kernel_of(first, voila).environ())
    first.page.reload()
    first.figure("will need")
    assert first.page.evaluate(KERNEL) == kernel
    Dashboard(context.new_page()).open(voila.url)

    for path in ("/", "/tab/", f"/kernel/{kernel}", f"/api/kernels/{kernel}"):
        assert status(voila.port, path, "localhost") == 403
    stranger = context.browser.new_page()
    stranger.goto(voila.url)
    for path in (f"api/kernels/{kernel}/channels", f"voila/query/{kernel}"):
        assert not stranger.evaluate(OPENS, voila.url.replace("http", "ws") + path)
    connection = json.loads(Path(kernel_of(first, voila).cmdline()[-1]).read_text())
    assert connection["transport"] == "ipc"
    assert is_private(Path(connection["ip"]).parent)


@pytest.mark.slow
def test_the_browser_is_opened_with_the_token_on_no_command_line(context, tmp_path):
    opened, opener = tmp_path / "opened", tmp_path / "browser"
    opener.write_text(f'#!/bin/sh\necho "$@" > {opened}\n')
    opener.chmod(0o700)
    with Server([], tmp_path, opens=True, BROWSER=str(opener)) as server:
        token = server.address.partition("=")[2]
        file = wait_until(lambda: opened.exists() and opened.read_text().strip())
        own = psutil.Process(server.process.pid)
        assert token not in file + str(own.cmdline())
        assert is_private(Path(file.removeprefix("file://")).parent)
        Dashboard(context.new_page()).open(file)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "environment", "bare"),
    [
        (["--token", "mine"], {}, 403),
        ([], {"JUPYTER_TOKEN": "mine"}, 403),
        (["--no-token"], {"JUPYTER_TOKEN": "mine"}, 200),
    ],
)
def test_a_token_can_be_chosen_or_turned_off(arguments, environment, bare, tmp_path):
    with Server(arguments, tmp_path, **environment) as server:
        assert status(server.port, "/tab/", "localhost") == bare
        assert status(server.port, "/tab/?token=mine", "localhost") == 200


def test_the_network_always_needs_a_token(capsys):
    assert main(["--host", "0.0.0.0", "--no-token", "--no-browser"]) == 2
    assert "--no-token would let the whole network in" in capsys.readouterr().err


def test_a_link_never_leads_to_its_senders_kernel(dashboard, voila, context):
    dashboard.upload("private.csv", b"name,memory,runtime\nsecret,4,10\nother,2,7\n")
    dashboard.page.wait_for_url("**/*private.csv*")
    link, kernel = dashboard.page.url, dashboard.page.evaluate(KERNEL)
    receiver = Dashboard(context.new_page())
    dashboard.page.goto("about:blank")
    # The second address is as earlier releases wrote it.
    for address in (link, link.replace("/tab/", f"/tab/{kernel}")):
        receiver.page.goto(address)
        receiver.text("This link is for 'private.csv'")
        assert receiver.page.evaluate(KERNEL) != kernel


def test_a_download_over_a_websocket_with_no_subprotocol(voila, context):
    context.add_init_script(
        "window.WebSocket = class extends WebSocket { constructor(url) { super(url); } }"
    )
    board = Dashboard(context.new_page()).open(voila.address)
    assert b'"kind": "problem"' in board.download("Problem JSON")


@pytest.mark.slow
@pytest.mark.long
def test_tabs_are_apart_and_take_their_kernels_with_them(voila, context):
    requests, bundles = [], []
    context.on("request", lambda request: requests.append(request.url))
    page = context.new_page()
    page.on(
        "websocket", lambda socket: socket.on("framereceived", lambda f: bundles.append(len(f)))
    )
    first = Dashboard(page).open(voila.address)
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
@pytest.mark.long
def test_ten_tabs_opened_and_closed_leave_only_the_warm_kernel(voila, context):
    for _ in range(10):
        page = context.new_page()
        page.goto(voila.address)  # Closed before its widgets have loaded.
        page.close()
    Dashboard(context.new_page()).open(voila.address).page.close()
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
@pytest.mark.long
def test_a_dead_server_does_not_look_alive_and_there_is_a_way_back(context, tmp_path):
    with Server([], tmp_path) as server:
        board = Dashboard(context.new_page()).open(server.address)
        start_a_long_race(board)
        board.page.wait_for_url("**/*items=300*")
    board.text("The connection to the server is lost")
    assert not board.page.get_by_text("Running hirschberg").is_visible()
    assert board.page.locator(".knap-tabs").evaluate("tabs => tabs.inert")
    board.screenshot("lost")
    board.button("Reconnect").click()
    board.text("The server is not running")
    with Server([], tmp_path, port=server.port) as server:
        board.button("Reconnect").click()
        board.field("Token").fill(server.address.partition("=")[2])
        board.button("Open").click()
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
    dashboard.page.route("**/kernel/*", lambda route: (time.sleep(2.2), route.continue_()), times=1)
    dashboard.page.reload()
    dashboard.page.wait_for_url("**/*view=window*")
    dashboard.text("2 of 10")

"""How soon the dashboard shows its first chart, and what a drag of the budget costs."""

import asyncio
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from knaplab.bench import Report, counting, timed
from knaplab.units import format_seconds

_BARE_CELL = "import plotly.graph_objects as go\ngo.FigureWidget(go.Scatter(y=[1, 3, 2]))"
_SETTLE_SECONDS = 6  # For both servers alike: the time that a person takes to reach the browser.


def dashboard(report: Report) -> None:
    moves = asyncio.run(drag())
    figure = f"median {format_seconds(median(moves))}, worst {format_seconds(max(moves))}"
    print("\n### Dashboard\n")
    report.target("A budget drag on Llama-3 8B under 50 ms a move", figure, median(moves) < 0.05)
    browser = shutil.which(os.environ.get("KNAPLAB_BROWSER", "chromium"))
    if not (browser and importlib.util.find_spec("playwright")):
        report.skip("the first chart", "install Chromium and playwright")
        return
    with tempfile.TemporaryDirectory() as folder:
        cell = {"cell_type": "code", "source": _BARE_CELL, "metadata": {}, "outputs": []}
        notebook = {"cells": [cell | {"execution_count": None}], "metadata": {}}
        bare = Path(folder, "bare.ipynb")
        bare.write_text(json.dumps(notebook | {"nbformat": 4, "nbformat_minor": 4}))
        (ours, copies), (theirs, _) = (
            _first_chart(command, browser)
            for command in counting((["knaplab", "--no-token"], ["voila", str(bare)]), "dashboard")
        )
    figure = f"{format_seconds(ours)} against {format_seconds(theirs)}"
    report.target("First chart no later than a bare one-figure Voila page", figure, ours <= theirs)
    report.target("plotly.js sent once", f"{copies} message over 1 MB", copies == 1)


async def drag() -> list[float]:
    """Time moves of the budget, each with its figures and their JSON, as a kernel sends them."""
    from knaplab.ui.shared.browser import Chart
    from knaplab.ui.tradeoff import TradeoffPanel

    panel = TradeoffPanel()
    charts = [part for part in vars(panel).values() if isinstance(part, Chart)]

    def move(percent: int) -> float:
        def work() -> str:
            panel.budget = f"{percent}%"
            return json.dumps([chart.figure for chart in charts])

        return timed(work, 0)[0]

    return [move(percent) for percent in range(1, 101)]


def _first_chart(command: list[str], browser: str) -> tuple[float, int]:
    """Seconds from asking for the page to a drawn chart, and the large messages on the way."""
    from playwright.sync_api import sync_playwright

    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    arguments = [sys.executable, "-m", *command, "--no-browser", f"--port={port}"]
    server = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    sizes: list[int] = []
    try:
        with sync_playwright() as driver:
            quiet = ["--disable-background-networking", "--disable-component-update"]
            page = driver.chromium.launch(executable_path=browser, args=quiet).new_page()
            page.route("https://**", lambda route: route.abort())  # No CDN slows the bare page.
            page.on("websocket", lambda ws: ws.on("framereceived", lambda f: sizes.append(len(f))))
            time.sleep(_SETTLE_SECONDS)
            began = time.perf_counter()
            page.goto(f"http://127.0.0.1:{port}/", wait_until="commit")
            page.wait_for_selector(".js-plotly-plot .trace", state="attached", timeout=120_000)
            return time.perf_counter() - began, sum(size > 10**6 for size in sizes)
    finally:
        server.terminate()
        server.wait()

"""Starting a server, and using a page as a person would."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import descendants, wait_until

PATIENCE = int(os.environ.get("KNAPLAB_PATIENCE", 120))  # Seconds: a first run compiles.
MEMORY = "memory over time"
FOLDED = ("Seed", "Repeats", "Threads", "Total size")
FIGURE = """title => {
  const plots = [...document.querySelectorAll(".js-plotly-plot")];
  const has = p => p.layout?.title?.text?.replaceAll("<br>", " ").includes(title);
  const plot = plots.find(p => p.offsetParent && has(p));
  return plot && {data: plot.data, layout: plot.layout};
}"""
SCROLLS_SIDEWAYS = """() => [...document.querySelectorAll(":not(input, textarea)")].some(e =>
  e.scrollWidth > e.clientWidth + 1 &&
  (e === document.documentElement || /auto|scroll/.test(getComputedStyle(e).overflowX)))"""


class Server:
    def __init__(self, arguments, folder, port=0, opens=False, module="knaplab", **environment):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            self.port = port or probe.getsockname()[1]
        self.url, self.log = f"http://127.0.0.1:{self.port}/", folder / "server.log"
        command = [sys.executable, "-m", module, *arguments, *["--no-browser"] * (not opens)]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, "--port", str(self.port)],
                cwd=folder,
                stdout=log,
                stderr=log,
                env=os.environ | environment,
            )

    def __enter__(self):
        wait_until(self._is_listening, 120)
        return self

    @property
    def address(self):
        """The one that the server printed, with its token."""
        token = wait_until(lambda: re.search(r"\?token=\w+\n", self.log.read_text()))
        return self.url + token[0].strip()

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait(60)

    def _is_listening(self):
        assert self.process.poll() is None, self.log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def workers(self):
        return descendants(self.process.pid, "knaplab.experiments.worker")


class Dashboard:
    def __init__(self, page):
        self.page, self.errors = page, []
        page.on("pageerror", lambda error: self.errors.append(error.stack or str(error)))

    def open(self, url):
        self.page.goto(url)
        self.figure("will need")
        return self

    def tab(self, title):
        self.page.get_by_role("tab", name=title).click()

    def button(self, label):
        return self.page.get_by_role("button", name=label, exact=True)

    def field(self, label):
        return self.page.get_by_label(label, exact=True).locator("visible=true")

    def type(self, label, text):
        if label in FOLDED and not self.field(label).count():
            self.button("More dials").locator("visible=true").click()
        self.field(label).fill(text)
        self.field(label).blur()

    def text(self, text):
        """Wait for text to show, and return the element that holds it."""
        found = self.page.get_by_text(text).locator("visible=true").first
        found.wait_for()
        return found

    def upload(self, name, content, label="Upload a file"):
        with self.page.expect_file_chooser() as chooser:
            self.button(label).click()
        chooser.value.set_files({"name": name, "mimeType": "text/plain", "buffer": content})

    def download(self, label):
        if not self.button(label).count():
            self.button("Download").click()
        with self.page.expect_download() as download:
            self.button(label).click()
        return Path(download.value.path()).read_bytes()

    def figure(self, title, condition=lambda figure: True):
        """Wait until the visible chart with this in its title meets a condition, and return it."""
        self.page.locator(".knap").first.wait_for(state="attached")  # A link is redirected first.

        def ready():
            figure = self.page.evaluate(FIGURE, title)
            return figure if figure and condition(figure) else None

        return wait_until(ready, PATIENCE)

    def trace(self, title, name, condition=lambda trace: True):
        def found(figure):
            return [one for one in figure["data"] if one.get("name") == name and condition(one)]

        return found(self.figure(title, found))[0]

    def check_looks(self, name):
        """No sideways scrolling, wide or narrow, light or dark."""
        for width, theme in ((1280, "light"), (390, "light"), (390, "dark"), (1280, "dark")):
            self.page.set_viewport_size({"width": width, "height": 900})
            switch = self.button(f"{theme.title()} theme")
            if switch.count():
                switch.click()
            self.page.wait_for_timeout(400)
            assert not self.page.evaluate(SCROLLS_SIDEWAYS)
            self.screenshot(f"{name}-{width}-{theme}")
        self.button("Light theme").click()

    def screenshot(self, name):
        if folder := os.environ.get("KNAPLAB_SCREENSHOTS"):
            self.page.locator(".knap").first.evaluate("e => e.scrollIntoView()")
            box = self.page.locator(".knap").first.bounding_box()
            size = self.page.viewport_size | {"height": int(box["height"]) + 40}
            self.page.set_viewport_size(size)
            self.page.wait_for_timeout(1000)
            self.page.screenshot(path=Path(folder, f"{name}.png"))


def jupyterlab(folder):
    """A server for the notebooks in ``folder / "mine"``, which asks the network for nothing."""
    quiet = {"news_url": None, "extension_manager": "readonly"}
    quiet["check_for_updates_class"] = "jupyterlab.NeverCheckForUpdate"
    (folder / "jupyter_lab_config.json").write_text(json.dumps({"LabApp": quiet}))
    folders = dict.fromkeys(("JUPYTERLAB_WORKSPACES_DIR", "JUPYTER_CONFIG_DIR"), str(folder))
    return Server(["lab", str(folder / "mine")], folder, JUPYTER_TOKEN="secret", **folders)


def run_all(board, lab, notebook):
    board.page.goto(f"{lab.url}lab/tree/{notebook}?token=secret")
    board.text("| Idle")
    board.page.get_by_role("menuitem", name="Run", exact=True).click()
    board.page.locator(".lm-Menu [data-command='runmenu:run-all']").click()


def start_a_long_race(board):
    board.type("Items", "300,000")
    board.text("300,000 items, RAM budget")
    board.button("Run").click()
    return board.trace(MEMORY, "hirschberg", lambda trace: len(trace["x"]) > 3)

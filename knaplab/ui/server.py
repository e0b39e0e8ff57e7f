"""Serve the dashboard with Voila, or the notebooks with JupyterLab.

A dashboard's kernel lives as long as its browser tab. Voila alone leaves a closed tab's kernel
running, and starts a new one on each reload. Here a page moves to the address /tab/KERNEL, which
serves the same page again while that kernel lives.
"""

import asyncio
import re
import secrets
import shutil
import sys
from pathlib import Path
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_core.utils import ensure_async
from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager
from tornado import web
from tornado.ioloop import IOLoop
from traitlets.config import Config
from voila.app import Voila

from knaplab.solvers.support.child import in_background
from knaplab.ui import NOTEBOOKS

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_FOREIGN_HOST = r"(?!(?:127\.0\.0\.1|localhost|\[::1\])$).*"
_RELOAD_SECONDS = 3  # From a page leaving to its request for the same page.
_RECONNECT_SECONDS = 60  # For a page to load, or for a dropped connection to come back.

# The page would wait for these stylesheets from a CDN, and it needs none of them.
_REMOTE_STYLES = re.compile(rb'<link rel="stylesheet" href="https://[^>]*>')
_KERNEL = re.compile(rb'"kernelId": "([\w-]+)"')
_SCRIPT = b"""<script>
history.replaceState(null, "", "/tab/KERNEL" + location.search);
addEventListener("pagehide", () => navigator.sendBeacon("/voila/api/shutdown/KERNEL"));
</script></body>"""


class Kernels(AsyncMappingKernelManager):
    """Keeps each kernel's page for a reload, and ends kernels that have no page connected."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)  # type: ignore[no-untyped-call]
        self.pages: dict[str, bytes] = {}
        self.leaving: set[str] = set()
        self.reloading: set[str] = set()
        self._endings: dict[str, asyncio.TimerHandle] = {}

    def is_watched(self, kernel: str) -> bool:
        return bool(self._kernel_connections.get(kernel))

    async def has_page(self, kernel: str) -> bool:
        """Whether a page's widgets still exist. Running out of memory can kill their kernel."""
        if kernel not in self.pages or kernel not in self:
            return False
        return bool(await ensure_async(self.get_kernel(kernel).is_alive()))

    def end_later(self, kernel: str, seconds: float) -> None:
        """End a kernel after a wait, unless a page is connected to it by then."""
        if ending := self._endings.get(kernel):
            ending.cancel()
        self._endings[kernel] = asyncio.get_running_loop().call_later(seconds, self._end, kernel)

    def _end(self, kernel: str) -> None:
        del self._endings[kernel]
        if not self.is_watched(kernel):
            self.pages.pop(kernel, None)
            self.leaving.discard(kernel)
            self.reloading.discard(kernel)
            if kernel in self:
                IOLoop.current().add_callback(self.shutdown_kernel, kernel)

    def notify_connect(self, kernel_id: str) -> None:
        super().notify_connect(kernel_id)  # type: ignore[no-untyped-call]
        self.reloading.discard(kernel_id)

    def notify_disconnect(self, kernel_id: str) -> None:
        super().notify_disconnect(kernel_id)  # type: ignore[no-untyped-call]
        wait = _RELOAD_SECONDS if kernel_id in self.leaving else _RECONNECT_SECONDS
        self.end_later(kernel_id, wait)


def page_recorder(kernels: Kernels) -> type[web.OutputTransform]:
    """Edit the dashboard's page on its way out, and keep it for a reload."""

    class PageRecorder(web.OutputTransform):
        def __init__(self, request: Any) -> None:
            self._is_dashboard, self._is_html, self._page = request.path == "/", False, b""

        def transform_first_chunk(
            self, status_code: int, headers: Any, chunk: bytes, finishing: bool
        ) -> tuple[int, Any, bytes]:
            self._is_html = "text/html" in headers.get("Content-Type", "")
            chunk = self.transform_chunk(chunk, finishing)
            if self._is_html and "Content-Length" in headers:
                headers["Content-Length"] = str(len(chunk))
            return status_code, headers, chunk

        def transform_chunk(self, chunk: bytes, finishing: bool) -> bytes:
            if not self._is_html:
                return chunk
            chunk = _REMOTE_STYLES.sub(b"", chunk)
            if self._is_dashboard and (found := _KERNEL.search(self._page + chunk)):
                head, end, tail = chunk.rpartition(b"</body>")
                chunk = head + _SCRIPT.replace(b"KERNEL", found[1]) + tail if end else chunk
                kernels.pages[found[1].decode()] = self._page + chunk
                kernels.end_later(found[1].decode(), 2 * _RECONNECT_SECONDS)
            self._page += chunk
            return chunk

    return PageRecorder


class Leave(JupyterHandler):
    """Receives the beacon that a page sends as it closes or reloads."""

    def check_xsrf_cookie(self) -> None:
        """A forged beacon does nothing: a kernel ends only once its page has disconnected."""

    @web.authenticated
    def post(self, kernel: str) -> None:
        kernels: Kernels = self.settings["kernel_manager"]
        # In a reload, the old page's last beacon comes after the new page's request.
        if kernel in kernels.pages and kernel not in kernels.reloading:
            kernels.leaving.add(kernel)
            kernels.end_later(kernel, _RELOAD_SECONDS)
        self.set_status(204)


class Resume(JupyterHandler):
    """Serves a reloaded tab its own page. Any other tab gets a new one."""

    @web.authenticated
    async def get(self, kernel: str) -> None:
        kernels: Kernels = self.settings["kernel_manager"]
        for _ in range(20):  # The beacon may be a little behind this request.
            if not await kernels.has_page(kernel):
                break
            if kernel in kernels.leaving or not kernels.is_watched(kernel):
                kernels.leaving.discard(kernel)
                kernels.reloading.add(kernel)
                kernels.end_later(kernel, _RECONNECT_SECONDS)
                self.set_header("Cache-Control", "no-store")
                self.write(kernels.pages[kernel])
                return
            await asyncio.sleep(0.05)
        self.redirect(f"/?{self.request.query}" if self.request.query else "/")


class _Server(Voila):  # type: ignore[misc]
    def init_handlers(self) -> list[Any]:
        if self.ip in _LOOPBACK:
            # A web page can point its own name at this machine, but it cannot fake the Host.
            self.app.add_handlers(_FOREIGN_HOST, [(".*", web.ErrorHandler, {"status_code": 403})])
        self.app.add_transform(page_recorder(self.kernel_manager))
        ours = [(r"/tab/([\w-]+)", Resume), (r"/voila/api/shutdown/([\w-]+)", Leave)]
        return [*ours, *super().init_handlers()]


def serve(host: str, port: int | None, token: str | None, open_browser: bool) -> None:
    """Serve until Ctrl-C. Beyond the loopback address there is always a token."""
    config = Config()
    config.Voila.ip, config.Voila.open_browser = host, open_browser
    config.Voila.token = token or (None if host in _LOOPBACK else secrets.token_hex(24))
    if port is not None:
        config.Voila.port, config.Voila.port_retries = port, 0
    config.VoilaConfiguration.multi_kernel_manager_class = Kernels
    config.KernelManager.autorestart = False  # A new kernel would have none of the page's widgets.
    config.VoilaConfiguration.preheat_kernel = True
    config.VoilaConfiguration.default_pool_size = 1
    config.VoilaConfiguration.file_allowlist = []
    config.VoilaConfiguration.extension_allowlist = [
        "@jupyter-widgets/jupyterlab-manager",
        "@voila-dashboards/widgets-manager8",
        "anywidget",
    ]
    # A user's own "python3" kernel may be another environment, one without knaplab.
    config.VoilaConfiguration.kernel_spec_manager_class = _OwnPython
    if config.Voila.token and not token:
        print(f"Open the dashboard with ?token={config.Voila.token}", file=sys.stderr, flush=True)
    server = _Server.instance(config=config)
    server.initialize([str(NOTEBOOKS / "dashboard.ipynb")])
    with in_background(compile_all):
        server.start()


class _OwnPython(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, display_name="Python 3", language="python")


def open_lab(target: Path | None, host: str, port: int | None, open_browser: bool) -> None:
    """Run JupyterLab on editable copies of the notebooks. It always asks for its token."""
    from jupyterlab.labapp import LabApp

    target = target or Path("knaplab-notebooks")
    if edited := copy_notebooks(target):
        print(f"Keeping your own {', '.join(edited)} in {target}.", file=sys.stderr)
    arguments = [
        f"--ServerApp.root_dir={target.resolve()}",
        f"--ServerApp.ip={host}",
        "--ServerApp.allow_root=True",  # Containers often have no other user.
        "--LabApp.default_url=/lab/tree/01_race.ipynb",
    ]
    arguments += [] if port is None else [f"--ServerApp.port={port}", "--ServerApp.port_retries=0"]
    with in_background(compile_all):
        LabApp.launch_instance(arguments + ([] if open_browser else ["--no-browser"]))


def copy_notebooks(target: Path) -> list[str]:
    """Copy the notebooks that ``target`` lacks. Return the names of those that the user edited."""
    target.mkdir(parents=True, exist_ok=True)
    edited = []
    for source in sorted([*NOTEBOOKS.glob("*.ipynb"), NOTEBOOKS / "README.md"]):
        copy = target / source.name
        if not copy.exists():
            shutil.copyfile(source, copy)
        elif copy.read_bytes() != source.read_bytes():
            edited.append(source.name)
    return edited


def compile_all() -> None:
    """Fill numba's cache, in the order of the tabs. The server itself never imports numba."""
    from knaplab import example, frontier
    from knaplab.peak import example_step, fit, search
    from knaplab.solvers import dispatch
    from knaplab.solvers.registry import SOLVERS

    for name in SOLVERS:
        dispatch.ready(name, True)
    frontier(example("vit-base")).at("30%")
    fit.Answer(fit.bundled_model("llama3.2-1b"), fit.Question(24 * 10**9, 2, 2048)).sentence()
    search(example_step("small-llama"), "25 MB", moves=100)

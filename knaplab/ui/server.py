"""Serve the dashboard with Voila, or the notebooks with JupyterLab."""

import os
import shutil
import sys
import threading
import webbrowser
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_server.services.kernels.websocket import KernelWebsocketHandler
from tornado import web
from traitlets.config import Config
from voila.app import Voila
from voila.request_info_handler import RequestInfoSocketHandler
from voila.tornado.handler import TornadoVoilaHandler
from voila.tornado.kernel_websocket_handler import VoilaKernelWebsocketHandler

from knaplab.errors import InvalidProblem
from knaplab.solvers.support.child import in_background
from knaplab.ui import NOTEBOOKS, sessions

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_MANUAL = "knaplab-docs"
_FOREIGN_HOST = r"(?!(?:127\.0\.0\.1|localhost|\[::1\])$).*"
_INSTEAD_OF_VOILAS = {
    TornadoVoilaHandler: sessions.NewPage,
    # Voila's takes every binary message to be in one protocol, and loops for hours on another.
    VoilaKernelWebsocketHandler: KernelWebsocketHandler,
    # Voila's tells anyone a kernel's first address, with no token.
    RequestInfoSocketHandler: web.RequestHandler,
}


class _Server(Voila):  # type: ignore[misc]
    def init_handlers(self) -> list[Any]:
        if self.ip in _LOOPBACK:
            # A web page can point its own name at this machine, but it cannot fake the Host.
            self.app.add_handlers(_FOREIGN_HOST, [(".*", web.ErrorHandler, {"status_code": 403})])
        self.app.add_transform(sessions.page_recorder(self.kernel_manager))
        return [
            (r"/tab/[\w-]*", sessions.FindKernel),
            (r"/kernel/([\w-]+)", sessions.Resume),
            (r"/voila/api/shutdown/([\w-]+)", sessions.Leave),
            *(
                (path, _INSTEAD_OF_VOILAS.get(handler, handler), *options)
                for path, handler, *options in super().init_handlers()
            ),
        ]

    def launch_browser(self) -> None:
        """Open the address through a private file, since every account can read a command line."""
        token = self.identity_provider.token
        address = self.connection_url + (f"?{urlencode({'token': token})}" if token else "")
        page = Path(self.connection_dir, "open.html")
        page.write_text(f'<meta http-equiv="refresh" content="0; url={escape(address)}">')
        threading.Thread(target=webbrowser.open, args=(page.as_uri(),), daemon=True).start()


def serve(
    host: str, port: int | None, token: str | None, open_browser: bool, *, needs_token: bool = True
) -> None:
    """Serve until Ctrl-C. With no ``token``, Jupyter's JUPYTER_TOKEN or a random one is used."""
    if not needs_token and host not in _LOOPBACK:
        raise InvalidProblem(f"--no-token would let the whole network in at {host}: leave it out.")
    config = Config()
    config.Voila.ip, config.Voila.open_browser = host, open_browser
    config.Voila.token, config.Voila.auto_token = token or None, needs_token
    if port is not None:
        config.Voila.port, config.Voila.port_retries = port, 0
    if os.name == "posix":
        # Any account could listen to a kernel's TCP ports. A socket's path must be short.
        config.KernelManager.transport, config.Voila.connection_dir_root = "ipc", "/tmp"
    config.VoilaConfiguration.multi_kernel_manager_class = sessions.Kernels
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
    """Copy the notebooks that ``target`` lacks. Return the names of those that the user edited.

    The manual that they link to goes beside them, and is renewed each time.
    """
    if target.resolve() == NOTEBOOKS:
        return []
    shutil.copytree(
        NOTEBOOKS.with_name("docs"),
        target / _MANUAL,
        copy_function=shutil.copyfile,
        dirs_exist_ok=True,
    )
    for page in (target / _MANUAL).rglob("*.md"):
        page.write_bytes(page.read_bytes().replace(b"../notebooks/", b"../"))
    edited = []
    for source in sorted([*NOTEBOOKS.glob("*.ipynb"), NOTEBOOKS / "README.md"]):
        copy = target / source.name
        content = source.read_bytes().replace(b"](../docs/", f"]({_MANUAL}/".encode())
        if not copy.exists():
            copy.write_bytes(content)
        elif copy.read_bytes() != content:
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

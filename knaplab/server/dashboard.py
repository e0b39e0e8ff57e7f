"""Voila, set up to be safe on a shared machine and quick to its first chart."""

import secrets
import sys
from typing import Any

from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from tornado import web
from traitlets.config import Config
from voila.app import Voila

from knaplab.profiling import precompile
from knaplab.server import notebooks, tabs

_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_FOREIGN_HOST = r"(?!(?:127\.0\.0\.1|localhost|\[::1\])$).*"


class _Server(Voila):  # type: ignore[misc]
    def init_handlers(self) -> list[Any]:
        if self.ip in _LOOPBACK:
            # A web page can point its own name at this machine, but it cannot fake the Host.
            self.app.add_handlers(_FOREIGN_HOST, [(".*", web.ErrorHandler, {"status_code": 403})])
        self.app.add_transform(tabs.page_recorder(self.kernel_manager))
        ours = [(r"/tab/([\w-]+)", tabs.Resume), (r"/voila/api/shutdown/([\w-]+)", tabs.Leave)]
        return [*ours, *super().init_handlers()]


def serve(host: str, port: int | None, token: str | None, open_browser: bool) -> None:
    """Serve until Ctrl-C. Beyond the loopback address there is always a token."""
    config = Config()
    config.Voila.ip, config.Voila.open_browser = host, open_browser
    config.Voila.token = token or (None if host in _LOOPBACK else secrets.token_hex(24))
    if port is not None:
        config.Voila.port, config.Voila.port_retries = port, 0
    config.VoilaConfiguration.multi_kernel_manager_class = tabs.Kernels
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
    server.initialize([str(notebooks.folder() / "dashboard.ipynb")])
    with precompile.in_background("knaplab.server.warming"):
        server.start()


class _OwnPython(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, display_name="Python 3", language="python")

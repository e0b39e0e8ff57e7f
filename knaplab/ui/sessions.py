"""Who gets a dashboard's page: a browser with the token. Each of its tabs keeps its own kernel.

Voila alone leaves a closed tab's kernel running, and starts a new one on each reload. Here a page
notes its kernel in the tab's own storage and moves to the address /tab/, which leads back to that
kernel while it lives. So a link names no kernel, and holds no token.
"""

import asyncio
import re
from html import escape
from typing import Any
from urllib.parse import parse_qsl, urlencode

from jupyter_core.utils import ensure_async
from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager
from tornado import web
from tornado.ioloop import IOLoop
from voila.tornado.handler import TornadoVoilaHandler

_RELOAD_SECONDS = 3  # From a page leaving to its request for the same page.
_RECONNECT_SECONDS = 60  # For a page to load, or for a dropped connection to come back.

# The page would wait for these stylesheets from a CDN, and it needs none of them.
_REMOTE_STYLES = re.compile(rb'<link rel="stylesheet" href="https://[^>]*>')
_KERNEL = re.compile(rb'"kernelId": "([\w-]+)"')
_SCRIPT = b"""<script>{
const query = new URLSearchParams(location.search);
query.delete("token");
history.replaceState(null, "", `/tab/?${query}`);
sessionStorage.knaplabKernel = "KERNEL";
addEventListener("pagehide", () => navigator.sendBeacon("/voila/api/shutdown/KERNEL"));
}</script></body>"""
_FIND_KERNEL = """<!doctype html><title>knaplab</title><script>
const kernel = sessionStorage.knaplabKernel;
sessionStorage.knaplabReloaded = performance.getEntriesByType("navigation")[0]?.type === "reload";
location.replace((kernel ? `/kernel/${kernel}` : "/") + location.search);
</script>"""
_ASK_FOR_TOKEN = """<!doctype html><title>knaplab</title>
<meta name="viewport" content="width=device-width"><meta name="color-scheme" content="light dark">
<body style="font: 16px/1.5 system-ui, sans-serif; max-width: 34em; margin: 4em auto; padding: 1em">
<h1>knaplab needs its token</h1>
<p>{wrong}The terminal in which knaplab runs shows the right address, which ends in
<code>?token=…</code>. Open that once in this browser, or paste the token here. There is a new one
each time that knaplab starts. If it was given one, the terminal hides it: paste that one.</p>
<form>{dials}<label>Token <input name="token" type="password" autofocus></label>
<button>Open</button></form>"""
_HIDDEN = '<input type="hidden" name="{}" value="{}">'


class TokenPage(JupyterHandler):
    """A page that needs the token, or the cookie that a first visit with the token has set."""

    async def prepare(self, **options: Any) -> None:
        request = self.request
        dials = [each for each in parse_qsl(request.query, True) if each[0] != "token"]
        if await ensure_async(self.identity_provider.get_user(self)) is None:
            hidden = "".join(_HIDDEN.format(*map(escape, each)) for each in dials)
            wrong = "That token is wrong. " if self.get_argument("token", "") else ""
            self.set_status(403)
            await self.finish(_ASK_FOR_TOKEN.format(wrong=wrong, dials=hidden))
            return
        await super().prepare(**options)
        request.query = urlencode(dials)  # Voila hands the whole address to the kernel.
        request.uri = f"{request.path}?{request.query}"


class NewPage(TokenPage, TornadoVoilaHandler):  # type: ignore[misc]
    """Serves the dashboard with a new kernel."""


class FindKernel(TokenPage):
    """Answers a link or a reload. Only the browser's tab knows whether it has a kernel."""

    def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write(_FIND_KERNEL)


class Resume(TokenPage):
    """Serves a reloaded tab its own page. A copy of a tab that is still open gets a new one."""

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

"""Widgets with their own JavaScript, which is in ``assets``."""

import asyncio
import gzip
import uuid
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

from anywidget import AnyWidget
from traitlets import Any as AnyValue
from traitlets import Bool, Float, Int, Unicode

from knaplab.experiments import display
from knaplab.formats import MAX_FILE_BYTES
from knaplab.ui.shared.panel_state import PanelState
from knaplab.units import format_size

_UNWATCHED_SECONDS = 1.5


def _script(name: str) -> str:
    assets = files("knaplab.ui.shared") / "assets"
    return "".join((assets / each).read_text(encoding="utf-8") for each in (name, "widget.js"))


@cache
def plotly_bundle() -> bytes:
    return gzip.compress(display.plotly_source(), 1)


class _Scripted(AnyWidget):
    _own_id = Unicode().tag(sync=True)

    def __init__(self, **traits: Any) -> None:
        identity = uuid.uuid4().hex
        super().__init__(model_id=identity, _own_id=identity, **traits)


class Chart(_Scripted):
    """Draws ``figure``. Unlike plotly's own widget it shares one plotly.js across the page.

    A figure is sent only once the last one has been drawn, so a slow browser never falls behind.
    """

    _esm = display.asset("replay.js") + display.asset("drawing.js") + _script("chart.js")
    figure = AnyValue({})
    shown = AnyValue({}).tag(sync=True)
    version = Int().tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        self._waiting: asyncio.TimerHandle | None = None
        self._is_watched = False
        self.on_msg(self._receive)
        self.observe(lambda _: None if self._waiting else self._send_figure(), "figure")

    def _receive(self, _: object, message: Any, __: object) -> None:
        if message == "plotly":
            self.send("plotly", [plotly_bundle()])
            return
        self._is_watched = True
        if message["drawn"] == self.version:
            self._send_figure()

    def _send_figure(self) -> None:
        if self._waiting:
            self._waiting.cancel()
            self._waiting = None
        if self.shown == self.figure:
            return
        with self.hold_sync():
            self.shown, self.version = self.figure, self.version + 1
        if self._is_watched:  # A chart in a hidden tab never answers, so the wait times out.
            loop = asyncio.get_running_loop()
            self._waiting = loop.call_later(_UNWATCHED_SECONDS, self._send_figure)


class Clock(_Scripted):
    """Replay and the choice of a time axis, for the charts in the "knap-clocked" box around it.

    ``seconds`` is the length of what is replayed, or 0 while there is nothing to replay.
    """

    _esm = display.asset("replay.js") + _script("clock.js")
    seconds = Float().tag(sync=True)


class MenuButton(_Scripted):
    _esm = _script("menu.js")


class Stylesheet(_Scripted):
    _esm = _script("stylesheet.js")
    _css = display.asset("style.css")


class Masthead(_Scripted):
    _esm = _script("header.js")


class Page(_Scripted):
    """Keeps ``query`` in the URL, and detects a lost connection.

    On each navigation it calls ``restore(query, is_reload, last query of each tab)``.
    """

    _esm = _script("page.js")
    query = Unicode().tag(sync=True)

    def __init__(self, restore: Callable[[str, bool, list[str]], object]) -> None:
        super().__init__()

        def receive(_: object, message: Any, __: object) -> None:
            if message != "ping":
                restore(message["query"], message["isReload"], message["tabs"])
            self.send("pong" if message == "ping" else "restored")

        self.on_msg(receive)


class Download(_Scripted):
    """A button that saves a file. ``make`` returns its name and bytes when it is pressed."""

    _esm = _script("download.js")
    label = Unicode().tag(sync=True)
    hint = Unicode().tag(sync=True)
    disabled = Bool(False).tag(sync=True)

    def __init__(
        self, state: PanelState, label: str, hint: str, make: Callable[[], tuple[str, bytes]]
    ) -> None:
        super().__init__(label=label, hint=hint)
        self.make = make

        def deliver(*_: object) -> None:
            with state.reporting():
                name, content = make()
                self.send(name, [content])

        self.on_msg(deliver)


class Upload(_Scripted):
    """A button that calls ``accept`` with the name and bytes of a chosen file.

    A file over the limit is never sent. ``refuse`` is given its name and the reason.
    """

    _esm = _script("upload.js")
    limit = Int(MAX_FILE_BYTES).tag(sync=True)
    label = Unicode().tag(sync=True)
    hint = Unicode().tag(sync=True)

    def __init__(
        self,
        state: PanelState,
        accept: Callable[[str, bytes], object],
        hint: str,
        label: str = "Upload a file",
        refuse: Callable[[str, str], object] | None = None,
    ) -> None:
        super().__init__(label=label, hint=hint)
        received = bytearray()

        def receive(_: object, piece: dict[str, Any], buffers: list[memoryview]) -> None:
            with state.reporting():
                if piece["size"] > self.limit:
                    size, limit = format_size(piece["size"]), format_size(self.limit)
                    reason = f"{piece['name']} is {size}, over the limit of {limit}."
                    if refuse:
                        refuse(piece["name"], reason)
                    raise ValueError(reason)
                received[piece["start"] :] = b"".join(buffers)
                if len(received) == piece["size"]:
                    data = bytes(received)
                    received.clear()
                    accept(piece["name"], data)

        self.on_msg(receive)

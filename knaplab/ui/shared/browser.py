"""The widgets that have a half in the browser. Their scripts are in ``assets``."""

import gzip
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

from anywidget import AnyWidget
from traitlets import Any as AnyValue
from traitlets import Bool, Int, Unicode

from knaplab.formats import MAX_FILE_BYTES
from knaplab.ui.shared.state import State
from knaplab.units import format_size


def _asset(name: str) -> str:
    return (files("knaplab.ui.shared") / "assets" / name).read_text(encoding="utf-8")


@cache
def plotly_bundle() -> bytes:
    return gzip.compress((files("plotly") / "package_data" / "plotly.min.js").read_bytes(), 1)


class Chart(AnyWidget):
    """Draws ``figure``. Unlike plotly's own widget it shares one plotly.js across the page."""

    _esm = _asset("chart.js")
    figure = AnyValue({}).tag(sync=True)

    def __init__(self) -> None:
        super().__init__()
        self.on_msg(lambda *_: self.send("plotly", [plotly_bundle()]))


class Stylesheet(AnyWidget):
    _esm = _asset("stylesheet.js")
    _css = _asset("style.css")


class Header(AnyWidget):
    _esm = _asset("header.js")


class Download(AnyWidget):
    """A button whose file is made only when it is pressed."""

    _esm = _asset("download.js")
    label = Unicode().tag(sync=True)
    hint = Unicode().tag(sync=True)
    disabled = Bool(True).tag(sync=True)

    def __init__(
        self, state: State, label: str, hint: str, name: str, make: Callable[[], bytes]
    ) -> None:
        super().__init__(label=label, hint=hint)

        def deliver(*_: object) -> None:
            with state.reporting():
                self.send(name, [make()])

        self.on_msg(deliver)


class Upload(AnyWidget):
    """A button that hands ``accept`` a file's name and bytes."""

    _esm = _asset("upload.js")
    limit = Int(MAX_FILE_BYTES).tag(sync=True)
    hint = Unicode(
        f"A table of items, a knaplab or benchmark file, or a PyTorch trace, up to "
        f"{format_size(MAX_FILE_BYTES)}"
    ).tag(sync=True)

    def __init__(self, state: State, accept: Callable[[str, bytes], object]) -> None:
        super().__init__()
        received = bytearray()

        def receive(_: object, piece: dict[str, Any], buffers: list[memoryview]) -> None:
            with state.reporting():
                if piece["size"] > self.limit:
                    raise ValueError(
                        f"{piece['name']} is {format_size(piece['size'])}, over the limit of "
                        f"{format_size(self.limit)}. Nothing was changed."
                    )
                received[piece["start"] :] = b"".join(buffers)
                if len(received) == piece["size"]:
                    data = bytes(received)
                    received.clear()
                    accept(piece["name"], data)

        self.on_msg(receive)

"""A pair of buttons that save one thing as CSV and as JSON."""

from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from knaplab import formats
from knaplab.ui.shared.browser import Download
from knaplab.ui.shared.state import State


class Downloads(widgets.HBox):  # type: ignore[misc]
    def __init__(self, state: State, what: str, get: Callable[[], Any]) -> None:
        def content(ending: Any) -> bytes:
            return formats.dumps(get(), ending)

        super().__init__(
            [
                Download(
                    state,
                    f"{what} {ending.upper()}",
                    f"Download the {what.lower()} as {ending.upper()}",
                    f"knaplab-{what.lower()}.{ending}",
                    partial(content, ending),
                )
                for ending in ("csv", "json")
            ]
        )
        self.add_class("knap-row")

    def enable(self, enabled: bool) -> None:
        for button in self.children:
            button.disabled = not enabled

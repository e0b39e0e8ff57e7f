"""A pair of buttons that save one thing as CSV and as JSON."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from knaplab import formats
from knaplab.ui.shared.browser import Download
from knaplab.ui.shared.state import State


def file_name(subject: str, ending: str) -> str:
    """Such as "knaplab-llama-3-8b-plan.json"."""
    return (
        f"knaplab-{'-'.join(re.findall(r'[a-z0-9]+(?:[.][0-9]+)?', subject.lower()))[:80]}-{ending}"
    )


class Downloads(widgets.HBox):  # type: ignore[misc]
    """``get`` returns words that tell this thing from others of its kind, and the thing."""

    def __init__(self, state: State, what: str, get: Callable[[], tuple[str, Any]]) -> None:
        def file(ending: str) -> tuple[str, bytes]:
            subject, thing = get()
            return file_name(subject, f"{what.lower()}.{ending}"), formats.dumps(thing, ending)

        hint = f"Download the {what.lower()} as"
        super().__init__(
            [
                Download(state, f"{what} {e.upper()}", f"{hint} {e.upper()}", partial(file, e))
                for e in ("csv", "json")
            ]
        )
        self.add_class("knap-row")

    def enable(self, enabled: bool) -> None:
        for button in self.children:
            button.disabled = not enabled

"""Buttons that save a thing as CSV and as JSON, and runs as a report too."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import ipywidgets as widgets

from knaplab import formats
from knaplab.results import Results
from knaplab.results.report import report
from knaplab.ui.shared.browser import Download, Upload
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


class RunDownloads(Downloads):
    """``preface`` gives HTML for the top of the report."""

    def __init__(
        self,
        state: State,
        get: Callable[[], tuple[str, Results]],
        preface: Callable[[], str] = str,
    ) -> None:
        super().__init__(state, "Runs", get)

        def file() -> tuple[str, bytes]:
            subject, runs = get()
            return file_name(subject, "report.html"), report(runs, preface())

        hint = "Download one page with the charts, the table and the code, which opens offline"
        self.children += (Download(state, "Report", hint, file),)


def open_runs_button(state: State) -> Upload:
    hint = "Reopen a Runs JSON from another day or machine, to lay it beside these"
    return Upload(state, state.open_runs, hint, "Open runs")

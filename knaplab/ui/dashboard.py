"""The page that Voila serves: every panel as a tab."""

import json
import logging
import os
import pkgutil
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, urlencode

import ipywidgets as widgets

from knaplab.errors import InvalidProblem
from knaplab.experiments.display import markup
from knaplab.problem import Problem
from knaplab.solvers.functions import SERVED, load
from knaplab.solvers.registry import SOLVERS, Solver, solver_info
from knaplab.ui.scaling.state import USUAL_SOLVERS
from knaplab.ui.shared.browser import Masthead, Page, Stylesheet, plotly_bundle
from knaplab.ui.shared.panel_state import Shelf

_TABS = {
    "Race": "knaplab.ui:RacePanel",
    "How it works": "knaplab.ui:WalkthroughPanel",
    "Scaling": "knaplab.ui:ScalingPanel",
    "Trade-off": "knaplab.ui:TradeoffPanel",
    "Will it fit?": "knaplab.ui:FitPanel",
    "Peak": "knaplab.ui:PeakPanel",
}
_SOLVERS_TICKED = {"Race": SOLVERS, "Scaling": USUAL_SOLVERS}
_ONLY_DIALS = (
    "The dials were restored from the link. Results and uploaded files are not kept in a link, so "
    "run or upload them again."
)


def _served_functions() -> tuple[list[Solver], list[str]]:
    """Those of ``knaplab --solver``, and a message for each that no longer loads."""
    functions, faults = list[Solver](), []
    for target in json.loads(os.environ.get(SERVED, "[]")):
        try:
            functions.append(solver_info(load(target)))
        except InvalidProblem as fault:
            faults.append(f"A solver is left out until you mend it and open a new tab: {fault}")
    return functions, faults


class Dashboard(widgets.VBox):  # type: ignore[misc]
    """A tab is built when it is first opened, and then keeps its state.

    In Voila the address holds the open tab and its dials.
    """

    def __init__(self) -> None:
        self.panels: dict[str, Any] = {}
        loading = widgets.HTML(
            markup.progress("Opening (the first time, its solvers compile)", None)
        )
        self._homes = _TABS
        pages = [widgets.VBox([loading]) for _ in self._homes]
        self.tabs = widgets.Tab(pages, titles=list(self._homes)).add_class("knap-tabs")
        self._page, self._notice, self._has_visitor = Page(self._restore), widgets.HTML(), False
        self._notice.add_class("knap-message")
        self._waiting: dict[str | None, dict[str, str]] = {}
        self._shelf = Shelf(is_shared=True)
        self._functions, faults = _served_functions()
        broken = widgets.HTML(markup.paragraph(" ".join(faults), "error"))
        super().__init__([Stylesheet(), self._notice, Masthead(), self._page, broken, self.tabs])
        self.add_class("knap")
        self.tabs.observe(self._open, "selected_index")
        self._open()
        plotly_bundle()  # Packed now, while a preheated kernel has nobody waiting for it.

    @property
    def _title(self) -> str:
        return str(self.tabs.titles[self.tabs.selected_index or 0])

    def _open(self, _: object = None) -> None:
        title, page = self._title, self.tabs.children[self.tabs.selected_index or 0]
        try:
            if title not in self.panels:
                usual = _SOLVERS_TICKED.get(title)
                options = {"solvers": [*usual, *self._functions]} if usual else {}
                panel = self.panels[title] = pkgutil.resolve_name(self._homes[title])(**options)
                panel.state.share(self._shelf)
                panel.state.observe(self._write_link, "revision")
                if hasattr(panel, "race"):
                    panel.race = self._race
                self._resume(title)
                page.children = [panel]
        except Exception as fault:
            logging.getLogger(__name__).exception("A tab failed to open")
            message = f"This tab could not open ({type(fault).__name__}: {fault})."
            page.children = [widgets.HTML(markup.paragraph(message, "error"))]
        self._write_link()

    def _resume(self, title: str) -> None:
        """Give a tab the dials that it had before its kernel died."""
        if link := self._waiting.pop(_key(title), None):
            self.panels[title].state.restore(link)

    def _race(self, problem: Problem) -> None:
        self.tabs.selected_index = 0
        self.panels["Race"].state.receive(problem)

    def _write_link(self, _: object = None) -> None:
        panel = self.panels.get(self._title)
        query = urlencode({"tab": _key(self._title)} | (panel.state.link() if panel else {}))
        if query != self._page.query:
            self._page.query, self._notice.value = query, ""

    def _restore(self, query: str, is_reload: bool = False, tabs: Sequence[str] = ()) -> None:
        """Set the tab and its dials. This starts no run, and downloads nothing."""
        link = _parsed(query)
        is_new, self._has_visitor = not self._has_visitor, True
        if is_new:
            self._waiting = {each.get("tab"): each for each in map(_parsed, tabs)}
            self._waiting.pop(link.get("tab"), None)
            self._resume("Race")
        else:
            _send_again(self)
        # The address lags behind the page, so after a reload this kernel knows better.
        if "tab" not in link or (is_reload and not is_new):
            return
        keys, refused = list(map(_key, self._homes)), ["tab"]
        if link["tab"] in keys:
            self.tabs.selected_index = keys.index(link["tab"])
            refused = (
                self.panels[self._title].state.restore(link) if self._title in self.panels else []
            )
        is_waiting = self._title in self.panels and self.panels[self._title].state.missing
        notes = [_ONLY_DIALS] if is_new and not is_waiting else []
        if refused:
            values = ", ".join(f"{dial} {link[dial]!r:.40}" for dial in refused)
            notes.append(f"This page has no {values}, so that part of the link was not used.")
        self._notice.value = markup.paragraph(" ".join(notes), "warning")


def _send_again(widget: Any) -> None:
    """A loading page drops what changes between its snapshot of the widgets and their creation."""
    for each in (widget, widget.layout):
        each.send_state([key for key in each.keys if key not in ("_esm", "_css")])
    for child in getattr(widget, "children", ()):
        _send_again(child)


def _parsed(query: str) -> dict[str, str]:
    return dict(parse_qsl(query[:20_000], keep_blank_values=True))


def _key(title: str) -> str:
    return "-".join(re.findall(r"\w+", title.lower()))

"""The page that Voila serves: every panel as a tab."""

import logging
import pkgutil
from typing import Any

import ipywidgets as widgets

from knaplab.ui.shared import markup
from knaplab.ui.shared.browser import Header, Stylesheet, plotly_bundle

_LAB_TABS = {
    "Race": "knaplab.ui:RacePanel",
    "How it works": "knaplab.ui:WalkthroughPanel",
    "Scaling": "knaplab.ui:ScalingPanel",
    "Trade-off": "knaplab.ui:TradeoffPanel",
}


def _planner_tabs() -> dict[str, str]:
    """The lab also runs with the planner's folders deleted."""
    try:
        from knaplab.peak.tabs import TABS
    except ModuleNotFoundError as error:
        if error.name != "knaplab.peak":
            raise
        return {}
    return TABS


class Dashboard(widgets.VBox):  # type: ignore[misc]
    """A tab is built when it is first opened, and then keeps its state."""

    def __init__(self) -> None:
        self.panels: dict[str, Any] = {}
        loading = widgets.HTML(markup.progress("Opening (the first time, kernels compile)", None))
        self._homes = _LAB_TABS | _planner_tabs()
        pages = [widgets.VBox([loading]) for _ in self._homes]
        self.tabs = widgets.Tab(pages, titles=list(self._homes))
        super().__init__([Stylesheet(), Header(), self.tabs])
        self.add_class("knap")
        self.tabs.observe(self._open, "selected_index")
        self._open()
        plotly_bundle()  # Packed now, while a preheated kernel has nobody waiting for it.

    def _open(self, _: object = None) -> None:
        index = self.tabs.selected_index or 0
        title, page = self.tabs.titles[index], self.tabs.children[index]
        if title in self.panels:
            return
        try:
            self.panels[title] = pkgutil.resolve_name(self._homes[title])()
            page.children = [self.panels[title]]
        except Exception as fault:
            logging.getLogger(__name__).exception("A tab failed to open")
            message = f"This tab could not open ({type(fault).__name__}: {fault})."
            page.children = [widgets.HTML(markup.paragraph(message, "error"))]

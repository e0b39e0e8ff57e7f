"""The page that Voila serves: every panel as a tab."""

import logging
from typing import Any

import ipywidgets as widgets

from knaplab import ui
from knaplab.ui import markup
from knaplab.ui.browser import Header, Stylesheet, plotly_bundle

_TABS = {
    "Race": "RacePanel",
    "How it works": "WalkthroughPanel",
    "Scaling": "ScalingPanel",
    "Trade-off": "TradeoffPanel",
    "Peak": "PeakPanel",
}


class Dashboard(widgets.VBox):  # type: ignore[misc]
    """A tab is built when it is first opened, and then keeps its state."""

    def __init__(self) -> None:
        self.panels: dict[str, Any] = {}
        loading = widgets.HTML(markup.progress("Opening (the first time, kernels compile)", None))
        self.tabs = widgets.Tab([widgets.VBox([loading]) for _ in _TABS], titles=list(_TABS))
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
            self.panels[title] = getattr(ui, _TABS[title])()
            page.children = [self.panels[title]]
        except Exception as fault:
            logging.getLogger(__name__).exception("A tab failed to open")
            message = f"This tab could not open ({type(fault).__name__}: {fault})."
            page.children = [widgets.HTML(markup.paragraph(message, "error"))]

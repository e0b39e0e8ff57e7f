"""Use a panel without a browser: press its buttons, read its text and take its downloads."""

import asyncio
import json
import re
from html import unescape

import ipywidgets as widgets
import plotly.graph_objects as go

from knaplab.ui.shared.browser import Chart, Download


def finish(state, *actions):
    """Press buttons on a running event loop, as a kernel does, and wait for the work."""

    async def press():
        for action in actions:
            action()
        await state.task

    asyncio.run(press())


def parts(widget, kind):
    inside = [part for child in getattr(widget, "children", ()) for part in parts(child, kind)]
    return [widget] if isinstance(widget, kind) else inside


def check_figures(panel):
    """Plotly refuses a figure with a property that it does not know."""
    charts = parts(panel, Chart)
    assert all(go.Figure(chart.figure).layout.title.text for chart in charts if chart.figure)
    assert panel.state.error == ""


def page(widget):
    """The text that can be seen."""
    if widget.layout.display == "none" or widget.layout.visibility == "hidden":
        return ""
    if isinstance(widget, widgets.HTML):
        return unescape(re.sub("<[^>]*>", " ", widget.value))
    return " ".join(map(page, getattr(widget, "children", ())))


def download(panel, label, view=0):
    button = [each for each in parts(panel, Download) if each.label == label][view]
    return None if button.disabled else button.make()


def downloaded(panel, label):
    file = download(panel, label)
    return file and json.loads(file[1])

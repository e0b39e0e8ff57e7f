"""The page that Voila serves: every panel as a tab."""

import json
import logging
import os
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import parse_qsl, urlencode

import ipywidgets as widgets

from knaplab import ui
from knaplab.errors import InvalidProblem
from knaplab.experiments.display import markup
from knaplab.problem import Problem
from knaplab.solvers.functions import SERVED, load
from knaplab.solvers.registry import Solver, solver_info
from knaplab.ui.shared.browser import Masthead, Page, Stylesheet, plotly_bundle
from knaplab.ui.shared.panel_state import SharedUploads

# Each tab's title and its panel, in order. A link names a tab by its title, in lower case.
TABS = {
    "Race": "RacePanel",
    "How it works": "WalkthroughPanel",
    "Scaling": "ScalingPanel",
    "Trade-off": "TradeoffPanel",
    "Will it fit?": "FitPanel",
    "Peak": "PeakPanel",
}
_LAB_TABS = list(TABS).index("Will it fit?")  # The rest get a heading, and a row on a narrow page.
_TAB = ".knap.knap .knap-tabs > .lm-TabBar .lm-TabBar-tab"
_GROUPS = f"""<style>
{_TAB}:nth-child({_LAB_TABS + 1})::after {{ content: "Plan a training run"; }}
@media (min-width: 561px) {{ {_TAB}:nth-child({_LAB_TABS}) {{ margin-right: 28px; }} }}
@media (max-width: 560px) {{ {_TAB}:nth-child(n + {_LAB_TABS + 1}) {{ order: 2; }} }}
</style>"""
_ONLY_DIALS = (
    "The dials were restored from the link. Results and uploaded files are not kept in a link, so "
    "run or upload them again."
)


def _served_functions() -> tuple[list[Solver], list[str]]:
    """Load the functions of ``knaplab --solver``. Also return a message for each that fails."""
    functions, errors = list[Solver](), []
    for target in json.loads(os.environ.get(SERVED, "[]")):
        try:
            functions.append(solver_info(load(target)))
        except InvalidProblem as error:
            errors.append(f"A solver is left out until you fix it and open a new tab: {error}")
    return functions, errors


class Dashboard(widgets.VBox):  # type: ignore[misc]
    """All the panels as tabs. Each is built when it is first opened, and then keeps its state.

    In Voila, the URL holds the open tab and its dials.
    """

    def __init__(self) -> None:
        self.panels: dict[str, Any] = {}
        loading = markup.progress("Opening (the first time, its solvers compile)", None)
        pages = [widgets.VBox([widgets.HTML(loading)]) for _ in TABS]
        self.tabs = widgets.Tab(pages, titles=list(TABS)).add_class("knap-tabs")
        self._page, self._notice, self._has_visitor = Page(self._restore), widgets.HTML(), False
        self._notice.add_class("knap-message")
        self._saved_links: dict[str | None, dict[str, str]] = {}
        self._uploads = SharedUploads(send_to_race=self._send_to_race)
        self._functions, errors = _served_functions()
        broken = widgets.HTML(markup.paragraph(" ".join(errors), "error"))
        styles = Stylesheet(), widgets.HTML(_GROUPS, layout={"display": "none"})
        super().__init__([*styles, self._notice, Masthead(), self._page, broken, self.tabs])
        self.add_class("knap")
        self.tabs.observe(self._open, "selected_index")
        self._open()
        plotly_bundle()  # Packed now, while a preheated kernel has nobody waiting for it.

    @property
    def _title(self) -> str:
        return str(self.tabs.titles[self.tabs.selected_index or 0])

    @property
    def _panel(self) -> Any:
        """The open tab's panel, or None if it failed to open."""
        return self.panels.get(self._title)

    def _open(self, _: object = None) -> None:
        title, page = self._title, self.tabs.children[self.tabs.selected_index or 0]
        try:
            if title not in self.panels:
                kind = getattr(ui, TABS[title])
                options = {"solvers": [*kind.SOLVERS, *self._functions]} if kind.SOLVERS else {}
                panel = self.panels[title] = kind(**options)
                panel.state.share(self._uploads)
                panel.state.observe(self._write_link, "revision")
                self._resume(title)
                page.children = [panel]
        except Exception as error:
            logging.getLogger(__name__).exception("A tab failed to open")
            message = f"This tab could not open ({type(error).__name__}: {error})."
            page.children = [widgets.HTML(markup.paragraph(message, "error"))]
        self._write_link()

    def _resume(self, title: str) -> None:
        """Restore the dials that the browser saved for a tab, after its kernel was replaced."""
        if link := self._saved_links.pop(_key(title), None):
            self.panels[title].state.restore(link)

    def _send_to_race(self, problem: Problem) -> None:
        self.tabs.selected_index = list(TABS).index("Race")
        self.panels["Race"].state.adopt(problem)

    def _write_link(self, _: object = None) -> None:
        dials = self._panel.state.link() if self._panel else {}
        query = urlencode({"tab": _key(self._title)} | dials)
        if query != self._page.query:
            self._page.query, self._notice.value = query, ""

    def _restore(self, query: str, is_reload: bool = False, tabs: Sequence[str] = ()) -> None:
        """Set the tab and its dials. This starts no run, and downloads nothing."""
        link = _parsed(query)
        is_new, self._has_visitor = not self._has_visitor, True
        if is_new:
            self._saved_links = {each.get("tab"): each for each in map(_parsed, tabs)}
            self._saved_links.pop(link.get("tab"), None)
            self._resume(self._title)
        else:
            _send_again(self)
        # The address lags behind the page, so after a reload the kernel's own dials are newer.
        if "tab" not in link or (is_reload and not is_new):
            return
        keys, refused = list(map(_key, TABS)), ["tab"]
        if link["tab"] in keys:
            self.tabs.selected_index = keys.index(link["tab"])
            refused = self._panel.state.restore(link) if self._panel else []
        awaits_upload = self._panel and self._panel.state.missing
        notes = [_ONLY_DIALS] if is_new and not awaits_upload else []
        if refused:
            values = ", ".join(f"{dial} {link[dial]!r:.40}" for dial in refused)
            notes.append(f"This page has no {values}, so that part of the link was not used.")
        self._notice.value = markup.paragraph(" ".join(notes), "warning")


def _send_again(widget: Any) -> None:
    """Resend every widget's state: a loading page misses changes made while it builds them."""
    for each in (widget, widget.layout):
        each.send_state([key for key in each.keys if key not in ("_esm", "_css")])
    for child in getattr(widget, "children", ()):
        _send_again(child)


def _parsed(query: str) -> dict[str, str]:
    return dict(parse_qsl(query[:20_000], keep_blank_values=True))


def _key(title: str) -> str:
    return "-".join(re.findall(r"\w+", title.lower()))

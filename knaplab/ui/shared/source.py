"""The controls that choose a problem: a menu, an upload button, and a file's instances."""

from typing import Any

import ipywidgets as widgets

from knaplab.ui.shared import markup
from knaplab.ui.shared.browser import Upload
from knaplab.ui.shared.controls import set_visible
from knaplab.ui.shared.source_state import OWN, SourceState


class SourcePicker(widgets.VBox):  # type: ignore[misc]
    def __init__(self, state: SourceState, label: str, hint: str) -> None:
        self._state, self._drawing = state, False
        self._menu = widgets.Dropdown(description=label, tooltip=hint).add_class("knap-field")
        self._instances = widgets.Dropdown(
            description="Instance", tooltip="Which of the file's problems to use"
        ).add_class("knap-field")
        self.notice = widgets.HTML()
        upload = Upload(state, state.upload)
        upload.layout.margin = "4px 0 0"
        super().__init__([self._menu, self._instances, upload])
        self._menu.observe(self._picked, "value")
        self._instances.observe(self._picked, "value")

    def _picked(self, change: Any) -> None:
        if self._drawing:
            return
        with self._state.reporting():
            if change.owner is self._menu:
                self._state.source = change.new
            else:
                self._state.choose_instance(change.new)

    def draw(self) -> None:
        state, self._drawing = self._state, True
        try:
            for menu, options, value in (
                (self._menu, tuple(state.sources()), state.source),
                (self._instances, state.instances, state.instance or None),
            ):
                if menu.options != options:
                    menu.options = options
                menu.value = value
        finally:
            self._drawing = False
        set_visible(self._instances, state.source == OWN and bool(state.instances))
        self.notice.value = markup.paragraph(state.notice * (state.source == OWN), "warning")

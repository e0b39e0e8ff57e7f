"""The base of every panel, and the values that a notebook can read, set and observe on one."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import ipywidgets as widgets
from traitlets import Bunch, TraitError, TraitType

from knaplab.errors import InvalidProblem
from knaplab.experiments.display import markup
from knaplab.ui import NOTEBOOKS
from knaplab.ui.shared.browser import Download, MenuButton, Stylesheet
from knaplab.ui.shared.controls import Widget, box
from knaplab.ui.shared.panel_state import PanelState


class PanelValue(TraitType[Any, Any]):
    """A trait whose value is kept in the panel's state. With no ``write``, it is read-only."""

    def __init__(
        self,
        about: str,
        read: Callable[[Any], Any],
        write: Callable[[Any, Any], object] | None = None,
    ) -> None:
        super().__init__(help=about)
        self._read, self._write = read, write

    def get(self, obj: Any, cls: Any = None) -> Any:
        return self._read(obj.state)

    def set(self, obj: Any, value: Any) -> None:
        if self._write is None:
            raise TraitError(f"{self.name} is read-only: it follows from the panel's dials.")
        self._write(obj.state, value)


class Panel(widgets.VBox):  # type: ignore[misc]
    """A tab: an introduction and a column of widgets, redrawn when its ``state`` changes."""

    ABOUT: ClassVar[str]
    NOTEBOOK: ClassVar[str]
    SOLVERS: ClassVar[tuple[str, ...]] = ()  # Ticked at first, in a panel that takes ``solvers=``.

    def show(
        self,
        state: PanelState,
        draw: Callable[[], None],
        *children: Widget,
        files: Sequence[Widget] = (),
    ) -> None:
        """Lay the panel out. ``files`` are downloads, which share a menu with the notebook."""

        def redraw(_: object = None) -> None:
            with state.reporting():
                draw()
            self._notify_observers_of_values(state)

        def notebook() -> tuple[str, bytes]:
            return self.NOTEBOOK, (NOTEBOOKS / self.NOTEBOOK).read_bytes()

        way = f"The notebook {self.NOTEBOOK} explains it: run knaplab lab, or download it."
        about = widgets.HTML(markup.paragraph(self.ABOUT, "lead") + markup.paragraph(way, "way"))
        # The message floats over the introduction, so that no button moves when it appears.
        message = widgets.HTML().add_class("knap-message")
        widgets.dlink((state, "error"), (message, "value"), partial(markup.paragraph, kind="error"))
        download: Widget = Download(state, "Notebook", f"Download {self.NOTEBOOK}", notebook)
        if files:
            download = box("menu", MenuButton(), box("files", *files, download))
        header = box("row", about, download).add_class("knap-about")
        self.children = Stylesheet(), message, header, *children
        self.add_class("knap")
        self._announced: dict[str, object] = {}
        state.observe(redraw, "revision")
        draw()
        self._notify_observers_of_values(state)

    def _notify_observers_of_values(self, state: PanelState) -> None:
        for name, trait in self.traits().items():
            if not isinstance(trait, PanelValue):
                continue
            try:
                old, new = self._announced.get(name), trait.get(self)
            except InvalidProblem:  # The panel shows no value now.
                continue
            if new != old:
                self._announced[name] = new
                try:
                    self.notify_change(
                        Bunch(name=name, old=old, new=new, owner=self, type="change")
                    )
                except Exception as error:  # After a click, it would be seen nowhere.
                    state.error = f"An observer of {name} raised {type(error).__name__}: {error}"

"""Labelled controls tied to a state's traits, and the boxes that lay them out.

Buttons that save a thing as CSV and as JSON, and runs as a report too.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

import ipywidgets as widgets

from knaplab import formats
from knaplab.errors import INSTALL_TORCH
from knaplab.experiments.display import markup
from knaplab.experiments.report import report
from knaplab.experiments.results import Results
from knaplab.solvers.registry import SOLVERS, TORCH_SOLVERS, has_torch
from knaplab.ui import lessons
from knaplab.ui.shared.browser import Download, Stylesheet, Upload
from knaplab.ui.shared.panel_state import PanelState, Roster

Widget = Any

_NOTCHES = 500


class Panel(widgets.VBox):  # type: ignore[misc]
    """A column of widgets that redraws when its state changes, under a word on what it is for."""

    ABOUT: ClassVar[str]
    NOTEBOOK: ClassVar[str]

    def show(self, state: PanelState, draw: Callable[[], None], *children: Widget) -> None:
        def redraw(_: object = None) -> None:
            with state.reporting():
                draw()

        def notebook() -> tuple[str, bytes]:
            return self.NOTEBOOK, (lessons.folder() / self.NOTEBOOK).read_bytes()

        way = f"The notebook {self.NOTEBOOK} explains it: run knaplab lab, or download it."
        about = widgets.HTML(markup.paragraph(self.ABOUT, "lead") + markup.paragraph(way, "way"))
        # It floats over the words above, so that no button moves under the pointer as it goes.
        message = widgets.HTML().add_class("knap-message")
        widgets.dlink((state, "error"), (message, "value"), partial(markup.paragraph, kind="error"))
        download = Download(state, "Notebook", f"Download {self.NOTEBOOK}", notebook)
        self.children = (
            Stylesheet(),
            message,
            box("row", about, download).add_class("knap-about"),
            *children,
        )
        self.add_class("knap")
        state.observe(redraw, "revision")
        draw()


def box(kind: str, *children: Widget) -> Widget:
    """``kind`` is "row", "columns", "fields", "card", "stack" or "bench".

    A bench has a card of dials on its left, and what they give on its right.
    """
    make = widgets.HBox if kind == "row" else widgets.VBox
    return make(children).add_class(f"knap-{kind}")


def results(state: PanelState, *children: Widget) -> Widget:
    """What follows from the dials. It is hidden while one is wrong, but keeps its place."""
    shown = widgets.VBox(children).add_class("knap")
    note = widgets.HTML().add_class("knap-over")

    def follow(_: object = None) -> None:
        set_shown_in_place(shown, not state.fault)
        note.value = markup.paragraph(
            "The results return once the dials are right." if state.fault else ""
        )

    state.observe(follow, "revision")
    follow()
    return box("stack", note, shown)


def set_visible(widget: Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def set_shown_in_place(widget: Widget, visible: bool) -> None:
    """Unlike `set_visible`, this moves nothing else."""
    widget.layout.visibility = None if visible else "hidden"


def folded(state: PanelState, traits: Sequence[str], *children: Widget) -> Widget:
    """Rarely used dials. They unfold when a preset or a link turns one of ``traits``."""
    content = box("fields", *children)
    toggle = widgets.ToggleButton(description="More dials", tooltip="Show or hide the other dials")
    widgets.dlink((toggle, "value"), (content.layout, "display"), lambda on: None if on else "none")
    state.observe(lambda _: setattr(toggle, "value", True), list(traits))
    return box("stack", box("row", toggle.add_class("knap-small")), content)


def tie(state: PanelState, trait: str, widget: Widget) -> Widget:
    """Keep a widget's value and a trait equal. Faults in what follows a change are shown."""

    def to_state(change: Any) -> None:
        with state.reporting():
            setattr(state, trait, change.new)

    widget.value = getattr(state, trait)
    widget.observe(to_state, "value")
    state.observe(lambda _: setattr(widget, "value", getattr(state, trait)), trait)
    return widget


def text(state: PanelState, trait: str, label: str, hint: str) -> Widget:
    """Numbers are typed as text too, so that a wrong one gets a message and is not dropped."""
    field = widgets.Text(description=label, tooltip=hint, continuous_update=False)
    return tie(state, trait, field).add_class("knap-field")


def tick(state: PanelState, trait: str, label: str, hint: str) -> Widget:
    return tie(state, trait, widgets.Checkbox(description=label, tooltip=hint, indent=False))


class Menu(widgets.Dropdown):  # type: ignore[misc]
    """A dropdown whose options can change. Only the user's own choice reaches ``choose``."""

    def __init__(
        self, state: PanelState, label: str, hint: str, choose: Callable[[Any], object]
    ) -> None:
        super().__init__(description=label, tooltip=hint)
        self.add_class("knap-field")
        self._offering = False

        def chosen(change: Any) -> None:
            if not self._offering:
                with state.reporting():
                    choose(change.new)

        self.observe(chosen, "value")

    def offer(self, options: Sequence[tuple[str, Any]], value: Any) -> None:
        """With no options, the menu hides."""
        self._offering = True
        try:
            with self.hold_sync():
                if self.options != tuple(options):  # type: ignore[has-type]
                    self.options = tuple(options)
                self.index = next((n for n, (_, each) in enumerate(options) if each == value), None)
        finally:
            self._offering = False
        set_visible(self, bool(options))


def choice(state: PanelState, trait: str, label: str, hint: str) -> Menu:
    """A menu of the state's `choices` for a dial."""
    menu = Menu(state, label, hint, lambda value: state.turn(**{trait: value}))

    def follow(_: object = None) -> None:
        menu.offer(state.choices(trait), None if trait in state.missing else getattr(state, trait))

    state.observe(follow, "revision")
    follow()
    return menu


def button(
    state: PanelState, label: str, hint: str, act: Callable[[], object], kind: str = ""
) -> Widget:
    """``kind`` is "primary", "small" or nothing."""

    def pressed(_: object) -> None:
        state.error = state.fault
        with state.reporting():
            act()

    made = widgets.Button(description=label, tooltip=hint)
    made.button_style = "primary" if kind == "primary" else ""
    made.on_click(pressed)
    return made.add_class("knap-small") if kind == "small" else made


class Dial(widgets.VBox):  # type: ignore[misc]
    """A field to type in, over a slider. The text is the value, and the slider only writes it."""

    def __init__(
        self,
        state: PanelState,
        trait: str,
        label: str,
        hint: str,
        write: Callable[[float], str],
        *,
        log: bool = False,
    ) -> None:
        """A slider with a log scale writes round numbers, and only when it is let go."""
        self.field, self.write, self._log = text(state, trait, label, hint), write, log
        self.slider = widgets.IntSlider(
            description=f"{label} slider",
            tooltip=hint,
            max=_NOTCHES // 5 if log else _NOTCHES,
            readout=False,
            continuous_update=not log,
        ).add_class("knap-bare")
        self._fixed = widgets.Text(description=label, tooltip=hint, disabled=True)
        super().__init__([self.field, self._fixed.add_class("knap-field"), self.slider])
        self._span, self._pointing, self._written = (1.0, 2.0), False, ""
        self.fix_at(None)
        self.slider.observe(self._slid, "value")

    def _slid(self, change: Any) -> None:
        if not self._pointing:
            (low, high), share = self._span, change.new / self.slider.max
            value = (
                float(f"{low * (high / low) ** share:.2g}")
                if self._log
                else low + share * (high - low)
            )
            self._written = self.write(value)
            self.field.value = self._written

    def point_at(self, value: float, low: float, high: float) -> None:
        """Set the slider's ends, and its handle unless the value is the one that it wrote."""
        if self._span == (low, high) and self.field.value == self._written:
            return
        self._span, self._written, value = (low, high), "", min(max(value, low), high)
        share = math.log(value / low, high / low) if self._log else (value - low) / (high - low)
        self._pointing = True
        self.slider.value = round(share * self.slider.max)
        self._pointing = False

    def fix_at(self, value: str | None) -> None:
        """Show a value that cannot be turned, or with None the dial's own again."""
        self._fixed.value, self.slider.disabled = value or "", value is not None
        set_visible(self._fixed, value is not None)
        set_visible(self.field, value is None)


def solver_picker(state: PanelState, roster: Roster) -> Widget:
    """A checkbox for each solver, tied to the state's ``solvers``."""
    boxes = {}
    for name, solver in roster.rows.items():
        missing = name in TORCH_SOLVERS and not has_torch()
        hint = f"Needs PyTorch: {INSTALL_TORCH}" if missing else f"{solver.label}. {solver.method}"
        boxes[name] = widgets.Checkbox(
            description=name, tooltip=hint, disabled=missing, indent=False
        )

    def from_state(_: object = None) -> None:
        chosen = state.trait_values()["solvers"]
        for solver, checkbox in boxes.items():
            checkbox.value = solver in chosen

    def to_state(change: Any) -> None:
        before = set(state.trait_values()["solvers"])
        chosen = (
            before | {change.owner.description}
            if change.new
            else before - {change.owner.description}
        )
        if chosen != before:
            state.set_trait("solvers", tuple(solver for solver in boxes if solver in chosen))

    from_state()
    state.observe(from_state, "solvers")
    for checkbox in boxes.values():
        checkbox.observe(to_state, "value")
    absent = (
        "" if has_torch() else f"To race PyTorch's own solvers, {INSTALL_TORCH}".replace("`", '"')
    )
    ordered = (*roster.functions, *SOLVERS, *TORCH_SOLVERS)
    ticks = box("row", *map(boxes.get, ordered)).add_class("knap-solvers")
    return box(
        "stack", widgets.HTML("<b>Solvers</b>"), ticks, widgets.HTML(markup.paragraph(absent))
    )


def file_name(subject: str, ending: str) -> str:
    """Such as "knaplab-llama-3-8b-plan.json"."""
    return (
        f"knaplab-{'-'.join(re.findall(r'[a-z0-9]+(?:[.][0-9]+)?', subject.lower()))[:80]}-{ending}"
    )


class Downloads(widgets.HBox):  # type: ignore[misc]
    """``get`` returns words that tell this thing from others of its kind, and the thing."""

    def __init__(self, state: PanelState, what: str, get: Callable[[], tuple[str, Any]]) -> None:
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
        state: PanelState,
        get: Callable[[], tuple[str, Results]],
        preface: Callable[[], str] = str,
    ) -> None:
        super().__init__(state, "Runs", get)

        def file() -> tuple[str, bytes]:
            subject, runs = get()
            return file_name(subject, "report.html"), report(runs, preface())

        hint = "Download one page with the charts, the table and the code, which opens offline"
        self.children += (Download(state, "Report", hint, file),)


def open_runs_button(state: PanelState) -> Upload:
    hint = "Reopen a Runs JSON from another day or machine, to lay it beside these"
    return Upload(state, state.open_runs, hint, "Open runs")

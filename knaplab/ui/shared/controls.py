"""Labelled controls tied to a state's traits, and the boxes that lay them out."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets as widgets

from knaplab.profiling.stock import INSTALL_TORCH, TORCH_SOLVERS, has_torch
from knaplab.solvers import SOLVERS
from knaplab.ui.shared import markup
from knaplab.ui.shared.browser import Stylesheet
from knaplab.ui.shared.state import State
from knaplab.units import parse_size

Widget = Any

_SOLVER_HINTS = {
    "dp": "The full table of items by cells, then a backtrack",
    "hirschberg": "Two sliding rows, divide and conquer",
    "ilp": "SciPy's integer programming solver",
    "greedy": "Best runtime per byte first: quick, not exact",
    "core": "Exact to the byte, with no grid",
}


class Panel(widgets.VBox):  # type: ignore[misc]
    """A column of widgets that redraws when its state changes."""

    def show(self, state: State, draw: Callable[[], None], *children: Widget) -> None:
        def redraw(_: object = None) -> None:
            with state.reporting():
                draw()

        self.children = (Stylesheet(), *children)
        self.add_class("knap")
        state.observe(redraw, "revision")
        draw()


def box(kind: str, *children: Widget) -> Widget:
    """``kind`` is "row", "columns", "fields", "card" or "stack"."""
    make = widgets.HBox if kind == "row" else widgets.VBox
    return make(children).add_class(f"knap-{kind}")


def set_visible(widget: Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def tie(state: State, trait: str, widget: Widget) -> Widget:
    """Keep a widget's value and a trait equal. Faults in what follows a change are shown."""

    def to_state(change: Any) -> None:
        with state.reporting():
            setattr(state, trait, change.new)

    widget.value = getattr(state, trait)
    widget.observe(to_state, "value")
    state.observe(lambda _: setattr(widget, "value", getattr(state, trait)), trait)
    return widget


def text(state: State, trait: str, label: str, hint: str) -> Widget:
    """Numbers are typed as text too, so that a wrong one gets a message and is not dropped."""
    field = widgets.Text(description=label, tooltip=hint, continuous_update=False)
    return tie(state, trait, field).add_class("knap-field")


def choice(state: State, trait: str, label: str, hint: str, options: Iterable[Any]) -> Widget:
    field = widgets.Dropdown(description=label, tooltip=hint, options=list(options))
    return tie(state, trait, field).add_class("knap-field")


def button(
    state: State, label: str, hint: str, act: Callable[[], object], kind: str = ""
) -> Widget:
    """``kind`` is "primary", "small" or nothing."""

    def pressed(_: object) -> None:
        with state.reporting():
            act()

    made = widgets.Button(description=label, tooltip=hint)
    made.button_style = "primary" if kind == "primary" else ""
    made.on_click(pressed)
    return made.add_class("knap-small") if kind == "small" else made


def error_line(state: State) -> Widget:
    line = widgets.HTML()
    widgets.dlink((state, "error"), (line, "value"), lambda text: markup.paragraph(text, "error"))
    return line


class Dial(widgets.VBox):  # type: ignore[misc]
    """A field to type in, over a log-scale slider. The text is the value."""

    def __init__(
        self,
        state: State,
        trait: str,
        label: str,
        hint: str,
        span: tuple[float, float],
        write: Callable[[float], str],
    ) -> None:
        self.field = text(state, trait, label, hint)
        self.slider = widgets.FloatLogSlider(
            description=f"{label} slider",
            tooltip=hint,
            min=math.log10(span[0]),
            max=math.log10(span[1]),
            step=0.05,
            readout=False,
            continuous_update=False,
        ).add_class("knap-bare")
        self._fixed = widgets.Text(description=label, tooltip=hint, disabled=True)
        super().__init__([self.field, self._fixed.add_class("knap-field"), self.slider])
        self.fix_at(None)
        self._following = False

        def slid(change: Any) -> None:
            if not self._following:
                self.field.value = write(float(f"{change.new:.2g}"))

        def typed(_: object = None) -> None:
            try:
                self.point_at(parse_size(self.field.value.replace(",", ""), label))
            except ValueError:
                return  # The state says what is wrong with it.

        self.slider.observe(slid, "value")
        self.field.observe(typed, "value")
        typed()

    def point_at(self, value: float) -> None:
        self._following = True
        self.slider.value = float(min(max(value, 10**self.slider.min), 10**self.slider.max))
        self._following = False

    def fix_at(self, value: str | None) -> None:
        """Show a value that cannot be turned, or with None the dial's own again."""
        self._fixed.value, self.slider.disabled = value or "", value is not None
        set_visible(self._fixed, value is not None)
        set_visible(self.field, value is None)


def solver_picker(state: State) -> Widget:
    """A checkbox for each solver, tied to the state's ``solvers``."""
    boxes = {}
    for solver in SOLVERS + TORCH_SOLVERS:
        hint = _SOLVER_HINTS.get(solver, "PyTorch's own function, called unchanged")
        missing = solver in TORCH_SOLVERS and not has_torch()
        boxes[solver] = widgets.Checkbox(
            description=solver,
            tooltip=f"Needs PyTorch: {INSTALL_TORCH}" if missing else hint,
            disabled=missing,
            indent=False,
        )

    def from_state(_: object = None) -> None:
        chosen = state.trait_values()["solvers"]
        for solver, checkbox in boxes.items():
            checkbox.value = solver in chosen

    def to_state(change: Any) -> None:
        chosen = set(state.trait_values()["solvers"]) - {change.owner.description}
        chosen |= {change.owner.description} if change.new else set()
        with state.reporting():
            state.set_trait("solvers", tuple(solver for solver in boxes if solver in chosen))

    from_state()
    state.observe(from_state, "solvers")
    for checkbox in boxes.values():
        checkbox.observe(to_state, "value")
    absent = "" if has_torch() else f"To race PyTorch's own solvers: {INSTALL_TORCH}"
    return box(
        "stack",
        box("row", widgets.HTML("<b>Solvers</b>"), *(boxes[solver] for solver in SOLVERS)),
        box("row", widgets.HTML("<b>PyTorch's</b>"), *(boxes[name] for name in TORCH_SOLVERS)),
        widgets.HTML(markup.paragraph(absent)),
    )

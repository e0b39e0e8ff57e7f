"""Controls that are tied to a state's dials, and layout boxes."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import ipywidgets as widgets

from knaplab import formats
from knaplab.errors import INSTALL_TORCH
from knaplab.experiments.display import markup
from knaplab.experiments.report import report
from knaplab.experiments.results import Results
from knaplab.formats.problems import listing
from knaplab.solvers.registry import SOLVERS, TORCH_SOLVERS, has_torch
from knaplab.solvers.support.integers import totals
from knaplab.ui.shared.browser import Download, Upload
from knaplab.ui.shared.fields import SIZE_UNITS
from knaplab.ui.shared.panel_state import ROLES, PanelState, ParsedFile
from knaplab.ui.shared.source_state import SourceState
from knaplab.units import format_runtime, format_size

Widget = Any

_NOTCHES = 500
_PREVIEW_ROWS = 3


def box(kind: str, *children: Widget) -> Widget:
    """Lay out widgets as a "row", "columns", "fields", "card", "stack", "bench" or the like.

    A bench has a card of dials on its left, and the results on its right.
    """
    make = widgets.HBox if kind == "row" else widgets.VBox
    return make(children).add_class(f"knap-{kind}")


def results(state: PanelState, *children: Widget) -> Widget:
    """A box for results. While a dial is invalid they are hidden, but keep their space."""
    shown = widgets.VBox(children).add_class("knap")
    note = widgets.HTML().add_class("knap-over")
    notice = markup.paragraph("The results return once the dials are right.")

    def follow(_: object = None) -> None:
        set_shown_in_place(shown, not state.dial_error)
        note.value = notice if state.dial_error else ""

    state.observe(follow, "revision")
    follow()
    return box("stack", note, shown)


def set_visible(widget: Widget, visible: bool) -> None:
    widget.layout.display = None if visible else "none"


def set_shown_in_place(widget: Widget, visible: bool) -> None:
    """Show or hide a widget without moving its neighbours."""
    widget.layout.visibility = None if visible else "hidden"


def folded(state: PanelState, traits: Sequence[str], *children: Widget) -> Widget:
    """A "More dials" section. It opens when a preset or a link changes one of ``traits``."""
    content = box("fields", *children)
    toggle = widgets.ToggleButton(description="More dials", tooltip="Show or hide the other dials")
    widgets.dlink((toggle, "value"), (content.layout, "display"), lambda on: None if on else "none")
    state.observe(lambda _: setattr(toggle, "value", True), list(traits))
    return box("stack", box("row", toggle.add_class("knap-small")), content)


def tie(state: PanelState, trait: str, widget: Widget) -> Widget:
    """Keep a widget's value and a trait equal, and show any error that a change causes."""

    def to_state(change: Any) -> None:
        with state.reporting():
            setattr(state, trait, change.new)

    widget.value = getattr(state, trait)
    widget.observe(to_state, "value")
    state.observe(lambda _: setattr(widget, "value", getattr(state, trait)), trait)
    return widget


def text(state: PanelState, trait: str, label: str, hint: str) -> Widget:
    """A text field. Numbers use it too, so that an invalid one gets a message."""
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
        """Set the options and the value. With no options, the menu is hidden."""
        self._offering = True
        try:
            with self.hold_sync():
                if self.options != tuple(options):  # type: ignore[has-type]
                    self.options = tuple(options)
                self.index = next((n for n, (_, each) in enumerate(options) if each == value), None)
        finally:
            self._offering = False
        set_visible(self, bool(options))


def distinguishing(descriptions: Sequence[Sequence[str]]) -> list[str]:
    """Labels for a menu: of each description, the parts in which they differ, or else the first."""
    columns = list(zip_longest(*descriptions, fillvalue=""))
    varying = [column for column in columns if len(set(column)) > 1] or columns[:1]
    return [", ".join(filter(None, parts)) for parts in zip(*varying, strict=True)]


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
        state.error = state.dial_error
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
            if self._log:
                self._written = self.write(float(f"{low * (high / low) ** share:.2g}"))
            else:
                self._written = self.write(low + share * (high - low))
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
        """Show a read-only value, or with None the editable one again."""
        self._fixed.value, self.slider.disabled = value or "", value is not None
        set_visible(self._fixed, value is not None)
        set_visible(self.field, value is None)


def solver_picker(state: Any) -> Widget:
    """A checkbox for each solver that is ``offered``, tied to the state's ``solvers``."""
    boxes, labels = {}, {}
    for name, solver in state.offered.rows.items():
        missing = name in TORCH_SOLVERS and not has_torch()
        hint = f"Needs PyTorch: {INSTALL_TORCH}" if missing else solver.method
        labels[name] = widgets.HTML(markup.paragraph(solver.label), tooltip=hint)
        boxes[name] = widgets.Checkbox(
            description=name, tooltip=hint, disabled=missing, indent=False
        )

    def from_state(_: object = None) -> None:
        for name, checkbox in boxes.items():
            checkbox.value = name in state.solvers

    def to_state(change: Any) -> None:
        if change.new != (change.owner.description in state.solvers):
            state.solvers = tuple(name for name, checkbox in boxes.items() if checkbox.value)

    from_state()
    state.observe(from_state, "solvers")
    for checkbox in boxes.values():
        checkbox.observe(to_state, "value")
    ordered = (*state.offered.functions, *SOLVERS, *TORCH_SOLVERS)
    ticks = box("solvers", *(each[name] for name in ordered for each in (boxes, labels)))
    advice = "" if has_torch() else f"To race PyTorch's own solvers, {INSTALL_TORCH}"
    note = widgets.HTML(markup.paragraph(advice.replace("`", '"')))
    return box("stack", widgets.HTML("<b>Solvers</b>"), ticks, note)


def file_name(subject: str, ending: str) -> str:
    """Name a download, as in "knaplab-llama-3-8b-plan.json"."""
    words = re.findall(r"[a-z0-9]+(?:[.][0-9]+)?", subject.lower())
    return f"knaplab-{'-'.join(words)[:80]}-{ending}"


class Downloads(widgets.VBox):  # type: ignore[misc]
    """CSV and JSON menu entries. ``get`` returns words for the file name, and the thing to save."""

    def __init__(self, state: PanelState, what: str, get: Callable[[], tuple[str, Any]]) -> None:
        def file(ending: str) -> tuple[str, bytes]:
            subject, thing = get()
            return file_name(subject, f"{what.lower()}.{ending}"), formats.dumps(thing, ending)

        super().__init__()
        for kind in ("CSV", "JSON"):
            hint = f"Download the {what.lower()} as {kind}"
            self.children += (Download(state, f"{what} {kind}", hint, partial(file, kind.lower())),)

    def enable(self, enabled: bool) -> None:
        for button in self.children:
            button.disabled = not enabled


class RunDownloads(Downloads):
    """Adds the report."""

    def __init__(self, state: PanelState, get: Callable[[], tuple[str, Results]]) -> None:
        super().__init__(state, "Runs", get)

        def file() -> tuple[str, bytes]:
            subject, runs = get()
            return file_name(subject, "report.html"), report(runs)

        hint = "Download one page with the charts, the table and the code, which opens offline"
        self.children += (Download(state, "Report", hint, file),)


def open_runs_button(state: PanelState) -> Upload:
    hint = "Reopen a Runs JSON from another day or machine, to lay it beside these"
    return Upload(state, state.open_runs, hint, "Open runs")


class SourcePicker(widgets.VBox):  # type: ignore[misc]
    """A menu of problems and an upload button.

    The panel places ``reading``, which has a file's menus and shows how it was read.
    """

    def __init__(self, state: SourceState, label: str, hint: str) -> None:
        kinds = "A table, a workbook, a knaplab or benchmark file, or a PyTorch trace"
        kinds += f", up to {format_size(formats.MAX_FILE_BYTES)}"
        upload = Upload(state, state.upload, kinds, refuse=state.refuse)
        upload.layout.margin = "4px 0 0"
        self._sources = Menu(state, label, hint, lambda k: state.turn(source=k) if k else None)
        super().__init__([self._sources, upload])
        self._state = state
        self._drawn: ParsedFile | None = None
        hint = "Which of the file's problems to use"
        self._instances = Menu(state, "Instance", hint, state.choose_instance)
        self._columns = {}
        for role in ROLES:
            label, hint = f"{role.title()} column", f"The column with each item's {role}"
            self._columns[role] = Menu(state, label, hint, partial(state.choose_column, role))
        hint = "For sizes that have no unit of their own"
        self._unit = Menu(state, "Unit of bare sizes", hint, state.choose_unit)
        self._menus = box("fields", self._instances, *self._columns.values(), self._unit)
        self._preview = widgets.HTML().add_class("knap-preview")
        self._waiting = widgets.HTML().add_class("knap-over")
        self.reading = box("stack", self._menus, box("stack", self._waiting, self._preview))

    def draw(self) -> None:
        state, parsed = self._state, self._state.parsed
        if state.refused:
            refused = f"{state.refused.file.label[:60]} (not read)", ""
            self._sources.offer([*state.sources(), refused], "")
        else:
            self._sources.offer(state.sources(), None if state.missing else state.source)
        set_visible(self.reading, bool(parsed or state.awaited))
        set_visible(self._menus, parsed is not None)
        # The last reading keeps its room while the next is awaited, so that nothing jumps.
        set_shown_in_place(self._preview, not state.awaited)
        waiting = f"{state.awaited[:60]} will be read when this run ends."
        self._waiting.value = markup.paragraph(waiting if state.is_held_up else "", "stale")
        if state.awaited or parsed is None:  # The menus may hold a choice that is not read yet.
            self._drawn = None
        elif parsed is not self._drawn:
            self._drawn, self._preview.value = parsed, _preview(parsed)
            self._draw_menus(parsed)

    def _draw_menus(self, parsed: ParsedFile) -> None:
        file, layout = parsed.file, parsed.layout
        self._instances.offer([(name[:80], name) for name in parsed.instances], file.instance)
        headings = [(each[:60], each) for each in layout.headings] if layout else []
        for role, menu in self._columns.items():
            menu.offer(headings, getattr(layout, role, None))
        self._unit.disabled = bool(layout and layout.memory_unit)
        if layout and layout.memory_unit:
            self._unit.offer([(f"{layout.memory_unit}, as headed", "")], "")
        else:
            units = [("bytes", ""), *((unit, unit) for unit in SIZE_UNITS)]
            self._unit.offer(units if layout else [], file.units.get("memory", ""))


def _preview(parsed: ParsedFile) -> str:
    name, problem = parsed.file.name, parsed.problem
    lost = f"The file no longer has {listing(parsed.lost)}: check the menus." if parsed.lost else ""
    if problem is None:
        way = "Choose how to read it, correct it," if parsed.layout else "Correct it,"
        advice = f"{name} was not read. {way} or choose another source. {lost}"
        return markup.paragraph(advice, "warning")
    memory, runtime = totals(problem, problem.memory >= 0)
    unit = problem.runtime_unit
    rows = [
        (
            problem.names[item][:80] if problem.names else f"item {item}",
            format_size(problem.memory[item].item()),
            format_runtime(problem.runtime[item].item(), unit),
        )
        for item in range(min(_PREVIEW_ROWS, len(problem)))
    ]
    summary = (
        f"{name} was read as {len(problem):,} items, with {format_size(memory)} of memory and a "
        f"runtime of {format_runtime(runtime, unit)} in all."
    )
    notes = markup.paragraph(f"{lost} {problem.about.get('notes', '')}".strip(), "warning")
    return markup.paragraph(summary) + notes + markup.table(("Name", "Memory", "Runtime"), rows)

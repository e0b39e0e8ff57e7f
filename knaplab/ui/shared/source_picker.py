"""The controls that choose a problem, and that show how an upload was read."""

from functools import partial

import ipywidgets as widgets

from knaplab.experiments.display import markup
from knaplab.formats import MAX_FILE_BYTES
from knaplab.problem import Problem
from knaplab.solvers.support.integers import totals
from knaplab.ui.shared.browser import Upload
from knaplab.ui.shared.controls import Menu, box, choice, set_visible
from knaplab.ui.shared.panel_state import ROLES, Reading
from knaplab.ui.shared.source_state import SourceState
from knaplab.units import format_runtime, format_size

_UNITS = ("B", "kB", "MB", "GB", "KiB", "MiB", "GiB")
_ROWS = 4
_FILES = (
    "A table, a workbook, a knaplab or benchmark file, or a PyTorch trace, "
    f"up to {format_size(MAX_FILE_BYTES)}"
)


class SourcePicker(widgets.VBox):  # type: ignore[misc]
    """A menu and an upload button. A file's ``menus`` and ``preview`` are to be placed below."""

    def __init__(self, state: SourceState, label: str, hint: str) -> None:
        upload = Upload(state, state.upload, _FILES)
        upload.layout.margin = "4px 0 0"
        super().__init__([choice(state, "source", label, hint), upload])
        self._state = state
        self._drawn: Reading | None = None
        self._instances = Menu(
            state, "Instance", "Which of the file's problems to use", state.choose_instance
        )
        self._columns = {
            role: Menu(
                state,
                f"{role.title()} column",
                f"The column with each item's {role}",
                partial(state.choose_column, role),
            )
            for role in ROLES
        }
        self._unit = Menu(
            state,
            "Unit of bare sizes",
            "For sizes that have no unit of their own",
            state.choose_unit,
        )
        self.menus = box("fields", self._instances, *self._columns.values(), self._unit)
        self.preview = widgets.HTML()

    def draw(self) -> None:
        reading = self._state.reading
        for part in (self.menus, self.preview):
            set_visible(part, reading is not None)
        if reading is None or self._state.running or reading is self._drawn:
            return
        self._drawn, (file, instances, layout, problem) = reading, reading
        self._instances.offer([(name[:80], name) for name in instances], file.instance)
        for role, menu in self._columns.items():
            menu.offer(
                [(each[:60], each) for each in layout.headings] if layout else [],
                getattr(layout, role, None),
            )
        written = (
            f"as the heading says ({layout.memory_unit})"
            if layout and layout.memory_unit
            else "bytes"
        )
        units = [(written, ""), *((unit, unit) for unit in _UNITS)]
        self._unit.offer(units if layout else [], file.units.get("memory", ""))
        self.preview.value = markup.paragraph(
            f"{file.name} was not read, so the problem is unchanged. "
            "Choose how to read it, or correct it."
        )
        if problem is not None:
            self.preview.value = _preview(file.name, problem)


def _preview(name: str, problem: Problem) -> str:
    memory, runtime = totals(problem, problem.memory >= 0)
    unit = problem.runtime_unit
    rows = [
        (
            problem.names[item][:80] if problem.names else f"item {item}",
            format_size(problem.memory[item].item()),
            format_runtime(problem.runtime[item].item(), unit),
        )
        for item in range(min(_ROWS, len(problem)))
    ]
    summary = (
        f"{name} was read as {len(problem):,} items, with {format_size(memory)} of memory and a "
        f"runtime of {format_runtime(runtime, unit)} in all. It begins:"
    )
    notes = markup.paragraph(problem.about.get("notes", ""), "warning")
    return markup.paragraph(summary) + markup.table(("Name", "Memory", "Runtime"), rows) + notes

"""Reading an upload with its user's choices."""

from collections.abc import Callable
from dataclasses import replace

from knaplab import formats
from knaplab.formats.files import naming
from knaplab.formats.reader import parse, table_layout
from knaplab.formats.tables.rows import Choices
from knaplab.problem import Problem
from knaplab.ui.shared.panel_state import ParsedFile, UploadedFile


def read_upload(
    file: UploadedFile,
    last: ParsedFile | None,
    prepare: Callable[[Problem], None],
    *,
    is_linked: bool,
) -> ParsedFile:
    """Read as much as can be read, so that a refused file still has its menus.

    ``last`` is an earlier reading, whose instances may be known. A link's columns must all exist.
    """
    parsed = ParsedFile(file, (), None)
    try:
        with naming(file.name):
            is_again = last and last.file.data is file.data
            names = last.instances if last and is_again else formats.instance_names(file.data)
        instance = file.instance if file.instance in names else next(iter(names), None)
        layout = table_layout(file.data, instance, file.columns)
        parsed = ParsedFile(replace(file, instance=instance), names, layout)
        if not is_linked:
            parsed = _without_lost_columns(parsed)
        # Beside a heading's own unit the menu is disabled, so its last choice needs no note.
        units = {} if parsed.layout and parsed.layout.memory_unit else parsed.file.units
        choices = Choices(parsed.file.columns, units, "menus") if layout else Choices()
        problem = parse(file.data, file.name, choices, instance, default_budget=0)
        prepare(problem)
    except (ValueError, MemoryError) as error:
        return parsed._replace(refusal=str(error) or f"{file.name} does not fit in memory.")
    return parsed._replace(problem=problem)


def _without_lost_columns(parsed: ParsedFile) -> ParsedFile:
    if parsed.layout is None:
        return parsed
    file, headings = parsed.file, {heading.casefold() for heading in parsed.layout.headings}
    lost = {role: name for role, name in file.columns.items() if name.casefold() not in headings}
    if not lost:
        return parsed
    kept = {role: name for role, name in file.columns.items() if role not in lost}
    file = replace(file, columns=kept, units={} if "memory" in lost else file.units)
    layout = table_layout(file.data, file.instance, kept)
    return parsed._replace(file=file, layout=layout, lost=tuple(lost.values()))

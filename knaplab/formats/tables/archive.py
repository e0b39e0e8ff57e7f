"""A workbook's zip archive, which counts each part's XML elements before they are built."""

from contextlib import suppress
from typing import IO, Any
from xml.parsers import expat
from zipfile import ZipFile

from knaplab.errors import InvalidProblem
from knaplab.formats.limits import MAX_COLUMNS, MAX_WORKBOOK_ELEMENTS

# openpyxl reads sheets and shared strings one of these at a time, and all other parts whole.
_RECORDS = {"worksheet": "row", "sst": "si"}


class CountingArchive(ZipFile):
    """Parts that nobody opens, such as a pivot table's cache, are not counted."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._counted: set[str] = set()
        self._elements = 0  # In all parts, outside their records.

    def open(self, name: Any, *arguments: Any, **options: Any) -> IO[bytes]:
        if name not in self._counted:
            self._counted.add(name)
            with super().open(name) as part, suppress(expat.ExpatError):  # Such as a picture.
                self._count(part, name)
        return super().open(name, *arguments, **options)

    def _count(self, part: IO[bytes], name: str) -> None:
        record: str | None = None
        depth = inside = cells = 0  # Within the present record.

        def start(tag: str, _: object) -> None:
            nonlocal record, depth, inside, cells
            if depth:
                depth, inside, cells = depth + 1, inside + 1, cells + (depth == 1)
            elif record is None:
                record = _RECORDS.get(tag.rpartition(":")[2], "")
            elif tag.rpartition(":")[2] == record:
                depth, inside, cells = 1, 0, 0
            else:
                self._elements += 1
            if cells > MAX_COLUMNS and record == "row":
                raise InvalidProblem(
                    f"A row of the workbook is over the limit of {MAX_COLUMNS:,} columns: copy the "
                    "table to a new workbook, or save the sheet as CSV."
                )
            if self._elements > MAX_WORKBOOK_ELEMENTS or inside > MAX_WORKBOOK_ELEMENTS:
                raise InvalidProblem(
                    f"The workbook is over the limit of {MAX_WORKBOOK_ELEMENTS:,} styles, names "
                    f"and other settings, in {name!r:.60}: save the sheet as CSV."
                )

        def end(_: str) -> None:
            nonlocal depth
            depth -= depth > 0

        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = start, end
        parser.ParseFile(part)

"""The sheets of an Excel workbook as rows, within limits that a small zip file could exceed."""

import io
import re
import warnings
from collections import defaultdict
from contextlib import suppress
from typing import IO, Any
from xml.parsers import expat
from zipfile import ZipFile

from knaplab.errors import InvalidProblem
from knaplab.formats.files import (
    MAX_COLUMNS,
    MAX_ITEMS,
    MAX_JSON_VALUES,
    MAX_WORKBOOK_ELEMENTS,
    check_items,
    check_size,
)
from knaplab.formats.tables.notation import UNSAVED
from knaplab.formats.tables.rows import Row, Table

# openpyxl reads sheets and shared strings one of these at a time, and all other parts whole.
_RECORDS = {"worksheet": "row", "sst": "si"}
_ROWS_ABOVE_ITEMS = 100
_STATED_ROWS = re.compile(rb'dimension ref="\w+:[A-Z]+(\d{1,18})"')


class _CountingArchive(ZipFile):
    """Counts a part's XML elements when it is opened, before openpyxl builds them in memory.

    It also notes each sheet's formulas, which openpyxl hides when it gives their values.
    """

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self._counted: set[str] = set()
        self._elements = 0  # In all parts, outside their records.
        self.formulas: dict[str, set[str]] = defaultdict(set)  # Such as "B2", for each part.
        self.is_calculated = True

    def check_rows(self) -> None:
        """Refuse a sheet by the rows that it states or has, in far less time than parsing takes."""
        for name in self.namelist():
            if name.startswith("xl/worksheets/"):
                with super().open(name) as part:
                    rows = 0
                    while piece := part.read(2**20):
                        rows += piece.count(b"</row>")
                        stated = _STATED_ROWS.search(piece, 0, 10_000)
                        check_items(max(rows, int(stated[1]) if stated else 0) - _ROWS_ABOVE_ITEMS)

    def open(self, name: Any, *arguments: Any, **options: Any) -> IO[bytes]:
        if name not in self._counted:
            self._counted.add(name)
            with super().open(name) as part, suppress(expat.ExpatError):  # Such as a picture.
                self._count(part, name)
        return super().open(name, *arguments, **options)

    def _count(self, part: IO[bytes], name: str) -> None:
        record: str | None = None
        depth = inside = cells = 0  # Within the present record.
        cell: dict[str, str] = {}

        def start(tag: str, attributes: dict[str, str]) -> None:
            nonlocal record, depth, inside, cells, cell
            if depth == 1:
                cell = attributes
            elif depth == 2 and tag.rpartition(":")[2] == "f" and cell.get("t") != "str":
                self.formulas[name].add(cell.get("r", ""))
            elif attributes.get("fullCalcOnLoad") in ("1", "true"):
                self.is_calculated = False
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


def is_zip(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04")


def sheets(data: bytes) -> dict[str, Table]:
    """Each sheet that has any cells, by its name. A formula gives the value that was last saved."""
    from openpyxl.reader.excel import ExcelReader

    try:
        archive = _CountingArchive(io.BytesIO(data))
        # zipfile never unpacks more than an entry's stated size.
        check_size(sum(entry.file_size for entry in archive.infolist()))
        if "xl/workbook.xml" not in archive.namelist():
            raise InvalidProblem("This is a zip archive but no .xlsx workbook: unpack it.")
        archive.check_rows()
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
            reader.archive = archive
            reader.read()
            cells = _CellBudget()
            found = {sheet.title: _rows(sheet, cells, archive) for sheet in reader.wb.worksheets}
    except InvalidProblem:
        raise
    except Exception as error:  # A damaged part can fail in any of several parsers.
        if isinstance(error.__cause__, InvalidProblem):  # openpyxl wraps every ValueError.
            raise error.__cause__ from None
        raise InvalidProblem(
            "This Excel workbook is damaged or cut short: save it again, or save the sheet as CSV."
        ) from None
    if not any(found.values()):
        raise InvalidProblem("The workbook has no cells: save it again.")
    return {name: _table(rows) for name, rows in found.items() if rows}


class _CellBudget:
    """Limits the cells read. Empty ones count too, as a small file can stand for billions."""

    def __init__(self) -> None:
        self._left = MAX_JSON_VALUES

    def spend(self, cells: int) -> None:
        self._left -= max(cells, 1)
        if self._left < 0:
            raise InvalidProblem(
                f"The workbook is over the limit of {MAX_JSON_VALUES:,} cells: keep only the "
                "sheet and the columns that you need."
            )


def _rows(sheet: Any, cells: _CellBudget, archive: _CountingArchive) -> list[Row]:
    from openpyxl.utils import get_column_letter

    # A program that cannot calculate leaves a formula's value out, or writes 0.
    placeholders = ("",) if archive.is_calculated else ("", "0")
    formulas = archive.formulas[sheet._worksheet_path]
    sheet.reset_dimensions()  # Some programs write wrong ones.
    rows = []
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells.spend(len(values))
        if number > MAX_ITEMS:
            check_items(number - _ROWS_ABOVE_ITEMS)
        texts = ["" if value is None else str(value).strip() for value in values]
        for place, text in enumerate(texts if formulas else ()):
            if text in placeholders and f"{get_column_letter(place + 1)}{number}" in formulas:
                texts[place] = UNSAVED
        if any(texts):
            rows.append(Row(number, number, texts))
    return rows


def _table(rows: list[Row]) -> Table:
    """Pad the rows to one width, as a sheet does not store empty cells at the end of a row."""
    width = max(len(row.cells) for row in rows)
    _CellBudget().spend(width * len(rows))
    return Table(
        lambda _: (row._replace(cells=row.cells + [""] * (width - len(row.cells))) for row in rows),
        place="row",
    )

"""The sheets of an Excel workbook, as rows."""

import io
import warnings
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.formats.limits import MAX_ITEMS, MAX_JSON_VALUES, check_items, check_size
from knaplab.formats.tables.archive import CountingArchive
from knaplab.formats.tables.rows import Row
from knaplab.formats.tables.source import Table

_ROWS_ABOVE_ITEMS = 100


def is_zip(data: bytes) -> bool:
    return data.startswith(b"PK\x03\x04")


def sheets(data: bytes) -> dict[str, Table]:
    """Each sheet that has any cells, by its name. A formula gives the value that was last saved."""
    from openpyxl.reader.excel import ExcelReader

    try:
        archive = CountingArchive(io.BytesIO(data))
        # zipfile never unpacks more than an entry's stated size.
        check_size(sum(entry.file_size for entry in archive.infolist()))
        if "xl/workbook.xml" not in archive.namelist():
            raise InvalidProblem("This is a zip archive but no .xlsx workbook: unpack it.")
        with warnings.catch_warnings(action="ignore"):  # They are about styles and extensions.
            reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True, keep_links=False)
            reader.archive = archive
            reader.read()
            cells = _Allowance()
            found = {sheet.title: _rows(sheet, cells) for sheet in reader.wb.worksheets}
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


class _Allowance:
    """Empty cells count too: a small file can stand for billions of them."""

    def __init__(self) -> None:
        self._left = MAX_JSON_VALUES

    def spend(self, cells: int) -> None:
        self._left -= max(cells, 1)
        if self._left < 0:
            raise InvalidProblem(
                f"The workbook is over the limit of {MAX_JSON_VALUES:,} cells: keep only the "
                "sheet and the columns that you need."
            )


def _rows(sheet: Any, cells: _Allowance) -> list[Row]:
    sheet.reset_dimensions()  # Some programs write wrong ones.
    rows = []
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells.spend(len(values))
        if number > MAX_ITEMS:
            check_items(number - _ROWS_ABOVE_ITEMS)
        texts = ["" if value is None else str(value).strip() for value in values]
        if any(texts):
            rows.append(Row(number, number, texts))
    return rows


def _table(rows: list[Row]) -> Table:
    """A sheet does not store the empty cells at the end of a row."""
    width = max(len(row.cells) for row in rows)
    _Allowance().spend(width * len(rows))
    return Table(
        lambda _: (row._replace(cells=row.cells + [""] * (width - len(row.cells))) for row in rows),
        place="row",
    )

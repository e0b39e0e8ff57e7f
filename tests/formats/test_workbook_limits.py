import io
import tracemalloc
import zipfile

import openpyxl
import pytest

from knaplab import InvalidProblem
from knaplab.formats import loads


def workbook(part, before, inserted):
    """A table of two items, with more XML in one of its parts."""
    book, plain, changed = openpyxl.Workbook(), io.BytesIO(), io.BytesIO()
    for row in (["memory", "runtime"], [4, 10], [2, 7]):
        book.active.append(row)
    book.save(plain)
    with zipfile.ZipFile(plain) as old, zipfile.ZipFile(changed, "w", zipfile.ZIP_DEFLATED) as new:
        parts = {name: old.read(name).decode() for name in old.namelist()}
        assert before in parts.setdefault(part, "")
        parts[part] = parts[part].replace(before, inserted + before, 1)
        for name, text in parts.items():
            new.writestr(name, text)
    return changed.getvalue()


SHEET, SETTINGS = "xl/worksheets/sheet1.xml", "200,000 styles, names and other settings"


@pytest.mark.parametrize(
    ("part", "before", "element", "limit"),
    [
        (SHEET, "</row>", "<c/>", "16,384 columns"),
        (SHEET, "</c>", "<v/>", SETTINGS),
        (SHEET, "</worksheet>", "<mergeCell/>", SETTINGS),
        ("xl/styles.xml", "</cellXfs>", "<xf/>", SETTINGS),
        ("xl/workbook.xml", "</workbook>", "<definedName/>", SETTINGS),
    ],
)
def test_a_small_file_of_many_elements_is_refused_before_they_are_built(
    part, before, element, limit
):
    data = workbook(part, before, element * 2_000_000)
    tracemalloc.start()
    try:
        with pytest.raises(InvalidProblem, match=f"over the limit of {limit}"):
            loads(data, budget=5)
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("part", "before", "inserted", "items"),
    [
        (SHEET, "</row>", "<c/>" * 16_382, 2),
        (SHEET, "</sheetData>", "<row><c><v>1</v></c><c><v>2</v></c></row>" * 41_000, 41_002),
        ("xl/calcChain.xml", "", f"<calcChain>{'<c/>' * 300_000}</calcChain>", 2),
    ],
    ids=["every column", "many rows", "a part that is not read"],
)
def test_what_excel_can_write_is_read(part, before, inserted, items):
    assert len(loads(workbook(part, before, inserted), budget=5)) == items

"""Tables with their authors' own titles and headings."""

import pytest

from knaplab import InvalidProblem, Problem
from knaplab.formats import dumps, instance_names, loads
from knaplab.formats.files import decode
from knaplab.formats.reader import table_layout
from tests.formats.workbooks import workbook

OWN = [["Op", "Footprint (MB)", "Recompute cost"], ["embed", 12, 3.5], ["qkv", 40, 10]]
CHOICE = {"runtime": "Recompute cost"}


def text(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode()


@pytest.mark.parametrize(
    "above",
    [
        [["GPT-2 memory profile"]],
        [["Step time per op", "", ""]],
        [["Memory and time of each op"], ["Measured on", "2026-05-04"]],
        [["Memory profile", "Step time"]],
    ],
)
@pytest.mark.parametrize("units", [[], [["", "MB", "ms"]]])
@pytest.mark.parametrize(
    "save", [text, lambda rows: text(rows, ";"), lambda rows: workbook(a=rows)]
)
def test_a_title_is_not_taken_for_the_header(above, units, save):
    data = save([*above, OWN[0], *units, *OWN[1:]])
    assert table_layout(data).headings == OWN[0]
    if units:
        assert table_layout(data).runtime == "Recompute cost"
    else:
        with pytest.raises(InvalidProblem, match="'Recompute cost' is the runtime"):
            loads(data, budget=1)
    problem = loads(data, budget=1, columns=CHOICE)
    assert (problem.names, problem.memory.tolist()) == (("embed", "qkv"), [12e6, 40e6])


def test_such_a_sheet_can_be_chosen():
    data = workbook(plain=[["memory", "time"], [1, 2]], own=[["GPT-2 memory profile"], *OWN])
    assert instance_names(data) == ("plain", "own")


@pytest.mark.parametrize(
    ("memory", "runtime", "size", "unit"),
    [
        ("Memory to save (MB)", "Time to recompute (ms)", 2e6, "ms"),
        ("Memory to save it", "Time to recompute it", 2, ""),
        ("Memory of K at 4 bits (kB)", "Time to go", 2000, ""),
        ("Op's memory", "Op's time", 2, ""),
        ("Memory (forward)", "Runtime (median)", 2, ""),
    ],
)
def test_only_a_known_unit_is_a_unit(memory, runtime, size, unit):
    problem = loads(text([[memory, runtime], [2, 36]]), budget=1)
    assert (problem.memory[0], problem.runtime_unit) == (size, unit)


@pytest.mark.parametrize(
    "heading", ["Memory in Go", "Memory (To)", "Memory x1000 (bytes)", "size_m_fp16"]
)
def test_an_unclear_scale_is_still_refused(heading):
    with pytest.raises(InvalidProblem, match="is unclear"):
        loads(text([[heading, "time"], [2, 36]]), budget=1)


def test_our_own_csv_keeps_any_unit():
    problem = Problem([1], [2], 1, runtime_unit="cycles")
    assert loads(dumps(problem, "csv"), budget=1).runtime_unit == "cycles"


@pytest.mark.parametrize("heading", ["Operation", "Layer name", "Tensor", "Schicht", ""])
def test_names_are_kept(heading):
    data = text([[heading, "memory", "time"], ["qkv", 4, 1], ["up", 2, 2]])
    assert loads(data, budget=1).names == ("qkv", "up")
    assert table_layout(data).name == heading


@pytest.mark.parametrize("name", ["→", "✓", "ÄÖÜ", "é", "€", "½", "归一化", "\x1b[31m"])
@pytest.mark.parametrize("rows", [1, 2, 60])
def test_short_tables_are_read_in_the_encoding_that_they_have(name, rows):
    table = "Name;Size (MB);Time (µs)\n" + f"{name};616;9\n" * rows
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"):
        data = table.encode(encoding, "replace")
        assert decode(data)[0] == data.decode(encoding)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("title", ["", "\n", "Größe\n", "归一化" * 10 + "\n"])
def test_utf_16_without_a_byte_order_mark_is_refused(encoding, title):
    with pytest.raises(InvalidProblem, match="save it as UTF-8"):
        loads(f"{title}memory,runtime\n1,2\n".encode(encoding), budget=1)


def test_messages_name_a_row_in_the_files_own_terms_and_quote_cells_as_they_are():
    rows = [["memory", "time"], [1, "line 7"]]
    with pytest.raises(InvalidProblem, match=r"^Row 2, column 2 \('time'\): 'line 7' is not"):
        loads(workbook(a=rows), budget=1)
    with pytest.raises(InvalidProblem, match=r"^Record 1, column 2 \('time'\): 'line 7' is not"):
        loads(b'[{"memory": 1, "time": "line 7"}]', budget=1)

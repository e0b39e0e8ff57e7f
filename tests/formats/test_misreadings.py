"""Tables that could be read in a wrong way, and files that only look like tables."""

import io
import json
import zipfile

import pytest

from knaplab import InvalidProblem, read_runs
from knaplab.experiments.report import report
from knaplab.formats import loads
from knaplab.formats.reader import table_layout
from tests.formats.workbooks import workbook

SHEET = "xl/worksheets/sheet1.xml"


def text(rows, delimiter=","):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows).encode()


def edited(book, part, old, new):
    changed = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(book)) as source, zipfile.ZipFile(changed, "w") as target:
        assert old in source.read(part)
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, content.replace(old, new) if name == part else content)
    return changed.getvalue()


SAVERS = [text, lambda rows: text(rows, ";"), lambda rows: workbook(a=rows)]


@pytest.mark.parametrize(
    ("other", "memory"),
    [
        ("Weights (MB)", "Activations (MB)"),
        ("weight_bytes", "activation_mb"),
        ("Parameter size (MB)", "Activation memory (MB)"),
        ("Gradients (MB)", "Memory (MB)"),
        ("Peak memory (MB)", "memory_mb"),
    ],
)
def test_the_memory_is_plain_beside_what_is_no_activation(other, memory):
    problem = loads(text([["Step", other, memory, "Time"], ["a", 1, 9, 2]]), budget=1)
    assert (problem.memory.tolist(), problem.names) == ([9e6], ("a",))


@pytest.mark.parametrize(
    ("headings", "role"),
    [
        ("Weights (MB),Output (MB),time", "memory"),
        ("Weights,Activations,time", "memory"),
        ("Weights (MB),Activations,time", "memory"),
        ("Size (MB),Saved (MB),time", "memory"),
        ("Memory (MB),Activations (MB),time", "memory"),
        ("memory,Activation size,time", "memory"),
        ("size,Params (MB),time", "memory"),
        ("Output size,Params (MB),time", "memory"),
        ("Tensor size,Workspace (MB),time", "memory"),
        ("Time (ms),Recompute (ms),size", "runtime"),
        ("time,Forward time,size", "runtime"),
    ],
)
def test_a_choice_that_is_not_plain_is_asked_for(headings, role):
    data = f"{headings}\n1,2,3\n".encode()
    with pytest.raises(InvalidProblem, match=f"columns 1 .* and 2 .*either could be the {role}"):
        loads(data, budget=1)
    assert getattr(table_layout(data), role) is None


def test_parameters_are_not_the_memory_for_lack_of_another_column():
    with pytest.raises(InvalidProblem, match=r"none of the columns .* is the memory"):
        loads(b"Params (MB),Kept,time\n1,2,3\n", budget=1)


def test_an_activation_function_is_no_rival():
    assert loads(b"activation,size,time\ngelu,2,3\n", budget=1).names == ("gelu",)


@pytest.mark.parametrize(
    "title",
    [
        "ViT, memory in MB, time in ms",
        "ViT; memory in MB; time in ms",
        "size | time,,",
        "ViT\tmemory\ttime\tbatch 8",
    ],
)
@pytest.mark.parametrize("delimiter", [",", ";", "\t", " "])
@pytest.mark.parametrize("section", [[], [["Encoder"]]])
def test_the_header_is_the_row_over_the_numbers(title, delimiter, section):
    rows = [["Part", "Held", "Again"], *section, ["patch", 7, 2], ["mlp", 5, 3]]
    data = f"{title}\n".encode() + text(rows, delimiter)
    assert table_layout(data).headings == rows[0]
    problem = loads(data, budget=1, columns={"memory": "Held", "runtime": "Again"})
    assert (problem.names, problem.memory.tolist()) == (("patch", "mlp"), [7, 5])


def test_a_first_item_without_numbers_is_not_the_header():
    with pytest.raises(InvalidProblem, match=r"Line 2, column 2 .*'n/a' is not a number"):
        loads(b"name,size,time\na,n/a,n/a\nb,1,2\n", budget=1)


@pytest.mark.parametrize("save", SAVERS)
def test_a_summary_is_not_joined_to_the_table_under_it(save):
    summary = [["Model", "Memory (GB)", "Step time"], ["llama", 80, 1200]]
    data = save([*summary, ["name", "size", "time"], ["a", 1, 2]])
    with pytest.raises(InvalidProblem, match=r"3 is the header of a second table: keep only"):
        loads(data, budget=1)


def test_headings_that_are_units_are_still_a_header():
    assert loads(b"Run 3, memory\nname,bytes,flops\na,1,2\n", budget=1).names == ("a",)


def test_a_row_of_units_may_hold_other_words():
    problem = loads(b"name,size,time\nunit,kB,cycles\na,1,2\n", budget=1)
    assert problem.memory.tolist() == [1000]


@pytest.mark.parametrize("save", SAVERS)
def test_section_rows_are_no_items(save):
    rows = [["name", "size", "time"], ["Encoder", "", ""], ["a", 1, 2], ["Block 2"], ["b", 3, 5]]
    problem = loads(save(rows), budget=1)
    assert (problem.names, problem.runtime.tolist()) == (("a", "b"), [2, 5])
    assert "'Encoder', 'Block 2'" in problem.about["notes"]


@pytest.mark.parametrize(
    "row", ["b,mm,,\nc,mm,1,2", "b;mm;3;4\nc,mm,1,2", "b 3 4\nc,mm,1,2", ",,3,\nc,mm,1,2", "b,,,"]
)
def test_a_damaged_item_is_no_section(row):
    with pytest.raises(InvalidProblem, match=r"^Line 3"):
        loads(f"name,op,size,time\na,mm,1,2\n{row}\n".encode(), budget=1)


def test_a_record_without_numbers_is_no_section():
    records = [{"name": "a"}, {"name": "b", "size": 1, "time": 2}]
    with pytest.raises(InvalidProblem, match=r"^Record 1.*is empty"):
        loads(json.dumps(records).encode(), budget=1)


@pytest.mark.parametrize("heading", ["self_device_memory_usage", "cpu_memory_usage", "CUDA Mem"])
def test_memory_that_a_profiler_saw_freed_counts_as_nothing(heading):
    problem = loads(text([["key", heading, "time"], ["mm", 64, 2], ["free", -32, 1]]), budget=1)
    assert problem.memory.tolist() == [64, 0]
    assert "freed" in problem.about["notes"]


@pytest.mark.parametrize("head", [[["size (KiB)", "time (s)"]], [["size", "time"], ["KiB", "s"]]])
def test_a_files_own_unit_beats_the_unit_for_bare_numbers(head):
    data = text([*head, [240, 1]])
    problem = loads(data, budget=1, units={"memory": "MB", "runtime": "ms"})
    assert (problem.memory.tolist(), problem.runtime_unit) == ([240 * 1024], "s")
    assert table_layout(data).memory_unit == "KiB"


FORMULAS = [["name", "size", "time"], ["a", "=2*2", "=1+1"], ["b", 3, 5]]


def with_results(value):
    book = workbook(a=FORMULAS)
    part = "xl/worksheets/sheet2.xml"
    empty = b"<v />" if b"<v />" in zipfile.ZipFile(io.BytesIO(book)).read(part) else b"<v></v>"
    return edited(book, part, empty, b"<v>%d</v>" % value)


@pytest.mark.parametrize("book", [workbook(a=FORMULAS), with_results(0)], ids=["none", "zeros"])
def test_formulas_that_were_never_worked_out_are_named(book):
    with pytest.raises(InvalidProblem, match=r"Row 2, column 2 .*formula has no saved value"):
        loads(book, budget=1)


def test_saved_results_are_read_and_other_columns_formulas_do_no_harm():
    assert loads(with_results(4), budget=1).memory.tolist() == [4, 3]
    calculated = edited(with_results(0), "xl/workbook.xml", b'fullCalcOnLoad="1"', b"")
    assert loads(calculated, budget=1).memory.tolist() == [0, 3]
    assert len(loads(workbook(a=[["size", "time", "ratio"], [1, 2, "=B2/A2"]]), budget=1)) == 1


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'ref="A1:A1"', b'ref="A1:C2100000"'), (b"<sheetData", b"</row>" * 2_100_000)],
    ids=["stated", "counted"],
)
def test_too_many_rows_are_refused_before_any_is_parsed(old, new):
    with pytest.raises(InvalidProblem, match="limit of 2,000,000 items"):
        loads(edited(workbook(a=FORMULAS), SHEET, old, new), budget=1)


EVENTS = [{"name": "aten::mm", "ph": "X", "ts": 1, "dur": 2}]


@pytest.mark.parametrize("trace", [EVENTS, {"schemaVersion": 1, "traceEvents": EVENTS}])
def test_a_chrome_trace_is_named(trace):
    with pytest.raises(InvalidProblem, match=r"Chrome trace.*key_averages"):
        loads(json.dumps(trace, indent=1).encode(), budget=1)


def test_our_report_and_other_pages_are_named(request):
    runs = read_runs(request.path.parent / "samples" / "runs_with_plans.json")
    with pytest.raises(InvalidProblem, match=r"knaplab report.*Save the runs as JSON"):
        loads(report(runs), budget=1)
    with pytest.raises(InvalidProblem, match="a web page"):
        loads(b"\n<!doctype html><p>memory, time</p>", budget=1)

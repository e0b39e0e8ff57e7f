import pytest

from knaplab import InvalidProblem
from knaplab.formats import loads

MEMORY = [50331648, 524288, 1536]
RUNTIME = [7.5, 1500, 0.25]
CLEAN = "name,memory,runtime\nqkv,50331648,7.5\nnorm,524288,1500\nact,1536,0.25\n"


def table(text, encoding="utf-8"):
    return loads(text.encode(encoding), budget=1)


def rows(header, *lines):
    return "\n".join([header, *lines]) + "\n"


SAVED_AS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "doubled cr": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN.strip(),
    "tabs": CLEAN.replace(",", "\t"),
    "semicolons": CLEAN.replace(",", ";"),
    "comma and tab": CLEAN.replace(",", ",\t"),
    "spaces only": CLEAN.replace(",", "   "),
    "commented header": "# " + CLEAN.replace(",", " "),
    "spaces around cells": CLEAN.replace(",", " , "),
    "quoted": "".join('"' + line.replace(",", '" , "') + '"\n' for line in CLEAN.split()),
    "blank rows": CLEAN.replace("\n", "\n,,\n \n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": 'Memory use, time per op\n"Big" model\n\n' + CLEAN,
    "title in brackets": "[draft] ops\n" + CLEAN,
    "year as title": "2024\n" + CLEAN,
    "group header": ",Memory,Time\n" + CLEAN,
    "markdown": "```\n| name | memory | runtime |\n|---|--:|:-:|\n"
    + "".join(f"| {line.replace(',', ' | ')} |\n" for line in CLEAN.split()[1:])
    + "```\n",
    "other names and order": rows(
        "PROFIT,shape,Weight,Item", '7.5,"3,4",50331648,qkv', "1500,,524288,norm", ".25,,1536,act"
    ),
    "decimal commas": rows(
        "Op;Size;Time", "qkv;50.331.648;7,5", "norm;524.288;1.500", "act;1.536;0,25"
    ),
    "thousands commas": rows(
        "op\tbytes\tflops", "qkv\t50,331,648\t7.5", "norm\t524,288\t1,500", "act\t1,536\t0.25"
    ),
    "other groups": rows(
        "op;size;time", "qkv;50\u202f331\u202f648;7.5", "norm;5,24,288;1’500", "act;1 536;0.25"
    ),
    "scientific": rows(
        "op,size,time", "qkv,5.0331648E+07,75e-1", "norm,524288.0,1.5e3", "act,+1536,2.5E-1"
    ),
    "units in the header": rows(
        "op,Memory (KiB),Time [ms]", "qkv,49152,7.5", "norm,512,1500", "act,1.5,0.25"
    ),
    "units as suffixes": rows(
        "op,size_kib,runTime in ms", "qkv,49152,7.5", "norm,512,1500", "act,1.5,0.25"
    ),
    "units in a row": rows(
        "op,size,time", ",(KiB),ms", "qkv,49152,7.5", "norm,512,1500", "act,1.5,0.25"
    ),
    "units in cells": rows(
        "op,size,time", "qkv,48 MiB,7.5 ms", "norm,0.5mib,1.5 s", "act,1536 B,0.25ms"
    ),
    "units in both": rows(
        "op,size (MiB),time (ms)", "qkv,48,7500 µs", "norm,512 KiB,0.025 min", "act,1536 B,250 us"
    ),
    "units and spaces": rows(
        "op size (MiB) time", "qkv 48 7.5 ms", "norm 512 KiB 1500 ms", "act 1.5 KiB 0.25 ms"
    ),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_table_reads_the_same_however_it_was_saved(form):
    problem = table(SAVED_AS[form])
    assert problem.memory.tolist() == MEMORY
    assert problem.memory.dtype.kind == "i"
    assert problem.runtime.tolist() == RUNTIME
    assert problem.names == ("qkv", "norm", "act")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_encodings(encoding):
    problem = table(CLEAN.replace("norm", "归一化 слой"), encoding)
    assert problem.names[1] == "归一化 слой"
    assert not problem.about


def test_windows_1252_is_assumed_aloud():
    problem = table(CLEAN.replace("norm", "größe€"), "cp1252")
    assert problem.names[1] == "größe€"
    assert "Windows-1252" in problem.about["notes"]


@pytest.mark.parametrize(
    ("heading", "size"),
    [
        ("Memory (MB)", 2_000_000),
        ("sizeMiB", 2 * 2**20),
        ("Size in MegaBytes", 2_000_000),
        ("size (mebibytes)", 2 * 2**20),
        ("Size (kB, fp16)", 2000),
        ("KBytes", 2000),
        ("memory_bytes", 2),
        ("Weight (g)", 2),
    ],
)
def test_memory_units_in_the_header(heading, size):
    assert table(f"{heading};time\n2;1\n").memory.tolist() == [size]


@pytest.mark.parametrize(
    ("heading", "cell", "unit"),
    [("FLOPs", "3", "FLOPs"), ("GFLOPs", "3", "GFLOPs"), ("time", "3 sec", "s"), ("time", "3", "")],
)
def test_runtime_keeps_the_unit_of_the_file(heading, cell, unit):
    problem = table(f"size,{heading}\n1,{cell}\n")
    assert (problem.runtime.tolist(), problem.runtime_unit) == ([3], unit)


def test_numbers_are_exact():
    problem = table("size (GB),time\n0.007,9007199254740993\n1.1,-2\n")
    assert problem.memory.tolist() == [7_000_000, 1_100_000_000]
    assert problem.runtime.tolist() == [9007199254740993, -2]


def test_the_title_is_the_line_above_the_header_or_else_the_file_name():
    assert table("Block 3,,\n" + CLEAN).title == "Block 3"
    assert loads(CLEAN.encode(), name="ops.csv", budget=1).title == "ops.csv"


def test_an_op_column_beside_names_holds_operators():
    problem = table("op,name,size,time\nmm,q,1,2\n")
    assert (problem.names, problem.ops) == (("q",), ("mm",))


@pytest.mark.parametrize(
    ("text", "note"),
    [
        ("size,time,dtype,shape\n1,2,f32,\n", "Columns left out: 'dtype', 'shape'"),
        ("size,time,random\n1,2,0.73\n", "Columns left out: 'random'"),
        ("size,batch size,time\n1,8,2\n", "Columns left out: 'batch size'"),
        ("Budget,5\nsize,time\n1,2\n", "Left out above the header: 'Budget, 5'"),
        ("activation size,time\n1,2\n", "column 1 ('activation size') as the memory"),
        ("weight (kg),value\n1,2\n", "'kg' is not a unit of bytes"),
        ("size\ttime\n1\t1.250\n", "'1.250' (line 2) for a decimal point"),
        ("size,time\n1,2 ms\n1,2 s\n", "Converted every runtime to ms"),
        ("size,time,remark\n1,2\n", "Line 2 has fewer cells"),
        ('name,size,time\n",1,2\n",3,4\n', "Line 2 has a quoted cell that runs on"),
        ("name,size,time\na,1,2\nb,3,4\nYhteensä,4,6\n", "Line 4 is the sum of the others"),
    ],
)
def test_what_is_left_out_or_assumed_is_noted(text, note):
    assert note in table(text).about["notes"]


@pytest.mark.parametrize("name", ["sum", "sum_1", "total_loss"])
def test_an_operator_may_be_named_like_a_total(name):
    assert table(f"{CLEAN}{name},4,1\n").names[-1] == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('size,time\n5,1\n"1,234",2\n', r"Line 3, column 1 \('size'\): '1,234'.*1234, or 1\.2340"),
        ("size;time\n1.234;2\n", r"Line 2, column 1 .*thousands separator"),
        ("size;time\n1;2,5\n1;2.5\n", r"Line 2, column 2 .*'2\.5' on line 3"),
        ("size,time\n1,234,2\n", r"Line 2, column 3: .*more cells.*quotes"),
        ("size,Memory,time\n1,2,3\n", r"Line 1, columns 1 \('size'\) and 2 \('Memory'\).*rename"),
        ("size,time,flops\n1,2,3\n", "either could be the runtime"),
        ("name,size,cost\na,1,2\n", r"Line 1: .*'cost' is the runtime: name one runtime, time"),
        ("a,1,2\nb,3,4\n", "Line 1: found no header"),
        ("a,1,2\nname,size,time\nb,3,4\n", "Line 1 looks like an item"),
        ("size,time\n", "Line 1: the header has no rows"),
        ("size,time\n1,2\nsize,time\n3,4\n", "Line 3 repeats the header"),
        ("size,time\r\n\r\n1,2\r\n3,\r\n", r"Line 4, column 2 \('time'\): the cell is empty"),
        ('name,size,time\n"a\nb",1,2\nc,n/a,2\n', "Line 4, column 2 .*'n/a' is not a number"),
        ("size,time\n1,NaN\n", "'NaN' is not a number"),
        ("size,time\n10²,1\n", "'10²' is not a number"),
        ('size,time\n"1\n2",1\n', "Line 2, column 1 .* is not a number"),
        ("size,time\n1,2\n-0.5,2\n", "Line 3, column 1 .* is negative"),
        ("size,time\n1,1e999\n", "Line 2, column 2 .* beyond 64-bit"),
        ("size,time\n9223372036854775808,1\n", "Line 2, column 1 .* beyond 64-bit"),
        (f"size,time\n{'1' * 5000},1\n", "Line 2, column 1 .* too long"),
        ("size,time\n1 GB,2\n512,2\n", "Line 3, column 1 .*'512' has no unit"),
        ("size,time\n3 ms,2\n", "Line 2, column 1 .* unit that does not fit"),
        ("size,time\n1,2 ms\n1,3 GFLOPs\n", "Line 3, column 2 .* does not convert to ms"),
        ("size,time (ms)\n1,3 GFLOPs\n", "Line 2, column 2 .* does not convert to ms"),
        ("size (M),time\n1,2\n", "column 1 .*'M' is unclear"),
        ("size (1000 bytes),time\n1,2\n", "'1000' is unclear"),
        ("size (10⁶ B),time\n1,2\n", r"'10\^6' is unclear"),
        (CLEAN[:-6], r"Line 4, column 3 \('runtime'\): the row ends.*cut short"),
        ("size,time,remark\n1,2,a\n3,4", r"Line 3, column 3 .*cut short"),
        ('name,size,time\na,1,2\n"b,1', "Line 3, column 1: a quote opens.*cut short"),
        ('name,size,time\n"a,1,2\nb,3,4\n"c",5,6\n', "Line 2, column 1: a quote opens"),
        (CLEAN + "Total:,1,\n", "Line 5 looks like a row of totals: delete it"),
        (CLEAN + "Total of block 3,1,1\nlast,1,1\n", "Line 5 looks like a row of totals"),
        (CLEAN + "Average,16952490,502.6\n", "Line 5 looks like a row of totals"),
        (CLEAN + "Sum,50857472,1508\n", "Line 5 looks like a row of totals"),
        (CLEAN + ",50857472,1507.75\n", "Line 5 looks like a row of totals"),
        ("name,size,time\nall,4,6\na,1,2\nb,3,4\n", "Line 2 looks like a row of totals"),
        ("size,time\n1,2\n3,4\n5,6\n9,12\n", "Line 5 looks like a row of totals"),
    ],
    ids=lambda text: text[:40],
)
def test_what_is_wrong_or_ambiguous_is_refused_with_its_place(text, message):
    with pytest.raises(InvalidProblem, match=message):
        table(text)

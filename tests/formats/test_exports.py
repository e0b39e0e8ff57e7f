"""One table as other programs export it. With 5 MB, its second and third item save 15."""

import io
import json
import zipfile

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knaplab import InvalidProblem, solve
from knaplab.cli import main
from knaplab.formats import MAX_FILE_BYTES, instance_names, loads
from tests.formats.workbooks import workbook

FRAME = pd.DataFrame(
    {"name": ["qkv", "up", "norm"], "memory_mb": [4, 2, 3], "runtime": [10.5, 7, 8]}
)
NAMED = FRAME.set_index("name")


ROWS = [list(FRAME), *FRAME.to_numpy().tolist()]
EXPORTS = {
    **{o: FRAME.to_json(orient=o) for o in ("columns", "records", "split", "index", "table")},
    "lines": FRAME.to_json(orient="records", lines=True),
    "lines from Windows": FRAME.to_json(orient="records", lines=True).replace("\n", "\r\n\r\n"),
    "indented": FRAME.to_json(orient="records", indent=2),
    "named columns": NAMED.to_json(),
    "named index": NAMED.to_json(orient="index"),
    "lists": json.dumps(FRAME.to_dict("list")),
    "rows": json.dumps(ROWS),
    "wrapped": json.dumps({"model": "toy", "items": FRAME.to_dict("records")}),
    "printed": str(FRAME),
    "printed by name": str(NAMED),
    "printed with spaces": str(FRAME.rename(columns={"memory_mb": "Activation size (MB)"})),
    "printed with no index": FRAME.to_string(index=False),
    "workbook": workbook(ops=ROWS),
    "workbook with notes": workbook(notes=[["Measured in May"]], ops=[["Block"], [], *ROWS]),
    "batch size": "name,batch_size,activation_mb,time_ms\nqkv,32,4,10.5\nup,32,2,7\nnorm,32,3,8",
    "units in cells": "name,size,output,time\nqkv,32,4 MB,10.5\nup,32,2 MB,7\nnorm,32,3 MB,8",
    "start time": "name,start_time,elapsed_ms,memory_mb\nqkv,0,10.5,4\nup,1,7,2\nnorm,2,8,3",
}


def as_bytes(content):
    return content if isinstance(content, bytes) else content.encode()


@pytest.mark.parametrize("form", EXPORTS)
def test_each_export_gives_the_same_plan(form):
    problem = loads(as_bytes(EXPORTS[form]), budget="5 MB")
    assert problem.memory.tolist() == [4_000_000, 2_000_000, 3_000_000]
    assert problem.names == ("qkv", "up", "norm")
    assert solve(problem).runtime_saved == 15


@pytest.mark.parametrize(
    "text",
    [
        '{"values": [10, 7, 8], "weights": [[4, 2, 3]], "capacities": [5]}',
        '{"capacity": 5, "values": [10, 7, 8], "weights": [4, 2, 3]}',
        "5 3\n10 4\n7 2\n8 3\n",
        "5\n3\n\n10 4\n7 2\n8 3\n",
    ],
)
def test_a_file_brings_its_own_capacity(text):
    problem = loads(text.encode())
    assert (problem.budget, solve(problem).saved) == (5, (1, 2))


def test_a_capacity_just_below_the_count_is_still_the_capacity():
    assert loads(b"2 3\n10 4\n7 2\n8 3\n").budget == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a_mb,b_mb,time\n1,2,3", r"1 \('a_mb'\) and 2 \('b_mb'\): either could be the memory"),
        ("batch_size,time\n1,2", "none of the columns 'batch_size', 'time' is the memory"),
        ('[{"memory": 1, "time": 2}, {"memory": null, "time": 2}]', "Record 2.*is empty"),
        ('{"memory": [1, 2], "time": [1]}', "'time' has 1 entries but 'memory' has 2"),
        ('{"values": [1], "weights": [[1], [2]]}', "2 constraints"),
        (str(pd.concat([FRAME] * 30, ignore_index=True)), "cut this printed frame short"),
        (workbook(ops=[ROWS[0], ["qkv", "four", 1]]), "Row 2, column 2.*'four' is not a number"),
        (workbook(ops=ROWS)[:-200], "damaged or cut short"),
    ],
)
def test_faults(content, message):
    with pytest.raises(InvalidProblem, match=message):
        loads(as_bytes(content), budget=5)


def test_sheets_are_instances():
    data = workbook(first=ROWS, second=ROWS[:2])
    assert instance_names(data) == ("first", "second")
    assert len(loads(data, budget=5, instance="second")) == 1


def test_a_workbook_is_held_to_the_limit_once_unpacked():
    file = io.BytesIO(workbook(ops=ROWS))
    with zipfile.ZipFile(file, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("xl/padding", bytes(MAX_FILE_BYTES))
    with pytest.raises(InvalidProblem, match="over the limit of 256 MiB"):
        loads(file.getvalue(), budget=5)


def test_a_real_profiler_table_needs_a_choice_of_columns():
    torch = pytest.importorskip("torch")
    square = torch.ones(512, 512)
    with torch.profiler.profile(profile_memory=True, with_flops=True) as profile:
        (square @ square).sum()
    data = profile.key_averages().table().encode()
    with pytest.raises(InvalidProblem, match=r"'CPU Mem'.*'Self CPU Mem'.*columns="):
        loads(data, budget="2 GiB")
    problem = loads(data, budget="2 GiB", columns={"memory": "Self CPU Mem", "runtime": "Self CPU"})
    sizes = dict(zip(problem.names, problem.memory.tolist(), strict=True))
    assert (sizes["aten::mm"], sizes["[memory]"]) == (2**20, 0)
    assert "count as 0" in problem.about["notes"]


def test_columns_and_units_are_chosen_by_flags(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("what,a,b\nqkv,4,10\nup,2,7\nnorm,3,8\n")
    flags = "--memory-column a --runtime-column B --name-column what --memory-unit MB --budget 5MB"
    assert main(["solve", str(tmp_path / "t.csv"), *flags.split()]) == 0
    assert "2: up, norm" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"columns": {"memory": "z"}}, "none of the columns .* is called 'z'"),
        ({"columns": {"size": "name"}}, "keys among memory"),
        ({"columns": {"memory": "runtime"}}, "both the memory and the runtime"),
        ({"units": {"memory": "ms"}}, "memory unit is 'ms'"),
    ],
)
def test_a_wrong_choice_is_named(choices, message):
    with pytest.raises(InvalidProblem, match=message):
        loads(FRAME.to_csv().encode(), budget=5, **choices)


KEYS = st.sampled_from(
    ["memory", "time", "weights", "capacity", "columns", "data", "name", "", "0"]
)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 9) | st.floats() | KEYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
)


@st.composite
def damaged(draw):
    data = as_bytes(EXPORTS[draw(st.sampled_from(list(EXPORTS)))])
    start = draw(st.integers(0, len(data)))
    return data[:start] + draw(st.binary(max_size=2)) + data[start + draw(st.integers(0, 30)) :]


@given(damaged() | DOCUMENTS.map(lambda document: json.dumps(document).encode()))
def test_any_file_is_read_or_refused_with_a_message(data):
    try:
        problem = loads(data, budget=5)
    except InvalidProblem as error:
        assert str(error).endswith(".")
    else:
        assert len(problem.memory) == len(problem.runtime) > 0


@pytest.mark.parametrize("rule", ["|-|-|-|", "| -- | --: | :- |", "-|-|-"])
def test_a_markdown_rule_may_be_short(rule):
    problem = loads(f"|name|memory|time|\n{rule}\n|a|1|2|\n|b|2|3|\n".encode(), budget=2)
    assert (problem.memory.tolist(), problem.runtime.tolist()) == ([1, 2], [2, 3])

import gzip
import io
import json
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knaplab import InvalidProblem, Problem
from knaplab.formats import MAX_FILE_BYTES, dumps, instance_names, loads, read
from knaplab.formats.files import MAX_COLUMNS, MAX_ITEMS, MAX_JSON_DEPTH, MAX_JSON_VALUES

TABLE = b"memory,runtime\n4,10\n6,7\n"
SAMPLES = [path.read_bytes() for path in sorted(Path(__file__).with_name("samples").glob("*.*"))]


def native(**changes):
    fields = {"format": "knaplab", "version": 1, "kind": "problem", "memory": [4], "runtime": [1]}
    return json.dumps(fields | {"budget": 5} | changes).encode()


def workbook():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook/>")
    return buffer.getvalue()


def test_the_callers_budget_beats_the_files_which_beats_the_default():
    assert loads(native(), budget=0, default_budget=9).budget == 0
    assert loads(native(budget=0), default_budget=9).budget == 0
    assert loads(native(budget=None), default_budget=9).budget == 9
    assert loads(TABLE, default_budget="30%").budget == 3
    with pytest.raises(InvalidProblem, match=r"no budget.*--budget"):
        loads(TABLE)


def test_content_decides_the_format_and_messages_name_the_file(tmp_path):
    path = tmp_path / "ops.json"
    path.write_bytes(TABLE)
    assert read(path, budget="1 kB").budget == 1000
    with pytest.raises(InvalidProblem, match=r"^ops\.json: The file holds one problem"):
        read(path, budget=1, instance="other")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n", "empty"),
        (workbook(), "Excel workbook.*as CSV"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel workbook.*as CSV"),
        (gzip.compress(TABLE), "gzip.*unpack"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        (b"name,size,time\n\x81\x8d,1,2\n", "save it as UTF-8"),
        (TABLE.decode().encode("utf-16")[:-3], "damaged or cut short"),
        (b"\xef\xbb\xbf" + TABLE + b"\xe9", "damaged or cut short"),
        (native(version=2), "version 2 .* newer .* upgrade"),
        (native(version=True), '"version" is True'),
        (native(kind="runs"), "of the kind 'runs'"),
        (native(kind="problems", problems=[3]), "A problem is 3"),
        (native(kind="problems"), '"problems" is missing'),
        (native(buget=3), "no field 'buget'"),
        (native(memory=None), '"memory" is missing'),
        (native(memory=["4"]), r"memory\[0\] is '4'"),
        (native(runtime=[float("nan")]), r"runtime\[0\] is nan"),
        (native()[:-9], "Line 1, column .*cut short"),
        (b'{\n"a": 1,\n}', "Line (3, column 1|2, column 7): the JSON is broken"),
        (b'{"a": 1, "a": 2}', "gives 'a' twice"),
        (b'{"a": ' + b"1" * 5000 + b"}", "thousands of digits"),
        (b"[1, 2]", "not a knaplab file"),
        (b"```json\n" + native(), "Line 1: JSON allows no comment or code fence"),
        (b"index,solver,outcome,memory,runtime_saved\n0,dp,done,1,2\n", "table of runs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_faults(data, message):
    with pytest.raises(InvalidProblem, match=message):
        loads(data)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.sampled_from(SAMPLES), st.floats(0, 1), st.integers(0, 9), st.binary(max_size=3))
def test_a_damaged_file_is_read_or_refused_and_nothing_else(data, where, cut, patch):
    start = int(where * len(data))
    damaged = data[:start] + patch + data[start + cut :]
    with suppress(InvalidProblem):
        assert isinstance(loads(damaged, default_budget=1, instance=1), Problem)


def test_a_million_items_load():
    problem = loads(b"memory,runtime\n" + b"3,2\n5,7\n" * 500_000, budget="50%")
    assert (len(problem), problem.budget) == (1_000_000, 2_000_000)
    assert loads(dumps(problem, "json")) == problem


@pytest.mark.parametrize(
    ("make", "limit"),
    [
        # Each is also broken at its start, so the limit must have been checked before parsing.
        (lambda: b"size,time\n1,2\n1\n" + b"1,2\n" * (MAX_ITEMS - 1), "2,000,000 items"),
        (lambda: b"%d 5\n1\n" % (MAX_ITEMS + 1), "2,000,000 items"),
        (lambda: b"{?" + b"," * MAX_JSON_VALUES, "16,000,000 values"),
        (lambda: b"{?" + b"[" * MAX_JSON_DEPTH, "32 levels"),
        (lambda: TABLE + b"x" + b"," * MAX_COLUMNS, "16,384 columns"),
    ],
)
def test_limits(make, limit):
    with pytest.raises(InvalidProblem, match=f"limit of {limit}"):
        loads(make(), budget=1)


def test_a_file_over_the_size_limit_is_refused(tmp_path):
    path = tmp_path / "huge.csv"
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(InvalidProblem, match="limit of 256 MiB"):
        read(path)
    for reader in (loads, instance_names):
        with pytest.raises(InvalidProblem, match="limit of 256 MiB"):
            reader(bytes(MAX_FILE_BYTES + 1))


def test_brackets_inside_text_are_not_nesting():
    title = '\\"' + "[" * 2**21
    assert loads(native(title=title)).title == title


def test_importing_and_describing_the_environment_load_nothing_heavy():
    script = (
        "import sys, knaplab.experiments.run as e; found = e.environment();"
        "assert not {'numba', 'scipy', 'torch'} & set(sys.modules);"
        "import numpy; assert found['numpy'] == numpy.__version__ and int(found['cores']) > 0"
    )
    subprocess.run([sys.executable, "-c", script], check=True)

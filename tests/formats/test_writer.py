import csv
import dataclasses
import io
import json
import math
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knaplab import InvalidProblem, Problem
from knaplab.experiments.run import Outcome, Run
from knaplab.formats import dumps, instance_names, loads, read, write

PROBLEM = Problem([4, 2], [10, 7], 5)
AWKWARD = ["=1+1", "+x", "-x", "@x", "\t=x", " =x", "'=x", "'tis", "Total", "'total", "sum", ""]
TEXT = st.sampled_from(AWKWARD) | st.text(max_size=6) | st.text("\"',;|=- \t\r\n\0a1", max_size=6)


@st.composite
def problems(draw, least=0):
    count = draw(st.integers(least, 5))

    def column(cells):
        return st.lists(cells, min_size=count, max_size=count)

    def numbers(signed):
        whole = st.integers(-(2**63) + 1 if signed else 0, 2**63 - 1)
        real = st.floats(None if signed else 0, allow_nan=False, allow_infinity=False)
        return draw(column(st.integers(0, 3)) | column(whole) | column(real))

    size = st.integers(0, 10**30) | st.floats(0, 1e300)
    return Problem(
        numbers(signed=False),
        numbers(signed=True),
        draw(size),
        **{field: draw(st.none() | column(TEXT)) for field in ("names", "ops", "modules")},
        random=[index for index in range(count) if draw(st.booleans())],
        full_memory=draw(st.none() | size),
        knapsack_used_up_to=draw(st.none() | st.floats(0, 1)),
        title=draw(TEXT),
        runtime_unit=draw(st.sampled_from(["", "FLOPs", "s", "µs", "a) size (b"])),
        about=draw(st.dictionaries(TEXT, TEXT, max_size=2)),
    )


def cells(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


@settings(derandomize=True, deadline=None, max_examples=150)
@given(problems())
def test_json_keeps_everything(problem):
    again = loads(dumps(problem, "json"), name="other.json")
    assert again == problem
    assert (again.memory.dtype, again.runtime.dtype) == (
        problem.memory.dtype,
        problem.runtime.dtype,
    )


@settings(derandomize=True, deadline=None, max_examples=200)
@given(problems(least=1))
def test_csv_keeps_the_items(problem):
    again = loads(dumps(problem, "csv"), budget=0)
    for field in ("memory", "runtime"):
        assert np.array_equal(getattr(again, field), getattr(problem, field))
    for field in ("names", "ops", "modules", "random"):
        assert getattr(again, field) == getattr(problem, field)


def test_no_name_becomes_a_formula():
    problem = Problem([1] * len(AWKWARD), [-1] * len(AWKWARD), 1, AWKWARD)
    data = dumps(problem, "csv")
    assert [row["name"] for row in cells(data)[:6]] == [f"'{name}" for name in AWKWARD[:6]]
    assert cells(data)[0]["runtime"] == "-1"
    assert loads(data, budget=1).names == problem.names


def test_several_problems_share_a_file():
    problems = [Problem([size], [1], 1, title=title) for size, title in enumerate(["a", "a", ""])]
    data = dumps(problems, "json")
    assert instance_names(data) == ("a", "a (2)", "problem 3")
    assert [loads(data, instance=name) for name in instance_names(data)] == problems
    assert loads(dumps(problems[:1], "json")) == problems[0]


def test_a_run_is_written_with_every_field_and_the_environment():
    problem = Problem([1], [1], 1, title="=cmd", about={"seed": "3"})
    run = Run(problem, "dp", Outcome.CANCELLED, peak_bytes=np.int64(9), time_limit=math.inf)
    document = json.loads(dumps(run, "json"))
    (record,) = document["runs"]
    assert {field.name for field in dataclasses.fields(Run)} - set(record) == {"solution"}
    assert (record["peak_bytes"], record["time_limit"]) == (9, None)
    assert document["environment"]["numpy"] == np.__version__

    first, second = cells(dumps([Run(PROBLEM, "core", Outcome.CRASHED), run], "csv"))
    assert (first["about.seed"], second["about.seed"], second["title"]) == ("", "3", "'=cmd")
    assert second["processor"] == document["environment"]["processor"]


@pytest.mark.parametrize(
    ("thing", "name", "message"),
    [
        (PROBLEM, "out.xlsx", r"end the name in \.json or \.csv"),
        ([PROBLEM, PROBLEM], "out.csv", "holds one problem, not 2"),
        ([], "out.json", "nothing to write"),
        (3, "out.json", "Cannot write 3"),
        (Problem([1], [1], 1, ["\ud800"]), "out.csv", "not valid Unicode"),
    ],
)
def test_what_cannot_be_written_leaves_no_file(tmp_path, thing, name, message):
    with pytest.raises(InvalidProblem, match=message):
        write(thing, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "problem.json"
    write(PROBLEM, path)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"No space left.*problem\.json"):
        write(PROBLEM.with_budget(1), path)
    assert read(path) == PROBLEM
    assert list(tmp_path.iterdir()) == [path]


def test_a_write_keeps_links_and_permissions(tmp_path):
    target, link = tmp_path / "target", tmp_path / "link.JSON"
    target.touch(mode=0o600)
    link.symlink_to(target)
    write(PROBLEM, link)
    assert read(target) == PROBLEM
    assert target.stat().st_mode & 0o777 == 0o600


def test_a_read_only_file_is_kept(tmp_path):
    path = tmp_path / "kept.json"
    path.write_text("mine")
    path.chmod(0o444)
    with pytest.raises(PermissionError, match=r"read-only.*kept\.json"):
        write(Problem([1], [1], 1), path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("mine", [path])

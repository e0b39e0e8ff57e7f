import io
import json
import subprocess
import sys

import pytest

import knaplab
from knaplab import __version__
from knaplab.cli import main
from knaplab.cli import solve as command

TABLE = "Name;Memory (MiB);Time (ms)\nqkv;4;10,5\nup;2;7\nnorm;3;8\n"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ops.csv").write_text(TABLE)
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(*arguments):
        try:
            status = main(["solve", *arguments])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_the_summary(run):
    assert run("ops.csv", "--budget", "5 MiB") == (
        0,
        "problem        ops.csv (3 items)\n"
        "solver         core\n"
        "status         optimal\n"
        "memory         5,242,880 (5.24 MB) of 5,242,880 (5.24 MB)\n"
        "runtime saved  15 ms\n"
        "saved          2: up, norm\n"
        "recomputed     1: qkv\n",
        "",
    )


def test_json_stands_alone_with_notes_on_standard_error(run, monkeypatch):
    data = b"size,time,dtype\n4,10,f32\n2,7,f32\n3,8,f32\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    status, out, err = run("-", "--budget", "5", "--json")
    assert (status, err) == (0, "note: Columns left out: 'dtype'.\n")
    assert json.loads(out) == {
        "solver": "core",
        "status": "optimal",
        "budget": 5,
        "memory": 5,
        "runtime_saved": 15,
        "bound": 15,
        "gap": 0,
        "saved": [1, 2],
        "recomputed": [0],
    }


def test_an_instance_is_solved_and_its_plan_written(run, folder):
    knaplab.write([knaplab.Problem([1, 1], costs, 1) for costs in ([2, 1], [1, 2])], "two.json")
    assert run("two.json", "--instance", "2", "-o", "plan.json")[0] == 0
    assert json.loads((folder / "plan.json").read_text())["saved"] == [1]


def test_options_reach_the_solver_and_an_unproved_plan_shows_its_bound(run, monkeypatch):
    def spy(problem, solver, **options):
        seen.update(options, solver=solver)
        return knaplab.solve(knaplab.Problem([3, 2, 2], [7, 4, 4], 4), "greedy")

    seen = {}
    monkeypatch.setattr(command, "solve", spy)
    flags = ["--solver", "dp", "--time-limit", "2.5", "--ram-cap", "1 GB", "--cells", "1e4"]
    _, out, _ = run("ops.csv", "--budget", "1", *flags)
    limits = {"time_limit": 2.5, "ram_cap": "1 GB", "cells": 10_000}
    assert seen == {"solver": "dp", "progress": None, **limits}
    assert "feasible, gap" in out and "no plan spares more than" in out


@pytest.mark.parametrize(("budget", "noted"), [("1", True), ("2", False)])
def test_recomputing_a_random_operation_is_noted(run, budget, noted):
    knaplab.write(knaplab.Problem([1, 1], [5, 1], 0, ["mm", "drop"], random=[1]), "model.json")
    _, _, err = run("model.json", "--budget", budget)
    assert ("recomputes random operations (1: drop)" in err) == noted


def test_names_cannot_control_the_terminal_or_break_its_encoding(run, monkeypatch):
    knaplab.write(knaplab.Problem([1], [1], 1, ["\x1b[2J層"]), "odd.json")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    assert run("odd.json")[0] == 0
    assert rb"\x1b[2J\u5c64" in raw.getvalue()


@pytest.mark.parametrize(("share", "shown"), [(0.5, "core:  50%"), (None, "core: 00:")])
def test_progress_shows_on_a_terminal(run, monkeypatch, share, shown):
    def slow(problem, solver, *, progress, **_):
        clock.append(clock[-1] + 5)
        progress(share)
        return knaplab.solve(problem, "greedy")

    clock = [0.0]
    monkeypatch.setattr("tqdm.std.time", lambda: clock[-1])
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert run("ops.csv", "--budget", "1")[2].strip() == ""
    monkeypatch.setattr(command, "solve", slow)
    assert shown in run("ops.csv", "--budget", "1")[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.csv"], "Cannot read 'missing.csv': No such file"),
        (["."], "Cannot read '.'"),
        (["ops.csv"], "ops.csv: The file has no budget"),
        (["ops.csv", "--budget", "lots"], "budget is 'lots'"),
        (["ops.csv", "--solver", "magic"], "invalid choice: 'magic'"),
        (["ops.csv", "--budget", "1", "--time-limit", "-1"], "time_limit is -1"),
        (["ops.csv", "-o", "plan.xlsx"], "end the name in .json or .csv"),
        (["ops.csv", "-o", "nowhere/plan.csv"], "make its folder first"),
        (["ops.csv", "--budget", "1", "-o", "./ops.csv"], "would replace 'ops.csv'"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_help_has_examples_and_loads_no_numba():
    command = [sys.executable, "-X", "importtime", "-m", "knaplab", "solve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert 'knaplab solve ops.csv --budget "2 GiB"' in result.stdout
    assert "knaplab.cli.solve" in result.stderr and "numba" not in result.stderr


def test_a_reader_that_has_gone_gets_no_traceback():
    command = [sys.executable, "-m", "knaplab", "solve", "ops.csv", "--budget", "5 MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        child.stdout.close()
        assert child.stderr.read() == b""
    closed = subprocess.run(["sh", "-c", '"$@" >&-', "sh", *command], stderr=subprocess.PIPE)
    assert b"Traceback" not in closed.stderr


def test_the_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"knaplab {__version__}\n"

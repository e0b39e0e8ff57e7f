"""Files that version 1 wrote. Users have such files: add samples, and never rewrite these."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest

from knaplab.experiments.run import Outcome, Run, Sample
from knaplab.formats import dumps, instance_names, read
from knaplab.problem import Problem, Solution, Status

SAMPLES = Path(__file__).with_name("samples")
PROBLEM = Problem(
    [4, 2, 3],
    [10, 7.5, 8],
    5,
    ["attn", "=drop", "größe"],
    ops=["aten.mm.default", "aten.native_dropout.default", "aten.sum.default"],
    modules=["h.0.attn", "h.0.drop", ""],
    random=[1],
    full_memory=12,
    knapsack_used_up_to=0.55,
    title="Block",
    runtime_unit="ms",
    about={"family": "sample", "seed": "7"},
)
SOLUTION = Solution(PROBLEM, "core", np.array([False, True, True]), 5, 15.5, Status.OPTIMAL, 15.5)
READINGS = (Sample(0.125, 2048, None), Sample(0.25, 4096, 1.0))
STOPPED = {"message": "dp passed its RAM cap.", "ram_cap": 1000, "cells": 100, "threads": 2}
THINGS = {
    "problem": PROBLEM,
    "problems": [PROBLEM, Problem([1], [2], 3)],
    "solution": SOLUTION,
    "runs": [
        Run(
            PROBLEM, "core", Outcome.DONE, 0.25, 4096, READINGS, SOLUTION, 5, 15.5, time_limit=60.0
        ),
        Run(PROBLEM, "dp", Outcome.OUT_OF_MEMORY, 0.5, 1000, **STOPPED),
    ],
}


def test_stored_json_reads_as_it_did():
    assert read(SAMPLES / "problem.json") == read(SAMPLES / "solution.json") == PROBLEM
    path = SAMPLES / "problems.json"
    names = instance_names(path.read_bytes())
    assert names == ("Block", "problem 2")
    assert [read(path, instance=name) for name in names] == THINGS["problems"]


@pytest.mark.parametrize("name", ["problem.csv", "solution.csv"])
def test_stored_csv_reads_as_it_did(name):
    problem = read(SAMPLES / name, budget=5)
    for field in ("memory", "runtime", "names", "ops", "modules", "random", "runtime_unit"):
        assert list(getattr(problem, field)) == list(getattr(PROBLEM, field))


def parse(data, format):
    if format == "json":
        return json.loads(data) | {"version": None}
    return list(csv.DictReader(data.decode("utf-8-sig").splitlines()))


def pruned(new, old):
    """Drop from ``new`` the fields that ``old`` lacks, as later versions may add some."""
    if isinstance(old, dict):
        return {key: pruned(new[key], value) for key, value in old.items()}
    if isinstance(old, list):
        return [pruned(*pair) for pair in zip(new, old, strict=True)]
    return new


@pytest.mark.parametrize(
    "name", [f"{kind}.json" for kind in THINGS] + ["problem.csv", "solution.csv", "runs.csv"]
)
def test_what_is_written_today_still_has_every_stored_field(name, monkeypatch):
    versions = {"knaplab": "0.1.0", "python": "3.11.7"}
    monkeypatch.setattr("knaplab.experiments.runs_file.environment", lambda: versions)
    kind, format = name.split(".")
    stored = parse((SAMPLES / name).read_bytes(), format)
    assert pruned(parse(dumps(THINGS[kind], format), format), stored) == stored

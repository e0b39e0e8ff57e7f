"""Published benchmarks, from the folder that KNAPLAB_BENCHMARKS names. It holds an optima.csv."""

import csv
import os
from pathlib import Path

import pytest

import knaplab

if not os.environ.get("KNAPLAB_BENCHMARKS"):
    pytest.skip("KNAPLAB_BENCHMARKS is not set", allow_module_level=True)

FOLDER = Path(os.environ["KNAPLAB_BENCHMARKS"])
OPTIMA = list(csv.DictReader((FOLDER / "optima.csv").read_text().splitlines()))


def is_quick(row):
    # Small instances are listed without a time, and those that ran out of it as ">10000".
    return float(row["combo_ms"].lstrip(">") or 0) < 1000


@pytest.mark.parametrize("file", dict.fromkeys(row["file"] for row in OPTIMA))
def test_a_published_file_reads_to_its_optimum(file):
    for row in (row for row in OPTIMA if row["file"] == file):
        problem = knaplab.read(FOLDER / file, instance=row["instance"] or None)
        assert (len(problem), problem.budget) == (int(row["items"]), int(row["budget"]))
        if is_quick(row):
            solution = knaplab.solve(problem)
            assert solution.status == "optimal", row
            # One optimum has decimals, and is published to four of them.
            assert round(solution.runtime_saved, 4) == float(row["optimum"]), row

"""A file of format version 1. Every later version must open it whole: never write it again."""

import json
from pathlib import Path

from knaplab.peak import simulate
from knaplab.peak.graph.step import read_step, write_step

SAMPLE = Path(__file__).with_name("sample_step.json")


def test_a_stored_step_still_opens(tmp_path):
    step = read_step(SAMPLE)
    plan = simulate(step, step.stock[0.5])
    assert (plan.peak, plan.flops) == (112, 5000)
    write_step(step, tmp_path / "again.json")
    stored, again = (json.loads(path.read_text()) for path in (SAMPLE, tmp_path / "again.json"))
    assert all(again[field] == stored[field] for field in stored.keys() - {"version"})

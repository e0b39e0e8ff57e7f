"""The planner without torch: records of a training step, and searches for plans that fit."""

import sys

from knaplab.peak.graph.bundled import example_step
from knaplab.peak.graph.files import read_step, write_step
from knaplab.peak.graph.plan import Plan, simulate
from knaplab.peak.graph.searching import curve, search
from knaplab.peak.graph.step import Step

__all__ = ["Plan", "Step", "curve", "example_step", "read_step", "search", "simulate", "write_step"]

# Released imports and pickles name these modules without their folder.
for _name in (
    "step",
    "plan",
    "files",
    "bundled",
    "searching",
    "structure",
    "liveness",
    "annealing",
):
    globals()[_name] = sys.modules[f"{__name__}.{_name}"] = sys.modules[f"{__name__}.graph.{_name}"]

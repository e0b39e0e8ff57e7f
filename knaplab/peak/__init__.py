"""The planner without torch: traced training steps, and searches for plans that fit."""

from knaplab.peak.graph.saved_set import PeakPlan, simulate
from knaplab.peak.graph.searching import curve, search
from knaplab.peak.graph.step import Step, example_step, read_step, write_step

__all__ = [
    "PeakPlan",
    "Step",
    "curve",
    "example_step",
    "read_step",
    "search",
    "simulate",
    "write_step",
]

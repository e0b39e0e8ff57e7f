"""The planner without torch: records of a training step, and searches for plans that fit."""

from knaplab.peak.bundled import example_step
from knaplab.peak.files import read_step, write_step
from knaplab.peak.plan import Plan, simulate
from knaplab.peak.searching import curve, search
from knaplab.peak.step import Step

__all__ = ["Plan", "Step", "curve", "example_step", "read_step", "search", "simulate", "write_step"]

"""Simulate the memory of a training step, and plan for its peak. Nothing here needs torch."""

from knaplab.peak.plan import Plan, simulate
from knaplab.peak.planner import curve, search
from knaplab.peak.step import Step

__all__ = ["Plan", "Step", "curve", "search", "simulate"]

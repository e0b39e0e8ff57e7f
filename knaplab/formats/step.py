"""A released path to the planner's step files. Nothing in the lab imports it."""

from knaplab.peak.graph.files import read_step, write_step

__all__ = ["read_step", "write_step"]

"""A released path to the planner's bundled steps. Nothing in the lab imports it."""

from knaplab.peak.graph.bundled import example_step, step_names

__all__ = ["example_step", "step_names"]

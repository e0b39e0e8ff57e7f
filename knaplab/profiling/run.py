"""A released path to `knaplab.run`."""

from knaplab.run import Outcome, Run, Sample

__all__ = ["Outcome", "Run", "Sample"]

"""Measured runs as data to keep: `Results`, their report, and the code that repeats them."""

from knaplab.results.collection import Results
from knaplab.results.files import read_runs, write

__all__ = ["Results", "read_runs", "write"]

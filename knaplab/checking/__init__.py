"""`check`: many small problems for one solver, and its first failure made as small as it gets."""

from knaplab.checking.cases import KINDS
from knaplab.checking.report import CheckReport
from knaplab.checking.trials import check

__all__ = ["KINDS", "CheckReport", "check"]

"""Capture a model's knapsacks from `torch.compile`, and plug our solvers back in."""

try:
    import torch  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "torch":
        raise
    raise ImportError(
        'This needs PyTorch: pip install "torch>=2.13,<2.15" '
        '(or pip install ".[torch]" in a clone of knaplab).'
    ) from None

from knaplab.pytorch.budget.solver import Plan, Solver
from knaplab.pytorch.capturing import Capture, capture
from knaplab.pytorch.compiling import Compiled, compile
from knaplab.pytorch.measuring import measure_peak

__all__ = ["Capture", "Compiled", "Plan", "Solver", "capture", "compile", "measure_peak"]

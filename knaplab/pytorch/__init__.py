"""The planner with torch: fit a model's training step into memory."""

import importlib
from typing import TYPE_CHECKING, Any

from knaplab import errors

errors.require("knaplab.pytorch", errors.TORCH)

from knaplab.pytorch import private  # noqa: E402

if TYPE_CHECKING:
    from knaplab.peak.checkpoints.plan import CheckpointPlan
    from knaplab.pytorch.checkpointing import checkpoint
    from knaplab.pytorch.comparison import compare
    from knaplab.pytorch.compiler import compile
    from knaplab.pytorch.compiler.budget import Compiled
    from knaplab.pytorch.compiler.capturing import Capture, capture
    from knaplab.pytorch.compiler.solver import Plan, Solver
    from knaplab.pytorch.guard.applying import apply
    from knaplab.pytorch.measuring import measure_peak
    from knaplab.pytorch.runtime.verifier import RecomputeError
    from knaplab.pytorch.trainers.planning import PendingPlan

__all__ = [
    "Capture",
    "CheckpointPlan",
    "Compiled",
    "PendingPlan",
    "Plan",
    "RecomputeError",
    "Solver",
    "apply",
    "capture",
    "checkpoint",
    "compare",
    "compile",
    "measure_peak",
]

_IN_EAGER_MODE = {
    "CheckpointPlan": "knaplab.peak.checkpoints.plan",
    "PendingPlan": "knaplab.pytorch.trainers.planning",
    "RecomputeError": "knaplab.pytorch.runtime.verifier",
    "apply": "knaplab.pytorch.guard.applying",
    "checkpoint": "knaplab.pytorch.checkpointing",
    "compare": "knaplab.pytorch.comparison",
    "measure_peak": "knaplab.pytorch.measuring",
}
_IN_THE_COMPILER = {
    "Capture": "knaplab.pytorch.compiler.capturing",
    "Compiled": "knaplab.pytorch.compiler.budget",
    "Plan": "knaplab.pytorch.compiler.solver",
    "Solver": "knaplab.pytorch.compiler.solver",
    "capture": "knaplab.pytorch.compiler.capturing",
    "compile": "knaplab.pytorch.compiler",
}


def __getattr__(name: str) -> Any:
    """Import a feature when it is first used, so that a change in PyTorch costs only that one."""
    if name in _IN_EAGER_MODE:
        return getattr(importlib.import_module(_IN_EAGER_MODE[name]), name)
    if name not in _IN_THE_COMPILER:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    errors.require(f"kt.{name}", errors.TORCH_TO_COMPILE)
    private.warn_if_untested()
    with private.needed_for(f"kt.{name}"):
        return getattr(importlib.import_module(_IN_THE_COMPILER[name]), name)


def __dir__() -> list[str]:
    """The names that this PyTorch can serve, as `help` and completion look each one up."""
    return list(_IN_EAGER_MODE) if errors.shortfall(errors.TORCH_TO_COMPILE) else __all__

"""Verify recomputations: which calls are compared, when that is read, and what is said."""

import warnings
from collections.abc import Callable
from functools import partial

import torch

from knaplab.pytorch.runtime.sketches import LEAST_TOLERANCE, Sketches

VERIFY_EVERY = 1
_VERIFY_FIRST = 3
ADVICE = (
    "A checkpoint restores the block's arguments, attributes and random generators, but not global "
    "variables, closures, NumPy arrays or writes through .data. Keep such state in an attribute of "
    "the block, or leave the block out with blocks=. Fill any tensor from torch.empty whole."
)


class RecomputeError(RuntimeError):
    """A block's recomputation differed from its forward pass, so its gradients would be wrong."""


class Verifier:
    """Compares the two passes of the module at ``path``.

    The first few calls are due, and then one in ``every``. With 0, none is.
    """

    def __init__(self, path: str, every: int) -> None:
        self.path, self._every, self._calls, self.verified = path, every, 0, 0
        self._was_exact = True

    def is_due(self, *, always: bool = False) -> bool:
        self._calls += 1
        return self._every > 0 and (
            always or self.verified < _VERIFY_FIRST or self._calls % self._every == 0
        )

    def compare(self, first: Sketches, second: Sketches, circumstance: str = "") -> None:
        """Raise from the running backward pass, as it ends, if two passes gave other values."""
        after_backward(partial(self._judge, first, second, circumstance))

    def _judge(self, first: Sketches, second: Sketches, circumstance: str) -> None:
        share, is_rounding = first.difference(second)
        if not is_rounding:
            cause = "its recomputation gave other values than the forward pass"
            raise self.error(cause + circumstance)
        is_news = share > LEAST_TOLERANCE and self._was_exact and self.verified > 0
        self._was_exact &= share <= LEAST_TOLERANCE
        self.verified += 1
        if is_news:
            warnings.warn(
                f"The block {self.path!r} was recomputed exactly until this step, and now differs "
                f"by {share:.2%}{circumstance}. Kernels with atomics can do that. Otherwise, its "
                f"gradients are off by about as much. {ADVICE}",
                RuntimeWarning,
                stacklevel=1,
            )

    def error(self, cause: str, advice: str = ADVICE) -> RecomputeError:
        return RecomputeError(
            f"The block {self.path!r} cannot be recomputed: {cause}. "
            f"Do not use this step's gradients. {advice}".strip()
        )


def after_backward(check: Callable[[], None]) -> None:
    """Run a check once the backward pass has launched all its kernels, or now if none is running.

    Autograd raises its error from ``backward`` or ``grad``, whichever thread did the work.
    """
    if torch._C._current_graph_task_id() < 0:
        check()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(check)

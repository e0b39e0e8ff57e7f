"""The plan, and the function that sets it on a model."""

from torch import nn

from knaplab.pytorch.runtime.patch import Patch, Turns, skip_caches
from knaplab.pytorch.runtime.recompute import VERIFY_EVERY, Checkpoint

# Blocks to checkpoint, the "module:operator" results that each saves, and the tensors it writes.
PLAN: list[tuple[list[str], list[str], list[str]]] = []


def apply(model: nn.Module, verify_every: int | None = None) -> None:
    """Checkpoint the plan's blocks, in place. Call it once, before wrapping the model."""
    turns, every = Turns(), VERIFY_EVERY if verify_every is None else verify_every
    for paths, saved, buffers in PLAN:
        for path in paths:
            Patch(model.get_submodule(path), Checkpoint(path, saved, buffers, turns, every))
    skip_caches(model)

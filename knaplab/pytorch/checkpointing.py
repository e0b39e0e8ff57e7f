"""`checkpoint`: read the options, trace the step, choose a plan, and install it."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.problem import whole_number
from knaplab.pytorch.guard import applying
from knaplab.pytorch.guard.device_limit import bucket_bytes
from knaplab.pytorch.guard.request import Options, Request
from knaplab.pytorch.huggingface import REPLACED, is_trainer, own_checkpointing
from knaplab.pytorch.runtime.verifier import VERIFY_EVERY
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.blocks import Blocks
from knaplab.pytorch.trainers.planning import checkpoint_trainer


def checkpoint(
    model: Any,
    batch: Any = None,
    *,
    peak: float | str | None = None,
    memory: float | str | None = None,
    optimizer: torch.optim.Optimizer | str | None = None,
    accumulate: bool = True,
    blocks: Blocks | None = None,
    loss: Callable[..., Tensor] | None = None,
    chunks: bool | EllipsisType | None = ...,
    passes: int = 1,
    verify_every: int = VERIFY_EVERY,
) -> CheckpointPlan:
    """Checkpoint a model in place, so that a training step fits a limit in the least time.

    The model keeps its class, signature and ``state_dict`` keys, and its results do not change.
    No training step runs, so the model may be too large to train, or on the meta device. Call this
    under ``torch.autocast`` if you train under it.

    Parameters
    ----------
    model
        A module, or a Hugging Face or TRL trainer. A trainer supplies the batch, the loss,
        autocast, accumulation and the optimizer, and on a GPU the limit is its free memory by
        default. If its step is known only once training starts, a `PendingPlan` is returned.
    batch
        The largest training batch: a tensor, a tuple of arguments or a dict of keywords. A step
        that later needs more memory is planned anew, with a warning.
    peak
        The most that forward and backward passes may allocate, such as "6 GiB", or "min".
    memory
        In place of ``peak``: the whole device, with weights, optimizer state and a reserve. It may
        be a card's name, such as "H100": a model on the meta device is then planned for that
        card's kernels. On a GPU it is lowered to what is free, with a warning.
    optimizer
        With ``memory``: your optimizer, or a name such as "adamw" (the default) or "sgd".
    accumulate
        Whether the limit must hold while gradients accumulate over several batches.
    blocks
        The modules that may be checkpointed, their classes, or paths such as "model.layers.*".
        By default, those that the model repeats.
    loss
        A function of the model's output, or of the output and the batch, if the model returns no
        loss of its own.
    chunks
        Whether the loss may be computed in chunks, and parts of blocks in tiles. With None, they
        are used only if nothing else fits the given limit. The default is None for a module, and
        True for a trainer.
    passes
        The forward passes before each backward pass, as in preference training.
    verify_every
        A block's recomputed values are compared with the original ones in every call. A larger
        number compares its first three calls and then one in that many, and 0 none.

    Raises
    ------
    OutOfMemory
        If no plan fits. The model then stays as it was.
    """
    if chunks is ...:
        chunks = True if is_trainer(model) else None
    options = Options(peak, memory, optimizer, accumulate, blocks, loss, chunks)
    passes = whole_number(passes, "passes", 1)
    verify_every = whole_number(verify_every, "verify_every", 0)
    if is_trainer(model):
        return checkpoint_trainer(model, batch, options, passes, verify_every)
    wrapper, model = model, applying.unwrapped(model)
    with applying.planning_for(model):
        request = Request.of(model, options, bucket_bytes(wrapper))
        batch = Batch.of(batch, loss, passes)
        notes = [REPLACED] if own_checkpointing(model.modules()) else []
        with request.autocast_for(model):
            step = request.trace(model, batch)
            plan = request.choose(step, notes + request.notes_on(model))
    applying.install(model, plan, request, verify_every)
    return plan

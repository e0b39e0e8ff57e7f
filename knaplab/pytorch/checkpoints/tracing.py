"""Record a model's step, without data if it allows that. The model is left as it was."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.record import ESTIMATED, ON_DATA, Record
from knaplab.pytorch import interrupts, stand_ins
from knaplab.pytorch.checkpoints import gpu
from knaplab.pytorch.checkpoints.draws import HIGH, LOW, Draws, Endless
from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.checkpoints.recorder import Moment
from knaplab.pytorch.checkpoints.watching import WatchedPass
from knaplab.pytorch.measuring import device_of
from knaplab.pytorch.private.hollow import NeedsData
from knaplab.pytorch.private.profiler import is_profiling
from knaplab.pytorch.workspace import can_run_on_zeros, peak_on_zeros

# On the CPU, a larger operator would take too long to run once.
_MOST_BYTES, _MOST_FLOPS = 2**30, 10**11


@interrupts.deferred()
def trace(model: nn.Module, batch: Batch, paths: list[str], *, as_gpu: bool = False) -> Record:
    """Trace without data, or on the batch's if the model reads it.

    ``as_gpu`` gives a model that is not on a GPU the kernels of one.
    """
    tensors = stand_ins.tensors_of(model, (batch.args, batch.kwargs))
    has_data = not any(tensor.is_meta for tensor in tensors)
    home = device_of(tensor for tensor in tensors if not tensor.is_meta)
    watch = partial(WatchedPass, model, batch, paths, home, as_gpu=as_gpu)
    try:
        done = _largest(partial(watch, is_hollow=True))
    except Exception as error:
        if not has_data and isinstance(error, NeedsData):
            raise InvalidProblem(
                f"The model reads the values of a tensor (in {error}), "
                "and on the meta device there are none. "
                "Build it and its batch on a real device."
            ) from None
        if not has_data:
            raise
        done = None
    # An error that was not about missing data comes again here, in its plainest form.
    notes = [] if done else [ON_DATA]
    done = done or _largest(partial(watch, is_hollow=False))
    if not (has_data and not as_gpu and _measure_workspaces(done.recorder.moments, home)):
        notes.append(ESTIMATED)
    return done.record(notes + ([gpu.ASSUMPTION] if as_gpu else []))


def _largest(watch: Callable[[Draws], WatchedPass]) -> WatchedPass:
    """Where chance decides what runs, the larger of the passes with high and with low draws."""
    passes = []
    for draws in (Draws(HIGH), Draws(LOW)):
        try:
            passes.append(watch(draws))
        except (Endless, InvalidProblem):  # With every layer dropped, nothing may need a gradient.
            if not draws.count:
                raise
        if not draws.count:
            break
    return max(
        passes or [watch(Draws(None))],
        key=lambda done: sum(tensor.size for tensor in done.recorder.tensors),
    )


def _measure_workspaces(moments: list[Moment], device: torch.device) -> bool:
    """Run each distinct operator once, on zeros. Return whether every one was run."""
    if device.type == "cpu" and is_profiling():
        return False
    peaks: dict[Any, int | None] = {}
    for moment in (each for each in moments if each.key and can_run_on_zeros(each.key[0])):
        if moment.key not in peaks:
            interrupts.poll()
            operator, args, kwargs, _ = moment.key
            is_small = device.type == "cuda" or (
                moment.moved <= _MOST_BYTES and moment.flops <= _MOST_FLOPS
            )
            peaks[moment.key] = (
                peak_on_zeros(operator, args, dict(kwargs), device) if is_small else None
            )
        if (peak := peaks[moment.key]) is not None:
            moment.workspace = max(0, peak - moment.made)
    return None not in peaks.values()

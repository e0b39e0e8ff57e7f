"""Record a model's step, without data if it allows that. The model is left as it was."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.record import ESTIMATED, ON_DATA, Record
from knaplab.peak.checkpoints.splits import CannotSplit
from knaplab.pytorch import interrupts, stand_ins
from knaplab.pytorch.checkpoints.draws import HIGH, LOW, Draws, Endless
from knaplab.pytorch.checkpoints.gpu import GpuKernels
from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.checkpoints.recorder import Moment
from knaplab.pytorch.checkpoints.watching import Prepare, WatchedPass
from knaplab.pytorch.measuring import device_of
from knaplab.pytorch.private.hollow import NeedsData
from knaplab.pytorch.private.profiler import is_profiling
from knaplab.pytorch.workspace import can_run_on_zeros, peak_on_zeros

# On the CPU, a larger operator would take too long to run once.
_MOST_BYTES, _MOST_FLOPS = 2**30, 10**11


Workspaces = dict[Any, int | None]  # By operator and layouts: the peak of running it once.


@interrupts.deferred()
def trace(
    model: nn.Module,
    batch: Batch,
    paths: list[str],
    *,
    prepare: Prepare = lambda _: (),
    workspaces: Workspaces | None = None,
) -> Record:
    """Traces of one step can share their ``workspaces``. For ``prepare``, see `WatchedPass`."""
    done = watched(model, batch, paths, prepare)
    notes = [] if done.is_hollow else [ON_DATA]
    known = {} if workspaces is None else workspaces
    can_run = _has_data(model, batch)
    if not (can_run and _measure_workspaces(done.recorder.moments, done.home, known)):
        notes.append(ESTIMATED)
    return done.record(notes)


@interrupts.deferred()
def watched(
    model: nn.Module,
    batch: Batch,
    paths: list[str],
    prepare: Prepare,
    *,
    as_gpu: GpuKernels | None = None,
) -> WatchedPass:
    """Run a step without data, or on the batch's if the model reads it.

    ``as_gpu`` gives a model that is not on a GPU the kernels of one.
    """
    tensors = stand_ins.tensors_of(model, (batch.args, batch.kwargs))
    home = device_of(tensor for tensor in tensors if not tensor.is_meta)
    watch = partial(WatchedPass, model, batch, paths, home, prepare, as_gpu=as_gpu)
    try:
        return _largest(partial(watch, is_hollow=True))
    except CannotSplit:
        raise
    except Exception as error:
        if not _has_data(model, batch) and isinstance(error, NeedsData):
            raise InvalidProblem(
                f"The model reads the values of a tensor (in {error}), "
                "and on the meta device there are none. "
                "Build it and its batch on a real device."
            ) from None
        if not _has_data(model, batch):
            raise
    # An error that was not about missing data comes again here, in its plainest form.
    return _largest(partial(watch, is_hollow=False))


def _has_data(model: nn.Module, batch: Batch) -> bool:
    return not any(each.is_meta for each in stand_ins.tensors_of(model, (batch.args, batch.kwargs)))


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


def _measure_workspaces(moments: list[Moment], device: torch.device, peaks: Workspaces) -> bool:
    """Run each distinct operator once, on zeros. Return whether every one was run."""
    if device.type == "cpu" and is_profiling():
        return False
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
    return all(peaks.get(moment.key, 0) is not None for moment in moments)

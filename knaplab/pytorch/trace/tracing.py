"""Trace a model's step, and set chunks and tiles for that. The model is left as it was."""

import math
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from knaplab import progress
from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.peak.checkpoints.choices import CannotSplit, Splits
from knaplab.peak.checkpoints.trace import ESTIMATED, ON_DATA, Trace
from knaplab.pytorch import gpu, stand_ins
from knaplab.pytorch.costs import can_run_on_zeros, peak_on_zeros
from knaplab.pytorch.measuring import device_of
from knaplab.pytorch.private.eager import is_profiling
from knaplab.pytorch.private.shape_only import NeedsData
from knaplab.pytorch.runtime.logits import InChunks
from knaplab.pytorch.runtime.patch import ModelLock, Patch
from knaplab.pytorch.runtime.pieces import InTiles
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.meta_ops import MetaOps
from knaplab.pytorch.trace.recorder import HIGH, LOW, NESTED, Draws, Endless, Operation
from knaplab.pytorch.trace.traced_pass import Prepare, TracedPass

# On the CPU, a larger operator would take too long to run once.
_MOST_BYTES, _MOST_FLOPS = 2**30, 10**11
_REAL_TRIES = 5
_OF_DATA = re.compile("meta|data|output_size", re.IGNORECASE)
NOT_OURS = "The step raises this error without knaplab too."

Workspaces = dict[Any, int | None]  # By operator and layouts: the peak of running it once.


class ReadsData(InvalidProblem):
    """A model on the meta device reads the values of a tensor."""


class KnownOperators(NamedTuple):
    """What the passes of one step share: operators' workspaces, and their results' layouts."""

    workspaces: Workspaces
    results: dict[Any, Any]


def trace_step(
    model: nn.Module, batch: Batch, paths: list[str], *, prepare: Prepare = lambda _: ()
) -> Trace:
    """Trace a step. For ``prepare``, see `TracedPass`."""
    return measured_pass(model, batch, paths, KnownOperators({}, {}), prepare)[1]


@stand_ins.deferring_interrupts()
def measured_pass(
    model: nn.Module, batch: Batch, paths: list[str], known: KnownOperators, prepare: Prepare
) -> tuple[TracedPass, Trace]:
    """Run a pass, and measure its operators' workspaces if the model has data."""
    done = traced_pass(model, batch, paths, prepare, results=known.results)
    notes = [] if done.is_shape_only else [ON_DATA]
    can_run = _has_data(model, batch)
    if not (can_run and _measure_workspaces(done.recorder.operations, done.home, known.workspaces)):
        notes.append(ESTIMATED)
    return done, done.trace(notes)


@stand_ins.deferring_interrupts()
def traced_pass(
    model: nn.Module,
    batch: Batch,
    paths: list[str],
    prepare: Prepare,
    *,
    results: dict[Any, Any] | None = None,
) -> TracedPass:
    """Run a step without data, or on the batch's if the model reads it."""
    tensors = stand_ins.tensors_of(model, (batch.args, batch.kwargs))
    home = device_of(tensor for tensor in tensors if not tensor.is_meta)
    _check_traceable(model, tensors)

    def run(make_shapes: Callable[[], MetaOps | None]) -> TracedPass:
        one = partial(TracedPass, model, batch, paths, home, prepare)
        return _largest(lambda draws: one(draws, shapes=make_shapes()))

    try:
        return run(partial(MetaOps, home, results=results))
    except CannotSplit:
        raise
    except Exception as error:
        if not _has_data(model, batch) and isinstance(error, NeedsData):
            if type(cause := error.__cause__) is RuntimeError and not _OF_DATA.search(str(cause)):
                raise cause from None  # The shapes are wrong, and data would not help.
            raise ReadsData(
                f"The model reads the values of a tensor (in {error}), "
                "and on the meta device there are none. "
                "Build it and its batch on a real device."
            ) from None
        if not _has_data(model, batch):
            raise
    # An error that was not about missing data comes again here, in its plainest form.
    try:
        return _on_data(run, home)
    except (CannotSplit, InvalidProblem, OutOfMemory):
        raise
    except Exception as error:
        if stand_ins.is_sharded(model):  # A plain pass would wait for the other ranks.
            raise
        if _raises_plainly(model, batch, type(error)):
            error.add_note(NOT_OURS)
            raise
        raise InvalidProblem(
            f"knaplab cannot trace this step, although its forward pass runs: {error!r:.300}. "
            "Use the model's own checkpointing, or torch.utils.checkpoint."
        ) from error


def _check_traceable(model: nn.Module, tensors: list[Tensor]) -> None:
    if any(tensor.is_nested for tensor in tensors):
        raise InvalidProblem(NESTED)
    if any(hasattr(module, "init_8bit_state") for module in model.modules()):
        raise InvalidProblem(
            "The model has bitsandbytes' 8-bit layers, whose state cannot be replayed. Load it "
            "with load_in_4bit=True, or use its own checkpointing."
        )


def _on_data(run: Callable[..., TracedPass], home: torch.device) -> TracedPass:
    """Run a real pass. If it runs out of memory, leave out ever more of its largest results.

    So a step whose whole logits do not fit can still be traced, and then planned with chunks.
    """
    shapes, cause = None, ""
    for _ in range(_REAL_TRIES):
        try:
            return run(lambda shapes=shapes: shapes)
        except torch.OutOfMemoryError as error:
            cause = cause or ". ".join(str(error).split(". ")[:2])
        except NeedsData:
            if not cause:
                raise
            break
        shapes = MetaOps(home, shapes.largest_real // 2 if shapes else math.inf)
    raise OutOfMemory(
        "The step reads its data, so it is traced with a real pass that keeps no activations, and "
        f"even that does not fit ({cause:.200}). Use a smaller batch or shorter sequences."
    )


def _raises_plainly(model: nn.Module, batch: Batch, kind: type[Exception]) -> bool:
    """Whether a forward pass and its loss raise such an error when they are not traced."""

    def run(inputs: Any) -> None:
        if not (model.training or batch.keeps_mode):
            model.train()
        replace(batch, args=inputs[0], kwargs=inputs[1], passes=1).forward(model)

    models, inputs = nn.ModuleList([model, *batch.others]), (batch.args, batch.kwargs)
    try:
        with torch.no_grad():
            batch.undoing(partial(stand_ins.copied, models, inputs, run))
    except Exception as error:
        return type(error) is kind
    return False


def accepts(module: nn.Module, batch: Batch) -> bool:
    """Whether a module can run on a batch at all. If not, the error is the module's to raise."""
    try:
        trace_step(module, replace(batch, loss=None, passes=1), [])
    except Exception:
        return False
    return True


def _has_data(model: nn.Module, batch: Batch) -> bool:
    return not any(each.is_meta for each in stand_ins.tensors_of(model, (batch.args, batch.kwargs)))


def _largest(run_pass: Callable[[Draws], TracedPass]) -> TracedPass:
    """Run a pass. If chance decides what runs, return the larger with high and with low draws."""
    passes = []
    for draws in (Draws(HIGH), Draws(LOW)):
        try:
            passes.append(run_pass(draws))
        except (Endless, InvalidProblem):  # With every layer dropped, nothing may need a gradient.
            if not draws.count:
                raise
        if not draws.count:
            break
    return max(
        passes or [run_pass(Draws(None))],
        key=lambda done: sum(tensor.size for tensor in done.recorder.tensors),
    )


def _measure_workspaces(
    operations: list[Operation], device: torch.device, peaks: Workspaces
) -> bool:
    """Run each distinct operator once, on zeros. Return whether every one was run."""
    if not gpu.is_gpu(device) and is_profiling():
        return False
    for operation in (each for each in operations if each.key and can_run_on_zeros(each.key[0])):
        if operation.key not in peaks:
            stand_ins.poll()
            progress.report("measuring its operators")
            operator, args, kwargs, _ = operation.key
            is_small = gpu.is_gpu(device) or (
                operation.moved <= operation.repeats * _MOST_BYTES
                and operation.flops <= operation.repeats * _MOST_FLOPS
            )
            peaks[operation.key] = (
                peak_on_zeros(operator, args, dict(kwargs), device) if is_small else None
            )
        if (peak := peaks[operation.key]) is not None:
            operation.workspace = max(0, peak - operation.made)
    return all(peaks.get(operation.key, 0) is not None for operation in operations)


def preparing(model: nn.Module, paths: list[str], splits: Splits) -> Prepare:
    """Set chunks and tiles for a trace, which raises `CannotSplit` if one has to run whole."""

    def prepare(_: object) -> list[str]:
        patched(model, splits, _refuse, _refuse_reading)
        return list(filter(splits.chunks.holds, paths)) if splits.chunks else []

    return prepare


def patched(
    model: nn.Module,
    splits: Splits,
    on_unsplit: Callable[[str], object],
    on_read: Callable[[str, int], object],
    verify_every: int = 0,
) -> list[Patch]:
    """Patch in chunks and tiles. Checkpoints must be set after them."""
    lock = ModelLock()
    patches = [
        Patch(model.get_submodule(tiles.block), InTiles(*tiles, lock, verify_every, on_unsplit))
        for tiles in splits.tiles
    ]
    if chunks := splits.chunks:
        around = InChunks(model, chunks.head, chunks.rows, lock, verify_every, on_unsplit, on_read)
        patches.append(Patch(model.get_submodule(chunks.head), around))
    return patches


def _refuse(sentence: str) -> NoReturn:
    raise CannotSplit(sentence)


def _refuse_reading(operation: str, _: int) -> NoReturn:
    advice = ". Give the labels, or your loss as loss=" if operation == "sum" else ""
    raise CannotSplit(f"{operation.strip('_')} needs all of the logits at once{advice}")

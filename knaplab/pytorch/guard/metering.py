"""Measure real steps: on a GPU by its allocator's counters, and on a CPU by its autograd graph.

The counters are never reset.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.signature import StepSignature
from knaplab.pytorch import gpu
from knaplab.pytorch.private.eager import backward_roots
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.module_inputs import count_results


class FinishedPass(NamedTuple):
    """A forward pass that has returned, with what is needed to trace it again.

    ``nodes`` are the numbers of its autograd nodes.
    """

    batch: Batch
    step: StepSignature
    plan: CheckpointPlan
    autocast: Callable[[], torch.autocast]
    nodes: range

    def with_results(self) -> StepSignature:
        """Its signature, with the sizes in the graph of the running backward pass."""
        sizes = count_results(backward_roots(), self.nodes, with_loss=self.step.has_own_loss)
        return self.step._replace(inputs=sizes)


class MeterReading(NamedTuple):
    """The most that a step was seen to take.

    The allocator's peak is the step's only once it has moved. Below an earlier peak, all that is
    known is the memory between blocks, and ``is_exact`` is false.
    """

    bytes: int
    is_exact: bool
    had_gradients: bool


class Meter:
    """Measures a step from its first forward pass on.

    ``gradients`` are the bytes that exist already and belong to the step. While cuDNN
    ``is_tuning``, the allocator's peak is that of its trials, which take what is free.
    """

    def __init__(self, device: torch.device, gradients: int, *, is_tuning: bool) -> None:
        self._device, self._gradients, self._is_tuning = device, gradients, is_tuning
        self._most, self._earlier_peak = gpu.counters(device)
        self._before = self._most - gradients

    def read(self) -> MeterReading:
        current, peak = gpu.counters(self._device)
        is_exact = peak != self._earlier_peak and not self._is_tuning
        self._most = max(self._most, peak if is_exact else current)
        return MeterReading(self._most - self._before, is_exact, self._gradients > 0)


class Metering:
    """The measurement of one model's steps.

    Attributes
    ----------
    meter
        On a GPU, that of the step which has begun.
    latest
        That step's last forward pass, if the step is still to be measured.
    overrun
        A step that passed its limit, until the next step plans for that.
    """

    def __init__(self) -> None:
        self.meter: Meter | None = None
        self.latest: FinishedPass | None = None
        self.overrun: tuple[FinishedPass, MeterReading] | None = None
        self._shapes: set[int] = set()  # Of the batches so far. cuDNN tunes its kernels for each.

    def start(
        self, device: torch.device, step: StepSignature, parameters: list[Tensor], *, is_first: bool
    ) -> None:
        """Begin to measure a step on a GPU, at its first forward pass."""
        if not self._shapes:
            gpu.warm_up(device)
        shapes = hash(tuple((step.shapes or {}).values()))
        if is_first or not self.meter:
            held = gpu.gradient_bytes_on(device, parameters) if step.loop.accumulate else 0
            is_tuning = torch.backends.cudnn.benchmark and shapes not in self._shapes
            self.meter = Meter(device, held, is_tuning=is_tuning)
        self._shapes.add(shapes)

    def read(self) -> MeterReading | None:
        return self.meter.read() if self.meter else None

    def end(self) -> tuple[FinishedPass | None, MeterReading | None]:
        """End a step. Return its last forward pass, and on a GPU its memory."""
        ended = self.latest, self.read()
        self.latest = self.meter = None
        return ended

    def __reduce__(self) -> tuple[Any, ...]:
        return Metering, ()

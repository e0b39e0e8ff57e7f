"""Measure a real step on a GPU, from its allocator's counters. They are never reset."""

from typing import NamedTuple

import torch

from knaplab.pytorch import gpu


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

"""Measure a real step on a GPU, from its allocator's counters. They are never reset."""

import torch

from knaplab.pytorch import gpu


class Meter:
    """The most memory that a step has taken, from its first forward pass on.

    The allocator's peak is the step's only once it has moved. Below an earlier peak, the meter
    knows the memory at its readings. ``held`` are the bytes that exist already and belong to the
    step. While cuDNN ``is_tuning``, the peak is that of its trials, which take what is free.
    """

    def __init__(self, device: torch.device, held: int, *, is_tuning: bool) -> None:
        self._device, self._is_tuning = device, is_tuning
        self._most, self._earlier_peak = gpu.counters(device)
        self._before = self._most - held

    def read(self) -> int:
        current, peak = gpu.counters(self._device)
        is_the_steps = peak != self._earlier_peak and not self._is_tuning
        self._most = max(self._most, peak if is_the_steps else current)
        return self._most - self._before

    def skip_peak(self) -> None:
        """Leave out the peak so far, which a trace may have moved."""
        self._earlier_peak = gpu.counters(self._device).peak

"""A few numbers from a tensor, by which two passes are compared without keeping the first."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_VERIFY_FIRST = 3
_SAMPLES = 64
_STRIDE = 2_654_435_761  # A prime, so that the samples fall in no one row or column.
# Kernels with atomics round differently from run to run, and that can tip a comparison.
_LEAST_TOLERANCE, _ROUNDINGS, _TIPPED_SAMPLES = 1e-4, 4, 2


class Schedule:
    """Which calls are compared: the first few, and then one in ``every``. With 0, none."""

    def __init__(self, every: int) -> None:
        self.every, self.calls, self.verified = every, 0, 0

    def is_due(self, *, is_doubted: bool = False) -> bool:
        self.calls += 1
        return self.every > 0 and (
            is_doubted or self.verified < _VERIFY_FIRST or self.calls % self.every == 0
        )


class Fingerprint(NamedTuple):
    """``totals`` are the sum and the norm, which see a change that the samples miss."""

    samples: list[float]
    totals: tuple[float, ...]
    epsilon: float


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    """None for weights, and for what may be a kernel's workspace or seed and so holds anything."""
    count, is_float = tensor.numel(), tensor.is_floating_point() or tensor.is_complex()
    base = tensor if tensor._base is None else tensor._base
    if (
        type(base) is not Tensor
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_meta
        or count <= (0 if is_float else 2)
        or (tensor.element_size() == 1 and tensor.dtype != torch.bool)
    ):
        return None
    data = tensor.detach()
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    places = [number * _STRIDE % count for number in range(min(count, _SAMPLES))]
    samples = data.take(torch.tensor(places, device=data.device)).tolist()
    if not is_float:
        return Fingerprint(samples, (), 0)
    totals = data.sum().item(), torch.linalg.vector_norm(data).item()
    return Fingerprint(samples, totals, torch.finfo(data.dtype).eps)


def tolerance_of(prints: list[Fingerprint | None]) -> float:
    """The narrowest float in a block limits the accuracy of all that comes after it."""
    return max([_LEAST_TOLERANCE, *(_ROUNDINGS * each.epsilon for each in prints if each)])


def are_alike(first: Fingerprint | None, second: Fingerprint | None, tolerance: float) -> bool:
    if first is None or second is None:
        return True
    pairs = list(zip(first.samples, second.samples, strict=True))
    allowed = _TIPPED_SAMPLES * len(pairs) // _SAMPLES
    if not first.totals:
        return sum(a != b for a, b in pairs) <= allowed
    if sum(_differ(a, b, tolerance * _largest(first.samples)) for a, b in pairs) > allowed:
        return False
    (total, norm), (other_total, other_norm) = first.totals, second.totals
    return not (
        _differ(norm, other_norm, tolerance * _largest([norm]))
        or _differ(total, other_total, tolerance * _ROUNDINGS * _largest([total, norm]))
    )


def _largest(numbers: list[float]) -> float:
    return max((abs(number) for number in numbers if math.isfinite(number)), default=0)


def _differ(first: float, second: float, allowed: float) -> bool:
    if math.isfinite(first) or math.isfinite(second):
        return not abs(first - second) <= allowed
    return False

"""Sketches: a few numbers to which a tensor's elements add, to compare two passes by.

A sketch is a random projection. So two sketches differ by about the same share as their tensors,
whether many elements differ a little or a few differ much. Reading all of a large tensor would
slow a step by some percent, so only stripes are read, which cross each row and column.
"""

import math
import random
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from knaplab.pytorch.runtime.snapshot import bytes_in

# With a factor of 31, one column of a tensor adds to many numbers. With 8, rows stay aligned.
_LENGTH = 8 * 31
_MOST_ADDENDS = 1024  # Of one number, in one kernel.
_MOST_READ_WHOLE, _STRIPE, _PERIOD = 2**18, 16, 499  # In elements.
_MOST_ON_A_GPU = 32  # A plan leaves room for this many sketches, and a copy of them.
_INTEGERS = (torch.bool, torch.int16, torch.int32, torch.int64)
# Kernels with atomics round differently from run to run.
LEAST_TOLERANCE, _ROUNDINGS = 1e-4, 4
_DEVIATIONS = 7.5  # Independent rounding errors lean this far to one side once in 1e12 times.
_OBSERVERS: list[tuple[Any, Any]] = [  # Whether each is on, and a guard that turns it off.
    (torch._C._len_torch_dispatch_stack, torch._C._DisableTorchDispatch),
    (torch._C._len_torch_function_stack, torch._C.DisableTorchFunction),
    (torch._C._is_any_autocast_enabled, torch._C._DisableAutocast),
]


class Deviation(NamedTuple):
    """The largest relative difference between two passes, and whether rounding can explain it."""

    share: float
    is_rounding: bool


class _Place(NamedTuple):
    """The row of a tensor's sketch, the elements that it read, and whether they were floats."""

    row: int
    elements: int
    is_float: bool


class Sketches:
    """The sketches of one pass's tensors, in order. Nothing waits for a GPU until they are read.

    Each ``turn`` reads other stripes.
    """

    def __init__(self, turn: int = 0) -> None:
        self.tolerance, self._turn = LEAST_TOLERANCE, turn
        self._places: list[_Place | None] = []
        self._rows: list[Any] = []  # A dtype and bytes, or a tensor if it comes from a GPU.
        self._on_a_gpu: list[int] = []
        self._copies: list[torch.Event] = []
        self._seen: dict[Any, tuple[weakref.ref[Any], _Place]] = {}

    @classmethod
    def of(cls, tensors: Iterable[Tensor]) -> "Sketches":
        sketches = cls()
        for tensor in tensors:
            sketches.add(tensor)
        return sketches.close()

    def add(self, tensor: Tensor | None) -> None:
        """Sketch a tensor. Kernels' seeds and workspaces, which may differ, only take a place."""
        if tensor is None or not _has_sketch(tensor):
            self._places.append(None)
            return
        view = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor._version
        storage, (earlier, place) = tensor.untyped_storage(), self._seen.get(view, (None, None))
        if not (earlier and earlier() is storage):  # A freed tensor's address is used again.
            count, dtype = tensor.numel(), tensor.dtype
            read = count * _STRIPE // _PERIOD if count > _MOST_READ_WHOLE else count
            place = _Place(len(self._rows), read, dtype not in _INTEGERS)
            self._seen[view] = weakref.ref(storage), place
            with _Unobserved(), _without_onednn() if dtype is torch.bfloat16 else nullcontext():
                self._keep(_sketch(tensor, self._turn))
            self.allow_for(dtype, tensor.device)
        self._places.append(place)

    def _keep(self, row: Tensor) -> None:
        if not _is_on_a_gpu(row):
            self._rows.append(_as_row(row))
            return
        is_elsewhere = self._on_a_gpu and self._rows[self._on_a_gpu[0]].device != row.device
        if is_elsewhere or len(self._on_a_gpu) == _MOST_ON_A_GPU:
            self._copy_to_host()
        self._on_a_gpu.append(len(self._rows))
        self._rows.append(row.float())

    def _copy_to_host(self) -> None:
        rows = torch.stack([self._rows[number] for number in self._on_a_gpu])
        for number, row in zip(self._on_a_gpu, rows.to("cpu", non_blocking=True), strict=True):
            self._rows[number] = row
        self._copies.append(torch.accelerator.current_stream(rows.device).record_event())
        self._on_a_gpu.clear()

    def allow_for(self, dtype: torch.dtype, device: torch.device) -> None:
        """Tolerate the rounding of a dtype."""
        self.tolerance = max(self.tolerance, _tolerance(dtype, device))

    def close(self) -> "Sketches":
        """Start copying a GPU's sketches to the host, so that they hold none of its memory."""
        self._seen.clear()
        if self._on_a_gpu:
            with _Unobserved():
                self._copy_to_host()
        return self

    def _row(self, place: _Place) -> tuple[torch.dtype, bytes]:
        row = self._rows[place.row]
        return row if isinstance(row, tuple) else _as_row(row)

    def difference(self, other: "Sketches") -> Deviation:
        """Compare with a later pass. This waits for the copies, but not for later kernels."""
        for copy in (*self._copies, *other._copies):
            copy.synchronize()
        largest, noise, integers_differ = 0.0, 0.0, False
        for mine, theirs in dict.fromkeys(zip(self._places, other._places, strict=False)):
            if mine is None or theirs is None:
                continue
            rows = self._row(mine), other._row(theirs)
            if rows[0] == rows[1]:
                continue
            if not mine.is_float:
                integers_differ = True
                continue
            first, second = (
                torch.frombuffer(bytearray(data), dtype=dtype).tolist() for dtype, data in rows
            )
            # A statistic near 0, such as a mean, inherits the noise of the tensors before it.
            size, error, is_rounding = _judged(
                first, second, self.tolerance, noise * mine.elements**0.5
            )
            largest = max(largest, error / size if size else 0)
            if not is_rounding:
                return Deviation(largest, False)
            noise = max(noise, error / mine.elements**0.5)
        # Noise may flip an index or a mask. Without any, nothing can.
        return Deviation(largest, noise > 0 or not integers_differ)


def _as_row(sketch: Tensor) -> tuple[torch.dtype, bytes]:
    """Bytes are far quicker to make and to compare than a list of numbers."""
    return sketch.dtype, bytes_in(sketch)


@cache
def _tolerance(dtype: torch.dtype, device: torch.device) -> float:
    """A GPU may compute float32 with float16's digits."""
    if not dtype.is_floating_point or dtype.itemsize == 1:
        return 0
    is_narrowed = dtype == torch.float32 and device.type != "cpu"
    return _ROUNDINGS * torch.finfo(torch.float16 if is_narrowed else dtype).eps


def _judged(
    first: list[float], second: list[float], tolerance: float, inherited: float
) -> tuple[float, float, bool]:
    """A sketch's norm, that of its difference from another, and whether that may be rounding."""
    pairs = [(a, b - a) for a, b in zip(first, second, strict=True) if math.isfinite(b - a)]
    size, error = math.hypot(*(a for a, _ in pairs)), math.hypot(*(d for _, d in pairs))
    finite = max(sum(map(math.isfinite, each)) for each in (first, second))
    # Rounding may tip a few numbers into an overflow.
    is_small = error <= tolerance * size + _ROUNDINGS * inherited and 2 * len(pairs) >= finite
    # Rounding errs both ways, so a change of scale shows even when it is no larger.
    leanings = [a * d for a, d in pairs]
    floor = max(_DEVIATIONS * math.hypot(*leanings), max(LEAST_TOLERANCE, tolerance / 16) * size**2)
    return size, error, is_small and abs(sum(leanings)) <= floor


def _has_sketch(tensor: Tensor) -> bool:
    is_float = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and torch._C._has_storage(tensor)
        and (tensor.numel() > 0 if is_float else tensor.numel() > 2 and tensor.dtype in _INTEGERS)
    )


def _sketch(tensor: Tensor, turn: int) -> Tensor:
    """Read a tensor where it lies, as a copy of it could take a step over its limit."""
    values = tensor.detach()
    if values.is_complex():
        values = torch.view_as_real(values.conj() if values.is_conj() else values)
    elif values.dtype == torch.bool:
        values = values.view(torch.uint8)
    flat = values if values.is_contiguous() else _flattened(values)
    if flat.numel() > _MOST_READ_WHOLE and flat.is_floating_point():
        # Attention's heads are a transposed view, in which one token's heads make a row.
        is_of_heads = values.ndim == 4 and values.stride(2) == values.shape[1] * values.shape[3]
        row = values.stride(2) if is_of_heads else values.shape[-1]
        flat = _of_stripes(flat, row, turn) if row > 2 * _STRIPE else flat
    while True:
        folded = _folded(flat)
        if folded.numel() == _LENGTH:
            return folded if folded.is_floating_point() else folded.short()
        flat = folded.float() if folded.is_floating_point() else folded


def _folded(flat: Tensor) -> Tensor:
    """Weighted sums of a contiguous tensor's elements: a multiple of a sketch's length."""
    count = flat.numel()
    width = _LENGTH * -(-count // (_LENGTH * _MOST_ADDENDS))
    if count < width:
        return torch.constant_pad_nd(flat.view(-1), (0, width - count))
    columns = flat.as_strided((width, count // width), (1, width))
    # The elements that fill no whole row are added with some that do, which saves operators.
    last = flat.as_strided((width,), (1,), flat.storage_offset() + count - width)
    if not flat.is_floating_point():
        return columns.sum(1, dtype=flat.dtype).add_(last)  # It may wrap around.
    weights = _weights(flat.dtype, flat.device, count // width)
    return last.addmv(columns, weights) if count % width else columns.mv(weights)


def _of_stripes(flat: Tensor, row: int, turn: int) -> Tensor:
    """One number for each stripe. They lie less than a row apart, so each row has one."""
    period = min(row - 1, _PERIOD)
    start = turn * _STRIPE % period
    count = (flat.numel() - start - _STRIPE) // period + 1
    stripes = flat.as_strided((count, _STRIPE), (period, 1), flat.storage_offset() + start)
    return stripes.mv(_weights(flat.dtype, flat.device, _STRIPE))


def _flattened(values: Tensor) -> Tensor:
    """A view's elements in the order of memory. With gaps between them, its sums both ways."""
    spans = zip(values.stride(), values.shape, strict=True)
    strides = sorted((span for span in spans if span[0] and span[1] > 1), reverse=True)
    values = values.as_strided([size for _, size in strides], [stride for stride, _ in strides])
    if values.is_contiguous() or values.ndim == 1:
        return values.contiguous()
    longest = values.shape.index(max(values.shape))
    others = [dimension for dimension in range(values.ndim) if dimension != longest]
    return torch.cat([values.sum(at, dtype=values.dtype).view(-1) for at in (longest, others)])


@cache
def _weights(dtype: torch.dtype, device: torch.device, count: int) -> Tensor:
    if count < _MOST_ADDENDS:
        return _weights(dtype, device, _MOST_ADDENDS)[:count]
    chance = random.Random(0)
    numbers = [chance.choice((-1, 1)) * chance.uniform(0.5, 1.5) for _ in range(count)]
    weights = torch.tensor(numbers, dtype=dtype, device=device)
    if _is_on_a_gpu(weights):
        return weights
    # In Python's memory, like the rest of a checkpoint's records, they count in no step's peak.
    return torch.frombuffer(bytearray(weights.nbytes), dtype=dtype).copy_(weights)


def _is_on_a_gpu(tensor: Tensor) -> bool:
    return not tensor.is_cpu


@contextmanager
def _without_onednn() -> Iterator[None]:
    """On processors with bfloat16, oneDNN would copy the tensor that a product reads."""
    was_enabled = torch._C._get_mkldnn_enabled()
    try:
        torch._C._set_mkldnn_enabled(False)
        yield
    finally:
        if was_enabled:  # Otherwise another thread may be about to turn it on again.
            torch._C._set_mkldnn_enabled(True)


class _Unobserved:
    """Hides our operators from autocast, and from modes that would count or change them."""

    def __enter__(self) -> None:
        self._guards = [guard() for is_on, guard in _OBSERVERS if is_on()]
        for guard in self._guards:
            guard.__enter__()

    def __exit__(self, *error: Any) -> None:
        for guard in reversed(self._guards):
            guard.__exit__(*error)

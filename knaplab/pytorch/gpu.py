"""What a GPU and its allocator report. Nothing here waits for the device."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from knaplab.peak.catalogue import card_called
from knaplab.peak.checkpoints.device import CUDA_CONTEXT

# The default allocator also reports what tensors asked for, without its own rounding.
_STATISTICS = {"native": "requested_bytes", "cudaMallocAsync": "allocated_bytes"}


class Counters(NamedTuple):
    """The bytes of all tensors on a device: now, and at most since the statistics were reset."""

    current: int
    peak: int


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def kernels_on(device: torch.device) -> str:
    """Whose kernels run on a device, as a plan names them."""
    return "cuda" if is_gpu(device) else "cpu"


def home_of(parameters: Iterable[Tensor]) -> torch.device:
    """The GPU that holds some of a model's parameters, or else the CPU."""
    return next((each.device for each in parameters if each.is_cuda), torch.device("cpu"))


def card_of_model(model: nn.Module) -> str:
    """The name of the card that holds a model, or "" if that is no GPU of the catalogue."""
    device = home_of(model.parameters())
    return card_called(torch.cuda.get_device_name(device)) if is_gpu(device) else ""


def has_counters(device: torch.device) -> bool:
    """Whether a device's allocator keeps statistics. A CPU's and a plugged-in one do not."""
    return is_gpu(device) and torch.cuda.get_allocator_backend() in _STATISTICS


def counters(device: torch.device) -> Counters:
    name = _STATISTICS.get(torch.cuda.get_allocator_backend(), "allocated_bytes")
    statistic = torch.cuda.memory_stats_as_nested_dict(device)[name]["all"]
    return Counters(statistic["current"], statistic["peak"])


def has_fixed_segments() -> bool:
    """Whether the allocator cannot join or grow its segments, so that they fragment."""
    backend = torch.cuda.get_allocator_backend()
    if backend != "native":
        return backend not in _STATISTICS
    # The environment cannot tell: it may have been set too late, and Windows ignores it.
    return not any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def available_memory(device: torch.device, own: int) -> int:
    """The memory that is not taken by other processes, or by tensors beyond ``own`` bytes.

    It includes the CUDA context, which a plan's reserve counts.
    """
    free, total = torch.cuda.mem_get_info(device)
    if not has_counters(device):
        return int(min(total, free + own))
    elsewhere = max(0, total - free - torch.cuda.memory_reserved(device) - CUDA_CONTEXT)
    foreign = max(0, counters(device).current - own)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    return int(min(total - elsewhere, allowed + CUDA_CONTEXT) - foreign)


def free_bytes(device: torch.device) -> int:
    """What new tensors could take now, in the allocator's cache and outside it."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(torch.cuda.mem_get_info(device)[0] + cached)


def gradient_bytes_on(device: torch.device, parameters: Iterable[Tensor]) -> int:
    return bytes_on(device, (each.grad for each in parameters if each.grad is not None))


def bytes_on(device: torch.device, tensors: Iterable[Tensor]) -> int:
    """The bytes of those tensors that are on a device. A sharded one counts as its own shard."""
    shards = (getattr(each, "_local_tensor", each) for each in dict.fromkeys(tensors))
    return sum(t.nbytes for t in shards if t.device == device and t.layout == torch.strided)


def warm_up(device: torch.device) -> None:
    """Have cuBLAS allocate the workspaces that it keeps, for this thread and for autograd's."""

    def multiplied(matrix: Tensor) -> Tensor:
        return functional.linear(matrix, matrix, matrix[0]).mm(matrix).to(matrix.dtype)

    with torch.enable_grad():
        ones = torch.ones(8, 8, device=device, requires_grad=True)
        ones.register_hook(multiplied)
        multiplied(ones).sum().backward()


@contextmanager
def leaving_no_mark(model: nn.Module) -> Iterator[None]:
    """Afterwards, give back the memory that was cached, and restore the peak statistics."""
    if not has_counters(device := home_of(model.parameters())):
        yield
        return
    peak = counters(device).peak
    try:
        yield
    finally:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
        with suppress(torch.OutOfMemoryError):  # A peak cannot be set, only reached again.
            torch.empty(max(0, peak - counters(device).current), dtype=torch.uint8, device=device)
        torch.cuda.empty_cache()

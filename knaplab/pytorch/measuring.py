"""Measure the memory that real work allocates."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from knaplab.errors import InvalidProblem
from knaplab.pytorch import internals, stand_ins
from knaplab.pytorch.outputs import loss_of


def measure_peak(step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> int:
    """Return the bytes at the peak of one real forward and backward pass of ``step``.

    The peak counts gradients and outputs, but not what existed before: parameters, inputs and
    optimizer state. A first pass, which may compile, is not counted. Gradients, buffers and the
    random state are left as they were. On CUDA this resets PyTorch's peak statistics.

    Parameters
    ----------
    step
        A module or a function, compiled or not. It may return a loss, tensors (which are summed)
        or a Hugging Face output.
    """
    if not callable(step):
        raise TypeError(f"step is {step!r:.60}: give a torch.nn.Module or a function.")
    tensors = stand_ins.tensors_of(step, (args, kwargs))
    before: dict[Tensor, Tensor | None] = {}
    buffers = [b for module in stand_ins.modules_of(step) for b in module.buffers(recurse=False)]
    contents = [buffer.clone() for buffer in buffers]

    def train() -> None:
        output = step(*args, **kwargs)
        loss = loss_of(output)
        # The leaves are read off the graph, which reaches those that a function only closes over.
        for leaf in _leaves_under(loss):
            before.setdefault(leaf, leaf.grad)
            leaf.grad = None
        loss.backward()

    try:
        with keeping_random_state(device_of(tensors)), torch.enable_grad():
            train()
            for leaf in before:
                leaf.grad = None
            return peak_of(train, device_of([*tensors, *before]))
    finally:
        for leaf, gradient in before.items():
            leaf.grad = gradient
        with torch.no_grad():
            for buffer, content in zip(buffers, contents, strict=True):
                if not torch.equal(buffer, content):
                    buffer.copy_(content)


def _leaves_under(loss: Tensor) -> list[Tensor]:
    """The tensors whose ``grad`` a backward pass from this loss would fill."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return [node.variable for node in seen if hasattr(node, "variable")]


def peak_of(run: Callable[[], object], device: torch.device) -> int:
    """The high-water mark of the tensor memory that a call allocates on a device."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    if internals.is_profiling():
        raise InvalidProblem(
            "Measuring a peak on the CPU needs PyTorch's profiler, and one is already running: "
            "make this call before you start yours."
        )
    return max(itertools.accumulate(internals.cpu_allocations(run), initial=0))


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    """The one device whose memory a step fills. Beside a GPU, the CPU does not count."""
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise InvalidProblem(
            f"The step has tensors on {', '.join(sorted(map(str, devices)))}: a peak can be "
            "measured only on the CPU or on one CUDA device."
        )
    return devices.pop() if devices else torch.device("cpu")


def keeping_random_state(device: torch.device) -> AbstractContextManager[Any]:
    """Undo the draws that are made meanwhile."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])

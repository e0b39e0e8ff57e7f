"""Measure the memory and the time of real steps."""

import gc
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from knaplab.errors import InvalidProblem
from knaplab.pytorch import gpu, stand_ins
from knaplab.pytorch.private.eager import cpu_allocations, is_profiling, tensors_in

# The profiler misses a tensor that one of gloo's threads happens to free, and then reads high.
_TRIES_BESIDE_GLOO = 7


def loss_of(output: Any) -> torch.Tensor:
    """Return the output's own loss, or else the sum of its tensors that need gradients."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    parts = [part for part in tensors_in(output if own is None else own) if part.requires_grad]
    if not parts:
        raise InvalidProblem(
            "Nothing that the model returned needs a gradient, so there is no backward pass. "
            "Return a loss, a tensor or a Hugging Face output, with gradients enabled."
        )
    first, *others = (part.sum() if part.ndim else part for part in parts)
    return sum(others, first)


def measure_peak(
    step: Callable[..., Any], /, *args: Any, accumulate: bool = False, **kwargs: Any
) -> int:
    """Return the bytes at the peak of one real forward and backward pass of ``step``.

    The peak counts gradients and outputs, but not what existed before: parameters, inputs and
    optimizer state. A first pass, which may compile, is not counted. Gradients, buffers and the
    random state are left as they were. On CUDA this resets PyTorch's peak statistics.

    Parameters
    ----------
    step
        A module or a function, compiled or not. It may return a loss, tensors (which are summed)
        or a Hugging Face output.
    accumulate
        Measure two passes with no ``zero_grad`` between them.
    """
    if not callable(step):
        raise TypeError(f"step is {step!r:.60}: give a torch.nn.Module or a function.")
    tensors = stand_ins.tensors_of(step, (args, kwargs))
    before: dict[Tensor, Tensor | None] = {}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in stand_ins.modules_of(step)
        for name, buffer in module.named_buffers(recurse=False)
    ]

    def forward() -> tuple[Any, Tensor]:
        output = step(*args, **kwargs)
        return output, loss_of(output)

    def train() -> None:
        for _ in range(2 if accumulate else 1):
            _output, loss = forward()
            loss.backward()

    def warm_up() -> None:
        _, loss = forward()
        # The graph has the leaves that a function closes over. `tensors` has FSDP2's shards.
        leaves = [node.variable for node in graph_of(loss) if hasattr(node, "variable")]
        for leaf in (*leaves, *(tensor for tensor in tensors if tensor.is_leaf)):
            before.setdefault(leaf, leaf.grad)
            leaf.grad = None
        loss.backward()

    try:
        with keeping_random_state(device_of(tensors)), torch.enable_grad():
            warm_up()
            device, peaks = device_of([*tensors, *before]), []
            for _ in range(_TRIES_BESIDE_GLOO if device.type == "cpu" and is_distributed() else 1):
                for leaf in before:
                    leaf.grad = None
                peaks.append(peak_of(train, device))
            return min(peaks)
    finally:
        for leaf, gradient in before.items():
            leaf.grad = gradient
        with torch.no_grad():
            for module, name, buffer, content in buffers:
                setattr(module, name, buffer)
                if not torch.equal(buffer, content):
                    buffer.copy_(content)


def graph_of(*losses: Tensor) -> set[Any]:
    """The nodes that a backward pass from these losses would run."""
    seen: set[Any] = set()
    waiting: list[Any] = [loss.grad_fn for loss in losses]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return seen


@contextmanager
def _no_collection() -> Iterator[None]:
    """Pause the collector. Older garbage that it freed would be subtracted from the peak."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_no_collection()
def peak_of(run: Callable[[], object], device: torch.device) -> int:
    """The high-water mark of the tensor memory that a call allocates on a device."""
    if gpu.is_gpu(device):
        torch.cuda.reset_peak_memory_stats(device)
        before = gpu.counters(device).current
        run()
        return gpu.counters(device).peak - before
    if is_profiling():
        raise InvalidProblem(
            "Measuring a peak on the CPU needs PyTorch's profiler, and one is already running: "
            "make this call before you start yours."
        )
    return max(itertools.accumulate(cpu_allocations(run), initial=0))


def device_of(tensors: Iterable[Tensor]) -> torch.device:
    """The one device whose memory a step fills. Beside a GPU, the CPU does not count."""
    devices = {tensor.device for tensor in tensors} - {torch.device("cpu")}
    if len(devices) > 1 or any(device.type != "cuda" for device in devices):
        raise unsupported(devices)
    return devices.pop() if devices else torch.device("cpu")


def unsupported(devices: Iterable[torch.device]) -> InvalidProblem:
    """The error for a step on several GPUs, or on another kind of accelerator."""
    names = sorted(map(str, devices))
    advice = (
        "Move the model to the CPU (a trainer takes use_cpu=True), or leave knaplab out and use "
        "the model's own checkpointing."
    )
    if all(name.startswith("cuda") for name in names):
        advice = (
            "Load the model with device_map={'': 0}, which TRL's trainers take in "
            "model_init_kwargs. If it needs several GPUs, load it with device_map=None and shard "
            "it with FSDP2 under torchrun."
        )
    return InvalidProblem(
        f"The step runs on {', '.join(names)}, and memory can be planned and measured only on the "
        f"CPU or on one CUDA device. {advice}"
    )


def keeping_random_state(device: torch.device) -> AbstractContextManager[Any]:
    """Restore the random state afterwards."""
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    """The time of a call, with all the work that it queues on a GPU."""

    def wait() -> None:
        if gpu.is_gpu(device):
            torch.cuda.synchronize(device)

    wait()
    began = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - began


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()

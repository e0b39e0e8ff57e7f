"""What a device holds besides the step: weights, optimizer state, and a reserve."""

from typing import NamedTuple

from knaplab.peak.checkpoints.memory import Loop
from knaplab.peak.checkpoints.optimizers import Optimizer
from knaplab.peak.checkpoints.record import Record
from knaplab.units import format_size

RESERVE_SHARE = 0.05  # For the allocator's fragmentation.
CUDA_CONTEXT = 750 * 10**6  # For the context and the libraries' own memory.
NCCL_BUFFERS = 500 * 10**6  # For the collectives between GPUs.


class Device(NamedTuple):
    """The bytes on one device that no choice of checkpoints changes.

    Attributes
    ----------
    others
        Buffers, the batch, and DistributedDataParallel's buckets.
    update
        The gradients and the optimizer's temporaries, which take the step's place while it updates.
    """

    memory: int
    weights: int
    optimizer_state: int
    others: int
    update: int
    reserve: int

    @property
    def resident(self) -> int:
        return self.weights + self.optimizer_state + self.others

    @property
    def room(self) -> int:
        """What is left for the step's peak, or for the update."""
        return self.memory - self.reserve - self.resident

    def tensor_bytes(self, peak: int) -> int:
        """The most that all tensors take together, without the reserve."""
        return self.resident + max(peak, self.update)

    def words(self, peak: int) -> str:
        return (
            f"{format_size(self.tensor_bytes(peak))} of tensors and a reserve of "
            f"{format_size(self.reserve)}, in {format_size(self.memory)}"
        )


def device_for(
    record: Record, memory: int, optimizer: Optimizer, loop: Loop, *, is_replicated: bool = False
) -> Device:
    gradients, shards = record.gradient_bytes, loop.shards
    is_alone = shards == 1 and not is_replicated
    others = int(record.sizes.resident.sum()) - record.weight_bytes
    return Device(
        memory,
        weights=record.weight_bytes // shards,
        optimizer_state=optimizer.state_bytes(record) // shards,
        others=others + (gradients if is_replicated else 0),
        update=(gradients + optimizer.temporary_bytes(record)) // shards,
        reserve=reserve_of(memory, record.structure.device, is_alone=is_alone),
    )


def reserve_of(memory: int, kernels: str, *, is_alone: bool = True) -> int:
    """What tensors cannot use of a device. ``kernels`` is "cuda" or "cpu"."""
    libraries = CUDA_CONTEXT + NCCL_BUFFERS * (not is_alone)
    return int(RESERVE_SHARE * memory) + libraries * (kernels == "cuda")

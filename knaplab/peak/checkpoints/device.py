"""What a device holds besides the step: weights, optimizer state, and a reserve."""

from typing import NamedTuple

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.memory import Loop
from knaplab.peak.checkpoints.record import Record

RESERVE_SHARE = 0.05  # For the allocator's fragmentation.
CUDA_CONTEXT = 750 * 10**6  # For the context and the libraries' own memory.


class Optimizer(NamedTuple):
    """An optimizer's memory, in copies of the trainable parameters.

    Attributes
    ----------
    state
        The copies that it keeps.
    together
        The temporary copies in a step that updates all parameters at once, as on a GPU.
    one_by_one
        The temporary copies of a single parameter in a step that takes them in turn.
    state_width
        The bytes of each number of its state, where that is not the parameter's own.
    is_batched
        Whether it updates all parameters at once. None is PyTorch's default: only on a GPU.
    """

    label: str
    state: float
    together: float
    one_by_one: float
    state_width: int | None = None
    is_batched: bool | None = None


OPTIMIZERS = {
    "adamw": Optimizer("AdamW", 2, 1, 2),
    "adamw-fused": Optimizer("AdamW, fused", 2, 0, 0),
    "adamw-8bit": Optimizer("AdamW, 8-bit", 2, 0, 0, state_width=1),
    "adam": Optimizer("Adam", 2, 1, 2),
    "rmsprop": Optimizer("RMSprop", 1, 1, 1),
    "adagrad": Optimizer("Adagrad", 1, 2, 1),
    "sgd-momentum": Optimizer("SGD with momentum", 1, 0, 0),
    "sgd": Optimizer("SGD", 0, 0, 0),
}


def optimizer_named(name: str) -> Optimizer:
    """Look up a name, in any letter case or in the Trainer's spelling, such as adamw_torch."""
    key = name.strip().lower().replace("_", "-").replace("-torch", "").replace("-bnb", "")
    if key not in OPTIMIZERS:
        raise InvalidProblem(f"optimizer is {name!r:.60}: choose from {', '.join(OPTIMIZERS)}.")
    return OPTIMIZERS[key]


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


def device_for(
    record: Record, memory: int, optimizer: Optimizer, loop: Loop, *, is_replicated: bool = False
) -> Device:
    structure, shards = record.structure, loop.shards
    gradients, trained = record.gradient_bytes, record.sizes.resident[structure.resident_trains]
    copy = gradients
    if optimizer.state_width:
        copy = optimizer.state_width * record.parameters(trainable=True)
    is_gpu = structure.device == "cuda"
    if is_gpu if optimizer.is_batched is None else optimizer.is_batched:
        temporary = optimizer.together * gradients
    else:
        # The last temporary of one parameter is still alive while the next one's are made.
        before = np.concatenate(([0], trained[:-1])) * bool(optimizer.one_by_one)
        temporary = (optimizer.one_by_one * trained + before).max(initial=0)
    others = int(record.sizes.resident.sum()) - record.weight_bytes
    return Device(
        memory,
        weights=record.weight_bytes // shards,
        optimizer_state=int(optimizer.state * copy) // shards,
        others=others + (gradients if is_replicated else 0),
        update=int(gradients + temporary) // shards,
        reserve=int(RESERVE_SHARE * memory) + (CUDA_CONTEXT if is_gpu else 0),
    )

"""What a device holds besides the step: weights, optimizer state and a reserve."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.trace import OUTSIDE, Trace
from knaplab.units import Integers, Mask, format_size

RESERVE_SHARE = 0.05  # For the allocator's fragmentation.
# Without expandable segments, published runs took a median 16% more than their tensors.
FIXED_SEGMENTS_SHARE = 0.15
EXPANDABLE = "PYTORCH_ALLOC_CONF=expandable_segments:True"
ONLY_TENSORS = "On a CPU that counts tensors only: the process takes more."
CUDA_CONTEXT = 750 * 10**6  # For the context and the libraries' own memory.
NCCL_BUFFERS = 500 * 10**6  # For the collectives between GPUs.
# The fewest elements of a tensor whose state bitsandbytes quantises, and of one that it pages.
_LEAST_QUANTISED, LEAST_PAGED = 4096, 100_000
_SCALE_BYTES = 4 / 256  # It keeps a float32 scale for each 256 quantised numbers.
_FLOAT32 = 4
PAGED = "Paged optimizer state is not counted, as on a GPU. On a CPU, bitsandbytes pages nothing."


class Residents(NamedTuple):
    """The tensors that exist before a step, and the kernels that run it ("cuda" or "cpu").

    ``trained`` has the bytes of each trained parameter, and ``widths`` the bytes of one of its
    elements. Those and ``is_embedding`` matter only to optimizers with a ``state_width``.
    """

    kernels: str
    weights: int
    others: int
    trained: Integers
    widths: Integers | int = 1
    is_embedding: Mask | bool = False

    @classmethod
    def of(cls, trace: "Trace | Residents") -> "Residents":
        if isinstance(trace, Residents):
            return trace
        structure, sizes, weights = trace.structure, trace.sizes.resident, trace.weight_bytes
        trains = structure.resident_trains
        parameters = sizes[trains], structure.resident_width[trains], _are_embeddings(trace)
        return cls(structure.device, weights, int(sizes.sum()) - weights, *parameters)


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
        The bytes of each number of its state, where that is not the parameter's own. Such an
        optimizer computes in float32.
    is_batched
        Whether it updates all parameters at once. None is PyTorch's default: only on a GPU.
    is_paged
        Whether the state of large tensors is kept in the host's memory.
    measured_state
        The bytes of its state for one model, where they were measured.
    """

    label: str
    state: float
    together: float
    one_by_one: float
    state_width: int | None = None
    is_batched: bool | None = None
    is_paged: bool = False
    measured_state: int | None = None

    def state_bytes(self, model: Trace | Residents) -> int:
        if self.measured_state is not None:
            return self.measured_state
        model = Residents.of(model)
        counts = model.trained // model.widths
        each = np.full(len(counts), self.state_width or model.widths, np.float64)
        if self.state_width == 1:  # The Trainer keeps the state of embeddings in float32.
            is_wide = (counts < _LEAST_QUANTISED) | model.is_embedding
            each = np.where(is_wide, _FLOAT32, 1 + _SCALE_BYTES)
        is_on_device = (counts < LEAST_PAGED) | (not self.is_paged)
        return int(self.state * (counts * each)[is_on_device].sum())

    def temporary_bytes(self, model: Residents) -> int:
        sizes, widths = model.trained, model.widths
        if model.kernels == "cuda" if self.is_batched is None else self.is_batched:
            return int(self.together * int(sizes.sum()))
        if self.state_width:  # It also widens a narrower parameter and its gradient.
            copies = self.one_by_one + 2 * (widths < _FLOAT32)
            return int((copies * _FLOAT32 * (sizes // widths)).max(initial=0))
        # The last temporary of one parameter is still alive while the next one's are made.
        before = np.concatenate(([0], sizes[:-1])) * min(1, self.one_by_one)
        return int((self.one_by_one * sizes + before).max(initial=0))


def _are_embeddings(trace: Trace) -> Mask:
    """Find the trained parameters that are embeddings, by the sizes of their gradients."""
    structure, trains = trace.structure, trace.structure.resident_trains
    is_made = np.array(structure.ops)[structure.born] == "embedding_dense_backward"
    unmatched = Counter(trace.sizes.tensor[is_made].tolist())
    sizes = trace.sizes.resident[trains].tolist()
    found = np.zeros(len(sizes), np.bool_)
    for number in np.argsort(structure.resident_block[trains] != OUTSIDE, kind="stable"):
        found[number] = unmatched[sizes[number]] > 0
        unmatched[sizes[number]] -= 1
    return found


# bitsandbytes's optimizers. On a GPU they update in place, so the temporaries are a CPU's.
_IN_FIXED_WIDTH = {
    "adamw-8bit": Optimizer("AdamW, 8-bit", 2, 0, 5.1, state_width=1),
    "adamw-32bit": Optimizer("AdamW, 32-bit", 2, 0, 3.1, state_width=4),
    "lion-8bit": Optimizer("Lion, 8-bit", 1, 0, 5.1, state_width=1),
    "lion-32bit": Optimizer("Lion, 32-bit", 1, 0, 3.1, state_width=4),
    "ademamix-8bit": Optimizer("AdEMAMix, 8-bit", 3, 0, 9.3, state_width=1),
    "ademamix-32bit": Optimizer("AdEMAMix, 32-bit", 3, 0, 4.1, state_width=4),
}
OPTIMIZERS = {
    "adamw": Optimizer("AdamW", 2, 1, 2),
    "adamw-fused": Optimizer("AdamW, fused", 2, 0, 0),
    "adam": Optimizer("Adam", 2, 1, 2),
    # It keeps a row and a column for each matrix. This is for sides of 1,000 or more.
    "adafactor": Optimizer("Adafactor", 0.002, 0, 3.1, state_width=4, is_batched=False),
    "rmsprop": Optimizer("RMSprop", 1, 1, 1),
    "rmsprop-8bit": Optimizer("RMSprop, 8-bit", 1, 0, 3.1, state_width=1),
    "rmsprop-32bit": Optimizer("RMSprop, 32-bit", 1, 0, 3.1, state_width=4),
    "adagrad": Optimizer("Adagrad", 1, 2, 1),
    "sgd-momentum": Optimizer("SGD with momentum", 1, 0, 0),
    "sgd": Optimizer("SGD", 0, 0, 0),
    **_IN_FIXED_WIDTH,
    **{
        f"paged-{name}": each._replace(label=f"{each.label}, paged", is_paged=True)
        for name, each in _IN_FIXED_WIDTH.items()
    },
}
_SHORT_NAMES = {"ademamix": "ademamix-32bit", "rmsprop-bnb": "rmsprop-32bit"}


def optimizer_named(name: str) -> Optimizer:
    """Look up a name, in any letter case or in the Trainer's spelling, such as adamw_torch."""
    key = name.strip().lower().replace("_", "-")
    key = _SHORT_NAMES.get(key, key).replace("-torch", "").replace("-bnb", "")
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

    def total(self, peak: int) -> int:
        """The memory that a step with this peak needs, reserve included."""
        return self.tensor_bytes(peak) + self.reserve

    def words(self, peak: int, kernels: str = "cuda") -> str:
        return (
            f"{format_size(self.tensor_bytes(peak))} of tensors and a reserve of "
            f"{format_size(self.reserve)}, in {format_size(self.memory)}"
        ) + f". {ONLY_TENSORS}" * (kernels == "cpu")


def device_for(
    model: Trace | Residents,
    memory: int,
    optimizer: Optimizer,
    loop: Loop,
    *,
    is_replicated: bool = False,
    share: float = RESERVE_SHARE,
) -> Device:
    """Total a device, for ``memory=``, `knaplab fit` and both of the planner's tabs."""
    model, shards = Residents.of(model), loop.shards
    gradients = int(model.trained.sum())
    libraries = CUDA_CONTEXT + (NCCL_BUFFERS if shards > 1 or is_replicated else 0)
    return Device(
        memory,
        weights=model.weights // shards,
        optimizer_state=optimizer.state_bytes(model) // shards,
        others=model.others + (gradients if is_replicated else 0),
        update=(gradients + optimizer.temporary_bytes(model)) // shards,
        reserve=int(share * memory) + (libraries if model.kernels == "cuda" else 0),
    )

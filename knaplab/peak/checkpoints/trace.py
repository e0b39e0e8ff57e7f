"""The trace of one eager forward and backward pass.

Its operations are those that allocate or write, numbered in order. Its tensors are the storages
that the step allocates. A tensor is alive from the operation at which it is ``born`` up to the one
at which it ``dies``, when Python drops it. What autograd saves for longer is listed separately.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knaplab.peak.checkpoints.prices import CPU, Prices, Work
from knaplab.units import Integers, Mask

OUTSIDE = -1  # The block or call of anything that is outside all blocks.
ON_DATA = "The model reads its data, so it was traced on this batch's values."
ESTIMATED = "Some kernels' own scratch memory is estimated, not measured."


class Elements(NamedTuple):
    """The elements of the largest tensor that enters a module in a forward pass, and of all."""

    largest: int = 0
    total: int = 0


InputSizes = dict[str, Elements]  # By a module's path, with * for each number.
RESULTS = "(results)"  # In place of a path: what the operators make, in the loss too.


def largest_of(*passes: InputSizes | None) -> InputSizes:
    largest: InputSizes = {}
    for kind, elements in (pair for sizes in passes for pair in (sizes or {}).items()):
        largest[kind] = Elements(*map(max, elements, largest.get(kind, elements)))
    return largest


class Block(NamedTuple):
    """A module that may be checkpointed.

    Attributes
    ----------
    buffers
        Its own tensors that it writes to, which recomputation must not write again.
    arguments
        The name and the number of dimensions of each tensor that it is called with.
    """

    path: str
    can_checkpoint: bool
    buffers: tuple[str, ...]
    arguments: tuple[tuple[str, int], ...]


class Call(NamedTuple):
    """One run of a block.

    Attributes
    ----------
    start, stop, end
        Its operations run from start to end. Recomputation stops at the last saved tensor.
    replay
        The backward operation before which it would be recomputed, or -1 if it never is.
    inputs
        The tensors that a checkpoint would keep.
    """

    block: int
    start: int
    stop: int
    end: int
    replay: int
    inputs: tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Structure:
    """The part of a trace that stays the same when the batch grows.

    Attributes
    ----------
    modules, ops, dispatches, is_savable
        Each operation's module and operator, the number of operator calls since the one before
        (views included), and whether a selective checkpoint may save its results.
    backward_start
        The first operation of the backward pass.
    saved, saver, released
        For each tensor that autograd saves: the tensor, the call that saves it, and its release.
    gradients, accumulated
        The tensors that become parameters' gradients, and the operations at which they do.
    resident_block, resident_width, resident_trains
        For each tensor that exists before the step: its block, the bytes of an element if it is a
        parameter (else 0), and whether it gets a gradient.
    digest
        Of the model's module paths and classes.
    """

    device: str
    autocast: str
    digest: str
    blocks: tuple[Block, ...]
    calls: tuple[Call, ...]
    modules: tuple[str, ...]
    ops: tuple[str, ...]
    dispatches: Integers
    is_savable: Mask
    backward_start: int
    born: Integers
    dies: Integers
    saved: Integers
    saver: Integers
    released: Integers
    gradients: Integers
    accumulated: Integers
    resident_block: Integers
    resident_width: Integers
    resident_trains: Mask


class Sizes(NamedTuple):
    """The part of a trace that depends on the batch's size.

    Attributes
    ----------
    flops, moved, drawn, workspace
        For each operation: its FLOPs, the bytes that it reads and writes, the random numbers it
        draws, and the bytes that it holds only while it runs.
    overhead
        For each block, the bytes of random state and attributes that a checkpoint of it keeps.
    dimensions
        The largest shapes of the blocks' arguments, end to end.
    """

    tensor: Integers
    flops: Integers
    moved: Integers
    drawn: Integers
    workspace: Integers
    resident: Integers
    overhead: Integers
    dimensions: Integers


class Trace(NamedTuple):
    """One traced step.

    Attributes
    ----------
    notes
        What it assumes.
    other
        The same step without padding, or with it, if that runs other kernels. A plan serves both.
    allowance
        The bytes by which real steps were measured to exceed their traces.
    prices
        Those of the device that runs it.
    repeats
        For each operation, the chunks or tiles that it stands for, where ``structure`` counts one.
    """

    structure: Structure
    sizes: Sizes
    title: str = ""
    notes: tuple[str, ...] = ()
    inputs: InputSizes | None = None
    other: "Trace | None" = None
    allowance: int = 0
    prices: Prices = CPU
    repeats: Integers | int = 1

    @property
    def dispatches(self) -> Integers:
        return self.structure.dispatches * self.repeats

    @property
    def kernel_times(self) -> Integers:
        """Each operation's nanoseconds on the device: what saving its result would spare."""
        sizes, prices = self.sizes, self.prices
        times = sizes.flops * prices.flop + sizes.moved * prices.byte + sizes.drawn * prices.draw
        rounded: Integers = np.ceil(times).astype(np.int64)
        return rounded

    @property
    def work(self) -> Work:
        """That of the whole step, with no checkpoints."""
        host = self.prices.dispatch * int(self.dispatches.sum())
        return Work(int(self.kernel_times.sum()), host)

    @property
    def forward_flops(self) -> int:
        return sum(self.sizes.flops[: self.structure.backward_start].tolist())

    @property
    def weight_bytes(self) -> int:
        return int(self.sizes.resident.dot(self.structure.resident_width > 0))

    @property
    def gradient_bytes(self) -> int:
        return int(self.sizes.resident.dot(self.structure.resident_trains))

    def parameters(self, *, trainable: bool = False) -> int:
        """How many numbers the parameters hold."""
        width = self.structure.resident_width
        chosen = self.structure.resident_trains if trainable else width > 0
        return int((self.sizes.resident[chosen] // width[chosen]).sum())


def digest_from(classes: Sequence[str], attention: str) -> str:
    """Hash an architecture. ``classes`` has a line with each module's path and class."""
    return hashlib.sha256("\n".join([*classes, attention]).encode()).hexdigest()[:16]

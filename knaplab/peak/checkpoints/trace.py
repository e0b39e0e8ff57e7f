"""One eager forward and backward pass, as a structure and the sizes that fill it.

A *moment* is an operation that allocates or writes. A *tensor* is a storage that the step
allocates. It is alive from the moment that makes it up to, but not including, the one that it
``dies`` at. That is when Python lets go of it: what autograd keeps is listed apart, as *saves*.

What recomputing costs, in nanoseconds. The prices are fixed, so every process plans alike.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from knaplab.units import Integers, Mask

OUTSIDE = -1  # In place of a block or a call.
ON_DATA = "The model reads its data, so it was traced on this batch's values."
ESTIMATED = "Some kernels' own scratch memory is estimated, not measured."


class Block(NamedTuple):
    """A module that may be checkpointed.

    Attributes
    ----------
    buffers
        The tensors of its own that it writes to, which recomputing must not write again.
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
    start, stop
        The moments that recomputing repeats. It stops once the last saved tensor is made.
    replay
        The moment of the backward pass at which it would be recomputed, or -1 if it never is.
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
    """What stays the same when a batch grows.

    Attributes
    ----------
    modules, ops, dispatches, is_savable
        Each moment's module and operator, the operators called since the moment before (views are
        no moments), and whether a checkpoint's policy may save its results.
    backward_start
        The first moment of the backward pass.
    saved, saver, released
        Each save's tensor, the call that made it, and the moment that autograd lets go.
    gradients, accumulated
        The tensors that become parameters' gradients, and the moments at which they do.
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
    """Every number that depends on the batch.

    Attributes
    ----------
    flops, moved, drawn, workspace
        For each moment: its FLOPs, the bytes that it reads and writes, the random numbers that it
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
    """``notes`` say what the record leaves out or assumes. For ``load``, see `StepSignature`."""

    structure: Structure
    sizes: Sizes
    title: str = ""
    notes: tuple[str, ...] = ()
    load: int = 0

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
    """``classes`` has a line with the path and the class of each module."""
    return hashlib.sha256("\n".join([*classes, attention]).encode()).hexdigest()[:16]


class Prices(NamedTuple):
    """Nanoseconds for a FLOP, a byte read or written, a random number and an operator's call.

    ``policy`` is the extra for each call under a selective checkpoint, in each of its two passes.
    """

    flop: float
    byte: float
    draw: float
    dispatch: int
    policy: int


PRICES = {
    "cpu": Prices(flop=1 / 50, byte=1 / 20, draw=5, dispatch=1000, policy=1000),
    "cuda": Prices(flop=1 / 200_000, byte=1 / 1500, draw=0, dispatch=1000, policy=1000),
}


def kernel_times(trace: Trace) -> Integers:
    """Each moment's time without its dispatch: what saving its result would spare."""
    sizes, prices = trace.sizes, PRICES[trace.structure.device]
    times = sizes.flops * prices.flop + sizes.moved * prices.byte + sizes.drawn * prices.draw
    rounded: Integers = np.ceil(times).astype(np.int64)
    return rounded


def step_time(trace: Trace) -> int:
    """A whole step's time, with no checkpoints."""
    dispatches = int(trace.structure.dispatches.sum())
    return int(kernel_times(trace).sum()) + PRICES[trace.structure.device].dispatch * dispatches

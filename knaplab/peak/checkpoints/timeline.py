"""A step's timeline: a position for each operation, and one more for each that may be recomputed.

Every use of memory is then an interval of positions, whose ends do not depend on any size.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from knaplab.peak.checkpoints.trace import Structure, Trace
from knaplab.units import Integers, Mask

# A copy of the runtime's, which imports torch, and which cannot import from here.
FUSED_ATTENTION = re.compile(
    r"\b(_scaled_dot_product_(flash|efficient|cudnn|fused)_attention(_for_cpu|_overrideable)?"
    r"|_flash_attn(_varlen)?_forward)$"
)


class Item(NamedTuple):
    """What a selective checkpoint can save under one name: the operations and their results."""

    operations: list[int]
    tensors: list[int]


class Span(NamedTuple):
    """Where one call of a block lies on the timeline.

    Attributes
    ----------
    first, recomputation, done
        Its first position, those of its recomputation, and where autograd releases all it saved.
    copies
        For each tensor that recomputation makes again, the interval in which that copy lives.
    items
        By the name that a selective checkpoint knows them by, "module:operator".
    """

    first: int
    recomputation: range
    done: int
    copies: dict[int, tuple[int, int]]
    items: dict[str, Item]


class Timeline:
    """A structure's events as positions. ``of_operation`` maps an operation to its position."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        widths = np.ones(len(structure.ops), np.int64)
        for call in structure.calls:
            if call.replay >= 0:
                widths[call.replay] += call.stop - call.start
        self.of_operation: Integers = np.concatenate(([0], widths.cumsum()))
        self.count = int(self.of_operation[-1])
        self.backward_start = int(self.of_operation[structure.backward_start])
        self.born, self.dies = self.of_operation[structure.born], self.of_operation[structure.dies]
        self.released = self.of_operation[structure.released]
        self.spans = [self._span(number) for number in range(len(structure.calls))]
        # Where the workspaces and the overheads begin in `amounts_of`.
        self.workspaces = len(structure.born)
        self.overheads = self.workspaces + len(structure.ops)

    def saves(self, chosen: Mask) -> dict[int, int]:
        """Some of autograd's saved tensors, each with the position until which it is held."""
        order = self.released[chosen].argsort()
        tensors, until = self.structure.saved[chosen][order], self.released[chosen][order]
        return dict(zip(tensors.tolist(), until.tolist(), strict=True))

    def _span(self, number: int) -> Span:
        structure, call = self.structure, self.structure.calls[number]
        first, mine = int(self.of_operation[call.start]), structure.saver == number
        done = int(self.released[mine].max(initial=first))
        if call.replay < 0:
            return Span(first, range(0), done, {}, {})
        position = int(self.of_operation[call.replay])
        begin, middle, end = np.searchsorted(structure.born, (call.start, call.stop, call.end))
        born = position + structure.born[begin:middle] - call.start
        dies = position + np.minimum(structure.dies[begin:middle], call.stop) - call.start
        needed = mine & (structure.saved >= begin) & (structure.released > call.replay)
        np.maximum.at(dies, structure.saved[needed] - begin, self.released[needed])
        copies = dict(enumerate(zip(born.tolist(), dies.tolist(), strict=True), start=int(begin)))

        path = structure.blocks[call.block].path
        operations, made, unsavable = defaultdict(list), defaultdict(list), set()
        for operation in range(call.start, call.end):
            module = structure.modules[operation].removeprefix(path).lstrip(".")
            operations[name := item_name(f"{module}:{structure.ops[operation]}")].append(operation)
            if not structure.is_savable[operation]:
                unsavable.add(name)
        named = {operation: name for name, own in operations.items() for operation in own}
        for tensor in range(begin, end):
            made[named[int(structure.born[tensor])]].append(tensor)
        items = {
            name: Item([operation for operation in own if operation < call.stop], made[name])
            for name, own in operations.items()
            if name not in unsavable and own[0] < call.stop
        }
        return Span(first, range(position, position + call.stop - call.start), done, copies, items)


def item_name(name: str) -> str:
    """Each device has its own operator for fused attention. A plan has one name for them all."""
    return FUSED_ATTENTION.sub("_scaled_dot_product_flash_attention", name)


@lru_cache(maxsize=32)
def timeline_of(structure: Structure) -> Timeline:
    return Timeline(structure)


def amounts_of(trace: Trace) -> Integers:
    """The bytes of all tensors, workspaces and overheads, in one array that intervals index."""
    return np.concatenate([trace.sizes.tensor, trace.sizes.workspace, trace.sizes.overhead])

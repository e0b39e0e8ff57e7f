"""A step's moments, spread out to leave a *slot* for each operation that a block could repeat.

Every use of memory is then an interval of these *points*, whose ends do not depend on any size.
"""

import re
from collections import defaultdict
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from knaplab.peak.arrays import Ints, Mask
from knaplab.peak.checkpoints.record import Record, Structure

# The same as in plain/recompute.py, which is exported and so cannot import it.
FUSED_ATTENTION = re.compile(
    r"\b(_scaled_dot_product_(flash|efficient|cudnn|fused)_attention(_for_cpu|_overrideable)?"
    r"|_flash_attn(_varlen)?_forward)$"
)


class Item(NamedTuple):
    """What saving one name covers: the moments that it spares, and the tensors that it keeps."""

    moments: list[int]
    tensors: list[int]


class Span(NamedTuple):
    """A call on the points.

    Attributes
    ----------
    first, slots, done
        Its first point, its slots, and the point at which autograd has let go of all its saves.
    remade
        For each tensor that recomputing makes again, the points between which that copy lives.
    items
        By the name that a selective checkpoint knows them by, "module:operator".
    """

    first: int
    slots: range
    done: int
    remade: dict[int, tuple[int, int]]
    items: dict[str, Item]


class Points:
    """A structure's events, as points."""

    def __init__(self, structure: Structure) -> None:
        self.structure = structure
        widths = np.ones(len(structure.ops), np.int64)
        for call in structure.calls:
            if call.replay >= 0:
                widths[call.replay] += call.stop - call.start
        self.of_moment: Ints = np.concatenate(([0], widths.cumsum()))
        self.count = int(self.of_moment[-1])
        self.backward_start = int(self.of_moment[structure.backward_start])
        self.born, self.dies = self.of_moment[structure.born], self.of_moment[structure.dies]
        self.released = self.of_moment[structure.released]
        self.spans = [self._span(number) for number in range(len(structure.calls))]
        # Where the workspaces and the overheads begin in `amounts_of`.
        self.workspaces = len(structure.born)
        self.overheads = self.workspaces + len(structure.ops)

    def saves(self, chosen: Mask) -> dict[int, int]:
        """The tensors of some saves, and the point until which autograd holds each."""
        order = self.released[chosen].argsort()
        tensors, until = self.structure.saved[chosen][order], self.released[chosen][order]
        return dict(zip(tensors.tolist(), until.tolist(), strict=True))

    def _span(self, number: int) -> Span:
        structure, call = self.structure, self.structure.calls[number]
        first, mine = int(self.of_moment[call.start]), structure.saver == number
        done = int(self.released[mine].max(initial=first))
        if call.replay < 0:
            return Span(first, range(0), done, {}, {})
        slot = int(self.of_moment[call.replay])
        begin, middle, end = np.searchsorted(structure.born, (call.start, call.stop, call.end))
        born = slot + structure.born[begin:middle] - call.start
        dies = slot + np.minimum(structure.dies[begin:middle], call.stop) - call.start
        needed = mine & (structure.saved >= begin) & (structure.released > call.replay)
        np.maximum.at(dies, structure.saved[needed] - begin, self.released[needed])
        remade = dict(enumerate(zip(born.tolist(), dies.tolist(), strict=True), start=int(begin)))

        path = structure.blocks[call.block].path
        moments, made, barred = defaultdict(list), defaultdict(list), set()
        for moment in range(call.start, call.end):
            module = structure.modules[moment].removeprefix(path).lstrip(".")
            moments[name := item_name(f"{module}:{structure.ops[moment]}")].append(moment)
            if not structure.is_savable[moment]:
                barred.add(name)
        named = {moment: name for name, own in moments.items() for moment in own}
        for tensor in range(begin, end):
            made[named[int(structure.born[tensor])]].append(tensor)
        items = {
            name: Item([moment for moment in own if moment < call.stop], made[name])
            for name, own in moments.items()
            if name not in barred and own[0] < call.stop
        }
        return Span(first, range(slot, slot + call.stop - call.start), done, remade, items)


def item_name(name: str) -> str:
    """Each device has its own operator for fused attention. A plan has one name for them all."""
    return FUSED_ATTENTION.sub("_scaled_dot_product_flash_attention", name)


@lru_cache(maxsize=32)
def points_of(structure: Structure) -> Points:
    return Points(structure)


def amounts_of(record: Record) -> Ints:
    """Every number of bytes that an interval can stand for: tensors, workspaces, overheads."""
    return np.concatenate([record.sizes.tensor, record.sizes.workspace, record.sizes.overhead])

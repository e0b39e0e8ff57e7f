"""When each operation runs and each tensor lives, given the tensors that may be saved.

A tensor can exist twice: copy ``t`` is made by the forward pass and copy ``t + tensors`` by the
backward pass. A *moment* is a position in the order of the whole step.
"""

import numpy as np

from knaplab.peak.graph.step import StepArrays
from knaplab.solvers.support.kernels import kernel
from knaplab.units import Integers, Mask

NEVER = 2**62


@kernel
def deadlines(graph: StepArrays, kept: Mask) -> tuple[Integers, Integers]:
    """For each operation and each tensor, the first backward operation that needs it.

    The need for a kept tensor stops there; any other passes on to what its producer reads.
    """
    due = np.full(len(graph.flops), NEVER)
    wanted = np.full(len(graph.size), NEVER)
    for op in range(len(due) - 1, -1, -1):
        first = op if op >= graph.first_backward else NEVER
        for tensor in range(graph.write_start[op], graph.write_start[op + 1]):
            if not kept[tensor]:
                first = min(first, wanted[tensor])
        due[op] = first
        if first != NEVER:
            for edge in range(graph.read_start[op], graph.read_start[op + 1]):
                wanted[graph.reads[edge]] = min(wanted[graph.reads[edge]], first)
    return due, wanted


@kernel
def forward_ops(graph: StepArrays, saved: Mask) -> Mask:
    """The operations of the forward pass: a movable one joins it if a saved tensor needs it."""
    runs = np.zeros(len(graph.flops), np.bool_)
    needed = saved.copy()
    for op in range(graph.first_backward - 1, -1, -1):
        if not graph.movable[op]:
            runs[op] = True
            continue
        for tensor in range(graph.write_start[op], graph.write_start[op + 1]):
            runs[op] |= needed[tensor]
        if runs[op]:
            for edge in range(graph.read_start[op], graph.read_start[op + 1]):
                needed[graph.reads[edge]] = True
    return runs


@kernel
def schedule(in_forward: Mask, due: Integers) -> tuple[Integers, int]:
    """The operation at each moment, and the moment at which the backward pass begins.

    As in PyTorch, an operation is recomputed once, just before the first backward operation that
    needs it, and those with one deadline keep their order: a counting sort by deadline.
    """
    order = np.empty(2 * len(due), np.int64)
    slot = np.zeros(len(due) + 1, np.int64)
    turn = 0
    for op in range(len(due)):
        if in_forward[op]:
            order[turn] = op
            turn += 1
        if due[op] != NEVER:
            slot[due[op] + 1] += 1
    slot[0] = turn
    for op in range(len(due)):
        slot[op + 1] += slot[op]
    end = slot[len(due)]
    for op in range(len(due)):
        if due[op] != NEVER:
            order[slot[due[op]]] = op
            slot[due[op]] += 1
    return order[:end], turn


@kernel
def lifetimes(
    graph: StepArrays, saved: Mask, order: Integers, turn: int
) -> tuple[Integers, Integers]:
    """The first and last moment of each copy. One that is never allocated is born at -1.

    A pointwise result whose only reader fuses is never allocated: its inputs live on instead.
    """
    tensors = len(graph.size)
    born = np.full(2 * tensors, -1)
    dies = np.full(2 * tensors, -1)
    stored = np.zeros(2 * tensors, np.bool_)
    for moment in range(len(order) - 1, -1, -1):
        op = order[moment]
        offset = tensors if moment >= turn else 0
        reads_until = moment
        for tensor in range(graph.write_start[op], graph.write_start[op + 1]):
            copy = tensor + offset
            if graph.is_output[tensor] and (moment < turn or op >= graph.first_backward):
                dies[copy] = len(order) - 1
            elif graph.pointwise[op] and not stored[copy]:
                reads_until = max(reads_until, dies[copy])
                continue
            born[copy] = moment
            dies[copy] = max(dies[copy], moment)
        for edge in range(graph.read_start[op], graph.read_start[op + 1]):
            tensor = graph.reads[edge]
            copy = tensor if saved[tensor] else tensor + offset
            stored[copy] |= saved[tensor] or dies[copy] >= 0 or not graph.fuses[op]
            dies[copy] = max(dies[copy], reads_until)
    return born, dies


@kernel
def memory_in_use(graph: StepArrays, order: Integers, born: Integers, dies: Integers) -> Integers:
    """The bytes alive at each moment, with the running operation's workspace."""
    tensors = len(graph.size)
    used = np.zeros(len(order) + 1, np.int64)
    for copy in range(2 * tensors):
        if born[copy] >= 0:
            size = graph.size[copy - tensors if copy >= tensors else copy]
            used[born[copy]] += size
            used[dies[copy] + 1] -= size
    alive = 0
    for moment in range(len(order)):
        alive += used[moment]
        used[moment] = alive + graph.workspace[order[moment]]
    return used[: len(order)]


@kernel
def unfold(graph: StepArrays, kept: Mask) -> tuple[Mask, Mask, Integers, int]:
    """The tensors really saved, the operations run twice, and the `schedule`."""
    due, wanted = deadlines(graph, kept)
    saved = np.empty(len(kept), np.bool_)
    for tensor in range(len(kept)):
        saved[tensor] = kept[tensor] and wanted[tensor] != NEVER
    twice = forward_ops(graph, saved)
    order, turn = schedule(twice, due)
    for op in range(len(due)):
        twice[op] &= due[op] != NEVER
    return saved, twice, order, turn

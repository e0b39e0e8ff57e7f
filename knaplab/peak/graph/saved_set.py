"""Simulate a step's memory for a set of saved tensors, and build sets at block boundaries.

A tensor can exist twice: copy ``t`` is made by the forward pass and copy ``t + tensors`` by the
backward pass. A *position* is an index into the order in which the whole step's operations run.
"""

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from knaplab.peak.graph.step import Step, StepArrays, mask
from knaplab.problem import Status, index_column
from knaplab.solvers.support.kernels import kernel
from knaplab.units import Integers, Mask, format_share, format_size

KINDS = ("gradient", "saved", "recomputed", "temporary")
NEVER = 2**62
_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # A number in a module path.


class LiveMemory(NamedTuple):
    """Memory that is alive at the peak: one of `KINDS`, what made it, and its bytes."""

    kind: str
    source: str
    size: int


class MemoryProfile(NamedTuple):
    """Memory at each position of a step.

    Attributes
    ----------
    order
        The operation that runs at each position.
    turn, peak_at
        The positions at which the backward pass begins, and at which memory first peaks.
    memory
        The bytes of each of `KINDS` at each position.
    alive
        What fills the peak, largest first.
    """

    order: Integers
    turn: int
    peak_at: int
    memory: dict[str, Integers]
    alive: tuple[LiveMemory, ...]


@dataclass(frozen=True, repr=False)
class PeakPlan:
    """The tensors that a step saves, with its simulated peak and the work that it repeats.

    Attributes
    ----------
    saved
        Indices of the saved tensors, ascending.
    peak, flops
        The simulated peak in bytes, and the FLOPs recomputed.
    rewritten
        The bytes that recomputing writes. FLOPs count only products, convolutions and attention,
        so this decides between plans that recompute as many.
    status
        Always "feasible": the search is a heuristic, and proves no plan the best.
    """

    step: Step
    saved: tuple[int, ...]
    peak: int
    flops: int
    rewritten: int
    status: Status = field(default=Status.FEASIBLE, init=False)

    @property
    def recompute(self) -> float:
        """The FLOPs recomputed, as a share of one forward pass."""
        return self.flops / max(self.step.forward_flops, 1)

    def timeline(self) -> MemoryProfile:
        """Replay the step under this plan."""
        step, graph, tensors = self.step, self.step._graph, len(self.step.size)
        saved, twice, order, turn = unfold(graph, mask(self.saved, tensors))
        born, dies = lifetimes(graph, saved, order, turn)
        kinds = np.full(2 * tensors, KINDS.index("temporary"))
        kinds[:tensors][saved] = KINDS.index("saved")
        kinds[tensors:][twice[graph.producer]] = KINDS.index("recomputed")
        kinds[tensors:][list(step.gradients)] = KINDS.index("gradient")

        workspace = graph.workspace[order]
        memory = {
            kind: memory_in_use(graph, order, np.where(kinds == index, born, -1), dies) - workspace
            for index, kind in enumerate(KINDS)
        }
        memory["temporary"] += workspace
        peak_at = int(np.argmax(np.sum(list(memory.values()), axis=0)))

        alive = [
            LiveMemory(KINDS[kinds[copy]], step.describe(step.producer[tensor]), step.size[tensor])
            for copy in np.flatnonzero((born >= 0) & (born <= peak_at) & (peak_at <= dies))
            if step.size[tensor := int(copy) % tensors]
        ]
        if workspace[peak_at]:
            source = f"workspace of {step.describe(order[peak_at])}"
            alive.append(LiveMemory("temporary", source, int(workspace[peak_at])))
        alive.sort(key=lambda block: -block.size)
        return MemoryProfile(order, turn, peak_at, memory, tuple(alive))

    def __repr__(self) -> str:
        return (
            f"<Plan simulated peak: {format_size(self.peak)}; "
            f"recompute: {format_share(self.recompute)} of the forward FLOPs; "
            f"saved: {len(self.saved):,} tensors; status: feasible, not proved the best>"
        )


def simulate(step: Step, saved: Iterable[int]) -> PeakPlan:
    """Work out the peak and the recompute when the tensors with these indices are saved.

    The step's own rules win: a tensor that must not be recomputed is added to the set, and one
    that must not be saved, or that the backward pass never reads, is left out.
    """
    tensors = len(step.size)
    return plan_of(step, mask(index_column(saved, "saved", tensors), tensors))


def plan_of(step: Step, kept: Mask) -> PeakPlan:
    """`simulate`, for a mask."""
    graph = step._graph
    saved, twice, order, turn = unfold(graph, kept & graph.free | graph.forced)
    used = memory_in_use(graph, order, *lifetimes(graph, saved, order, turn))
    return PeakPlan(
        step,
        saved=tuple(np.flatnonzero(saved).tolist()),
        peak=int(used.max(initial=0)),
        flops=int(graph.flops[twice].sum()),
        rewritten=int(graph.written[twice].sum()),
    )


@kernel
def deadlines(graph: StepArrays, kept: Mask) -> tuple[Integers, Integers]:
    """For each operation and each tensor, the first backward operation that needs it.

    A tensor that is not kept must be recomputed, so its producer's inputs are needed too.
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
    """The operation at each position, and the position at which the backward pass begins.

    As in PyTorch, an operation is recomputed once, just before the first backward operation that
    needs it, and those with one deadline keep their order: a counting sort by deadline.
    """
    order = np.empty(2 * len(due), np.int64)
    start_of = np.zeros(len(due) + 1, np.int64)
    turn = 0
    for op in range(len(due)):
        if in_forward[op]:
            order[turn] = op
            turn += 1
        if due[op] != NEVER:
            start_of[due[op] + 1] += 1
    start_of[0] = turn
    for op in range(len(due)):
        start_of[op + 1] += start_of[op]
    end = start_of[len(due)]
    for op in range(len(due)):
        if due[op] != NEVER:
            order[start_of[due[op]]] = op
            start_of[due[op]] += 1
    return order[:end], turn


@kernel
def lifetimes(
    graph: StepArrays, saved: Mask, order: Integers, turn: int
) -> tuple[Integers, Integers]:
    """The first and last position of each copy. One that is never allocated is born at -1.

    A pointwise result whose only reader fuses is never allocated: its inputs live on instead.
    """
    tensors = len(graph.size)
    born = np.full(2 * tensors, -1)
    dies = np.full(2 * tensors, -1)
    stored = np.zeros(2 * tensors, np.bool_)
    for position in range(len(order) - 1, -1, -1):
        op = order[position]
        offset = tensors if position >= turn else 0
        reads_until = position
        for tensor in range(graph.write_start[op], graph.write_start[op + 1]):
            copy = tensor + offset
            if graph.is_output[tensor] and (position < turn or op >= graph.first_backward):
                dies[copy] = len(order) - 1
            elif graph.pointwise[op] and not stored[copy]:
                reads_until = max(reads_until, dies[copy])
                continue
            born[copy] = position
            dies[copy] = max(dies[copy], position)
        for edge in range(graph.read_start[op], graph.read_start[op + 1]):
            tensor = graph.reads[edge]
            copy = tensor if saved[tensor] else tensor + offset
            stored[copy] |= saved[tensor] or dies[copy] >= 0 or not graph.fuses[op]
            dies[copy] = max(dies[copy], reads_until)
    return born, dies


@kernel
def memory_in_use(graph: StepArrays, order: Integers, born: Integers, dies: Integers) -> Integers:
    """The bytes alive at each position, with the running operation's workspace."""
    tensors = len(graph.size)
    used = np.zeros(len(order) + 1, np.int64)
    for copy in range(2 * tensors):
        if born[copy] >= 0:
            size = graph.size[copy - tensors if copy >= tensors else copy]
            used[born[copy]] += size
            used[dies[copy] + 1] -= size
    alive = 0
    for position in range(len(order)):
        alive += used[position]
        used[position] = alive + graph.workspace[order[position]]
    return used[: len(order)]


@kernel
def unfold(graph: StepArrays, kept: Mask) -> tuple[Mask, Mask, Integers, int]:
    """Return the tensors that are really saved, the operations that run twice, and `schedule`."""
    due, wanted = deadlines(graph, kept)
    saved = np.empty(len(kept), np.bool_)
    for tensor in range(len(kept)):
        saved[tensor] = kept[tensor] and wanted[tensor] != NEVER
    twice = forward_ops(graph, saved)
    order, turn = schedule(twice, due)
    for op in range(len(due)):
        twice[op] &= due[op] != NEVER
    return saved, twice, order, turn


def any_layer(path: str) -> str:
    """A module path without its numbers: "layers.*.mlp"."""
    return _INDEX.sub("*", path)


def cuts(step: Step) -> list[Mask]:
    """Saved sets that cut the step at its blocks, for each depth of numbered modules.

    The last one cuts at even intervals, for a model whose modules have no numbers.
    """
    depth = max(len(_INDEX.findall(module)) for module in step.modules)
    divisions: list[Sequence[object]] = [_prefixes(step.modules, n + 1) for n in range(depth)]
    length = math.isqrt(4 * step.first_backward) + 1
    divisions.append([1 + op // length for op in range(len(step.ops))])
    return [_boundaries(step, blocks) for blocks in divisions]


def checkpoint_blocks(step: Step) -> PeakPlan | None:
    """Simulate a checkpoint around each block, or return None for a step without blocks."""
    blocks = blocks_of(step.modules)
    return plan_of(step, _boundaries(step, blocks)) if any(blocks) else None


def blocks_of(modules: Sequence[str]) -> list[str]:
    """The block that holds each module path, or "".

    Blocks are the outermost numbered modules or, where those are only stages that hold nothing
    but more numbered modules, as in a ResNet, the ones inside.
    """
    outer, inner = _prefixes(modules, 1), _prefixes(modules, 2)
    are_stages = all(deep != block for deep, block in zip(inner, outer, strict=True) if block)
    return inner if are_stages else outer


def _prefixes(modules: Sequence[str], depth: int) -> list[str]:
    """Each path up to its ``depth``-th number, or its last if it has fewer."""
    ends = ([0, *(match.end() for match in _INDEX.finditer(path))] for path in modules)
    return [path[: end[: depth + 1][-1]] for path, end in zip(modules, ends, strict=True)]


def _boundaries(step: Step, blocks: Sequence[object]) -> Mask:
    """The tensors that are made outside every block, or that leave the block that made them."""
    kept = np.array([not blocks[op] for op in step.producer], np.bool_)
    for op in range(step.first_backward):
        if not step._graph.movable[op]:
            for tensor in step.reads[op]:
                kept[tensor] |= blocks[op] != blocks[step.producer[tensor]]
    return kept & ~step._graph.movable[step._graph.producer]

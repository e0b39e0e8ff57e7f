"""A saved set for a step, and what it does to memory.

What module paths tell about a step: its blocks, and the tensors that layers have in common.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from knaplab.peak.graph.liveness import lifetimes, memory_in_use, unfold
from knaplab.peak.graph.step import Step, mask
from knaplab.problem import Status, index_column
from knaplab.units import Integers, Mask, format_share, format_size

KINDS = ("gradient", "saved", "recomputed", "temporary")


class LiveMemory(NamedTuple):
    """Memory that is alive at the peak: one of `KINDS`, what made it, and its bytes."""

    kind: str
    source: str
    size: int


class MemoryProfile(NamedTuple):
    """Memory at each moment of a step.

    Attributes
    ----------
    order
        The operation that runs at each moment.
    turn, peak_at
        The first moment of the backward pass, and the first at which memory peaks.
    memory
        The bytes of each of `KINDS` at each moment.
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
    """Work out the peak and the recompute of a saved set.

    The step's own rules win: a tensor that must not be recomputed is added to the set, and one
    that must not be saved, or that the backward pass never reads, is left out.

    Parameters
    ----------
    saved
        Indices of tensors.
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


_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def any_layer(path: str) -> str:
    """A module path without its numbers: "layers.*.mlp"."""
    return _INDEX.sub("*", path)


def twins(step: Step) -> Integers:
    """Link each tensor to the same tensor of the layer before (row 0) and after (row 1), or -1."""
    links = np.full((2, len(step.size)), -1, np.int64)
    seen: Counter[tuple[str, str]] = Counter()
    latest: dict[tuple[str, str, int, int], int] = {}
    for tensor, op in enumerate(step.producer):
        if op >= step.first_backward:
            break
        module, name = step.modules[op], step.ops[op]
        seen[module, name] += 1
        role = any_layer(module), name, seen[module, name], step.size[tensor]
        if role in latest:
            links[0, tensor], links[1, latest[role]] = latest[role], tensor
        latest[role] = tensor
    return links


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

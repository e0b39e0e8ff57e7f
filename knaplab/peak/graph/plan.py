"""A saved set for a step, and what it does to memory."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from knaplab.peak.arrays import Ints, Mask
from knaplab.peak.graph.liveness import lifetimes, memory_in_use, unfold
from knaplab.peak.graph.step import Step, mask
from knaplab.problem import Status
from knaplab.units import format_share, format_size
from knaplab.validation import index_column

KINDS = ("gradient", "saved", "recomputed", "temporary")


class Block(NamedTuple):
    """Memory that is alive at the peak: one of `KINDS`, what made it, and its bytes."""

    kind: str
    source: str
    size: int


class Timeline(NamedTuple):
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

    order: Ints
    turn: int
    peak_at: int
    memory: dict[str, Ints]
    alive: tuple[Block, ...]


@dataclass(frozen=True, repr=False)
class Plan:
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

    def timeline(self) -> Timeline:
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
            Block(KINDS[kinds[copy]], step.describe(step.producer[tensor]), step.size[tensor])
            for copy in np.flatnonzero((born >= 0) & (born <= peak_at) & (peak_at <= dies))
            if step.size[tensor := int(copy) % tensors]
        ]
        if workspace[peak_at]:
            source = f"workspace of {step.describe(order[peak_at])}"
            alive.append(Block("temporary", source, int(workspace[peak_at])))
        alive.sort(key=lambda block: -block.size)
        return Timeline(order, turn, peak_at, memory, tuple(alive))

    def __repr__(self) -> str:
        return (
            f"<Plan simulated peak: {format_size(self.peak)}; "
            f"recompute: {format_share(self.recompute)} of the forward FLOPs; "
            f"saved: {len(self.saved):,} tensors; status: feasible, not proved the best>"
        )


def simulate(step: Step, saved: Iterable[int]) -> Plan:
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


def plan_of(step: Step, kept: Mask) -> Plan:
    """`simulate`, for a mask."""
    graph = step._graph
    saved, twice, order, turn = unfold(graph, kept & graph.free | graph.forced)
    used = memory_in_use(graph, order, *lifetimes(graph, saved, order, turn))
    return Plan(
        step,
        saved=tuple(np.flatnonzero(saved).tolist()),
        peak=int(used.max(initial=0)),
        flops=int(graph.flops[twice].sum()),
        rewritten=int(graph.written[twice].sum()),
    )

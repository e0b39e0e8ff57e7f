"""What can be done with a block. Each kind of choice gives its own memory and its own price.

The simulation and the menus work from these alone, so a new kind of choice is a new class here.
"""

from dataclasses import dataclass
from typing import NamedTuple

from knaplab.peak.checkpoints.points import Points


class Footprint(NamedTuple):
    """The memory that a choice needs for one call.

    Attributes
    ----------
    holds
        The tensors of the forward pass that it keeps alive, and the point until which it does.
    extras
        The memory that it adds, as a start, a stop and a place in `amounts_of`.
    """

    holds: dict[int, int]
    extras: set[tuple[int, int, int]]


class CallTimes(NamedTuple):
    """Nanoseconds: to run a call again, to be selective in it, and what each item spares."""

    again: int
    policy: int
    spared: tuple[tuple[str, int], ...]


@dataclass(frozen=True)
class Keep:
    """No checkpoint: autograd keeps all that it saves."""

    def footprint(self, points: Points, number: int) -> Footprint:
        return Footprint(points.saves(points.structure.saver == number), set())

    def repeated(self, points: Points, number: int) -> list[int]:
        """The moments that run twice."""
        return []

    def price(self, times: CallTimes) -> int:
        return 0


@dataclass(frozen=True)
class Recompute:
    """A checkpoint. It keeps the block's inputs, and the results of the ``saved`` items."""

    saved: tuple[str, ...] = ()

    def footprint(self, points: Points, number: int) -> Footprint:
        structure, span = points.structure, points.spans[number]
        call, remade = structure.calls[number], dict(span.remade)
        # A checkpoint drops only what its own call made.
        is_older = structure.born[structure.saved] < call.start
        holds = points.saves((structure.saver == number) & is_older)
        holds |= dict.fromkeys(call.inputs, span.done)
        for item in (span.items[name] for name in self.saved if name in span.items):
            # A saved result takes the place of its copy. One with no copy stays to the end.
            holds |= {t: remade.pop(t)[1] if t in remade else span.done for t in item.tensors}
        overhead = points.overheads + call.block
        extras = {(span.first, span.done, overhead), (span.slots.start, span.slots.stop, overhead)}
        extras |= {(born, dies, tensor) for tensor, (born, dies) in remade.items()}
        for moment in self.repeated(points, number):
            slot = span.slots[moment - call.start]
            extras.add((slot, slot + 1, points.workspaces + moment))
        return Footprint(holds, extras)

    def repeated(self, points: Points, number: int) -> list[int]:
        start, span = points.structure.calls[number].start, points.spans[number]
        spared = {m for name in self.saved if name in span.items for m in span.items[name].moments}
        return [moment for moment in range(start, start + len(span.slots)) if moment not in spared]

    def price(self, times: CallTimes) -> int:
        spared = sum(time for name, time in times.spared if name in self.saved)
        return times.again + (times.policy - spared if self.saved else 0)


Choice = Keep | Recompute

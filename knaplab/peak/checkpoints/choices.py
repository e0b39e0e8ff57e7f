"""What can be done with a block. Each kind of choice gives its own memory and its own price.

The simulation and the menus work from these alone, so a new kind of choice is a new class here.

Chunks and tiles: what a plan splits into pieces, and what a model allows it to.
"""

from dataclasses import dataclass
from typing import NamedTuple

from knaplab.peak.checkpoints.timeline import Timeline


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

    def footprint(self, timeline: Timeline, number: int) -> Footprint:
        return Footprint(timeline.saves(timeline.structure.saver == number), set())

    def repeated(self, timeline: Timeline, number: int) -> list[int]:
        """The moments that run twice."""
        return []

    def price(self, times: CallTimes) -> int:
        return 0


@dataclass(frozen=True)
class Recompute:
    """A checkpoint. It keeps the block's inputs, and the results of the ``saved`` items."""

    saved: tuple[str, ...] = ()

    def footprint(self, timeline: Timeline, number: int) -> Footprint:
        structure, span = timeline.structure, timeline.spans[number]
        call, remade = structure.calls[number], dict(span.remade)
        # A checkpoint drops only what its own call made.
        is_older = structure.born[structure.saved] < call.start
        holds = timeline.saves((structure.saver == number) & is_older)
        holds |= dict.fromkeys(call.inputs, span.done)
        for item in (span.items[name] for name in self.saved if name in span.items):
            # A saved result takes the place of its copy. One with no copy stays to the end.
            holds |= {t: remade.pop(t)[1] if t in remade else span.done for t in item.tensors}
        overhead = timeline.overheads + call.block
        extras = {(span.first, span.done, overhead), (span.slots.start, span.slots.stop, overhead)}
        extras |= {(born, dies, tensor) for tensor, (born, dies) in remade.items()}
        for operation in self.repeated(timeline, number):
            slot = span.slots[operation - call.start]
            extras.add((slot, slot + 1, timeline.workspaces + operation))
        return Footprint(holds, extras)

    def repeated(self, timeline: Timeline, number: int) -> list[int]:
        start, span = timeline.structure.calls[number].start, timeline.spans[number]
        spared = {
            m for name in self.saved if name in span.items for m in span.items[name].operations
        }
        return [
            operation
            for operation in range(start, start + len(span.slots))
            if operation not in spared
        ]

    def price(self, times: CallTimes) -> int:
        spared = sum(time for name, time in times.spared if name in self.saved)
        return times.again + (times.policy - spared if self.saved else 0)


Choice = Keep | Recompute


class Chunks(NamedTuple):
    """The loss works through the logits of ``head`` some ``rows`` at a time.

    ``pieces`` is how many chunks that makes of the planned batch.
    """

    head: str
    rows: int
    pieces: int

    def holds(self, block: str) -> bool:
        """Whether a block is a part of the head, as LoRA's layers on it are."""
        return block.startswith(f"{self.head}.")


class Tiles(NamedTuple):
    """Some ``parts`` of a block run in so many ``pieces`` each. "" names the whole block."""

    block: str
    parts: tuple[str, ...]
    pieces: int


class Splits(NamedTuple):
    chunks: Chunks | None = None
    tiles: tuple[Tiles, ...] = ()

    def kinds(self) -> str:
        """Which of "chunks" and "tiles" it has, in words, or ""."""
        return " and ".join(word for word, own in self._asdict().items() if own)

    def words(self) -> dict[str, str]:
        """Lines for a plan's summary."""
        words = {}
        if chunks := self.chunks:
            words["loss"] = f"{chunks.pieces} chunks of {chunks.rows:,} rows, from {chunks.head}"
        if self.tiles:
            names = dict.fromkeys(name or "all" for each in self.tiles for name in each.parts)
            counts = " or ".join(map(str, sorted({each.pieces for each in self.tiles})))
            blocks = f"{len(self.tiles)} block{'s' * (len(self.tiles) > 1)}"
            words["tiles"] = f"{counts} in {blocks}, for {', '.join(names)}"
        return words


class Splittable(NamedTuple):
    """What is proved to treat rows separately.

    Attributes
    ----------
    head, rows
        The module that may make the logits, or "", and the rows that it is given.
    obstacle
        What ruled out a likelier head, if anything did.
    parts, part_rows
        For each block, the parts that are worth tiling. None is given fewer rows than this.
    """

    head: str
    rows: int
    obstacle: str
    parts: dict[str, tuple[str, ...]]
    part_rows: int


class CannotSplit(Exception):
    """A step could not be traced with some chunks or tiles. Its text says why."""

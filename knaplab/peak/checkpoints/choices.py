"""What a plan can choose: how each block is checkpointed, and what is split into chunks or tiles.

Each kind of `Choice` gives its own memory (``footprint``) and time (``price``), which is all that
the simulation and the search need. A new kind is a class here, offered in `candidates`.
"""

from dataclasses import dataclass
from typing import NamedTuple

from knaplab.peak.checkpoints.call_times import CallTimes
from knaplab.peak.checkpoints.timeline import Timeline


class Footprint(NamedTuple):
    """The memory that a choice needs for one call.

    Attributes
    ----------
    holds
        The tensors of the forward pass that it keeps alive, each until a position.
    extras
        The memory that it adds, as a start, a stop and an index in `amounts_of`.
    """

    holds: dict[int, int]
    extras: set[tuple[int, int, int]]


@dataclass(frozen=True)
class Keep:
    """No checkpoint: autograd keeps all that it saves."""

    def footprint(self, timeline: Timeline, number: int) -> Footprint:
        return Footprint(timeline.saves(timeline.structure.saver == number), set())

    def repeated(self, timeline: Timeline, number: int) -> list[int]:
        """The operations that run twice."""
        return []

    def price(self, times: CallTimes) -> int:
        return 0


@dataclass(frozen=True)
class Recompute:
    """A checkpoint. It keeps the block's inputs, and the results of the ``saved`` items."""

    saved: tuple[str, ...] = ()

    def footprint(self, timeline: Timeline, number: int) -> Footprint:
        structure, span = timeline.structure, timeline.spans[number]
        call, copies = structure.calls[number], dict(span.copies)
        # A checkpoint drops only what its own call made.
        is_older = structure.born[structure.saved] < call.start
        holds = timeline.saves((structure.saver == number) & is_older)
        holds |= dict.fromkeys(call.inputs, span.done)
        for item in (span.items[name] for name in self.saved if name in span.items):
            # A saved result takes the place of its copy. One with no copy stays to the end.
            holds |= {t: copies.pop(t)[1] if t in copies else span.done for t in item.tensors}
        overhead = timeline.overheads + call.block
        extras = {
            (span.first, span.done, overhead),
            (span.recomputation.start, span.recomputation.stop, overhead),
        }
        extras |= {(born, dies, tensor) for tensor, (born, dies) in copies.items()}
        for operation in self.repeated(timeline, number):
            position = span.recomputation[operation - call.start]
            extras.add((position, position + 1, timeline.workspaces + operation))
        return Footprint(holds, extras)

    def repeated(self, timeline: Timeline, number: int) -> list[int]:
        start, span = timeline.structure.calls[number].start, timeline.spans[number]
        items = [span.items[name] for name in self.saved if name in span.items]
        spared = {operation for item in items for operation in item.operations}
        return sorted(set(range(start, start + len(span.recomputation))) - spared)

    def price(self, times: CallTimes) -> int:
        work = times.again.plus(0, times.selective if self.saved else 0)
        for name, spared, host in times.items:
            work = work.plus(-spared, host) if name in self.saved else work
        return max(1, times.added(*work))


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
    """Some ``parts`` of a block run in ``pieces`` tiles each. "" names the whole block."""

    block: str
    parts: tuple[str, ...]
    pieces: int


class Splits(NamedTuple):
    """All of a plan's chunks and tiles."""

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
    """The modules that are proved to treat rows independently, and so can be split.

    Attributes
    ----------
    head, rows
        The module that may make the logits, or "", and the rows that it is given.
    obstacle
        Why a more obvious head was ruled out, if one was.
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

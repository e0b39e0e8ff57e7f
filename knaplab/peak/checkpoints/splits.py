"""Chunks and tiles: what a plan splits into pieces, and what a model allows it to."""

from typing import NamedTuple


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


class Survey(NamedTuple):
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

"""One variant of a step, from which the record of any shape, depth, chunks and tiles follows."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from knaplab.peak.checkpoints.record import Record, digest_from
from knaplab.peak.checkpoints.splits import CannotSplit, Splits, Survey
from knaplab.peak.fit.formulas import Values, value_of
from knaplab.peak.fit.parts import Joined, Part, joined, named

MORE_CHUNKS, MORE_TILES = "(chunks-1)", "(tiles-1)"
CHUNK, TILE = "chunk", "tile"
ROUTING = (
    "Each token goes to its full number of experts, in grouped products, so it does not matter "
    "which experts it chooses."
)


def shape_values(batch: int, tokens: int, rank: int) -> dict[str, float]:
    """The symbols that every model has. A loss shifts its labels by one token."""
    shifted = {"(tokens+1)": tokens + 1, "(tokens-1)": tokens - 1}
    return {"batch": batch, "tokens": tokens, "rank": rank, **shifted}


@dataclass(frozen=True, eq=False)
class Template:
    """Two traces of a model with its first layer and one layer of each kind.

    Attributes
    ----------
    whole, split
        The parts from the root to the head: as they are, and with all chunks and tiles. A model
        whose layers do not repeat is all root.
    head, obstacle
        The module whose logits ``split`` has in chunks, or why there is none.
    tiled
        For each part, the modules that ``split`` has in tiles.
    head_rows, tiled_rows
        Formulas for the rows that those are given.
    """

    whole: list[Part]
    split: list[Part]
    head: str
    obstacle: str
    head_rows: str
    tiled: list[list[str]]
    tiled_rows: str
    device: str
    autocast: str
    attention: str
    notes: list[str]


class Step(NamedTuple):
    """A template at some sizes. ``layers`` has the position in it of each layer's part."""

    template: Template
    layers: tuple[int, ...]
    values: Values
    title: str

    def survey(self) -> Survey:
        template = self.template
        parts = {
            self._path(position): tuple(template.tiled[kind])
            for position, kind in enumerate(self.layers, start=1)
            if template.tiled[kind]
        }
        rows = self._rows(template.head_rows), self._rows(template.tiled_rows)
        return Survey(template.head, rows[0], template.obstacle, parts, rows[1])

    def record(self, splits: Splits) -> Record:
        template, chunks = self.template, splits.chunks
        if chunks and not template.head:
            raise CannotSplit(template.obstacle)
        paths = {each.block for each in splits.tiles}
        tiled = tuple(self._path(n + 1) in paths for n in range(len(self.layers)))
        whole = _joined(template, self.layers, chunks is not None, tiled)
        tiles = max((each.pieces for each in splits.tiles), default=1)
        pieces = {TILE: -(-self._rows(template.tiled_rows) // tiles), MORE_TILES: tiles - 1}
        if chunks:
            pieces |= {CHUNK: chunks.rows, MORE_CHUNKS: chunks.pieces - 1}
        sizes = whole.sizes({**self.values, **pieces})
        return Record(whole.structure, sizes, self.title, tuple(template.notes))

    def _path(self, position: int) -> str:
        return named(self.template.whole[1].blocks[0][0], position)

    def _rows(self, formula: str) -> int:
        return int(value_of(formula, self.values))


@lru_cache(maxsize=32)
def _joined(
    template: Template, layers: tuple[int, ...], has_chunks: bool, tiled: tuple[bool, ...]
) -> Joined:
    frame = template.split if has_chunks else template.whole
    inner = [
        (template.split if has_tiles else template.whole)[kind]
        for kind, has_tiles in zip(layers, tiled, strict=True)
    ]
    parts = [frame[0], *inner, frame[-1]] if layers else frame
    classes = [named(line, n) for n, part in enumerate(parts) for line in part.classes]
    digest = digest_from(classes, template.attention)
    return joined(parts, template.device, template.autocast, digest)

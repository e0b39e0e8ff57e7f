"""The plan's chunks and tiles, and the function that sets them on a model."""

import warnings

from torch import nn

from knaplab.pytorch.runtime.logits import InChunks
from knaplab.pytorch.runtime.patch import Patch, Turns
from knaplab.pytorch.runtime.pieces import InTiles

# The head, and the rows in each chunk of the loss.
CHUNKS: list[tuple[str, int]] = []
# Blocks, the parts of each that run in tiles, and how many tiles.
TILES: list[tuple[list[str], list[str], int]] = []


def split(model: nn.Module, turns: "Turns", verify_every: int) -> None:
    for path, size in CHUNKS:
        chunks = InChunks(model, path, size, turns, verify_every, warnings.warn, _allow_reading)
        Patch(model.get_submodule(path), chunks)
    for paths, parts, count in TILES:
        for path in paths:
            tiles = InTiles(path, parts, count, turns, verify_every, warnings.warn)
            Patch(model.get_submodule(path), tiles)


def _allow_reading(operation: str, size: int) -> None:
    """This code knows no limit, so logits are computed whole without a word."""

"""A step's traces, whole and in pieces, and how a plan's chunks and tiles are set on a model."""

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from torch import nn

from knaplab.peak.checkpoints.memory import Loop
from knaplab.peak.checkpoints.planning import Planning
from knaplab.peak.checkpoints.record import Record
from knaplab.peak.checkpoints.splits import CannotSplit, Splits, Survey
from knaplab.peak.checkpoints.splitting import Splitting
from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.checkpoints.surveying import Surveyor
from knaplab.pytorch.checkpoints.tracing import Workspaces, trace, watched
from knaplab.pytorch.checkpoints.watching import Prepare
from knaplab.pytorch.plain.head import InChunks
from knaplab.pytorch.plain.patch import Patch
from knaplab.pytorch.plain.tiles import InTiles
from knaplab.pytorch.plain.turns import Turns


def splitting_of(model: nn.Module, batch: Batch, paths: list[str], loop: Loop) -> Splitting:
    """Any plan on the model must be lifted for as long as the result is used."""
    workspaces: Workspaces = {}

    def survey() -> Survey:
        surveyor = Surveyor(model, paths)
        watched(model, replace(batch, passes=1), paths, surveyor.attach)
        return surveyor.survey()

    def trace_split(splits: Splits) -> Record:
        prepare = preparing(model, paths, splits)
        try:
            return trace(model, batch, paths, prepare=prepare, workspaces=workspaces)
        except CannotSplit as error:
            cause = str(error)
        except Exception as error:
            cause = f"the step then raises {error!r:.200}"
        raise CannotSplit(cause)

    whole = Planning(trace(model, batch, paths, workspaces=workspaces), loop)
    return Splitting(whole, survey, trace_split)


def preparing(model: nn.Module, paths: list[str], splits: Splits) -> Prepare:
    """Sets chunks and tiles for a trace, which raises `CannotSplit` if one has to run whole."""

    def prepare(_: object) -> list[str]:
        patched(model, splits, _refuse, _refuse_reading)
        return list(filter(splits.chunks.holds, paths)) if splits.chunks else []

    return prepare


def patched(
    model: nn.Module,
    splits: Splits,
    tell: Callable[[str], object],
    on_read: Callable[[str, int], object],
) -> list[Patch]:
    """Chunks and tiles whose passes are never compared. Checkpoints must be set after them."""
    turns = Turns()
    patches = [
        Patch(model.get_submodule(tiles.block), InTiles(*tiles, turns, 0, tell))
        for tiles in splits.tiles
    ]
    if chunks := splits.chunks:
        around = InChunks(model, chunks.head, chunks.rows, turns, 0, tell, on_read)
        patches.append(Patch(model.get_submodule(chunks.head), around))
    return patches


def _refuse(sentence: str) -> NoReturn:
    raise CannotSplit(sentence)


def _refuse_reading(operation: str, _: int) -> NoReturn:
    advice = ". Give the labels, or your loss as loss=" if operation == "sum" else ""
    raise CannotSplit(f"{operation.strip('_')} needs all of the logits at once{advice}")

"""Choose chunks and tiles together with checkpoints.

Each way to split a step is traced, so its memory and its price are those of the code that will
run. The counts double until that gains little, or while it gains anything if the limit is
unmet. They are traced only as far as a limit needs.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from knaplab import progress
from knaplab.errors import OutOfMemory
from knaplab.peak.checkpoints import selection
from knaplab.peak.checkpoints.candidates import Candidates
from knaplab.peak.checkpoints.choices import CannotSplit, Choice, Chunks, Splits, Splittable, Tiles
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planner import SMALLER_STEP, Planner, margin_of, plan_within
from knaplab.peak.checkpoints.prices import PIECE
from knaplab.peak.checkpoints.signature import StepSignature
from knaplab.peak.checkpoints.trace import Trace, largest_of
from knaplab.units import format_peak

_CHUNK_COUNTS, _TILE_COUNTS = [2**n for n in range(2, 9)], (2, 4, 8, 16)
_LEAST_ROWS = 8
_LEAST_GAIN = 0.02  # Of the peak, for twice as many pieces.
# In `fits`, other counts and checkpoints are tried only if the finest splits come this near.
# Over some hundreds of questions about the bundled models, they gained at most 4%.
_NEAR = 1.1
WHOLE = Splits()


@dataclass(frozen=True)
class Tiled:
    """A block's choice, with its parts in tiles."""

    choice: Choice


class SplitPlanner:
    """Plans one step with or without chunks and tiles.

    ``survey`` finds the head, and with True the parts to tile too. ``trace`` traces a split. Both
    are slow, so they are called only when needed.

    Attributes
    ----------
    smaller_step
        How an error advises a smaller step.
    is_thorough
        Whether `fits` tries every count when the finest splits only just fail.
    lowest_limit
        That of ``peak="min"`` with chunks and tiles, once a plan has needed it.
    """

    def __init__(
        self, whole: Planner, survey: Callable[[bool], Splittable], trace: Callable[[Splits], Trace]
    ) -> None:
        self.whole, self._surveyed, self._trace = whole, survey, trace
        self._planners: dict[Splits, Planner | CannotSplit] = {WHOLE: whole}
        self._notes: dict[str, str] = {}
        self.smaller_step, self.is_thorough = SMALLER_STEP, True
        self.lowest_limit: int | None = None

    def plan(
        self, limit: int | Device | None, chunks: bool | None, notes: Sequence[str] = ()
    ) -> CheckpointPlan:
        """The quickest plan within a limit, or with None the one with the lowest peak.

        ``chunks`` allows splits (True), forbids them, or keeps them as a last resort (None).
        """
        if not chunks:
            try:
                return plan_within(self.whole, limit, notes, self.smaller_step)
            except OutOfMemory as error:
                if chunks is False:
                    raise OutOfMemory(f"{error}{self._advice_on_chunks()}") from None
        if limit is None:
            limit = self.lowest_limit = self._least_limit(self._coarsest_of_lowest())
        room = limit.room if isinstance(limit, Device) else limit
        splits = self.chosen(room, chunks=True)
        try:
            notes = [*notes, *self._notes.values()]
            plan = plan_within(self.planner(splits), limit, notes, self.smaller_step)
        except OutOfMemory as error:
            tried = splits.kinds()
            sentences = [str(error), *[f"That lowest peak is with {tried}."] * bool(tried)]
            raise OutOfMemory(" ".join([*sentences, *self._notes.values()])) from None
        return self._with_splits(plan, splits)

    def fits(self, room: int, chunks: bool | None) -> bool:
        """Whether `plan` is sure to succeed within a peak. It is much quicker than planning."""

        def is_met(splits: Splits) -> bool:
            aim = margin_of(self.planner(splits)).peak_within(room)
            return self._checkpointed_peak(splits) <= aim

        aim = margin_of(self.whole).peak_within(room)
        if is_met(WHOLE) or self.whole.peak_without_checkpoints <= aim:
            return True
        if chunks is False:
            return self._is_within(WHOLE, room)
        if any(map(is_met, self._finest())):
            return True
        ends = map(self.planner, [WHOLE, *self._finest()])
        least = min(each.peak_with_every_block - each.most_freed_by_keeping for each in ends)
        if not self.is_thorough or least > _NEAR * room:
            return False
        return any(map(is_met, self._usual_splits())) or self._is_within(self.nearest(chunks), room)

    def nearest(self, chunks: bool | None) -> Splits:
        """The splits with the lowest peak when every block is checkpointed."""
        return WHOLE if chunks is False else min(self._all_splits(), key=self._checkpointed_peak)

    def _all_splits(self) -> Iterator[Splits]:
        yield from self._usual_splits()
        yield from self._finest()

    def _usual_splits(self) -> Iterator[Splits]:
        yield from self._chunkings(_LEAST_GAIN)
        yield from self._tilings(_LEAST_GAIN)

    def _finest(self) -> Iterator[Splits]:
        """The most chunks, without tiles and then with the most of those."""
        chunks = next((s for s in self._every_chunking()[-1:] if not self._obstacle(s)), WHOLE)
        yield chunks
        tiled = (chunks._replace(tiles=tiles) for tiles in self._every_tiling()[-1:])
        yield from (each for each in tiled if not self._obstacle(each))

    def chosen(self, room: int, chunks: bool | None) -> Splits:
        """The quickest splits that fit within a peak, or else those with the lowest peak."""
        if chunks is False or (chunks is None and self.fits(room, chunks=False)):
            return WHOLE
        for gain in (_LEAST_GAIN, 0):
            if found := self._quickest_chunks(room, gain) or self._fewest_tiles(room, gain):
                return found
            if not self._is_within(lowest := self._lowest(self._all_splits()), room):
                break
        return lowest

    def finest_chunks(self, gain: float = _LEAST_GAIN) -> Splits:
        """The chunks with which the loss takes the least memory, and no tiles."""
        return min(self._chunkings(gain), key=self._loss_peak)

    def cost(self, splits: Splits, recompute: float, seconds: float) -> tuple[float, float]:
        """Add the cost of splits to some checkpoints' recomputed share and seconds."""
        if splits == WHOLE:
            return recompute, seconds
        trace, whole = self.planner(splits).trace, self.whole.trace
        more = max(0, sum(trace.sizes.flops.tolist()) - sum(whole.sizes.flops.tolist()))
        flops = recompute * trace.forward_flops + more
        return flops / max(1, whole.forward_flops), seconds + self._added_seconds(splits)

    def kept(self, plan: CheckpointPlan) -> CheckpointPlan:
        """`Planner.kept`, with those of the plan's chunks and tiles that this step allows."""
        splits = plan.splits
        if splits != WHOLE:
            allowed = self._with_tiles.parts if plan.tiles else {}
            tiles = tuple(t for t in plan.tiles if set(t.parts) <= set(allowed.get(t.block, ())))
            chunks = plan.chunks if plan.chunks and plan.chunks.head == self._survey.head else None
            tries = Splits(chunks, tiles), Splits(None, tiles), WHOLE
            splits = next(each for each in tries if self._obstacle(each) is None)
        return replace(
            self.planner(splits).kept(plan),
            chunks=splits.chunks,
            tiles=splits.tiles,
            peak_without_checkpoints=self.whole.peak_without_checkpoints,
        )

    def completed(self, step: StepSignature, splits: Splits) -> StepSignature:
        """Add what only a trace shows to a signature: the blocks' autocast, and modules' inputs."""
        traces = [self.planner(each).trace for each in (WHOLE, splits) if not self._obstacle(each)]
        inputs = largest_of(*(trace.inputs for trace in traces))
        return step.under(traces[0].structure.autocast)._replace(inputs=inputs)

    def has_head(self, chunks: Chunks | None) -> bool:
        """Whether some chunks belong to a head that treats this step's rows separately."""
        return chunks is not None and chunks.head == self._survey.head

    def need_of(self, plan: CheckpointPlan) -> int:
        """The least limit that leaves a plan its margin."""
        return margin_of(self.planner(plan.splits)).limit_for(plan.peak)

    def _quickest_chunks(self, room: int, gain: float) -> Splits | None:
        best, least = None, math.inf
        for splits in self._chunkings(gain):
            if (price := self._added_seconds(splits)) >= least:  # Finer chunks cost more still.
                break
            if self._is_far_above(splits, room):
                continue
            planner = self.planner(splits)
            choices = planner.choices_within(margin_of(planner).peak_within(room))
            if choices is not None and (seconds := price + planner.seconds(choices)) < least:
                best, least = splits, seconds
            if least == 0:
                break
        return best

    def _fewest_tiles(self, room: int, gain: float) -> Splits | None:
        """The fewest tiles that fit, in the blocks that need them, with the fewest chunks."""
        everywhere = next(
            (each for each in self._tilings(gain) if self._is_within(each, room)), None
        )
        if everywhere is None:
            return None
        aim = margin_of(self.planner(everywhere)).peak_within(room)
        needed = everywhere._replace(tiles=self._needed_tiles(everywhere, aim))
        coarse = next((c for c in self._chunkings(gain) if self._loss_peak(c) <= aim), everywhere)
        tries = (
            Splits(a.chunks, b.tiles) for a in (coarse, everywhere) for b in (needed, everywhere)
        )
        return next(each for each in tries if self._is_within(each, room))

    def _needed_tiles(self, everywhere: Splits, aim: int) -> tuple[Tiles, ...]:
        """Find the blocks that need tiles, by offering each choice with tiles and without."""
        nowhere = everywhere._replace(tiles=())
        without, within = self.planner(nowhere), self.planner(everywhere)
        structure = without.trace.structure
        blocks = [call.block for call in structure.calls]
        extra = max(1, self._step_time(everywhere) - self._step_time(nowhere)) // len(blocks) + 1
        candidates = [
            _joined(a, b, extra) for a, b in zip(without.candidates, within.candidates, strict=True)
        ]
        if (picks := selection.choose(candidates, blocks, aim)) is None:
            return everywhere.tiles
        chosen = {
            structure.blocks[block].path
            for block, options, pick in zip(blocks, candidates, picks, strict=True)
            if isinstance(options.choices[pick], Tiled)
        }
        return tuple(each for each in everywhere.tiles if each.block in chosen)

    def _every_chunking(self) -> list[Splits]:
        head, total = self._survey.head, self._survey.rows
        sizes = [rows for count in _CHUNK_COUNTS if (rows := -(-total // count)) >= _LEAST_ROWS]
        return [Splits(Chunks(head, rows, -(-total // rows))) for rows in sizes]

    def _every_tiling(self) -> list[tuple[Tiles, ...]]:
        parts, rows = self._with_tiles.parts, self._with_tiles.part_rows
        counts = [count for count in _TILE_COUNTS if parts and count * _LEAST_ROWS <= rows]
        return [tuple(Tiles(*each, count) for each in parts.items()) for count in counts]

    def _chunkings(self, gain: float) -> Iterator[Splits]:
        """No chunks, and then ever more, while the loss's peak falls by more than a share."""
        yield WHOLE
        chunkings, earlier = self._every_chunking(), math.inf
        obstacle = (
            self._obstacle(chunkings[0]) if chunkings else f"it has only {self._survey.rows} rows"
        )
        if obstacle is not None:
            cause = self._survey.obstacle or obstacle
            self._notes["chunks"] = f"The loss cannot be chunked: {cause}."
        for splits in chunkings:
            if self._obstacle(splits) or self._loss_peak(splits) >= earlier * (1 - gain):
                return
            earlier = self._loss_peak(splits)
            yield splits

    def _tilings(self, gain: float) -> Iterator[Splits]:
        """Ever more tiles in every block, with the loss at its lowest."""
        chunks, earlier = self.finest_chunks(gain).chunks, math.inf
        for splits in (Splits(chunks, tiles) for tiles in self._every_tiling()):
            if (obstacle := self._obstacle(splits)) is not None:
                self._notes["tiles"] = f"The blocks cannot run in tiles: {obstacle}."
                return
            if self._checkpointed_peak(splits) >= earlier * (1 - gain):
                return
            earlier = self._checkpointed_peak(splits)
            yield splits

    @cached_property
    def _survey(self) -> Splittable:
        return self._surveyed(False)

    @cached_property
    def _with_tiles(self) -> Splittable:
        return self._surveyed(True)

    def _lowest(self, among: Iterable[Splits]) -> Splits:
        tried = list(among)
        least = min(map(self._checkpointed_peak, tried))
        return min((s for s in tried if not self._is_far_above(s, least)), key=self._least_limit)

    def _coarsest_of_lowest(self) -> Splits:
        """The first splits with the lowest peak. Finer ones may only have a narrower margin."""
        peak = self.planner(lowest := self._lowest(self._usual_splits())).lowest_peak
        near = (each for each in self._usual_splits() if not self._is_far_above(each, peak))
        return next((each for each in near if self.planner(each).lowest_peak <= peak), lowest)

    def _is_far_above(self, splits: Splits, peak: int) -> bool:
        """Whether the loss alone rules a peak out, which spares searching for checkpoints."""
        return self._loss_peak(splits) - self.planner(splits).most_freed_by_keeping > peak

    def _is_within(self, splits: Splits, room: int) -> bool:
        if self._obstacle(splits) is not None or self._is_far_above(splits, room):
            return False
        return bool(self._least_limit(splits) <= room)

    def _advice_on_chunks(self) -> str:
        if (lowest := self._lowest(self._all_splits())) == WHOLE:
            return ""
        need = self._least_limit(lowest)
        return f" With chunks=True the lowest peak is {format_peak(int(need))} ({need:,} bytes)."

    def _obstacle(self, splits: Splits) -> str | None:
        """Why a step cannot be split in this way, or None if it was traced."""
        if splits not in self._planners:
            progress.report()
            try:
                self._planners[splits] = Planner(self._trace(splits), self.whole.loop)
            except CannotSplit as error:
                self._planners[splits] = error.with_traceback(None)
        found = self._planners[splits]
        return str(found) if isinstance(found, CannotSplit) else None

    def planner(self, splits: Splits) -> Planner:
        self._obstacle(splits)
        if isinstance(found := self._planners[splits], CannotSplit):
            raise found
        return found

    def _least_limit(self, splits: Splits) -> Any:
        """The least limit that some splits fit, or infinity."""
        if self._obstacle(splits) is not None:
            return math.inf
        planner = self.planner(splits)
        return margin_of(planner).limit_for(planner.lowest_peak)

    def _checkpointed_peak(self, splits: Splits) -> int:
        return self.planner(splits).peak_with_every_block

    def _loss_peak(self, splits: Splits) -> int:
        return self.planner(splits).peak_between_passes

    def _added_seconds(self, splits: Splits) -> float:
        """The seconds that splits add: their calls, reading weights again, and recomputation."""
        if splits == WHOLE:
            return 0
        return max(1, self._step_time(splits) - self._step_time(WHOLE)) / 1e9

    def _step_time(self, splits: Splits) -> int:
        """A whole step's nanoseconds, with no checkpoints."""
        pieces = sum(tiles.pieces * len(tiles.parts) for tiles in splits.tiles)
        pieces += splits.chunks.pieces if splits.chunks else 0
        trace = self.planner(splits).trace
        return trace.prices.time(trace.work.plus(0, PIECE * pieces))

    def _with_splits(self, plan: CheckpointPlan, splits: Splits) -> CheckpointPlan:
        recompute, seconds = self.cost(splits, plan.recompute, plan.seconds)
        return replace(
            plan,
            chunks=splits.chunks,
            tiles=splits.tiles,
            peak_without_checkpoints=self.whole.peak_without_checkpoints,
            recompute=recompute,
            seconds=seconds,
        )


def _joined(without: Candidates, within: Candidates, extra: int) -> Candidates:
    choices: list[Any] = [*without.choices, *map(Tiled, within.choices)]
    return Candidates(
        choices,
        np.concatenate([without.time, within.time + extra]),
        np.concatenate([without.held, within.held]),
        np.concatenate([without.window_peak, within.window_peak]),
        [],
    )

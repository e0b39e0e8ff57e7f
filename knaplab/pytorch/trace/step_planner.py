"""A planner for a real model's step, with the traces that it asks for made as cheaply as can be."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from torch import nn

from knaplab import progress
from knaplab.peak.checkpoints.choices import CannotSplit, Splits, Splittable
from knaplab.peak.checkpoints.planner import Planner
from knaplab.peak.checkpoints.prices import prices_on
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.splitting import WHOLE, SplitPlanner
from knaplab.peak.checkpoints.timeline import timeline_of
from knaplab.peak.checkpoints.trace import Trace, largest_of
from knaplab.pytorch import gpu
from knaplab.pytorch.private.eager import tensors_in
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.row_independence import Surveyor
from knaplab.pytorch.trace.shortening import Shortener, ShortStep, samples_of
from knaplab.pytorch.trace.signing import weights_dtype_of
from knaplab.pytorch.trace.symbolic import NoFormula
from knaplab.pytorch.trace.traced_pass import TracedPass
from knaplab.pytorch.trace.tracing import KnownOperators, measured_pass, preparing, traced_pass


class StepTraces:
    """The traces of a model on one batch: ``whole``, and any with chunks and tiles.

    ``like`` has those of another batch size. If its layers repeat, even ``whole`` is put together
    from one layer of each kind, and is not checked against a pass through them all.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        paths: list[str],
        known: KnownOperators,
        like: "StepTraces | None" = None,
    ) -> None:
        self._model, self._batch, self._paths, self._known = model, batch, paths, known
        self._shorteners: list[Shortener] = []
        self._like, self._surveys = like, dict[bool, Splittable]()
        progress.report("tracing the step")
        if like and like._short:
            with suppress(NoFormula):
                self._samples: dict[str, str] = like._samples
                self._short = ShortStep(like._short.shortener, self._run)
                self.whole = self._short.trace(WHOLE)
                return
        done, self.whole = self._run(paths, WHOLE)
        self._samples = samples_of(done)
        with suppress(NoFormula):
            if done.is_shape_only:
                for keeps_last in (False, True):
                    self._shorteners.append(Shortener(done, self._samples, self.whole, keeps_last))

    def _run(self, paths: list[str], splits: Splits) -> tuple[TracedPass, Trace]:
        prepare = preparing(self._model, paths, splits)
        return measured_pass(self._model, self._batch, paths, self._known, prepare)

    @cached_property
    def _short(self) -> ShortStep | None:
        """The step with one layer of each kind, if that gives exactly what the whole pass did."""
        for shortener in self._shorteners:
            with suppress(Exception):  # A model may not survive the skipping of its layers.
                if (short := ShortStep(shortener, self._run)).reproduces_whole():
                    return short
        return None

    def survey(self, with_tiles: bool) -> Splittable:
        """What can be split. That is proved for any rows, so ``like`` needs only scaling."""
        if self._like and (found := self._like._surveys.get(with_tiles)):
            share = self._elements() / self._like._elements()
            rows, part_rows = (round(share * each) for each in (found.rows, found.part_rows))
            return found._replace(rows=rows, part_rows=part_rows)
        self._surveys[with_tiles] = self._surveyed(with_tiles)
        return self._surveys[with_tiles]

    def _elements(self) -> int:
        return max(1, sum(each.numel() for each in tensors_in(self._batch.kwargs)))

    def _surveyed(self, with_tiles: bool) -> Splittable:
        progress.report("finding what can run in " + ("tiles" if with_tiles else "chunks"))
        surveyor = Surveyor(self._model, self._paths, self._samples if with_tiles else {})
        run = partial(
            traced_pass,
            self._model,
            replace(self._batch, passes=1),
            prepare=surveyor.attach,
            results=self._known.results,
        )
        if self._short:
            self._short.shortener.run(partial(run, self._short.shortener.paths))
        else:
            run(self._paths)
        return surveyor.survey()

    def split(self, splits: Splits) -> Trace:
        progress.report(f"tracing it with {splits.kinds()}")
        if self._short:
            with suppress(NoFormula):
                trace = self._short.trace(splits)
                return trace._replace(inputs=self._short.inputs_beside(self.whole.inputs or {}))
        return self._run(self._paths, splits)[1]


class StepPlanner(SplitPlanner):
    """Traces a step for planning. Any plan must stay suspended while the planner is in use.

    ``like`` is the planner of another batch size, for a quicker trace that serves as advice.
    ``card`` names the GPU that the batch's ``as_gpu`` imitates.
    """

    def __init__(
        self,
        model: nn.Module,
        batch: Batch,
        paths: list[str],
        loop: Loop,
        allowance: int = 0,
        like: "StepPlanner | None" = None,
        card: str = "",
    ) -> None:
        # A card may have a fused kernel for attention with a mask, and none for attention without.
        batches = [batch, replace(batch, with_mask=False)] if batch.may_be_padded else [batch]
        earlier = [*(like._steps if like else ()), None, None]
        trace: Callable[..., StepTraces] = partial(
            StepTraces, paths=paths, known=KnownOperators({}, {})
        )
        self._steps: list[StepTraces] = [
            trace(model, each, like=old) for each, old in zip(batches, earlier, strict=False)
        ]
        traced = self._steps[0].whole.structure
        card, dtype = card or gpu.card_of_model(model), traced.autocast or weights_dtype_of(model)
        self._prices = prices_on(traced.device, card, dtype)
        self._deciding, self._allowance = _deciding(self._steps, loop), allowance
        whole = Planner(self._joined(*(step.whole for step in self._deciding)), loop)
        super().__init__(whole, self._steps[0].survey, self._split)

    def _joined(self, first: Trace, other: Trace | None = None) -> Trace:
        inputs = largest_of(first.inputs, (other or first).inputs)
        notes = tuple(dict.fromkeys(first.notes + (other or first).notes))
        first = first._replace(allowance=self._allowance, prices=self._prices)
        return first._replace(
            notes=notes, inputs=inputs, other=other and other._replace(prices=self._prices)
        )

    def _split(self, splits: Splits) -> Trace:
        try:
            return self._joined(*(step.split(splits) for step in self._deciding))
        except CannotSplit as error:
            cause = str(error)
        except Exception as error:
            cause = f"the step then raises {error.__cause__ or error!r:.200}"
        raise CannotSplit(cause)


def _deciding(steps: list[StepTraces], loop: Loop) -> list[StepTraces]:
    """Put the larger of two steps first. Drop the second if it is the first without its mask."""
    if len(steps) == 1:
        return steps
    planners = [Planner(step.whole, loop) for step in steps]
    peaks = [(each.peak_without_checkpoints, each.peak_with_every_block) for each in planners]
    items = [[set(s.items) for s in timeline_of(step.whole.structure).spans] for step in steps]
    if all(map(int.__ge__, *peaks)) and items[0] == items[1]:
        return steps[:1]
    return steps if sum(peaks[0]) >= sum(peaks[1]) else steps[::-1]

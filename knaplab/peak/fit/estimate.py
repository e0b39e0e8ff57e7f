"""The figures behind an answer: whether a set-up fits, with which plan, and what fills it."""

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, Self

from knaplab import progress
from knaplab.peak.catalogue import CARDS
from knaplab.peak.checkpoints.chart import UPDATE
from knaplab.peak.checkpoints.choices import Choice, Splits
from knaplab.peak.checkpoints.device import Device, device_for, optimizer_named
from knaplab.peak.checkpoints.planner import Planner, margin_of
from knaplab.peak.checkpoints.simulation import Loop, Usage
from knaplab.peak.checkpoints.splitting import WHOLE, SplitPlanner
from knaplab.peak.fit.models import Model
from knaplab.peak.fit.question import MOST_BATCH, NOWHERE, Question


class Estimate:
    """The figures for one model and one question. Each is computed on first use."""

    def __init__(self, model: Model, question: Question) -> None:
        progress.report("trying other settings")
        self.model, self.question = model, question
        self.optimizer = optimizer_named(question.optimizer)
        any_device: Any = question.card or 10**9
        step = replace(question, memory=any_device, card="", optimizer="sgd", chunks=None)
        self.split_planner = _split_planner(model, step)
        whole = self.split_planner.whole
        self.bare = device_for(whole.trace, question.memory, self.optimizer, whole.loop)

    def but(self, **changes: Any) -> Self:
        """The same, with some fields of the question changed."""
        return type(self)(self.model, replace(self.question, **changes))

    def fits_with(self, **changes: Any) -> bool:
        """Whether it fits after some changes. False if that would need a new trace."""
        changed = replace(self.question, **changes)
        return self.model.knows(changed) and Estimate(self.model, changed).fits

    @property
    def fits_freely(self) -> bool:
        """Whether it fits with no checkpoints."""
        whole, room = self.split_planner.whole, self.bare.room
        aim = margin_of(whole).peak_within(room)
        return self.bare.update <= room and whole.peak_without_checkpoints <= aim

    @cached_property
    def fits(self) -> bool:
        room = self.bare.room
        return self.bare.update <= room and self.split_planner.fits(room, self.question.chunks)

    @cached_property
    def splits(self) -> Splits:
        """The plan's chunks and tiles. If nothing fits, those that come nearest."""
        step, chunks = self.split_planner, self.question.chunks
        return (
            step.chosen(self._room, chunks)
            if step.fits(self._room, chunks)
            else step.nearest(chunks)
        )

    @property
    def _room(self) -> int:
        """The peak to plan for. A peak below the need of the optimizer's update frees nothing."""
        return max(self.bare.room, self.bare.update)

    @property
    def planner(self) -> Planner:
        return self.split_planner.planner(self.splits)

    @cached_property
    def _chosen(self) -> list[Choice]:
        """The quickest choices that fit, or else the ones with the lowest peak."""
        within = self.planner.choices_within(margin_of(self.planner).peak_within(self._room))
        return self.planner.lowest_choices if within is None else within

    @cached_property
    def usage(self) -> Usage:
        return self.planner.usage(self._chosen)

    @cached_property
    def device(self) -> Device:
        """What the device holds besides the step. Its reserve includes the plan's margin."""
        bare, peak = self.bare, self.usage.peak
        with_margin = bare.tensor_bytes(margin_of(self.planner).limit_for(peak))
        return bare._replace(reserve=bare.reserve + with_margin - bare.tensor_bytes(peak))

    @property
    def bytes(self) -> int:
        """The most that tensors take on one device: under the plan, or the lowest plan."""
        return self.bare.tensor_bytes(self.usage.peak)

    @property
    def reserve(self) -> int:
        """What is kept free beside the tensors."""
        return self.device.reserve

    @property
    def shortfall(self) -> int:
        """The bytes by which the tensors and the reserve pass the device, if they do."""
        return max(0, self.bytes + self.reserve - self.question.memory)

    @property
    def bytes_without_checkpoints(self) -> int:
        return self.bare.tensor_bytes(self.split_planner.whole.peak_without_checkpoints)

    @property
    def bytes_with_all_checkpoints(self) -> int:
        """The tensors with every block checkpointed, and with ``chunks=True`` a chunked loss."""
        splits = self.split_planner.finest_chunks() if self.question.chunks else WHOLE
        return self.bare.tensor_bytes(self.split_planner.planner(splits).peak_with_every_block)

    @cached_property
    def _cost(self) -> tuple[float, float]:
        planner, chosen = self.planner, self._chosen
        return self.split_planner.cost(
            self.splits, planner.recompute(chosen), planner.seconds(chosen)
        )

    @property
    def recompute(self) -> float:
        """The share of the forward FLOPs that runs twice."""
        return self._cost[0]

    @property
    def seconds(self) -> float:
        """An estimate, from the card's speeds, of the time that the plan adds to a step."""
        return self._cost[1]

    @property
    def is_unfused(self) -> bool:
        """Whether attention keeps its scores on this card, where on others it might not."""
        return self.model.variant(self.question).unfused != NOWHERE

    @property
    def gradient_bytes(self) -> int:
        """The gradients on one device."""
        return self.split_planner.whole.trace.gradient_bytes // self.question.devices

    @cached_property
    def parts(self) -> dict[str, int]:
        """What fills the device at its fullest. With the reserve, they add up to all of it."""
        device, usage = self.device, self.usage
        at = int(usage.total.argmax())
        kinds = {kind: int(own[at]) for kind, own in usage.kinds.items()}
        if device.update > usage.peak:
            kinds = {"gradient": self.gradient_bytes, UPDATE: device.update - self.gradient_bytes}
        parts = {
            "weights": device.weights,
            "optimizer state": device.optimizer_state,
            "gradients": kinds["gradient"],
            "activations": kinds.get("saved", 0) + kinds.get("recomputed", 0),
            UPDATE: kinds.get(UPDATE, 0),
            "temporaries": kinds.get("temporary", 0),
            "FSDP2 buffers": kinds.get("exchanged", 0),
            "other buffers": device.others,
        }
        return {name: size for name, size in parts.items() if size}

    @cached_property
    def largest_batch(self) -> int:
        """The largest batch that fits with a plan, or 0 if none does."""
        batches = range(1, MOST_BATCH + 1)
        return _largest(lambda batch: self.fits_with(batch=batch), batches, self.question.batch)

    @cached_property
    def longest_tokens(self) -> int | None:
        """The longest sequences that fit with a plan, or 0. None if the length cannot vary."""
        model = self.model
        if model.only_tokens or not model.most_tokens:
            return None
        fewest, end = model.fewest_tokens(self.question), model.most_tokens + 1
        # At its window, attention gets a mask and perhaps a leaner kernel, so memory can fall.
        edge = min(max(model.window, fewest), end)
        found = (
            _largest(lambda tokens: self.fits_with(tokens=tokens), lengths, self.question.tokens)
            for lengths in (range(edge, end), range(fewest, edge))
            if lengths
        )
        return next(filter(None, found), 0)

    @cached_property
    def smallest_card(self) -> str | None:
        """The card with the least memory on which it fits, if there is one."""
        cards = CARDS if self.question.kernels == "cuda" else ()
        return next((name for name in cards if self.fits_with(memory=name)), None)


@lru_cache(maxsize=16)
def _split_planner(model: Model, question: Question) -> SplitPlanner:
    """The planner of a step. Questions that differ only in optimizer or a size share one."""
    step, loop = model.step(question), Loop(question.accumulate, question.devices)
    return SplitPlanner(Planner(step.trace(WHOLE), loop), step.survey, step.trace)


def _largest(fits: Callable[[int], bool], numbers: range, usual: int) -> int:
    """The largest of some numbers that fits, or 0. The search doubles from a usual one."""
    low, tried = 0, min(max(usual, numbers[0]), numbers[-1])
    while low < numbers[-1] and fits(tried):
        low, tried = tried, min(2 * tried, numbers[-1])
    if not low and (tried == numbers[0] or not fits(low := numbers[0])):
        return 0
    between = range(low + 1, tried)
    return low + bisect.bisect_left(between, True, key=lambda number: not fits(number))

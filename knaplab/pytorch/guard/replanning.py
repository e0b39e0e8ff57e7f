"""Choose the plan that each training step runs under.

A step is compared with the nearest plan so far. There are four cases:

1. Nothing differs. The step runs under that plan.
2. Something differs, and no trace can show its effect. The user is warned.
3. A trace shows that the limit still holds. The step runs, and nothing is said.
4. A trace shows that it does not. After `checkpoint` the step gets a new plan. After `apply`
   a larger batch is refused, and any other step gives a warning. (If only a trainer's wrapper
   around ``forward`` is new, both search again within the same limit, and say nothing.)

Each outcome is remembered as a plan with the step's signature, so the next such step is case 1.

A step may also turn out larger than its signature said: by a GPU's counters, or by the sizes of its
tensors. It is then traced afterwards, and all earlier plans must be traced again before their use.
"""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import nn

from knaplab import progress
from knaplab.errors import OutOfMemory, PlanWarning
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.signature import (
    INPUTS,
    OVERRUNS,
    UNSIGNED,
    WRAPPER,
    Effect,
    Shapes,
    StepSignature,
    differences,
    growth,
    larger,
)
from knaplab.peak.checkpoints.splitting import SplitPlanner
from knaplab.peak.checkpoints.trace import ON_DATA, RESULTS, Elements, largest_of
from knaplab.pytorch import gpu
from knaplab.pytorch.guard.metering import MeterReading
from knaplab.pytorch.guard.request import Request
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.step_planner import StepPlanner
from knaplab.pytorch.trace.tracing import accepts
from knaplab.units import format_size

_MOST_PLANS, _MOST_NAMED = 64, 4
_TRACES_TO_IGNORE = 3  # An argument that changed so often with no effect is a counter or a name.
_JITTER = 0.01  # Of the limit. It is allowed beyond a measured peak, as real steps vary.
_BYTES_PER_RESULT = 8  # An element in float32, and its gradient.
_USE_LARGEST = "Call kt.checkpoint with your largest batch."

OnSuccess = Callable[[bool], object]  # It receives `already_warned`.


class Mismatch:
    """How a step differs from a plan."""

    def __init__(self, plan: CheckpointPlan, step: StepSignature, is_training: bool) -> None:
        self.plan, self.step = plan, step
        self.differences = differences(plan.step, step)
        self.is_too_large = is_training and self.has(Effect.LARGER)

    def has(self, effect: Effect) -> bool:
        return any(each.effect is effect for each in self.differences)

    def distance(self) -> tuple[bool, bool, int]:
        return self.has(Effect.LARGER), self.has(Effect.CHANGED), len(self.differences)

    @property
    def is_no_news(self) -> bool:
        """Whether, apart from its tensors, only a wrapper around forward or an overrun is new.

        accelerate adds the wrapper, so the user changed nothing. An overrun has had its warning.
        """
        tensors = {UNSIGNED, *(self.plan.step.shapes or ()), *(self.step.shapes or ())}
        names = {each.name for each in self.differences} - tensors
        return bool(names) and names <= {WRAPPER, OVERRUNS}

    @property
    def topic(self) -> str:
        """A key that is the same for steps that differ in the same way, whatever their sizes."""
        changes = (d.words if d.effect is Effect.CHANGED else d.name for d in self.differences)
        return ", ".join(changes)

    @property
    def sentence(self) -> str:
        more = "; and more" if len(self.differences) > _MOST_NAMED else ""
        words = "; ".join(each.words for each in self.differences[:_MOST_NAMED])
        return f"This step differs from the planned one: {words}{more}"

    def too_large(self, advice: str) -> OutOfMemory:
        shapes = dict.fromkeys(str(list(shape)) for shape in (self.step.shapes or {}).values())
        first = next(each for each in self.differences if each.effect is Effect.LARGER)
        return OutOfMemory(
            f"This step, on the shapes {', '.join(list(shapes)[:_MOST_NAMED])}, is larger than the "
            f"one that the plan for {format_size(self.plan.limit)} was made for: {first.words}. "
            f"{advice}"
        )


class Replanner:
    """One model's first plan, and the plans for the steps that it did not cover.

    ``request`` is what `checkpoint` was asked for. After `apply` it is None.
    """

    def __init__(self, plan: CheckpointPlan, request: Request | None) -> None:
        self.first, self.request = plan, request
        self.warned: set[str] = set()
        self._later: list[CheckpointPlan] = []
        self._without_effect: Counter[str] = Counter()
        self._overruns = self._allowance = 0

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self.warned:
            warnings.warn(message, PlanWarning, stacklevel=2)
            self.warned.add(topic)

    def plan_for(
        self, model: nn.Module, batch: Batch, step: StepSignature, *, may_trace: bool
    ) -> tuple[CheckpointPlan, OnSuccess | None]:
        """Return the plan for a step, and anything to call if its forward pass succeeds."""
        mismatch = self._nearest(step, model.training)
        if not mismatch.differences:
            return mismatch.plan, None
        if not (may_trace and self._needs_trace(mismatch)):
            return self._unverified(mismatch, "Make a plan for this step."), None
        return self._traced(model, batch, mismatch)

    def check_inputs(
        self, model: nn.Module, batch: Batch, step: StepSignature, plan: CheckpointPlan
    ) -> bool:
        """Compare a pass's tensors with the plan that it ran under. Return whether they grew."""
        if not _may_outgrow(plan, step, Elements._fields):
            return False
        warned, mismatch = len(self.warned), self._mismatch(plan, step, model.training)
        new = self._traced(model, batch, mismatch)[0] if self._needs_trace(mismatch) else plan
        is_kept = _choices_of(new) == _choices_of(plan)
        self._overruns += not is_kept
        # Chance may take a trace another way. Rows that only change experts leave the totals alone.
        if _may_outgrow(new, step, ["total"]) and len(self.warned) == warned:
            self._warn_of_limit(mismatch, "Plan with the batch that makes the model do the most.")
        inputs = largest_of(new.step.inputs, step.inputs, plan.step.inputs if is_kept else None)
        self._remember(new, self._stamped(new.step)._replace(inputs=inputs))
        return True

    def is_overrun(self, plan: CheckpointPlan, measured: MeterReading) -> bool:
        """Whether a step has passed its limit, by more than is known already."""
        return measured.bytes > max(plan.limit, plan.peak + self._allowance)

    def warn_of_overrun(self, plan: CheckpointPlan, measured: MeterReading) -> None:
        took = "at least " * (not measured.is_exact) + format_size(measured.bytes)
        self.warn_once(
            f"overrun {self._overruns}",
            f"This step took {took} ({measured.bytes:,} bytes), over its limit of "
            f"{format_size(plan.limit)} ({plan.limit:,}). The next step is planned with that "
            "difference.",
        )

    def allow_for(
        self,
        model: nn.Module,
        batch: Batch,
        step: StepSignature,
        plan: CheckpointPlan,
        measured: MeterReading,
    ) -> None:
        """Plan again for a step that was measured to pass its limit."""
        predicted = plan.peak
        if self.request or not step.has_own_loss:  # The plan may be for a larger batch.
            as_run = step._replace(loop=step.loop._replace(accumulate=measured.had_gradients))
            with suppress(Exception), gpu.leaving_no_mark(model):
                planner = self._planner(model, batch, as_run)
                usage = planner.planner(planner.kept(plan).splits).usage_under(plan)
                predicted = usage.peak if measured.is_exact else usage.peak_between_blocks
        excess = measured.bytes - predicted + int(_JITTER * plan.limit)
        self._allowance = max(self._allowance, excess)
        self._overruns += 1
        self.plan_for(model, batch, step, may_trace=True)

    def _stamped(self, step: StepSignature) -> StepSignature:
        """Add the count of overruns, so that a step differs from all plans made before the last."""
        count = {OVERRUNS: str(self._overruns)} if self._overruns else {}
        return step._replace(settings=step.settings | count)

    def _planner(self, model: nn.Module, batch: Batch, step: StepSignature) -> SplitPlanner:
        paths, batch = [b.path for b in self.first.blocks], replace(batch, passes=step.loop.passes)
        return StepPlanner(model, batch, paths, step.loop, self._allowance)

    def _traced(
        self, model: nn.Module, batch: Batch, mismatch: Mismatch
    ) -> tuple[CheckpointPlan, OnSuccess | None]:
        with gpu.leaving_no_mark(model), progress.planning():
            try:
                planner = self._planner(model, batch, mismatch.step)
            except Exception as error:
                cause = f"It could not be traced: {error!r:.300}"
                if batch.loss is None or not accepts(model, batch):
                    # The call itself is probably wrong, and the model is about to say so.
                    return mismatch.plan, partial(self._unverified, mismatch, cause)
                if mismatch.is_too_large:
                    raise mismatch.too_large(f"{cause}. {_USE_LARGEST}") from error
                return self._unverified(mismatch, cause), None
            if self.request:
                plan = self._after_checkpoint(self.request, mismatch, planner)
            else:
                plan = self._after_apply(mismatch, planner, model.training)
            return self._remember(plan, planner.completed(mismatch.step, plan.splits)), None

    def _mismatch(self, plan: CheckpointPlan, step: StepSignature, is_training: bool) -> Mismatch:
        compared = (name for name in step.values if self._without_effect[name] < _TRACES_TO_IGNORE)
        step = step._replace(values={name: step.values[name] for name in compared})
        return Mismatch(plan, self._stamped(step), is_training)

    def _nearest(self, step: StepSignature, is_training: bool) -> Mismatch:
        first = self._mismatch(self.first, step, is_training)
        if first.is_too_large and not self.request:  # Even if that batch has run in evaluation.
            return first
        later = (Mismatch(plan, first.step, is_training) for plan in reversed(self._later))
        return min((*later, first), key=Mismatch.distance)

    def _needs_trace(self, mismatch: Mismatch) -> bool:
        # A trace also tells a batch that is too large from one that the model itself refuses.
        if self.request or mismatch.is_too_large or mismatch.plan.signature is None:
            return True
        # `apply` does not have the user's loss, and a trace without it would show too little.
        return not (mismatch.has(Effect.CHANGED) or mismatch.step.has_own_loss)

    def _after_checkpoint(
        self, request: Request, mismatch: Mismatch, planner: SplitPlanner
    ) -> CheckpointPlan:
        may_hold = not (mismatch.has(Effect.CHANGED) or mismatch.has(Effect.LARGER))
        if may_hold and (plan := self._within_limit(mismatch, planner, request.chunks)):
            return plan
        is_only_larger = all(each.effect is Effect.LARGER for each in mismatch.differences)
        if is_only_larger and request.is_lowest and not request.grows:
            # "min" was meant for the largest batch, so a larger one may not raise the limit.
            request = replace(request, peak=mismatch.plan.limit, chunks=bool(request.chunks))
        try:
            plan = request.search(planner)
        except OutOfMemory as error:
            if mismatch.is_too_large:
                raise mismatch.too_large(str(error)) from None
            self._warn_of_limit(mismatch, f"It runs under the plan with the lowest peak. {error}")
            return planner.plan(None, request.may_split)
        is_expected = is_only_larger and request.grows  # A trainer whose largest batch is unknown.
        if not (is_expected and plan.limit <= self.first.limit):
            self._warn_of_new_plan(mismatch, plan)
        return plan

    def _after_apply(
        self, mismatch: Mismatch, planner: SplitPlanner, is_training: bool
    ) -> CheckpointPlan:
        if mismatch.is_too_large:
            raise mismatch.too_large(_USE_LARGEST)
        planned, retraced = mismatch.plan, planner.kept(mismatch.plan)
        if self.first.signature is None and is_training:
            for number, block in enumerate(retraced.blocks):
                if error := larger_block_input(self.first, number, block.shapes):
                    raise error
        may_hold = not mismatch.has(Effect.CHANGED)
        if may_hold and (plan := self._within_limit(mismatch, planner, any(planned.splits))):
            return plan
        advice = f"Its predicted peak is {format_size(retraced.peak)}. Make a plan for it."
        self._warn_of_limit(mismatch, advice)
        # The trace lacks a loss that is computed outside the model, which chunks may still serve.
        return (
            replace(retraced, chunks=planned.chunks)
            if planner.has_head(planned.chunks)
            else retraced
        )

    def _within_limit(
        self, mismatch: Mismatch, planner: SplitPlanner, chunks: bool | None
    ) -> CheckpointPlan | None:
        """The nearest plan with the traced step's figures, if it keeps its limit."""
        retraced = planner.kept(mismatch.plan)
        if planner.need_of(retraced) <= retraced.limit:
            if _is_without_effect(mismatch, retraced):
                self._without_effect.update(each.name for each in mismatch.differences)
            return retraced
        if mismatch.is_no_news:
            with suppress(OutOfMemory):
                return planner.plan(retraced.limit, chunks)
        return None

    def _unverified(
        self, mismatch: Mismatch, advice: str, already_warned: bool = False
    ) -> CheckpointPlan:
        """Warn, and accept the step under the nearest plan."""
        if not already_warned:
            self._warn_of_limit(mismatch, advice)
        planned, step = mismatch.plan.step, mismatch.step
        shapes = (planned.shapes or {}) | (step.shapes or {})
        step = step._replace(shapes=shapes, settings=planned.settings | step.settings)
        return self._remember(mismatch.plan, step)

    def _remember(self, plan: CheckpointPlan, step: StepSignature) -> CheckpointPlan:
        self._later = [*self._later[1 - _MOST_PLANS :], replace(plan, signature=step)]
        return self._later[-1]

    def _warn_of_new_plan(self, mismatch: Mismatch, plan: CheckpointPlan) -> None:
        message = f"{mismatch.sentence}. It was planned anew, within {format_size(plan.limit)}."
        if (passes := mismatch.step.loop.passes) > mismatch.plan.step.loop.passes:
            message += (
                " The passes that ran before this one may still take this step over the limit: "
                f"give kt.checkpoint passes={passes}."
            )
        if any(each.name == INPUTS for each in mismatch.differences):
            message += " That holds from the next step on: this one may pass the limit."
        self.warn_once(f"new plan: {mismatch.topic}", message)

    def _warn_of_limit(self, mismatch: Mismatch, advice: str) -> None:
        unplanned = mismatch.step.arguments.keys() - mismatch.plan.step.arguments.keys()
        if any(name.endswith("attention_mask") for name in unplanned):
            advice += " For padded batches, plan with a mask, or with knaplab fit --padded."
        limit = format_size(mismatch.plan.limit)
        message = f"{mismatch.sentence}. The limit of {limit} may not hold. {advice}"
        self.warn_once(f"limit: {mismatch.topic}", message)


def _choices_of(plan: CheckpointPlan) -> object:
    return [(block.checkpoint, block.saved) for block in plan.blocks], plan.splits


def _may_outgrow(plan: CheckpointPlan, step: StepSignature, fields: Sequence[str]) -> bool:
    """Whether larger inputs could pass the limit, if memory grew with their square as scores do."""
    factor, _ = growth(plan.step.inputs, step.inputs, fields)
    if factor <= 1:
        return False
    # Most results never exist together, so their total may dwarf the peak and hide what grew.
    was, now = ((each.inputs or {}).get(RESULTS, Elements()).total for each in (plan.step, step))
    return max(factor**2 * plan.peak, plan.peak + _BYTES_PER_RESULT * (now - was)) > plan.limit


def _is_without_effect(mismatch: Mismatch, retraced: CheckpointPlan) -> bool:
    """Whether only the values of arguments differ, and the step's memory has not grown."""
    planned, step = mismatch.plan.step, mismatch.step
    now, was = retraced.peak_without_checkpoints, mismatch.plan.peak_without_checkpoints
    has_not_grown = now == was if planned.shapes == step.shapes else now <= was
    return planned.arguments == step.arguments and has_not_grown


def larger_block_input(plan: CheckpointPlan, number: int, shapes: Shapes) -> OutOfMemory | None:
    """The error for a block with larger inputs than planned, where the model's are unknown."""
    if ON_DATA in plan.notes:  # In a loop over experts, the shapes say nothing about the batch.
        return None
    path, planned = plan.blocks[number].path, plan.blocks[number].shapes
    most = max(map(math.prod, planned.values()), default=0)
    names = [each.name for each in larger(planned, shapes)]
    names += [name for name in planned if math.prod(shapes.get(name, (0,))) > most]
    if not names:
        return None
    return OutOfMemory(
        f"This batch is larger than the one that the plan for {format_size(plan.limit)} was made "
        f"for. In the block {path!r}, its argument {names[0]} has the shape "
        f"{list(shapes[names[0]])}, not {list(planned[names[0]])}. {_USE_LARGEST}"
    )

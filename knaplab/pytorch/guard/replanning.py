"""The plans of one model, and what happens to a step that none of them covers."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from torch import nn

from knaplab.errors import OutOfMemory
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.signature import (
    WRAPPER,
    Difference,
    Effect,
    StepSignature,
    differences,
    growth,
)
from knaplab.peak.checkpoints.splitting import SplitPlanner
from knaplab.pytorch.guard.request import Request, signed
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.tracing import planner_for, trace_step
from knaplab.units import format_size

_TRACES_TO_FREE = 3  # An argument whose value changed so often, to no effect, is a counter or name.
_MOST_PLANS, _MOST_NAMED = 64, 4
UNPLANNED = "a tensor that a block was not planned with"


class Plans:
    """With a ``request`` new plans are made. Without one, as after `apply`, the user is told.

    Attributes
    ----------
    said
        The topics of the warnings so far. Each is given once.
    doubts
        How the model differs from one whose plan has no signature to show that.
    """

    def __init__(
        self, plan: CheckpointPlan, request: Request | None, doubts: Sequence[Difference] = ()
    ) -> None:
        self.first, self.request, self.doubts = plan, request, doubts
        self.said: set[str] = set()
        self._later: list[CheckpointPlan] = []
        self._roomy: list[tuple[CheckpointPlan, float]] = []  # With its limit over its need.
        self._without_effect: Counter[str] = Counter()

    def say(self, topic: str, message: str) -> None:
        if topic not in self.said:
            warnings.warn(message, stacklevel=2)
            self.said.add(topic)

    def for_step(
        self,
        model: nn.Module,
        batch: Batch,
        step: StepSignature,
        doubts: Sequence[Difference] = (),
        *,
        may_trace: bool,
    ) -> tuple[CheckpointPlan, Callable[[bool], object] | None]:
        """The plan to run a step under, and anything to call if its forward pass succeeds.

        That is given whether the user has been warned of this step meanwhile. ``doubts`` are what a
        block has shown of it.
        """
        free = {name for name, count in self._without_effect.items() if count >= _TRACES_TO_FREE}
        step = step._replace(values={k: v for k, v in step.values.items() if k not in free})
        plans = (*reversed(self._later), self.first)
        gaps = (_Gap(plan, step, model.training, [*self.doubts, *doubts]) for plan in plans)
        gap = min(gaps, key=_Gap.distance)
        if not gap.found:
            return gap.plan, None
        # A plan without the model's shapes is traced on whatever comes, not on the largest batch.
        if gap.plan.step.shapes is None and (plan := self._without_trace(gap)):
            return plan, None
        # Without the caller's loss a trace shows too little.
        can_check = self.request or not (gap.has(Effect.CHANGED) or step.has_own_loss)
        if not may_trace or not (can_check or gap.is_too_large):
            return self._unchecked(gap, "Make a plan for this step."), None
        batch = replace(batch, passes=step.loop.passes)
        try:
            traced = planner_for(model, batch, [b.path for b in self.first.blocks], step.loop)
        except Exception as error:
            cause = f"It could not be traced: {error!r:.300}"
            if batch.loss is None or not runs(model, batch):
                # The fault is most likely the call's own, and the model is about to raise it.
                return gap.plan, partial(self._unchecked, gap, cause)
            if gap.is_too_large:
                raise gap.too_large(
                    f"{cause}. Call kt.checkpoint with your largest batch."
                ) from error
            return self._unchecked(gap, cause), None
        plan = signed(self._checked(gap, traced), step, traced.whole.trace)
        if gap.plan.step.shapes is None:
            if gap.warning in self.said:
                return gap.as_it_is(), None
            room = plan.limit / traced.need_of(plan)
            self._roomy = [*self._roomy[1 - _MOST_PLANS :], (plan, room)]
        return self._remembered(plan), None

    def _without_trace(self, gap: "_Gap") -> CheckpointPlan | None:
        """The plan of a smaller step that left room for this one, or one that was warned of."""
        for plan, room in reversed(self._roomy):
            if all(each.effect is Effect.LARGER for each in differences(plan.step, gap.step)):
                factor = growth(plan.step.shapes or {}, gap.step.shapes or {})
                if factor <= room:
                    step = plan.step._replace(shapes=gap.step.shapes, load=0)
                    return replace(plan, peak=int(factor * plan.peak), signature=step)
        return gap.as_it_is() if gap.warning in self.said else None

    def _checked(self, gap: "_Gap", traced: SplitPlanner) -> CheckpointPlan:
        """The nearest plan if it holds for a traced step, or else a new one."""
        if self.request and (gap.has(Effect.CHANGED) or gap.has(Effect.LARGER)):
            return self._anew(self.request, gap, traced)
        if gap.is_too_large:
            raise gap.too_large("Call kt.checkpoint with your largest batch.")
        kept = traced.kept(gap.plan)
        if traced.need_of(kept) <= kept.limit:
            if gap.is_without_effect(kept):
                self._without_effect.update(each.name for each in gap.found)
            return kept
        if gap.is_only_wrapped:
            with suppress(OutOfMemory):
                chunks = self.request.chunks if self.request else any(gap.plan.splits)
                return traced.plan(kept.limit, chunks)
        if self.request:
            return self._anew(self.request, gap, traced)
        self._warn_of(gap, f"Its predicted peak is {format_size(kept.peak)}. Make a plan for it.")
        return kept

    def _anew(self, request: Request, gap: "_Gap", traced: SplitPlanner) -> CheckpointPlan:
        is_only_larger = all(each.effect is Effect.LARGER for each in gap.found)
        if is_only_larger and not request.grows and (request.peak, request.memory) == (None, None):
            # "min" was for the largest batch.
            request = replace(request, peak=gap.plan.limit, chunks=bool(request.chunks))
        try:
            plan = request.plan(traced)
        except OutOfMemory as error:
            if gap.is_too_large:
                raise gap.too_large(str(error)) from None
            self._warn_of(gap, f"It runs under the plan with the lowest peak. {error}")
            return traced.plan(None, request.may_split)
        if is_only_larger and request.grows and plan.limit <= self.first.limit:
            return plan
        message = f"{gap.sentence}. It was planned anew, within {format_size(plan.limit)}."
        if (passes := gap.step.loop.passes) > gap.plan.step.loop.passes:
            message += (
                " The passes that ran before this one may still take this step over the limit: "
                f"give kt.checkpoint passes={passes}."
            )
        self.say(gap.topic, message)
        return plan

    def _unchecked(self, gap: "_Gap", advice: str, is_told: bool = False) -> CheckpointPlan:
        if not is_told:
            self._warn_of(gap, advice)
        planned, step = gap.plan.step, gap.step
        # A plan that knows only its blocks' shapes must go on checking those.
        shapes = None if planned.shapes is None else planned.shapes | (step.shapes or {})
        step = step._replace(shapes=shapes, settings=planned.settings | step.settings)
        return self._remembered(replace(gap.plan, signature=step))

    def _warn_of(self, gap: "_Gap", advice: str) -> None:
        limit = format_size(gap.plan.limit)
        if gap.may_be_padded:
            advice += " If your batches have padding, plan with knaplab fit --padded."
        self.say(gap.warning, f"{gap.sentence}. The limit of {limit} may not hold. {advice}")

    def _remembered(self, plan: CheckpointPlan) -> CheckpointPlan:
        self._later = [*self._later[1 - _MOST_PLANS :], plan]
        return plan


def runs(module: nn.Module, batch: Batch) -> bool:
    """Whether a module takes a batch at all. A wrong shape is its error to raise, not ours."""
    try:
        trace_step(module, replace(batch, loss=None, passes=1), [])
    except Exception:
        return False
    return True


class _Gap:
    """How a step differs from a plan."""

    def __init__(
        self, plan: CheckpointPlan, step: StepSignature, is_training: bool, doubts: list[Difference]
    ) -> None:
        self.plan, self.step = plan, step
        self.found: list[Difference] = differences(plan.step, step)
        if plan.step.shapes is None:  # Any other was made from a trace of this model.
            self.found += doubts
        # accelerate wraps forward to enter autocast and widen the outputs. That is no change.
        self.is_only_wrapped = [each.name for each in self.found] == [WRAPPER]
        self.is_too_large = is_training and self.has(Effect.LARGER)

    def has(self, effect: Effect) -> bool:
        return any(each.effect is effect for each in self.found)

    def distance(self) -> tuple[bool, bool, int]:
        return self.has(Effect.LARGER), self.has(Effect.CHANGED), len(self.found)

    @property
    def topic(self) -> str:
        """The same for steps that differ in the same way, whatever their sizes."""
        return str(
            [each.words if each.effect is Effect.CHANGED else each.name for each in self.found]
        )

    @property
    def warning(self) -> str:
        """The topic of the warning that the limit may not hold."""
        return f"{self.topic}!"

    @property
    def may_be_padded(self) -> bool:
        names = [*self.step.arguments, *(each.name for each in self.found)]
        has_mask = any(name == UNPLANNED or name.endswith("attention_mask") for name in names)
        return has_mask and self.plan.step.shapes is None

    def as_it_is(self) -> CheckpointPlan:
        """The plan, taken to be for this step."""
        settings = self.plan.step.settings | self.step.settings
        return replace(self.plan, signature=self.step._replace(settings=settings))

    @property
    def sentence(self) -> str:
        more = "; and more" if len(self.found) > _MOST_NAMED else ""
        words = "; ".join(each.words for each in self.found[:_MOST_NAMED])
        return f"This step differs from the planned one: {words}{more}"

    def is_without_effect(self, kept: CheckpointPlan) -> bool:
        """Whether only arguments' values differ, and the step has not grown."""
        planned = self.plan.step
        now, was = kept.peak_without_checkpoints, self.plan.peak_without_checkpoints
        return planned.arguments == self.step.arguments and (
            now == was if planned.shapes == self.step.shapes else now <= was
        )

    def too_large(self, advice: str) -> OutOfMemory:
        shapes = dict.fromkeys(str(list(shape)) for shape in (self.step.shapes or {}).values())
        first = next(each for each in self.found if each.effect is Effect.LARGER)
        return OutOfMemory(
            f"This step, on the shapes {', '.join(list(shapes)[:_MOST_NAMED])}, is larger than the "
            f"one that the plan for {format_size(self.plan.limit)} was made for: {first.words}. "
            f"{advice}"
        )

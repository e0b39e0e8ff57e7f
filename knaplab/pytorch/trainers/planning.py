"""Plan a trainer's step, at once or when training starts, and report the plan."""

import bisect
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, cast

from torch import nn

from knaplab.errors import InvalidProblem, OutOfMemory, PlanWarning
from knaplab.formats.writer import ENCODERS, dumps
from knaplab.peak.checkpoints.device import EXPANDABLE
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planner import margin_of
from knaplab.peak.checkpoints.splitting import SplitPlanner
from knaplab.pytorch import gpu
from knaplab.pytorch.guard import Guard, applying
from knaplab.pytorch.guard.device_limit import UNREMARKED, bucket_bytes
from knaplab.pytorch.guard.request import Options, Request, TracedStep
from knaplab.pytorch.private.eager import tensors_in
from knaplab.pytorch.runtime.attributes import Attributes
from knaplab.pytorch.runtime.snapshot import Snapshot
from knaplab.pytorch.trace.step_planner import StepPlanner
from knaplab.pytorch.trace.tracing import NOT_OURS
from knaplab.pytorch.trainers import largest_batch, setup, tokens
from knaplab.pytorch.trainers.largest_batch import LargestBatch, generates
from knaplab.pytorch.trainers.trainer_step import TrainerBatch, isolated
from knaplab.units import format_peak, format_seconds, format_share, format_size

_MOST_SHAPES = 2
_WRAPPED = ("compute_loss", "training_step")


def summary(
    trainer: Any, plan: CheckpointPlan, planner: SplitPlanner, largest: LargestBatch
) -> str:
    """Describe a plan beside the trainer's own checkpointing."""
    shapes = [f"{name} {list(own)}" for name, own in (plan.step.shapes or {}).items()]
    shapes = [each for each in shapes if "mask" not in each][:_MOST_SHAPES]
    pieces = plan.splits.kinds()
    whole, every = planner.whole, planner.whole.every_block
    ours = _figures(plan.peak, plan.recompute, plan.seconds)
    theirs = _figures(whole.peak_with_every_block, whole.recompute(every), whole.seconds(every))
    unchecked = format_seconds(whole.seconds_without_checks())
    if unchecked != format_seconds(whole.seconds(every)):
        theirs += f" with our checks ({unchecked} without them)"
    lines = [
        f"knaplab planned {type(trainer).__name__}'s step for {largest.source}: "
        f"{', '.join(shapes)}. Peaks are estimates, and so are times, for "
        f"{whole.trace.prices.device}.",
        f"  This plan, within {format_size(plan.limit)}: {ours}"
        + f", with {pieces}" * bool(pieces),
        f"  The trainer's own checkpointing of every block: {theirs}",
        f"  No checkpoints: a peak of {format_size(whole.peak_without_checkpoints)}, and "
        f"{format_seconds(whole.trace.prices.time(whole.trace.work) / 1e9)} for the whole step",
    ]
    lowest = planner.lowest_limit or margin_of(whole).limit_for(whole.lowest_peak)
    means = "chunks and tiles" if planner.lowest_limit else "checkpoints alone"
    lines.append(f"  The lowest peak with {means}: {format_peak(lowest)}, margin included")
    if device := plan.device:
        lines.append(f"  The device: {device.words(plan.peak, plan.kernels)}")
    lines += [f"  {note}" for note in plan.notes if EXPANDABLE in note]
    if not largest.is_sure:
        lines.append("  A later batch may be larger. It is planned when it comes, and may not fit.")
    if generates(trainer):
        lines.append("  Generation is no part of the step, and its memory is not counted.")
    return "\n".join(lines)


def _figures(peak: int, recompute: float, seconds: float) -> str:
    return (
        f"a peak of {format_size(peak)}, {format_share(recompute)} of the forward FLOPs "
        f"recomputed, {format_seconds(seconds)} more a step"
    )


def smaller_batch(trainer: Any, size: int, fits: Callable[[int], bool]) -> str:
    """Advise the largest batch size below ``size`` that fits and keeps the effective batch."""
    args = trainer.args
    effective = args.per_device_train_batch_size * args.gradient_accumulation_steps
    sizes = [fewer for fewer in range(size - 1, 0, -1) if effective % fewer == 0]
    first = bisect.bisect_left(sizes, True, key=fits)
    if first == len(sizes):
        return "Even a batch size of 1 does not fit."
    return (
        f"It would fit with per_device_train_batch_size={sizes[first]} and "
        f"gradient_accumulation_steps={effective // sizes[first]}, which keep the effective batch."
    )


class PendingPlan:
    """A plan that will be made at the first step. From then on it has that plan's attributes.

    Attributes
    ----------
    plan
        The plan, or None so far.
    failure
        Why there is none, if planning failed and training went on.
    """

    def __init__(self, reason: str) -> None:
        self.reason, self.failure = reason, ""
        self.plan: CheckpointPlan | None = None

    def __getattr__(self, name: str) -> Any:
        if (plan := vars(self).get("plan")) is None:
            cause = vars(self).get("failure") or "The plan is made when training starts."
            raise AttributeError(f"There is no {name} yet. {cause}")
        return getattr(plan, name)

    def __repr__(self) -> str:
        if self.plan:
            return repr(self.plan)
        return (
            self.failure or f"knaplab plans the step when training starts, because {self.reason}."
        )


def _encode(pending: list[PendingPlan], format: str) -> bytes:
    if not all(each.plan for each in pending):
        raise InvalidProblem("There is no plan to write yet: it is made when training starts.")
    return dumps([each.plan for each in pending], format)


ENCODERS[PendingPlan] = _encode


def checkpoint_trainer(
    trainer: Any, batch: Any, options: Options, passes: int, verify_every: int
) -> CheckpointPlan:
    """Plan a trainer's step now, or return a `PendingPlan` if it is not known yet."""
    if options.loss is not None or not options.accumulate:
        raise InvalidProblem(
            "A trainer has its own loss and accumulation: leave out loss= and accumulate=."
        )
    setup.check_supported(trainer)
    given = None if batch is None else largest_batch.given(trainer, batch)
    if options.peak is None and options.memory is None:
        options = options._replace(memory=setup.whole_memory(trainer), is_default=True)
    hooks = TrainerHooks(trainer, options, passes, verify_every)
    unknown = "" if given else isolated(trainer, partial(largest_batch.why_unknown, trainer))
    if not unknown:
        hooks.largest = given or isolated(trainer, partial(largest_batch.from_rows, trainer))
    if not (reason := setup.later_change(trainer) or unknown):
        try:
            plan = hooks.plan(is_training=False)
        except Exception as error:
            if NOT_OURS not in getattr(error, "__notes__", ()):
                raise
            # It may need what train() sets, such as state.max_steps.
            reason = f"its loss does not run before that ({error!r:.200})"
        else:
            hooks.attach()
            return plan
    hooks.pending = PendingPlan(reason)
    hooks.attach()
    applying.remove(applying.unwrapped(trainer.model))
    hooks.report(repr(hooks.pending))
    return cast(CheckpointPlan, hooks.pending)


class TrainerHooks:
    """Wraps a trainer's ``training_step`` and ``compute_loss``, to plan and check its steps."""

    def __init__(self, trainer: Any, options: Options, passes: int, verify_every: int) -> None:
        self._trainer, self._options = trainer, options
        self._passes, self._verify_every = passes, verify_every
        earlier: TrainerHooks | None = vars(trainer).get(applying.ON_TRAINER)
        own = {name: vars(trainer)[name] for name in _WRAPPED if name in vars(trainer)}
        self._users_methods: dict[str, Any] = earlier._users_methods if earlier else own
        self._request = self._new_request()  # Bad options are refused now, in any case.
        self._guard: Guard | None = None
        self._is_in_step = self._has_loss = self._with_mask = self._has_given_up = False
        self._has_stepped = False
        self._others: tuple[nn.Module, ...] = ()
        self._other_bytes = 0
        self.largest: LargestBatch | None = None
        self.pending: PendingPlan | None = None

    def attach(self) -> None:
        setup.leave_out_fsdps_checkpoints(self._trainer)
        wrappers = {name: getattr(self, f"_{name}") for name in _WRAPPED}
        vars(self._trainer).update(wrappers | {applying.ON_TRAINER: self})

    def remove(self) -> None:
        for name in (*_WRAPPED, applying.ON_TRAINER):
            del vars(self._trainer)[name]
        vars(self._trainer).update(self._users_methods)

    def report(self, text: str) -> None:
        if self._trainer.is_world_process_zero():
            print(text, flush=True)

    @property
    def _model(self) -> nn.Module:
        return applying.unwrapped(self._trainer.model)

    def _original(self, name: str) -> Any:
        trainer = self._trainer
        return self._users_methods.get(name) or partial(getattr(type(trainer), name), trainer)

    def _new_request(self) -> Request:
        options = self._options._replace(accumulate=False)
        if options.memory is not None and options.peak is None and options.optimizer is None:
            options = options._replace(optimizer=setup.optimizer_in(self._trainer))
        trainer, model = self._trainer, self._model
        others = setup.bytes_of(setup.other_models(trainer, model), model, trainer.args.device)
        with gpu.leaving_no_mark(model):
            request = Request.of(model, options, others + bucket_bytes(trainer.model_wrapped))
        accumulates = self._trainer.args.gradient_accumulation_steps > 1
        return self._accumulating(request) if accumulates else request

    def _accumulating(self, request: Request) -> Request:
        is_unsynced = setup.keeps_whole_gradients(self._trainer)
        return replace(request, accumulate=True, is_unsynced=is_unsynced)

    def _training_step(self, *args: Any, **kwargs: Any) -> Any:
        try:
            self._is_in_step, self._has_loss = True, False
            loss = self._original("training_step")(*args, **kwargs)
        finally:
            self._is_in_step = False
        if not self._has_loss:
            raise InvalidProblem(
                f"{type(self._trainer).__name__}.training_step does not call compute_loss, so its "
                "step cannot be planned. Call kt.checkpoint(trainer.model, batch, loss=...)."
            )
        return loss

    def _compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def compute_loss(model: nn.Module, inputs: Any) -> Any:
            return self._original("compute_loss")(model, inputs, *args, **kwargs)

        if not self._is_in_step:
            return compute_loss(model, inputs)
        self._has_loss = True
        is_planned = self._guard is not None and self._guard.checks.model is self._model
        if is_planned and not self._has_stepped:
            is_planned = self._is_still_free()
        self._has_stepped = True
        if not (is_planned or self._has_given_up):
            try:
                self._plan_at_first_step(inputs)
            except Exception as error:
                if isinstance(error, OutOfMemory | Warning) or not self._options.is_default:
                    raise
                self._give_up(f"{type(error).__name__}: {error}")
        if self._has_given_up:
            return compute_loss(model, inputs)
        assert self._guard is not None
        self._with_mask = self._with_mask or tokens.needs_mask(inputs)
        with self._guard.checks.within(self._batch(inputs, compute_loss)):
            return compute_loss(model, inputs)

    def _is_still_free(self) -> bool:
        """Whether the GPU still has the memory that an early plan needs. If not, warn."""
        assert self._guard is not None
        plan = self._guard.checks.plan
        if not (plan.device and gpu.is_gpu(self._trainer.args.device)):
            return True
        with warnings.catch_warnings(action="ignore", category=PlanWarning):
            free = (self._new_request().memory or plan.device).memory
        taken = plan.device.memory - free
        if taken <= UNREMARKED * plan.device.memory or plan.device.total(plan.peak) <= free:
            return True
        warnings.warn(
            f"{format_size(taken)} of the GPU has been taken since the plan was made, so the step "
            "is planned anew.",
            PlanWarning,
            stacklevel=2,
        )
        return False

    def _plan_at_first_step(self, inputs: Any) -> None:
        trainer = self._trainer
        # The weights may be other ones now, and other memory may be free.
        if self._guard or setup.later_change(trainer) or gpu.is_gpu(trainer.args.device):
            self._request = self._new_request()
        self.largest = self.largest or isolated(
            trainer, partial(largest_batch.from_first, trainer, inputs)
        )
        plan = self.plan(is_training=True)
        if self.pending:
            self.pending.plan = plan

    def _give_up(self, cause: str) -> None:
        """Train on without a plan, as no limit was asked for."""
        self._has_given_up = True
        is_on = setup.use_own_checkpointing(self._model)
        instead = "the trainer's own checkpointing" if is_on else "no checkpoints, as it has none"
        message = f"Training goes on with {instead}, and no limit. Planning failed: {cause:.500}"
        if self.pending:
            self.pending.failure = message
        warnings.warn(message, PlanWarning, stacklevel=2)

    def _batch(self, inputs: Any, compute_loss: Any) -> TrainerBatch:
        return TrainerBatch(
            (),
            dict(inputs),
            passes=self._passes,
            keeps_mode=True,
            others=self._others,
            other_bytes=self._other_bytes,
            trainer=self._trainer,
            kind=type(inputs),
            compute_loss=compute_loss,
            with_mask=self._with_mask,
        )

    def plan(self, *, is_training: bool) -> CheckpointPlan:
        model, largest = self._model, self.largest
        assert largest is not None
        request = replace(self._request, grows=not largest.is_sure)
        self._with_mask, self._others = largest.with_mask, setup.other_models(self._trainer, model)

        def planned() -> tuple[CheckpointPlan, SplitPlanner]:
            if not is_training:
                setup.prepare_as_train_does(self._trainer, model)
            step = self._traced(request, largest, largest.size)
            step.planner.smaller_step = "use shorter sequences"  # Batch sizes are tried below.
            try:
                return request.choose(step), step.planner
            except OutOfMemory as error:
                fits = partial(self._fits, self._accumulating(request), largest, step.planner)
                advice = smaller_batch(self._trainer, largest.size, fits)
                raise OutOfMemory(f"{error} {advice}") from None

        with applying.planning_for(model):
            plan, planner = Snapshot(Attributes(model.named_modules())).run(planned)
        every = self._verify_every
        self._guard = applying.install(model, plan, request, every, replaces_quietly=True)
        self.report(summary(self._trainer, plan, planner, largest))
        return plan

    def _traced(
        self, request: Request, largest: LargestBatch, size: int, like: StepPlanner | None = None
    ) -> TracedStep:
        trainer, model, args = self._trainer, self._model, self._trainer.args

        def prepared() -> tuple[Any, Any]:
            inputs = largest.kind(largest.of(size))
            try:
                _, count = trainer.get_batch_samples(iter([inputs]), 1, args.device)
            except Exception as error:
                error.add_note(NOT_OURS)
                raise
            # Its own _prepare_inputs would make a generating trainer generate.
            return trainer._prepare_input(inputs), count

        inputs, count = isolated(trainer, prepared)
        waiting = args.gradient_accumulation_steps * largest.size // size  # And one is prefetched.
        self._other_bytes = setup.bytes_of(self._others, model, args.device)
        self._other_bytes += waiting * sum(each.nbytes for each in tensors_in(dict(inputs)))
        batch = self._batch(
            inputs, partial(self._original("compute_loss"), num_items_in_batch=count)
        )
        return request.trace(model, batch, like)

    def _fits(self, request: Request, largest: LargestBatch, like: StepPlanner, size: int) -> bool:
        try:
            planner = self._traced(request, largest, size, like).planner
            planner.is_thorough = size == 1  # A size that barely fits is poor advice anyway.
            return request.fits(planner)
        except OutOfMemory:  # Of a real pass.
            return False

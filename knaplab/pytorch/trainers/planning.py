"""Plan a trainer's step, at once or when training starts, and show each step to that plan.

What the user is told: a plan beside the trainer's own checkpointing, or what would fit.
"""

import bisect
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, cast

from torch import nn

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planner import Planner
from knaplab.peak.checkpoints.splitting import SplitPlanner
from knaplab.pytorch.guard import Guard, applying
from knaplab.pytorch.guard.request import Request, signed
from knaplab.pytorch.private.eager import tensors_in
from knaplab.pytorch.runtime.snapshot import Snapshot
from knaplab.pytorch.trace.batch import Blocks
from knaplab.pytorch.trace.signing import with_choices
from knaplab.pytorch.trainers import largest_batch, setup, tokens
from knaplab.pytorch.trainers.largest_batch import Largest, generates
from knaplab.pytorch.trainers.trainer_step import TrainerBatch, aside
from knaplab.units import format_share, format_size

_MOST_SHAPES = 2


def summary(trainer: Any, plan: CheckpointPlan, whole: Planner, largest: Largest) -> str:
    shapes = [f"{name} {list(own)}" for name, own in (plan.step.shapes or {}).items()]
    shapes = [each for each in shapes if "mask" not in each][:_MOST_SHAPES]
    pieces = plan.splits.kinds()
    theirs = _figures(whole.peak_with_every_block, whole.recompute(whole.every_block))
    lines = [
        f"knaplab planned {type(trainer).__name__}'s step for {largest.source}: "
        f"{', '.join(shapes)}. Peaks are predicted.",
        f"  This plan, within {format_size(plan.limit)}: {_figures(plan.peak, plan.recompute)}"
        + f", with {pieces}" * bool(pieces),
        f"  The trainer's own checkpointing of every block: {theirs}",
    ]
    if device := plan.device:
        lines.append(f"  The device: {device.words(plan.peak)}")
    if not largest.is_sure:
        lines.append("  A later batch may be larger. It is planned when it comes, and may not fit.")
    if generates(trainer):
        lines.append("  Generation is no part of the step, and its memory is not counted.")
    return "\n".join(lines)


def _figures(peak: int, recompute: float) -> str:
    return (
        f"a peak of {format_size(peak)}, {format_share(recompute)} of the forward FLOPs recomputed"
    )


def smaller_batch(trainer: Any, size: int, fits: Callable[[int], bool]) -> str:
    """The largest batch size below ``size`` that fits, and that keeps the effective batch."""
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


_WRAPPED = ("compute_loss", "training_step")


class Options(NamedTuple):
    """As `checkpoint` was given them."""

    peak: float | str | None
    memory: float | str | None
    optimizer: object
    blocks: Blocks | None
    chunks: bool | None
    passes: int
    verify_every: int


class PendingPlan:
    """Stands for a plan that is made at the first step. From then on it has that plan's names.

    Attributes
    ----------
    plan
        The plan, or None so far.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason
        self.plan: CheckpointPlan | None = None

    def __getattr__(self, name: str) -> Any:
        if (plan := vars(self).get("plan")) is None:
            raise AttributeError(f"There is no {name} yet: the plan is made when training starts.")
        return getattr(plan, name)

    def __repr__(self) -> str:
        if self.plan:
            return repr(self.plan)
        return f"knaplab plans the step when training starts, because {self.reason}."


def checkpoint_trainer(trainer: Any, batch: Any, options: Options) -> CheckpointPlan:
    setup.check_supported(trainer)
    given = None if batch is None else largest_batch.given(trainer, batch)
    if options.peak is None and options.memory is None:
        options = options._replace(memory=setup.whole_memory(trainer))
    steps = TrainerHooks(trainer, options)
    unknown = "" if given else aside(trainer, partial(largest_batch.why_unknown, trainer))
    if not unknown:
        steps.largest = given or aside(trainer, partial(largest_batch.from_rows, trainer))
    if not (reason := setup.later_change(trainer) or unknown):
        try:
            plan = steps.plan(is_training=False)
        except (InvalidProblem, OutOfMemory):
            raise
        except Exception as error:  # It may need what train() sets, such as state.max_steps.
            reason = f"its loss does not run before that ({error!r:.200})"
        else:
            steps.attach()
            return plan
    steps.pending = PendingPlan(reason)
    steps.attach()
    applying.remove(applying.unwrapped(trainer.model))
    steps.tell(repr(steps.pending))
    return cast(CheckpointPlan, steps.pending)


class TrainerHooks:
    """Wraps a trainer's ``training_step`` and ``compute_loss``."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options
        earlier: TrainerHooks | None = vars(trainer).get(applying.ON_TRAINER)
        own = {name: vars(trainer)[name] for name in _WRAPPED if name in vars(trainer)}
        self._users: dict[str, Any] = earlier._users if earlier else own
        self._request = self._new_request()  # Bad options are refused now, in any case.
        self._guard: Guard | None = None
        self._is_in_step = self._has_loss = self._with_mask = False
        self._others: tuple[nn.Module, ...] = ()
        self._other_bytes = 0
        self.largest: Largest | None = None
        self.pending: PendingPlan | None = None

    def attach(self) -> None:
        setup.leave_out_fsdps_checkpoints(self._trainer)
        wrappers = {name: getattr(self, f"_{name}") for name in _WRAPPED}
        vars(self._trainer).update(wrappers | {applying.ON_TRAINER: self})

    def remove(self) -> None:
        for name in (*_WRAPPED, applying.ON_TRAINER):
            del vars(self._trainer)[name]
        vars(self._trainer).update(self._users)

    def tell(self, text: str) -> None:
        if self._trainer.is_world_process_zero():
            print(text, flush=True)

    @property
    def _model(self) -> nn.Module:
        return applying.unwrapped(self._trainer.model)

    def _original(self, name: str) -> Any:
        trainer = self._trainer
        return self._users.get(name) or partial(getattr(type(trainer), name), trainer)

    def _new_request(self) -> Request:
        peak, memory, optimizer, blocks, chunks, *_ = self._options
        if memory is not None and peak is None and optimizer is None:
            optimizer = setup.optimizer_in(self._trainer)
        request = Request.of(self._model, peak, memory, optimizer, False, blocks, None, chunks)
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
        if self._guard is None or self._guard.checks.model is not self._model:
            self._plan_at_first_step(inputs)
        assert self._guard is not None
        self._with_mask = self._with_mask or tokens.needs_mask(inputs)
        with self._guard.checks.within(self._batch(inputs, compute_loss)):
            return compute_loss(model, inputs)

    def _plan_at_first_step(self, inputs: Any) -> None:
        trainer = self._trainer
        if self._guard or setup.later_change(trainer):  # The weights may be other ones now.
            self._request = self._new_request()
        self.largest = self.largest or aside(
            trainer, partial(largest_batch.from_first, trainer, inputs)
        )
        plan = self.plan(is_training=True)
        if self.pending:
            self.pending.plan = plan

    def _batch(self, inputs: Any, compute_loss: Any) -> TrainerBatch:
        return TrainerBatch(
            (),
            dict(inputs),
            passes=self._options.passes,
            keeps_mode=True,
            others=self._others,
            other_bytes=self._other_bytes,
            trainer=self._trainer,
            kind=type(inputs),
            compute_loss=compute_loss,
            with_mask=self._with_mask,
        )

    def plan(self, *, is_training: bool) -> CheckpointPlan:
        model, biggest = self._model, self.largest
        assert biggest is not None
        request = replace(self._request, grows=not biggest.is_sure)
        self._with_mask, self._others = biggest.with_mask, setup.other_models(self._trainer, model)

        def planned() -> tuple[CheckpointPlan, SplitPlanner]:
            if not is_training:
                setup.dress(self._trainer, model)
            try:
                return self._answer(request, biggest, biggest.size)
            except OutOfMemory as error:
                fits = partial(self._fits, self._accumulating(request), biggest)
                advice = smaller_batch(self._trainer, biggest.size, fits)
                raise OutOfMemory(f"{error} {advice}") from None

        with applying.lifted(model):
            plan, step = Snapshot(model.named_modules()).run(planned)
        every = self._options.verify_every
        self._guard = applying.install(model, plan, request, every, replaces_quietly=True)
        self.tell(summary(self._trainer, plan, step.whole, biggest))
        return plan

    def _answer(
        self, request: Request, biggest: Largest, size: int
    ) -> tuple[CheckpointPlan, SplitPlanner]:
        trainer, model, args = self._trainer, self._model, self._trainer.args

        def prepared() -> tuple[Any, Any]:
            inputs = biggest.kind(biggest.of(size))
            _, count = trainer.get_batch_samples(iter([inputs]), 1, args.device)
            # Its own _prepare_inputs would make a generating trainer generate.
            return trainer._prepare_input(inputs), count

        inputs, count = aside(trainer, prepared)
        waiting = args.gradient_accumulation_steps * biggest.size // size  # And one is prefetched.
        self._other_bytes = setup.bytes_of(self._others, model, args.device)
        self._other_bytes += waiting * sum(each.nbytes for each in tensors_in(dict(inputs)))
        batch = self._batch(
            inputs, partial(self._original("compute_loss"), num_items_in_batch=count)
        )
        step = request.traced(model, batch)
        plan = request.plan(step)
        batch = replace(batch, passes=max(batch.passes, *batch.calls))
        signature = with_choices(request.signature(model, batch), plan)
        return signed(plan, signature, step.whole.trace), step

    def _fits(self, request: Request, biggest: Largest, size: int) -> bool:
        try:
            self._answer(request, biggest, size)
        except OutOfMemory:
            return False
        return True

"""`checkpoint`: trace a model, choose its checkpoints, and set them."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.peak.checkpoints.device import Optimizer, device_for
from knaplab.peak.checkpoints.limits import plan_within
from knaplab.peak.checkpoints.memory import Loop
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.planning import Planning
from knaplab.pytorch.checkpoints import applying
from knaplab.pytorch.checkpoints.blocks import Blocks, block_paths
from knaplab.pytorch.checkpoints.inputs import Batch, autocast_of, shapes_in
from knaplab.pytorch.checkpoints.optimizers import optimizer_of
from knaplab.pytorch.checkpoints.tracing import trace
from knaplab.pytorch.measuring import is_distributed
from knaplab.units import format_size, parse_size


def checkpoint(
    model: nn.Module,
    batch: Any,
    *,
    peak: float | str | None = None,
    memory: float | str | None = None,
    optimizer: torch.optim.Optimizer | str | None = None,
    accumulate: bool = True,
    blocks: Blocks | None = None,
    loss: Callable[..., Tensor] | None = None,
) -> CheckpointPlan:
    """Checkpoint a model in place, so that a training step fits a limit in the least time.

    The model keeps its class, signature and ``state_dict`` keys, and its results do not change.
    No training step runs, so the model may be too large to train, or on the meta device. Call this
    under ``torch.autocast`` if you train under it.

    Parameters
    ----------
    batch
        The largest training batch: a tensor, a tuple of arguments or a dict of keywords. A larger
        one later is planned anew, with a warning.
    peak
        The most that forward and backward passes may allocate, such as "6 GiB", or "min".
    memory
        In place of ``peak``: the whole device, with weights, optimizer state and a reserve.
    optimizer
        With ``memory``: your optimizer, or a name such as "adamw" (the default) or "sgd".
    accumulate
        Whether the limit must hold while gradients accumulate over several batches.
    blocks
        The modules that may be checkpointed, their classes, or paths such as "model.layers.*".
        By default, those that the model repeats.
    loss
        A function of the model's output, or of the output and the batch, if the model returns no
        loss of its own.

    Raises
    ------
    OutOfMemory
        If no plan fits. The model then stays as it was.
    """
    model = applying.unwrapped(model)
    request = Request.of(model, peak, memory, optimizer, accumulate, blocks, loss)
    given = Batch.of(batch, loss)
    plan = request.plan(
        request.planning(model, given), replaces=bool(applying.uses_own_checkpointing(model))
    )
    request.made.append((_kind_of_step(model, given.args, given.kwargs), plan))
    applying.install(model, plan, request)
    return plan


@dataclass
class Request:
    """What the caller asked for, and the plans made for it so far. ``peak`` is None for "min"."""

    peak: int | None
    memory: int | None
    optimizer: Optimizer | None
    accumulate: bool
    paths: list[str]
    loss: Callable[..., Tensor] | None
    made: list[tuple[tuple[Any, applying.Shapes], CheckpointPlan]] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        model: nn.Module,
        peak: float | str | None,
        memory: float | str | None,
        optimizer: object,
        accumulate: bool,
        blocks: Blocks | None,
        loss: Callable[..., Tensor] | None,
    ) -> "Request":
        if (peak is None) == (memory is None):
            raise InvalidProblem(
                f"peak is {peak!r} and memory is {memory!r}: give either peak=, for the step, or "
                "memory=, for the whole device."
            )
        if memory is None and optimizer is not None:
            raise InvalidProblem("optimizer= belongs to memory=: a peak leaves its state out.")
        is_lowest = isinstance(peak, str) and peak.strip().lower() == "min"
        return cls(
            None if peak is None or is_lowest else _size(peak, "peak"),
            None if memory is None else _size(memory, "memory"),
            None if memory is None else optimizer_of("adamw" if optimizer is None else optimizer),
            bool(accumulate),
            block_paths(model, blocks),
            loss,
        )

    def planning(self, model: nn.Module, batch: Batch) -> Planning:
        with applying.lifted(model):
            record = trace(model, batch, self.paths)
        return Planning(record, Loop(self.accumulate, applying.shards_of(model)))

    def plan(self, planning: Planning, *, replaces: bool = False) -> CheckpointPlan:
        notes = [applying.REPLACED] if replaces else []
        if self.memory is None or self.optimizer is None:
            return plan_within(planning, self.peak, notes)
        ranks = torch.distributed.get_world_size() if is_distributed() else 1
        is_replicated = ranks > 1 and planning.loop.shards == 1
        device = device_for(
            planning.record, self.memory, self.optimizer, planning.loop, is_replicated=is_replicated
        )
        return plan_within(planning, device, notes)

    def __call__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CheckpointPlan:
        """The plan for a training step: one that covers it, or else a new one."""
        kind, shapes = _kind_of_step(model, args, kwargs)
        for (planned_kind, planned_shapes), plan in self.made:
            if kind == planned_kind and applying.covers(planned_shapes, shapes):
                return plan
        first = self.made[0][1]
        if self.memory is None and self.peak is None and kind == self.made[0][0][0]:
            self.peak = (
                first.limit
            )  # "min" was for the largest batch, and is the limit from now on.
        step = f"This step, on the shapes {', '.join(str(list(each)) for each in shapes.values())},"
        try:
            plan = self.plan(self.planning(model, Batch(args, kwargs, self.loss)))
        except OutOfMemory as error:
            raise OutOfMemory(f"{step} is larger than the one that was planned. {error}") from None
        except Exception as error:
            raise OutOfMemory(
                f"{step} is larger than the one that was planned, and could not be planned anew "
                f"({error}). Call kt.checkpoint with your largest batch."
            ) from error
        warnings.warn(
            f"{step} differs from the planned one in its size, autocast, sharding or trained "
            f"parameters, so it was planned anew, within {format_size(plan.limit)}.",
            stacklevel=1,
        )
        self.made.append(((kind, shapes), plan))
        return plan

    def __reduce__(self) -> tuple[Any, ...]:
        """A loss may be a lambda, which no pickle holds. A saved model then keeps only its plan."""
        return (Request, tuple(vars(self).values())) if self.loss is None else (type(None), ())

    def __deepcopy__(self, _: object) -> "Request":
        return replace(self, made=list(self.made))


def _kind_of_step(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, applying.Shapes]:
    """The settings that change a step's memory, and the shape of each tensor argument."""
    parameters = list(model.parameters())
    device = parameters[0].device if parameters else torch.device("cpu")
    trained = sum(p.numel() * p.element_size() for p in parameters if p.requires_grad)
    kinds = inspect.signature(model.forward).parameters.values()
    names = [each.name for each in kinds if each.kind < each.VAR_POSITIONAL]
    shapes = shapes_in(args[len(names) :], dict(zip(names, args, strict=False)) | kwargs)
    return (device.type == "cuda", autocast_of(device), applying.shards_of(model), trained), shapes


def _size(size: float | str, name: str) -> int:
    if (amount := parse_size(size, name)) < 1000:
        raise InvalidProblem(f"{name} is {size!r}: give a size such as '6 GiB', not a share.")
    return int(amount)

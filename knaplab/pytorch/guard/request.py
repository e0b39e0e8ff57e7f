"""What the caller of `checkpoint` asked for, and a plan that answers it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.device import PAGED, Optimizer, device_for
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.signature import StepSignature
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.splitting import SplitPlanner
from knaplab.peak.checkpoints.trace import Trace
from knaplab.pytorch.measuring import is_distributed
from knaplab.pytorch.trace.batch import Batch, Blocks, block_paths
from knaplab.pytorch.trace.optimizers import optimizer_of
from knaplab.pytorch.trace.signing import signature_of
from knaplab.pytorch.trace.tracing import planner_for
from knaplab.units import parse_size


@dataclass
class Request:
    """``peak`` and ``memory`` are both None for the lowest peak.

    A request ``grows`` if its batch was not known to be the largest, so a larger one is no news.
    For ``is_unsynced``, see `Loop`.
    """

    peak: int | None
    memory: int | None
    optimizer: Optimizer | None
    accumulate: bool
    paths: list[str]
    loss: Callable[..., Tensor] | None
    chunks: bool | None = None
    grows: bool = False
    is_unsynced: bool = False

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
        chunks: bool | None = None,
    ) -> "Request":
        if not (chunks is None or isinstance(chunks, bool)):
            raise InvalidProblem(
                f"chunks is {chunks!r:.60}: give True, False or None. The planner chooses how many."
            )
        if (peak is None) == (memory is None):
            raise InvalidProblem(
                f"peak is {peak!r} and memory is {memory!r}: give either peak=, for the step, or "
                "memory=, for the whole device."
            )
        if memory is None and optimizer is not None:
            raise InvalidProblem("optimizer= belongs to memory=: a peak leaves its state out.")
        optimizer = "adamw" if optimizer is None else optimizer
        is_lowest = isinstance(peak, str) and peak.strip().lower() == "min"
        return cls(
            None if peak is None or is_lowest else _size(peak, "peak"),
            None if memory is None else _size(memory, "memory"),
            None if memory is None else optimizer_of(optimizer, model),
            bool(accumulate),
            block_paths(model, blocks),
            loss,
            chunks,
        )

    @property
    def may_split(self) -> bool:
        return self.chunks or (self.chunks is None and (self.peak, self.memory) != (None, None))

    def signature(self, model: nn.Module, batch: Batch) -> StepSignature:
        loop = Loop(self.accumulate, passes=batch.passes, is_unsynced=self.is_unsynced)
        return signature_of(list(model.modules()), batch, loop, self.paths)

    def traced(self, model: nn.Module, batch: Batch) -> SplitPlanner:
        """Trace a model, on which any plan must stay lifted until `plan` has returned."""
        return planner_for(model, batch, self.paths, self.signature(model, batch).loop)

    def plan(self, step: SplitPlanner, notes: Sequence[str] = ()) -> CheckpointPlan:
        if self.memory is None or self.optimizer is None:
            return step.plan(self.peak, self.chunks, notes)
        trace, loop = step.whole.trace, step.whole.loop
        ranks = torch.distributed.get_world_size() if is_distributed() else 1
        is_replicated = ranks > 1 and loop.shards == 1
        device = device_for(trace, self.memory, self.optimizer, loop, is_replicated=is_replicated)
        if self.optimizer.is_paged and trace.structure.device == "cpu":
            notes = [*notes, PAGED]
        return step.plan(device, self.chunks, notes)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loss may be a lambda, which no pickle holds. A saved model then keeps only its plan."""
        return (Request, tuple(vars(self).values())) if self.loss is None else (type(None), ())

    def __deepcopy__(self, _: object) -> "Request":
        return replace(self)


def signed(plan: CheckpointPlan, step: StepSignature, trace: Trace) -> CheckpointPlan:
    """A plan with the signature of the step that was traced, and what only the trace shows."""
    traced = step.under(trace.structure.autocast)._replace(load=trace.load)
    return replace(plan, signature=traced)


def _size(size: float | str, name: str) -> int:
    if (amount := parse_size(size, name)) < 1000:
        raise InvalidProblem(f"{name} is {size!r}: give a size such as '6 GiB', not a share.")
    return int(amount)

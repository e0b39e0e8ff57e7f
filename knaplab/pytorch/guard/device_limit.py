"""`memory=` on a real device: how much of it is free, and what its allocator needs in reserve."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import nn

from knaplab.errors import OutOfMemory, PlanWarning
from knaplab.peak.checkpoints.device import (
    EXPANDABLE,
    FIXED_SEGMENTS_SHARE,
    PAGED,
    RESERVE_SHARE,
    Device,
    Optimizer,
    device_for,
)
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.peak.checkpoints.splitting import SplitPlanner
from knaplab.pytorch import gpu, stand_ins
from knaplab.pytorch.huggingface import quantisation_bytes
from knaplab.pytorch.measuring import is_distributed
from knaplab.pytorch.private.eager import tensors_in
from knaplab.pytorch.trace.optimizers import optimizer_of
from knaplab.units import format_size

UNREMARKED = 0.01  # Cards of one name differ by about this share of their memory.


class DeviceLimit(NamedTuple):
    """The memory of a whole device.

    Attributes
    ----------
    share, least_share
        The share of it that is kept in reserve, and the least that will do if nothing else fits.
    """

    memory: int
    optimizer: Optimizer
    share: float = RESERVE_SHARE
    least_share: float = RESERVE_SHARE

    @classmethod
    def of(
        cls, model: nn.Module, memory: int, optimizer: object, beside: int, *, is_default: bool
    ) -> "DeviceLimit":
        """Check a size against the model's GPU. The plan itself will count the bytes ``beside``."""
        limit = cls(memory, optimizer_of(optimizer, model))
        parameters = list(model.parameters())
        if not gpu.is_gpu(home := gpu.home_of(parameters)):
            return limit
        gradients, state = [p.grad for p in parameters], getattr(optimizer, "state", {})
        own = tensors_in([parameters, [*model.buffers()], gradients, [*state.values()]])
        free = gpu.available_memory(
            home, gpu.bytes_on(home, own) + quantisation_bytes(model) + beside
        )
        if stand_ins.is_sharded(model):  # The ranks must reach the same plan.
            least = torch.tensor(free, device=home)
            torch.distributed.all_reduce(least, torch.distributed.ReduceOp.MIN)
            free = int(least)
        if not is_default and free < memory * (1 - UNREMARKED):
            _warn_of_less(home, memory, free)
        return limit._replace(
            memory=min(memory, free),
            share=FIXED_SEGMENTS_SHARE if gpu.has_fixed_segments() else RESERVE_SHARE,
            # A reserve that the user did not ask for may not stop a run that would have worked.
            least_share=0 if is_default else RESERVE_SHARE,
        )

    def _device(self, planner: SplitPlanner, share: float) -> Device:
        trace, loop = planner.whole.trace, planner.whole.loop
        ranks = torch.distributed.get_world_size() if is_distributed() else 1
        is_replicated = ranks > 1 and loop.shards == 1
        return device_for(
            trace, self.memory, self.optimizer, loop, is_replicated=is_replicated, share=share
        )

    def fits(self, planner: SplitPlanner, chunks: bool | None) -> bool:
        device = self._device(planner, self.least_share)
        return device.update <= device.room and planner.fits(device.room, chunks)

    def plan(
        self, planner: SplitPlanner, chunks: bool | None, notes: Sequence[str]
    ) -> CheckpointPlan:
        """The quickest plan that leaves the reserve free, or else the one that leaves the most."""
        usual, tight = (self._device(planner, share) for share in (self.share, self.least_share))
        if self.optimizer.is_paged and planner.whole.trace.structure.device == "cpu":
            notes = [*notes, PAGED]
        try:
            plan = planner.plan(usual, chunks, notes)
        except OutOfMemory:
            if tight == usual:
                raise
        else:
            return replace(plan, notes=(*plan.notes, *self._advice(plan)))
        plan = planner.plan(None, chunks is not False, notes)
        if max(plan.limit, tight.update) > tight.room:
            plan = planner.plan(tight, chunks, notes)  # With still finer pieces, or else it raises.
        spare = self.memory - tight.total(plan.peak) + int(self.least_share * self.memory)
        advice = f" Set {EXPANDABLE} before Python starts." * (self.share > RESERVE_SHARE)
        warnings.warn(
            f"The GPU has {format_size(tight.room)} for the step. The plan with the lowest peak "
            f"leaves {format_size(max(0, spare))} for fragmentation, less than the usual reserve "
            f"of {self.share:.0%} of the device, so training may still run out of memory.{advice}",
            PlanWarning,
            stacklevel=2,
        )
        return replace(plan, limit=tight.room, device=tight)

    def _advice(self, plan: CheckpointPlan) -> list[str]:
        more = int((self.share - RESERVE_SHARE) * self.memory)
        advice = f"With {EXPANDABLE} the step could use {format_size(more)} more, and be quicker."
        return [advice] if more and plan.seconds else []


def check_free_memory(model: nn.Module, plan: CheckpointPlan) -> None:
    """Warn if a plan for a peak needs more than the model's GPU has left."""
    parameters = list(model.parameters())
    if plan.device or not gpu.has_counters(home := gpu.home_of(parameters)):
        return
    if plan.peak > (free := gpu.free_bytes(home) + gpu.gradient_bytes_on(home, parameters)):
        warnings.warn(
            f"The plan's peak is {format_size(plan.peak)}, and only {format_size(free)} of the GPU "
            "is free. Lower peak=, or give memory= to plan for what is free.",
            PlanWarning,
            stacklevel=2,
        )


def bucket_bytes(wrapper: nn.Module) -> int:
    """What DistributedDataParallel has allocated for a model that it wraps."""
    if not any(isinstance(each, nn.parallel.DistributedDataParallel) for each in wrapper.modules()):
        return 0
    return sum(each.nbytes for each in wrapper.parameters() if each.requires_grad)


def _warn_of_less(device: torch.device, memory: int, free: int) -> None:
    total = torch.cuda.mem_get_info(device)[1]
    is_taken = free < total * (1 - UNREMARKED)
    taken = f", of which {format_size(free)} is free for this model" * is_taken
    warnings.warn(
        f"memory= is {format_size(memory)}, but this GPU ({torch.cuda.get_device_name(device)}) "
        f"has {format_size(total)}{taken}. The plan is made for {format_size(free)}.",
        PlanWarning,
        stacklevel=2,
    )

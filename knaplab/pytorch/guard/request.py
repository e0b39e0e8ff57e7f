"""The options of `checkpoint`, and the trace and the search that they ask for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem
from knaplab.peak.catalogue import CARDS, card_of
from knaplab.peak.checkpoints.device import EXPANDABLE
from knaplab.peak.checkpoints.plan import CheckpointPlan, with_choices
from knaplab.peak.checkpoints.signature import StepSignature
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.splitting import SplitPlanner
from knaplab.peak.fit.question import NO_MASK, unfused_on
from knaplab.pytorch import gpu
from knaplab.pytorch.gpu_kernels import GpuKernels
from knaplab.pytorch.guard.device_limit import DeviceLimit
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.blocks import Blocks, block_paths
from knaplab.pytorch.trace.signing import autocast_of, signature_of, weights_dtype_of
from knaplab.pytorch.trace.step_planner import StepPlanner
from knaplab.units import parse_size

_AS_CARD = f"Its reserve relies on {EXPANDABLE}."
_AS_CPU = "The plan has a CPU's kernels. For a GPU's, give memory= a card's name, such as 'H100'."


class Options(NamedTuple):
    """The options that decide a plan, as `checkpoint` was given them."""

    peak: float | str | None = None
    memory: float | str | None = None
    optimizer: object = None
    accumulate: bool = True
    blocks: Blocks | None = None
    loss: Callable[..., Tensor] | None = None
    chunks: bool | None = None
    is_default: bool = False  # The user gave no limit, so ``memory`` is a trainer's whole GPU.


class TracedStep(NamedTuple):
    """A step that has been traced: a planner for it, and its signature."""

    planner: StepPlanner
    signature: StepSignature

    def sign(self, plan: CheckpointPlan) -> CheckpointPlan:
        signature = self.planner.completed(self.signature, plan.splits)
        return replace(plan, signature=with_choices(signature, plan))


@dataclass
class Request:
    """Options that have been checked, and read for one model.

    Attributes
    ----------
    peak, memory
        The limit. Both are None for the lowest peak.
    paths
        The paths of the blocks.
    grows
        Whether larger batches are expected, so that they are planned without a warning.
    is_unsynced
        As in `Loop`.
    card
        The name that ``memory`` was given as, if any.
    """

    peak: int | None
    memory: DeviceLimit | None
    accumulate: bool
    paths: list[str]
    loss: Callable[..., Tensor] | None
    chunks: bool | None
    grows: bool = False
    is_unsynced: bool = False
    card: str = ""

    @classmethod
    def of(cls, model: nn.Module, options: Options, beside: int = 0) -> "Request":
        """``beside`` is the bytes on the device that belong to the run and not to the model."""
        peak, memory, optimizer, accumulate, blocks, loss, chunks, is_default = options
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
            None
            if memory is None
            else DeviceLimit.of(
                model, _size(memory, "memory"), optimizer, beside, is_default=is_default
            ),
            bool(accumulate),
            block_paths(model, blocks),
            loss,
            chunks,
            card=card_of(memory, "memory").name if _is_name(memory) else "",
        )

    @property
    def is_lowest(self) -> bool:
        return self.peak is None and self.memory is None

    @property
    def may_split(self) -> bool:
        return not self.is_lowest if self.chunks is None else self.chunks

    def trace(self, model: nn.Module, batch: Batch, like: StepPlanner | None = None) -> TracedStep:
        """Trace a step. Any plan on the model must stay suspended until `choose` has returned."""
        loop = Loop(self.accumulate, passes=batch.passes, is_unsynced=self.is_unsynced)
        if card := self.card * _is_on_meta(model):
            dtype = autocast_of("cpu") or weights_dtype_of(model)
            unfused = unfused_on(CARDS[card].is_old, dtype, NO_MASK, is_grouped=True)
            batch = replace(batch, as_gpu=GpuKernels(unfused))
        step = signature_of(list(model.modules()), batch, loop, self.paths)
        planner = StepPlanner(model, batch, self.paths, step.loop, like=like, card=card)
        step = step._replace(loop=step.loop._replace(passes=batch.traced_passes))
        return TracedStep(planner, step)

    def autocast_for(self, model: nn.Module) -> AbstractContextManager[Any]:
        """A card's kernels are traced on the CPU, so its autocast must be the CPU's too."""
        if self.card and _is_on_meta(model) and torch.is_autocast_enabled("cuda"):
            return torch.autocast("cpu", torch.get_autocast_dtype("cuda"))
        return nullcontext()

    def notes_on(self, model: nn.Module) -> list[str]:
        """Say whose kernels are planned for, where the user may have meant another device's."""
        if _is_on_meta(model):
            return [_AS_CARD if self.card else _AS_CPU]
        is_on_cpu = not gpu.is_gpu(gpu.home_of(model.parameters()))
        only_size = (
            f"The model is on the CPU, so the plan has a CPU's kernels and only the {self.card}'s "
            "size. Move it to the GPU first, or build it on the meta device."
        )
        return [only_size] if self.card and is_on_cpu else []

    def choose(self, step: TracedStep, notes: Sequence[str] = ()) -> CheckpointPlan:
        """Return the quickest plan within the limit, signed for the step."""
        return step.sign(self.search(step.planner, notes))

    def search(self, planner: SplitPlanner, notes: Sequence[str] = ()) -> CheckpointPlan:
        """Return the quickest plan within the limit, with no signature."""
        if self.memory:
            return self.memory.plan(planner, self.chunks, notes)
        return planner.plan(self.peak, self.chunks, notes)

    def fits(self, planner: SplitPlanner) -> bool:
        """Whether `search` would find a plan. It is much quicker."""
        if self.memory:
            return self.memory.fits(planner, self.chunks)
        return self.peak is None or planner.fits(self.peak, self.chunks)

    def __reduce__(self) -> tuple[Any, ...]:
        """A loss may be a lambda, which pickle refuses. A saved model then keeps only its plan."""
        return (Request, tuple(vars(self).values())) if self.loss is None else (type(None), ())

    def __deepcopy__(self, _: object) -> "Request":
        return replace(self)


def _is_on_meta(model: nn.Module) -> bool:
    weights = list(model.parameters())
    return any(each.is_meta for each in weights) and not any(each.is_cuda for each in weights)


def _is_name(size: object) -> TypeGuard[str]:
    return isinstance(size, str) and size.strip()[:1].isalpha()


def _size(size: float | str, name: str) -> int:
    if _is_name(size):
        return card_of(size, name).memory
    if (amount := parse_size(size, name)) < 1000:
        raise InvalidProblem(f"{name} is {size!r}: give a size with a unit, such as '6 GiB'.")
    return int(amount)

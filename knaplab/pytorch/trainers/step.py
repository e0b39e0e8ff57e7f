"""A trainer's own loss, as a batch that can be traced. The trainer is left as it was."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn

from knaplab.pytorch.checkpoints.inputs import Batch
from knaplab.pytorch.plain.patch import OwnHook
from knaplab.pytorch.trainers import tokens
from knaplab.pytorch.trainers.snapshots import snapshot

T = TypeVar("T")

_COLLECTIVES = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")


@dataclass(frozen=True, kw_only=True)
class TrainerBatch(Batch):
    """``kwargs`` are the trainer's inputs, and ``compute_loss`` takes the model and those.

    ``kind`` is the class of mapping that they came in. ``calls`` gains the number of forward
    passes in each trace, which is ``passes`` or more.
    """

    logs_values: ClassVar[bool] = True

    trainer: Any
    kind: type
    compute_loss: Callable[[nn.Module, tokens.Inputs], Any]
    with_mask: bool
    calls: list[int] = field(default_factory=list)

    def fullest(self) -> tokens.Inputs:
        return tokens.fullest(self.kwargs, with_mask=self.with_mask)

    def settings(self) -> dict[str, str]:
        return {"padding": "padded or packed rows" if self.with_mask else "rows without padding"}

    def undoing(self, run: Callable[[], T]) -> T:
        return aside(self.trainer, run)

    def forward(self, model: nn.Module) -> tuple[list[Any], Tensor]:
        """A trainer keeps no outputs for the backward pass."""
        losses: list[Tensor] = []
        modes: list[bool] = []
        hook = OwnHook(lambda *_: modes.append(torch.is_grad_enabled()))
        with model.register_forward_pre_hook(hook):
            while max(sum(modes), len(losses)) < self.passes:
                with self.trainer.compute_loss_context_manager():
                    loss = self.compute_loss(model, self.kind(dict(self.kwargs)))
                losses.append(loss[0] if isinstance(loss, tuple) else loss)
        self.calls.append(sum(modes))
        return [], sum(losses[1:], losses[0])


def aside(trainer: Any, run: Callable[[], T]) -> T:
    """Call ``run`` with no logs and no other ranks, and undo its metrics and its random draws."""

    def alone() -> T:
        with ExitStack() as stack:
            for name in _COLLECTIVES:
                stack.enter_context(patch.object(trainer.accelerator, name, _as_given))
            stack.enter_context(patch.object(trainer, "log", _as_given))
            steps = trainer.args.gradient_accumulation_steps
            vars(trainer).setdefault("current_gradient_accumulation_steps", steps)
            return run()

    return snapshot(trainer).run(alone)


def _as_given(*args: Any, **kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0]

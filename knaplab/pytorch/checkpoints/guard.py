"""A plan on a model: the hooks and patches that run its checkpoints and show each step to it."""

from functools import partial
from typing import Any

import torch
from torch import nn

from knaplab.peak.checkpoints.plan import BlockPlan
from knaplab.pytorch.checkpoints.checks import Checks
from knaplab.pytorch.checkpoints.plans import Plans
from knaplab.pytorch.huggingface import caches, settings
from knaplab.pytorch.plain.patch import Patch
from knaplab.pytorch.plain.recompute import Checkpoint
from knaplab.pytorch.private.engine import is_replica


class Guard:
    """It holds no closures, so a copy of the model runs its own weights."""

    # Without a __dict__, no snapshot of the model's attributes turns this back.
    __slots__ = ("_checkpoints", "_hooks", "_patches", "_switched_off", "_verify_every", "checks")

    def __init__(self, model: nn.Module, plans: Plans, verify_every: int) -> None:
        self.checks, self._verify_every = Checks(model, plans), verify_every
        self._switched_off: list[nn.Module] = []
        self._checkpoints: dict[tuple[Any, ...], Checkpoint] = {}
        self._patches: dict[str, Patch] = {}
        self._adopt(dict(model.named_modules()))
        self._hooks = [
            *caches.skip_caches(model),
            model.register_forward_pre_hook(self._before_forward, with_kwargs=True, prepend=True),
            model.register_forward_hook(self._after_forward, always_call=True),
        ]

    def remove(self) -> None:
        for patch in self._patches.values():
            patch.remove()
        for hook in self._hooks:
            hook.remove()
        settings.switch_own_checkpointing(self._switched_off, on=True)

    def _adopt(self, modules: dict[str, nn.Module]) -> bool:
        """Patch the blocks, and any that has taken another's place.

        Turn the model's own checkpointing off, and return whether it was on.
        """
        for number, block in enumerate(self.checks.plan.blocks):
            module, patch = modules.get(block.path), self._patches.get(block.path)
            if module is not None and (patch is None or patch.module is not module):
                if patch:
                    patch.remove()
                self._patches[block.path] = Patch(module, partial(self._run_block, number))
                self._checkpoint_of(block)  # The compiler could not make one.
        own = settings.own_checkpointing(modules.values())
        self._switched_off += own
        settings.switch_own_checkpointing(own, on=False)
        return bool(own)

    def _checkpoint_of(self, block: BlockPlan) -> Checkpoint:
        key = block.path, block.saved, block.buffers
        if key not in self._checkpoints:
            self._checkpoints[key] = Checkpoint(*key, self.checks.turns, self._verify_every)
        return self._checkpoints[key]

    def _before_forward(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not (torch.compiler.is_compiling() or is_replica(model)):
            self._begin(model, args, kwargs)
        elif torch.is_grad_enabled() and not self.checks.is_lifted:
            _warn(self.checks, "compile" if torch.compiler.is_compiling() else "replica")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        with self.checks.beginning() as needs_checks:
            if needs_checks:
                modules = dict(model.named_modules())
                if self._adopt(modules):
                    self.checks.plans.say("own checkpointing", settings.REPLACED)
                self.checks.before_forward(list(modules.values()), args, kwargs)

    def _after_forward(self, model: nn.Module, _: Any, output: Any) -> None:
        if not (torch.compiler.is_compiling() or is_replica(model)):
            self.checks.after_forward(output)

    def _run_block(
        self, number: int, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.checks.is_lifted or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        running = None
        if torch.compiler.is_compiling():
            _warn(self.checks, "compile")
        elif not is_replica(block):
            running = self.checks.before_block(number, block, args, kwargs)
        choice = (running or self.checks).plan.blocks[number]
        if choice.checkpoint:
            output = self._checkpoint_of(choice)(block, forward, *args, **kwargs)
        else:
            output = forward(*args, **kwargs)
        if running:  # The model's own output may be an object that hides its tensors.
            running.graph.attach(output)
        return output


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn(checks: Checks, topic: str) -> None:
    """The compiler calls this as it compiles each model, and leaves it out of its graph."""
    checks.warn(topic)

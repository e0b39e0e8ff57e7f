"""The guard: the hooks and patches that run a plan on a model, and have each step checked."""

from functools import partial
from typing import Any

import torch
from torch import nn

from knaplab.peak.checkpoints.choices import Chunks, Tiles
from knaplab.peak.checkpoints.plan import BlockPlan, CheckpointPlan
from knaplab.pytorch import huggingface
from knaplab.pytorch.guard.checks import Checks
from knaplab.pytorch.guard.replanning import Replanner
from knaplab.pytorch.private.eager import is_replica
from knaplab.pytorch.runtime.logits import InChunks
from knaplab.pytorch.runtime.patch import Patch, skip_caches
from knaplab.pytorch.runtime.pieces import InTiles, needs_one_graph
from knaplab.pytorch.runtime.recompute import Checkpoint


class Guard:
    """A plan that is installed on a model. It holds no closures, so the model can be copied."""

    # With no __dict__, restoring a snapshot of the model's attributes leaves the guard alone.
    __slots__ = ("_hooks", "_patches", "_switched_off", "_verify_every", "_wrappers", "checks")

    def __init__(self, model: nn.Module, replanner: Replanner, verify_every: int) -> None:
        self.checks, self._verify_every = Checks(model, replanner), verify_every
        self._switched_off: list[nn.Module] = []
        self._wrappers: dict[tuple[Any, ...], Any] = {}  # Each counts its own calls.
        self._patches: dict[str, Patch] = {}
        self._adopt(dict(model.named_modules()))
        self._hooks = [
            *skip_caches(model),
            model.register_forward_pre_hook(self._before_forward, with_kwargs=True, prepend=True),
            model.register_forward_hook(self._after_forward, always_call=True),
        ]

    def remove(self) -> None:
        for patch in self._patches.values():
            patch.remove()
        for hook in self._hooks:
            hook.remove()
        huggingface.switch_own_checkpointing(self._switched_off, on=True)

    def _adopt(self, modules: dict[str, nn.Module]) -> bool:
        """Patch the blocks, including any module that has replaced one since the last step.

        Also turn the model's own checkpointing off, and return whether it was on.
        """
        for number, block in enumerate(self.checks.plan.blocks):
            if self._patch(block.path, modules.get(block.path), partial(self._run_block, number)):
                self._checkpoint_of(block)  # Now, as that cannot be done under the compiler.
        if chunks := self.checks.plan.chunks:
            self._patch(chunks.head, modules.get(chunks.head), partial(self._run_head, chunks.head))
        for split in filter(None, (chunks, *self.checks.plan.tiles)):
            self._splitter_of(split)
        own = huggingface.own_checkpointing(modules.values())
        self._switched_off += own
        huggingface.switch_own_checkpointing(own, on=False)
        return bool(own)

    def _checkpoint_of(self, block: BlockPlan) -> Checkpoint:
        key = block.path, block.saved, block.buffers
        if key not in self._wrappers:
            self._wrappers[key] = Checkpoint(*key, self.checks.lock, self._verify_every)
        checkpoint: Checkpoint = self._wrappers[key]
        return checkpoint

    def _splitter_of(self, split: Chunks | Tiles) -> Any:
        if split not in self._wrappers:
            checks = self.checks
            shared = checks.lock, self._verify_every, checks.warn_of_unsplit
            self._wrappers[split] = (
                InTiles(*split, *shared)
                if isinstance(split, Tiles)
                else InChunks(checks.model, split.head, split.rows, *shared, checks.before_reading)
            )
        return self._wrappers[split]

    def _patch(self, path: str, module: nn.Module | None, around: Any) -> bool:
        """Patch a module unless that is done already. Return whether it was new."""
        patch = self._patches.get(path)
        if module is None or (patch and patch.module is module):
            return False
        if patch:
            patch.remove()
        self._patches[path] = Patch(module, around)
        return True

    def _patch_head(self, plan: CheckpointPlan) -> None:
        """Patch the head, if a plan that was made during a step is the first with chunks."""
        if plan.chunks and (path := plan.chunks.head) not in self._patches:
            self._patch(path, self.checks.model.get_submodule(path), partial(self._run_head, path))

    def _before_forward(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not (torch.compiler.is_compiling() or is_replica(model)):
            self._begin(model, args, kwargs)
        elif torch.is_grad_enabled() and not self.checks.is_suspended:
            if torch.compiler.is_compiling():
                _warn_of_compiler(id(self.checks))
            else:
                self.checks.warn("replica")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _begin(self, model: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        with self.checks.beginning() as needs_checks:
            if needs_checks:
                modules = dict(model.named_modules())
                if self._adopt(modules):
                    self.checks.replanner.warn_once(huggingface.REPLACED, huggingface.REPLACED)
                self.checks.before_forward(modules, args, kwargs)
                self._patch_head(self.checks.plan)

    def _after_forward(self, model: nn.Module, _: Any, output: Any) -> None:
        if not (torch.compiler.is_compiling() or is_replica(model)):
            self.checks.after_forward(output)

    def _run_block(
        self, number: int, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if self.checks.is_suspended or not torch.is_grad_enabled() or self._is_in_head(number):
            return forward(*args, **kwargs)
        running = None
        if torch.compiler.is_compiling():
            _warn_of_compiler(id(self.checks))
        elif not is_replica(block):
            running = self.checks.before_block(number, block, args, kwargs)
        plan = (running or self.checks).plan
        choice = plan.blocks[number]
        if not torch.compiler.is_compiling():
            self._patch_head(plan)
        for tiles in (each for each in plan.tiles if each.block == choice.path):
            forward = partial(self._splitter_of(tiles), block, forward)
        if choice.checkpoint:
            output = self._checkpoint_of(choice)(block, forward, *args, **kwargs)
        else:
            output = forward(*args, **kwargs)
        if running:  # The model's own output may be an object that hides its tensors.
            running.graph.attach(output)
        return output

    def _is_in_head(self, number: int) -> bool:
        plan = self.checks.plan
        return plan.chunks is not None and plan.chunks.holds(plan.blocks[number].path)

    def _run_head(
        self, path: str, head: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        checks = self.checks
        plan = checks.plan if torch.compiler.is_compiling() else checks.plan_of_this_pass()
        if plan and plan.chunks and plan.chunks.head == path:
            return self._splitter_of(plan.chunks)(head, forward, *args, **kwargs)
        return forward(*args, **kwargs)


def guard_of(module: nn.Module) -> Guard | None:
    """The guard that has patched a module, if any has."""
    patch = vars(module).get("forward")
    if not isinstance(patch, Patch) or patch.is_removed or not isinstance(patch.around, partial):
        return None
    owner = getattr(patch.around.func, "__self__", None)
    return owner if isinstance(owner, Guard) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _warn_of_compiler(identity: int) -> None:
    """The compiler calls this as it compiles. PyTorch 2.11 can pass it only constants."""
    Checks.by_identity[identity].warn_of_compiler(is_one_graph=needs_one_graph())

"""A checkpoint of one block, in plain PyTorch. With its PLAN filled in, this is `plan.code()`."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

# Blocks to checkpoint, the "module:operator" results that each saves, and the buffers it writes.
PLAN: list[tuple[list[str], list[str], list[str]]] = []


def apply(model: nn.Module) -> None:
    """Checkpoint the plan's blocks, in place. Call it once, before wrapping the model."""
    for paths, saved, buffers in PLAN:
        for block in map(model.get_submodule, paths):
            block.forward = functools.partial(checkpointed, block, block.forward, saved, buffers)
    skip_caches(model)


def checkpointed(
    block: nn.Module,
    forward: Callable[..., Any],
    saved: Sequence[str],
    buffers: Sequence[str],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    values = (*args, *kwargs.values())
    if not torch.is_grad_enabled() or any(hasattr(value, "get_seq_length") for value in values):
        return forward(*args, **kwargs)  # A key-value cache must not be written twice.
    if torch.compiler.is_compiling():
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)
    before = {name: block.get_buffer(name).clone() for name in buffers}
    running = [""]
    passes: list[bool] = []

    def run(*tensors: torch.Tensor) -> Any:
        with contextlib.ExitStack() as stack:
            stack.enter_context(no_autocast_cache())
            # Both passes must call the same operators, but only the second writes to the copies.
            copies = {name: value.clone() for name, value in before.items()}
            for name, value in copies.items() if passes else ():
                owner, _, key = name.rpartition(".")
                stack.callback(setattr, block.get_submodule(owner), key, block.get_buffer(name))
                setattr(block.get_submodule(owner), key, value)
            for name, module in block.named_modules() if saved else ():
                stack.enter_context(
                    module.register_forward_pre_hook(lambda *_, n=name: running.append(n))
                )
                stack.enter_context(
                    module.register_forward_hook(lambda *_: running.__delitem__(-1))
                )
            running[1:], passes[:] = [], [True]
            return forward(*args, **kwargs)

    def policy(_: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
        return f"{running[-1]}:{operator.__name__.partition('.')[0]}" in saved

    contexts: dict[str, Any] = {}
    if saved:
        contexts["context_fn"] = lambda: create_selective_checkpoint_contexts(policy)
    # From these the checkpoint learns which device's random state to restore.
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    return checkpoint(run, *tensors, use_reentrant=False, **contexts)


@contextlib.contextmanager
def no_autocast_cache() -> Iterator[None]:
    """Cached casts of weights would outlive the block, and differ between its two passes."""
    was_enabled = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def skip_caches(model: nn.Module) -> list[Any]:
    """Have Hugging Face's models make no key-value cache in a training step."""
    return [
        module.register_forward_pre_hook(_without_cache, with_kwargs=True)
        for module in model.modules()
        if hasattr(module, "base_model_prefix")
        and "use_cache" in inspect.signature(module.forward).parameters
    ]


def _without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    trains = torch.is_grad_enabled() and (module.training or kwargs.get("labels") is not None)
    return (args, kwargs | {"use_cache": False}) if trains else None

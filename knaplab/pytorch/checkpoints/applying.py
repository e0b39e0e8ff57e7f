"""Set a plan on a model, in place, with guards that keep its limit from failing in silence."""

import inspect
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.peak.checkpoints.plan import BlockPlan, CheckpointPlan, Identity, read_plan
from knaplab.pytorch.checkpoints import plain
from knaplab.pytorch.checkpoints.inputs import autocast_of, digest_of, shapes_in
from knaplab.pytorch.private.tensors import uncompiled
from knaplab.units import format_size

Shapes = dict[str, tuple[int, ...]]
# Given the model and the arguments of a training step, the plan to run it under.
Replanner = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], CheckpointPlan]

_ATTRIBUTE = "_knaplab_checkpoints"
REPLACED = "Hugging Face's own gradient checkpointing was on, and this plan replaces it."


def apply(
    model: nn.Module, plan: CheckpointPlan | str | os.PathLike[str] | None
) -> CheckpointPlan | None:
    """Set a plan's checkpoints on a model, in place and with no search. Return the plan.

    A training batch that is larger than the plan's raises `knaplab.OutOfMemory`.

    Parameters
    ----------
    plan
        A plan, the file that `knaplab.write` made of one, or None to take a plan off again.

    Raises
    ------
    InvalidProblem
        If the plan was made for another model. This one then stays as it was.
    """
    model = unwrapped(model)
    if isinstance(plan, str | os.PathLike):
        plan = read_plan(plan)
    if plan is None:
        remove(model)
        return None
    if not isinstance(plan, CheckpointPlan):
        raise InvalidProblem(
            f"plan is {plan!r:.60}: give what kt.checkpoint returns, a file or None."
        )
    _check_model(model, plan)
    install(model, plan, None)
    return plan


def unwrapped(model: nn.Module) -> nn.Module:
    """The model inside `torch.compile` and DistributedDataParallel."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {model!r:.60}: give a torch.nn.Module.")
    inner: Any = uncompiled(model)
    if isinstance(inner, nn.parallel.DistributedDataParallel):
        inner = inner.module
    return model if inner is model else unwrapped(inner)


def shards_of(model: nn.Module) -> int:
    """The number of devices that FSDP2 spreads the weights over."""
    for parameter in model.parameters():
        if mesh := getattr(parameter, "device_mesh", None):
            placements = enumerate(parameter.placements)  # type: ignore[attr-defined]
            return max(
                [1, *(mesh.size(axis) for axis, place in placements if not place.is_replicate())]
            )
    return 1


def covers(planned: Shapes, shapes: Shapes) -> bool:
    return all(
        len(planned.get(name, ())) == len(shape) and all(map(int.__le__, shape, planned[name]))
        for name, shape in shapes.items()
    )


def uses_own_checkpointing(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if vars(m).get("gradient_checkpointing") is True]


def install(model: nn.Module, plan: CheckpointPlan, replanner: Replanner | None) -> None:
    remove(model)
    if own := uses_own_checkpointing(model):
        warnings.warn(REPLACED, stacklevel=3)
    for module in own:
        module.gradient_checkpointing = False  # type: ignore[assignment]
    vars(model)[_ATTRIBUTE] = _Installed(model, plan, replanner)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if installed := vars(module).pop(_ATTRIBUTE, None):
            installed.remove()


@contextmanager
def lifted(model: nn.Module) -> Iterator[None]:
    """Take any plan off for a while, and then put it back."""
    before = [vars(module)[_ATTRIBUTE] for module in model.modules() if _ATTRIBUTE in vars(module)]
    for installed in before:
        installed.is_lifted = True
    try:
        yield
    finally:
        for installed in before:
            installed.is_lifted = False


class _Installed:
    """A plan on a model. It holds no closures, so a copy of the model runs its own weights."""

    def __init__(self, model: nn.Module, plan: CheckpointPlan, replanner: Replanner | None) -> None:
        self.plan, self.replanner, self.is_lifted = plan, replanner, False
        self.forwards = [
            _Forward(self, model.get_submodule(b.path), n) for n, b in enumerate(plan.blocks)
        ]
        self.hooks = plain.skip_caches(model)
        self.hooks.append(model.register_forward_pre_hook(self._before_step, with_kwargs=True))

    def remove(self) -> None:
        for each in (*self.forwards, *self.hooks):
            each.remove()

    def _before_step(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if (
            self.is_lifted
            or torch.compiler.is_compiling()
            or not (torch.is_grad_enabled() and model.training)
        ):
            return
        if self.replanner:
            self.plan = self.replanner(model, args, kwargs)
            return
        plan, device = self.plan, next(model.parameters(), torch.empty(0)).device
        planned, found = (plan.autocast, plan.shards), (autocast_of(device), shards_of(model))
        if planned != found:
            warnings.warn(
                f"This plan is for {_loop(*planned)}, but the step runs with {_loop(*found)}, "
                f"so its limit of {format_size(plan.limit)} may not hold. "
                "Make a plan for this set-up.",
                stacklevel=1,
            )


def _loop(autocast: str, shards: int) -> str:
    return (
        f"{autocast or 'no'} autocast on {f'{shards} FSDP2 shards' if shards > 1 else 'one device'}"
    )


class _Forward:
    """Takes the place of a block's ``forward``. Hooks, FSDP2's among them, stay outside it."""

    def __init__(self, installed: _Installed, block: nn.Module, number: int) -> None:
        self.installed, self.block, self.number = installed, block, number
        self.own = vars(block).get("forward")  # Another library may have set one.
        block.forward = self

    def remove(self) -> None:
        if vars(self.block).get("forward") is self:
            del self.block.forward
            if self.own:
                self.block.forward = self.own
        self.installed.is_lifted = True  # Something may have wrapped this since.

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.own or type(self.block).forward.__get__(self.block))

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        return (
            self.own(*args, **kwargs)
            if self.own
            else type(self.block).forward(self.block, *args, **kwargs)
        )

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        choice = self.installed.plan.blocks[self.number]
        if self.installed.is_lifted or not torch.is_grad_enabled():
            return self.original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            self._check(choice, args, kwargs)
        if choice.checkpoint:
            return plain.checkpointed(
                self.block, self.original, choice.saved, choice.buffers, *args, **kwargs
            )
        return self.original(*args, **kwargs)

    def _check(self, choice: BlockPlan, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        limit, shapes = format_size(self.installed.plan.limit), shapes_in(args, kwargs)
        if not self.block.training:
            return
        if any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values())):
            warnings.warn(
                f"A step with a key-value cache cannot be checkpointed, so it may pass {limit}.",
                stacklevel=1,
            )
        elif choice.shapes and not covers(choice.shapes, shapes):
            name = next(name for name in shapes if not covers(choice.shapes, {name: shapes[name]}))
            raise OutOfMemory(
                f"This batch is larger than the one that the plan for {limit} was made for: the "
                f"block {choice.path!r} got the shape {list(shapes[name])} "
                f"for its argument {name}, "
                f"where the plan has {list(choice.shapes.get(name, ())) or 'no tensor'}. Call "
                "kt.checkpoint with your largest batch, and with its attention mask if you pad."
            )


def _check_model(model: nn.Module, plan: CheckpointPlan) -> None:
    parameters = [
        (p.numel(), p.numel() * p.element_size(), p.requires_grad) for p in model.parameters()
    ]
    found = Identity(
        digest_of(model),
        sum(count for count, _, _ in parameters),
        sum(size for _, size, _ in parameters),
        sum(size for _, size, trains in parameters if trains),
    )
    paths = dict(model.named_modules())
    missing = [block.path for block in plan.blocks if block.path not in paths]
    differences = {
        f"has no block {missing[0] if missing else ''!r:.80}": bool(missing),
        f"has {found.parameters:,} parameters, not {plan.model.parameters:,}": found.parameters
        != plan.model.parameters,
        "holds its weights in another precision": found.weight_bytes != plan.model.weight_bytes,
        "trains other parameters": found.gradient_bytes != plan.model.gradient_bytes,
        "has other modules, or another attention implementation": found.digest != plan.model.digest,
    }
    if difference := next((words for words, differs in differences.items() if differs), None):
        raise InvalidProblem(
            f"The plan was made for another model ({plan.title[:80]}): this one {difference}. "
            "Make a plan for it with kt.checkpoint."
        )

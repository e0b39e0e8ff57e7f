"""A trainer's loss as a batch that can be traced, without changing the trainer.

Planning calls the data set, the collator and the loss. A generator or a counter that they use may
be an attribute, a global variable or in a closure, and must not advance.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, MethodType
from typing import Any, ClassVar, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from knaplab.pytorch.closures import captured_by, variables_of
from knaplab.pytorch.runtime.attributes import Attributes
from knaplab.pytorch.runtime.patch import OwnHook
from knaplab.pytorch.runtime.snapshot import Accessor, Snapshot
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trainers import tokens

T = TypeVar("T")

_COLLECTIVES = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")
_LIBRARIES = sys.stdlib_module_names | {"knaplab", "numpy", "torch", "accelerate", "datasets"}
_LIBRARIES |= {"peft", "tokenizers", "transformers", "trl"}
_DEPTH = 8
_MOST_COPIED_BYTES = 2**20  # A larger array is data, not a counter.


def _snapshot_of(trainer: Any) -> Snapshot:
    """Snapshot a trainer, and all that the user's functions in it can reach."""
    reached: dict[int, Any] = {}
    form = getattr(trainer.train_dataset, "format", None)  # A datasets.Dataset's transform is here.
    transform = form["format_kwargs"].get("transform") if isinstance(form, dict) else None
    own = trainer.train_dataset, trainer.data_collator, trainer.compute_loss_func, type(trainer)
    for root in (*own, transform):
        _reach(root, reached, _DEPTH)
    state = Snapshot(Attributes((), [("", each) for each in (vars(trainer), *reached.values())]))
    for each in (*reached.values(), *vars(trainer).values()):
        for accessor in _accessors_in(each):
            state.add_accessor(accessor)
    return state


def _reach(value: Any, reached: dict[int, Any], depth: int) -> None:
    if id(value) not in reached and not inspect.ismodule(value):
        reached[id(value)] = value
        for each in _neighbours(value) if depth else ():
            _reach(each, reached, depth - 1)


def _neighbours(value: Any) -> list[Any]:
    """The objects that a value refers to. Libraries' own code and objects are not entered."""
    if isinstance(value, FunctionType) and not _is_users(value):
        return []
    if isinstance(value, partial | MethodType | FunctionType):
        return captured_by(value)
    if isinstance(value, type):
        tables = (vars(base).values() for base in value.__mro__ if _is_users(base))
        return [each for table in tables for each in table if isinstance(each, FunctionType)]
    if isinstance(value, nn.Module) or not hasattr(value, "__dict__"):
        return []
    # A library's data set or collator may wrap one of the user's.
    inner = (each for each in vars(value).values() if _is_users(type(each)) or callable(each))
    return [type(value), *(vars(value).values() if _is_users(type(value)) else inner)]


def _accessors_in(value: Any) -> Iterator[Accessor]:
    """The state in a value that a snapshot would miss: an array's contents, and variables."""
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_COPIED_BYTES:
        yield Accessor(value.copy, partial(np.copyto, value))
    if isinstance(value, FunctionType) and _is_users(value):
        yield from variables_of(value)


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


@dataclass(frozen=True, kw_only=True)
class TrainerBatch(Batch):
    """A trainer's step: ``kwargs`` are its inputs, and ``compute_loss`` takes the model and those.

    ``kind`` is the class of mapping that the inputs came in. ``calls`` collects the number of
    forward passes in each trace, since one loss may call the model several times.
    """

    logs_values: ClassVar[bool] = True

    trainer: Any
    kind: type
    compute_loss: Callable[[nn.Module, tokens.Inputs], Any]
    calls: list[int] = field(default_factory=list)

    @property
    def traced_passes(self) -> int:
        return max([self.passes, *self.calls])

    def settings(self) -> dict[str, str]:
        return {"padding": "padded or packed rows" if self.with_mask else "rows without padding"}

    def undoing(self, run: Callable[[], T]) -> T:
        return isolated(self.trainer, run)

    def forward(self, model: nn.Module) -> tuple[list[Any], Tensor]:
        """Return no outputs, as a trainer keeps none, and the sum of the losses."""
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


def isolated(trainer: Any, run: Callable[[], T]) -> T:
    """Call ``run`` with no logs and no other ranks, and undo its metrics and its random draws."""

    def alone() -> T:
        with ExitStack() as stack:
            for name in _COLLECTIVES:
                stack.enter_context(patch.object(trainer.accelerator, name, _as_given))
            stack.enter_context(patch.object(trainer, "log", _as_given))
            steps = trainer.args.gradient_accumulation_steps
            vars(trainer).setdefault("current_gradient_accumulation_steps", steps)
            return run()

    return _snapshot_of(trainer).run(alone)


def _as_given(*args: Any, **kwargs: Any) -> Any:
    return (*args, *kwargs.values())[0]

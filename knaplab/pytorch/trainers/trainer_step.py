"""A snapshot of a trainer, and of what the user's functions in it can reach.

Planning calls the data set, the collator and the loss. A generator or a counter that they use may
be an attribute, a global variable or in a closure, and must not advance.

A trainer's own loss, as a batch that can be traced. The trainer is left as it was.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import CellType, FunctionType
from typing import Any, ClassVar, TypeVar
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from knaplab.pytorch.runtime.patch import OwnHook
from knaplab.pytorch.runtime.snapshot import Accessor, Snapshot
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trainers import tokens

_LIBRARIES = sys.stdlib_module_names | {"knaplab", "numpy", "torch", "accelerate", "datasets"}
_LIBRARIES |= {"peft", "tokenizers", "transformers", "trl"}
_DEPTH = 8
_MOST_COPIED_BYTES = 2**20  # A larger array is data, not a counter.


def snapshot(trainer: Any) -> Snapshot:
    reached: dict[int, Any] = {}
    form = getattr(trainer.train_dataset, "format", None)  # A datasets.Dataset's transform is here.
    transform = form["format_kwargs"].get("transform") if isinstance(form, dict) else None
    own = trainer.train_dataset, trainer.data_collator, trainer.compute_loss_func, type(trainer)
    for root in (*own, transform):
        _reach(root, reached, _DEPTH)
    state = Snapshot((), [("", each) for each in (vars(trainer), *reached.values())])
    for each in (*reached.values(), *vars(trainer).values()):
        for source in _sources_in(each):
            state.add_accessor(source)
    return state


def _reach(value: Any, reached: dict[int, Any], depth: int) -> None:
    if id(value) not in reached and not inspect.ismodule(value):
        reached[id(value)] = value
        for each in _neighbours(value) if depth else ():
            _reach(each, reached, depth - 1)


def _neighbours(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, FunctionType):
        variables = [source.read() for source in _sources_in(value)]
        return [*variables, *(value.__defaults__ or ())] if _is_users(value) else []
    if isinstance(value, type):
        tables = (vars(base).values() for base in value.__mro__ if _is_users(base))
        return [each for table in tables for each in table if isinstance(each, FunctionType)]
    if isinstance(value, nn.Module) or not hasattr(value, "__dict__"):
        return []
    # A library's data set or collator may wrap one of the user's.
    inner = (each for each in vars(value).values() if _is_users(type(each)) or callable(each))
    return [type(value), *(vars(value).values() if _is_users(type(value)) else inner)]


def _sources_in(value: Any) -> Iterator[Accessor]:
    if type(value) is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_COPIED_BYTES:
        yield Accessor(value.copy, partial(np.copyto, value))
    if isinstance(value, FunctionType) and _is_users(value):
        table = value.__globals__
        for name in _names_in(value.__code__) & table.keys():
            yield Accessor(partial(table.get, name), partial(table.__setitem__, name))
        for cell in value.__closure__ or ():
            if cell != CellType():  # It has a value.
                names = cell, "cell_contents"
                yield Accessor(partial(getattr, *names), partial(setattr, *names))


def _names_in(code: Any) -> set[str]:
    """Those that a comprehension or an inner function uses count too."""
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))


def _is_users(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] not in _LIBRARIES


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

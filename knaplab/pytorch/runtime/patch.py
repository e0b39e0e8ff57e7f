"""Run a module's ``forward`` through a function of ours, and take that off again.

Threads that share a model take turns in its blocks, as a second pass turns their state back.

Hugging Face's key-value caches. A second pass would write to one twice.
"""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

_REPLICATE = "_replicate_for_data_parallel"


class OwnHook(partial[Any]):
    """A hook of ours, which does not look at a module's tensors."""


class Patch:
    """Calls ``around(module, forward, *args, **kwargs)`` in place of a module's ``forward``.

    Hooks, FSDP2's among them, stay outside it. It holds no closure, so a copy of the model runs
    its own weights.
    """

    def __init__(self, module: nn.Module, around: Callable[..., Any]) -> None:
        self._module, self.around, self.is_removed = module, around, False
        self.earlier = vars(module).get("forward")  # Another library may have set one.
        self._earlier_replicate = vars(module).get(_REPLICATE)
        vars(module).update({"forward": self, _REPLICATE: self._replicate})

    @property
    def module(self) -> nn.Module:
        return self._module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_removed:
            return self.original(*args, **kwargs)
        return self.around(self.module, self.original, *args, **kwargs)

    def original(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.earlier is not None:
            return self.earlier(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.earlier or type(self.module).forward.__get__(self.module))

    def remove(self) -> None:
        self.is_removed = True  # If something has wrapped it since, it must stay, and do nothing.
        table = vars(self.module)
        if table.get("forward") is self:
            for name, earlier in (("forward", self.earlier), (_REPLICATE, self._earlier_replicate)):
                if earlier:
                    table[name] = earlier
                else:
                    del table[name]

    def _replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, and this one would run the original."""
        replica: nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        if vars(replica).get("forward") is self:
            replica.forward = _OnReplica(replica, self)
        return replica


class _OnReplica(Patch):
    """Holds its module weakly, as a cycle would keep every step's copy of the weights alive."""

    def __init__(self, replica: nn.Module, patch: Patch) -> None:
        self._replica, self.around = weakref.ref(replica), patch.around
        self.earlier, self.is_removed = patch.earlier, patch.is_removed

    @property
    def module(self) -> Any:
        return self._replica()


class Turns:
    """A lock for one model. Its owner is the thread of the forward pass, whichever one runs."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner: threading.Thread | None = None
        self._holder: int | None = None  # On a GPU, the backward pass has a thread of its own.
        self._threads: set[threading.Thread] = set()

    @contextmanager
    def taken(self, thread: threading.Thread) -> Iterator[None]:
        if self._owner is thread or self._holder == threading.get_ident():
            yield
            return
        with self._lock:
            try:
                self._owner, self._holder = thread, threading.get_ident()
                self._threads = {each for each in self._threads if each.is_alive()} | {thread}
                yield
            finally:
                self._owner = self._holder = None

    @property
    def are_shared(self) -> bool:
        return len(self._threads) > 1

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()


def holds_cache(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))


def skip_caches(model: nn.Module) -> list[Any]:
    """Have a model make no cache in a training step. Return the hooks that see to it."""
    return [
        module.register_forward_pre_hook(_without_cache, with_kwargs=True)
        for module in model.modules()
        if hasattr(module, "base_model_prefix")
        and "use_cache" in inspect.signature(module.forward).parameters
    ]


def _without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    trains = torch.is_grad_enabled() and (module.training or kwargs.get("labels") is not None)
    return (args, kwargs | {"use_cache": False}) if trains else None

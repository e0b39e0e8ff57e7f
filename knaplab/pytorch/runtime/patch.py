"""Changes to a model: replacing a module's ``forward``, a lock for threads, and no KV cache."""

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

F = TypeVar("F", bound=Callable[..., Any])

_REPLICATE = "_replicate_for_data_parallel"


def never_compiled(function: F) -> F:
    """Keep the compiler out of a callback and all that it calls, with no wrapper to pay for."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


class OwnHook(partial[Any]):
    """Marks a module hook as ours. Unlike a user's hook, it never reads the module's tensors."""


class Patch:
    """Calls ``around(module, forward, *args, **kwargs)`` in place of a module's ``forward``.

    Hooks, FSDP2's among them, run outside it. It is an object and not a closure, so that a deep
    copy of the model runs the copy's weights.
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
        """DataParallel copies attributes, so a replica would otherwise run the original."""
        replica: nn.Module = getattr(type(self.module), _REPLICATE)(self.module)
        if vars(replica).get("forward") is self:
            replica.forward = _OnReplica(replica, self)
        return replica


class _OnReplica(Patch):
    """A replica's patch. A strong reference would keep every step's copy of the weights alive."""

    def __init__(self, replica: nn.Module, patch: Patch) -> None:
        self._replica, self.around = weakref.ref(replica), patch.around
        self.earlier, self.is_removed = patch.earlier, patch.is_removed

    @property
    def module(self) -> Any:
        return self._replica()


class ModelLock:
    """Lets one thread at a time into a model's blocks, as recomputation rewinds their state.

    It is reentrant, and is held for the thread of the forward pass, even when autograd runs the
    backward pass in another thread.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner: threading.Thread | None = None
        self._holder: int | None = None  # On a GPU, the backward pass has a thread of its own.
        self._threads: set[threading.Thread] = set()

    @contextmanager
    def held_for(self, thread: threading.Thread) -> Iterator[None]:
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
    def is_shared(self) -> bool:
        """Whether more than one thread has used the model."""
        return len(self._threads) > 1

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelLock, ()


def holds_cache(args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call is given a Hugging Face KV cache, which recomputation would write to twice."""
    return any(hasattr(value, "get_seq_length") for value in (*args, *kwargs.values()))


def skip_caches(model: nn.Module) -> list[Any]:
    """Stop Hugging Face models from making a KV cache in training. Return the hooks' handles."""
    return [
        module.register_forward_pre_hook(_without_cache, with_kwargs=True)
        for module in model.modules()
        if hasattr(module, "base_model_prefix") and _takes_use_cache(module)
    ]


def _takes_use_cache(module: nn.Module) -> bool:
    return "use_cache" in inspect.signature(module.forward).parameters


def _without_cache(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    trains = torch.is_grad_enabled() and (module.training or kwargs.get("labels") is not None)
    # For one call, TRL and Lightning put a method of their own in the place of forward.
    is_redirected = inspect.isfunction(vars(module).get("forward")) and not _takes_use_cache(module)
    if not trains or is_redirected:
        return None
    names = list(inspect.signature(module.forward).parameters)[: len(args)] if args[1:] else []
    if "use_cache" in names:
        place = names.index("use_cache")
        return (*args[:place], False, *args[place + 1 :]), kwargs
    return args, kwargs | {"use_cache": False}

"""Run a module's ``forward`` through a function of ours, and take that off again."""

import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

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

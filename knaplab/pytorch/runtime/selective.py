"""Keep the results of some operations in a block's forward pass, and reuse them when it reruns.

PyTorch's own selective checkpoints need both passes to run the very same operators. A profiler's
hooks, or a dispatch mode that is on in one pass, add views and casts. Here only the calls of the
kept operators are matched.
"""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from knaplab.pytorch.runtime.patch import OwnHook, never_compiled
from knaplab.pytorch.runtime.snapshot import mapped

# Each device, and flash-attn, has its own operator. A plan's name for one matches all.
FUSED_ATTENTION = re.compile(
    r"\b(_scaled_dot_product_(flash|efficient|cudnn|fused)_attention(_for_cpu|_overrideable)?"
    r"|_flash_attn(_varlen)?_forward)$"
)
_ATTENTION = "fused attention"


class KeptResults(TorchDispatchMode):
    """The ``saved`` results of one call, each named "module:operator".

    A dispatch mode slows every operator, so hooks turn it on only in the modules that are named.
    They do so in both passes, since some operators take another path under any mode.
    """

    supports_higher_order_operators = True

    def __init__(self, saved: frozenset[str], modules: list[tuple[str, nn.Module]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._operators, self._modules = _by_module(saved), modules
        self._thread: int | None = None  # That of the running pass.
        self._running: list[tuple[str, bool]] = []  # Nested modules, and if each found the mode on.
        self._is_on = self._is_keeping = False
        self._calls: Counter[Any] = Counter()
        self._results: dict[tuple[Any, ...], tuple[Any, list[int]]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its wrapper doubles an operator's cost. See `never_compiled`.

    @contextmanager
    def keeping(self) -> Iterator[None]:
        with self._following_modules(is_keeping=True):
            yield

    @contextmanager
    def reusing(self) -> Iterator[None]:
        """The results serve one backward pass. A later one computes them too."""
        try:
            with self._following_modules(is_keeping=False):
                yield
        finally:
            self._results.clear()

    @contextmanager
    def _following_modules(self, *, is_keeping: bool) -> Iterator[None]:
        """Hook every module. Handles would cost more than the rest of a checkpoint."""
        self._is_keeping, self._thread = is_keeping, threading.get_ident()
        self._calls.clear()
        names = {id(module): name for name, module in self._modules}
        enter, leave = OwnHook(self._enter, names), OwnHook(self._leave, names)
        key, inner = -id(self._operators), [module for _, module in self._modules[1:]]
        try:
            for module in inner:
                module._forward_pre_hooks[key], module._forward_hooks[key] = enter, leave
            enter(self._modules[0][1])
            yield
        finally:
            self._thread = None  # Tiles put the hooks back when they replay their part.
            self._running.clear()
            self._switch(on=False)
            for module in inner:
                module._forward_pre_hooks.pop(key, None)
                module._forward_hooks.pop(key, None)

    def _enter(self, names: dict[int, str], module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            self._running.append((name := names.get(id(module), "?"), self._is_on))
            self._switch(on=name in self._operators)

    def _leave(self, names: dict[int, str], module: nn.Module, *_: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self._thread:
            name, left = names.get(id(module), "?"), None
            while left != name and len(self._running) > 1:  # One that raised was never left.
                left, was_on = self._running.pop()
                self._switch(on=was_on)

    def _switch(self, *, on: bool) -> None:
        """Beneath a mode that the block itself has entered, this one has to stay on."""
        if on and not self._is_on:
            self._is_on = True
            self.__enter__()
        elif self._is_on and not on and _get_current_dispatch_mode() is self:
            self._is_on = False
            self.__exit__(None, None, None)

    @never_compiled
    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, module = kwargs or {}, self._running[-1][0]
        if (name := _name_in_plans(func.__name__)) not in self._operators.get(module, ()):
            return func(*args, **kwargs)
        self._calls[module, func] += 1
        key = module, func, self._calls[module, func]
        if key in self._results:
            result, versions = self._results.pop(key)
            if _versions(result) == versions:  # One that was overwritten is computed again.
                return result
        result = func(*args, **kwargs)
        # Skipping attention's random draws would shift every later one.
        if self._is_keeping and not (name == _ATTENTION and _has_dropout(func, args, kwargs)):
            kept = mapped(_detached, result)
            self._results[key] = kept, _versions(kept)
        return result


@cache
def _by_module(saved: frozenset[str]) -> dict[str, set[str]]:
    operators: dict[str, set[str]] = {}
    for module, _, operator in (name.rpartition(":") for name in saved):
        operators.setdefault(module, set()).add(_name_in_plans(operator))
    return operators


@cache
def _name_in_plans(operator: str) -> str:
    name = operator.partition(".")[0]
    return _ATTENTION if FUSED_ATTENTION.match(name) else name


def _has_dropout(operator: Any, args: Any, kwargs: Any) -> bool:
    names = (argument.name for argument in operator._schema.arguments)
    return bool((dict(zip(names, args, strict=False)) | kwargs).get("dropout_p"))


def _detached(value: Any) -> Any:
    """An alias with no graph. Beneath autograd, it shares the version counter only on request."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return value.detach() if isinstance(value, Tensor) else value


def _versions(result: Any) -> list[int]:
    return [tensor._version for tensor in tensors_within(result)]


def tensors_within(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    leaves: list[Any] = []
    mapped(leaves.append, dict(output) if isinstance(output, dict) else output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

"""Keep the results of some operations in a block's forward pass, and reuse them when it reruns.

PyTorch's own selective checkpoints need both passes to run the very same operators. A profiler's
hooks, or a dispatch mode that is on in one pass, add views and casts. Here only the calls of the
kept operators are matched.
"""

import re
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from knaplab.pytorch.runtime.patch import OwnHook
from knaplab.pytorch.runtime.snapshot import mapped

# Each device, and flash-attn, has its own operator. A plan's name for one matches all.
FUSED_ATTENTION = re.compile(
    r"\b(_scaled_dot_product_(flash|efficient|cudnn|fused)_attention(_for_cpu|_overrideable)?"
    r"|_flash_attn(_varlen)?_forward)$"
)


class KeptResults(TorchDispatchMode):
    """The ``saved`` results of one call, each named "module:operator".

    It is on in both passes, since some operators take another path under any dispatch mode.
    """

    supports_higher_order_operators = True

    def __init__(self, saved: frozenset[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._saved, self._operators = saved, {name.rpartition(":")[2] for name in saved}
        self._attending = {n.rpartition(":")[0] for n in saved if FUSED_ATTENTION.search(n)}
        self._running: list[str] = []  # The nested modules, in the forward pass.
        self._calls: Counter[Any] = Counter()
        self._results: dict[tuple[Any, int], tuple[Any, list[int]]] = {}

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @contextmanager
    def keeping(self, block: nn.Module) -> Iterator[None]:
        thread = threading.get_ident()

        def enter(name: str, *_: Any) -> None:
            if threading.get_ident() == thread:
                self._running.append(name)

        def leave(*_: Any) -> None:
            if threading.get_ident() == thread:
                self._running.pop()

        self._running.append("")
        with ExitStack() as stack:
            stack.callback(self._running.clear)
            for name, module in list(block.named_modules())[1:]:
                stack.enter_context(module.register_forward_pre_hook(OwnHook(enter, name)))
                stack.enter_context(module.register_forward_hook(OwnHook(leave), always_call=True))
            with self:
                yield

    @contextmanager
    def reusing(self) -> Iterator[None]:
        """The results serve one backward pass. A later one computes them too."""
        self._calls.clear()
        try:
            with self:
                yield
        finally:
            self._results.clear()

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.partition(".")[0]
        if name not in self._operators and not (self._attending and FUSED_ATTENTION.match(name)):
            return func(*args, **kwargs)
        self._calls[func] += 1
        key = func, self._calls[func]
        if key in self._results:
            result, versions = self._results.pop(key)
            if _versions(result) == versions:  # One that was overwritten is computed again.
                return result
        result = func(*args, **kwargs)
        if self._running and self._is_kept(func, name, args, kwargs):
            kept = mapped(_detached, result)
            self._results[key] = kept, _versions(kept)
        return result

    def _is_kept(self, operator: Any, name: str, args: Any, kwargs: Any) -> bool:
        module = self._running[-1]
        if module in self._attending and FUSED_ATTENTION.match(name):
            names = (argument.name for argument in operator._schema.arguments)
            # Skipping its random draws would shift every later one.
            return not (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p")
        return f"{module}:{name}" in self._saved


def _detached(value: Any) -> Any:
    """An alias with no graph. Beneath autograd, it shares the version counter only on request."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return value.detach() if isinstance(value, Tensor) else value


def _versions(result: Any) -> list[int]:
    return [tensor._version for tensor in tensors_within(result)]


def tensors_within(output: Any) -> list[Tensor]:
    leaves: list[Any] = []
    mapped(leaves.append, dict(output) if isinstance(output, dict) else output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

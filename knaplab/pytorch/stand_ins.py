"""Stand-ins for a model's tensors, so that it can be run without being changed.

Hold Ctrl-C back while a model is being changed, and raise it where that is safe.

Python drops an exception that falls in a finalizer, and one in a clean-up leaves that half done.
"""

import functools
import inspect
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from knaplab.pytorch.private.eager import (
    hook_tables,
    leaves_in,
    map_tensors,
    tensor_tables,
    tensors_in,
)
from knaplab.pytorch.private.shape_only import fake_mode
from knaplab.pytorch.runtime.patch import OwnHook
from knaplab.pytorch.runtime.snapshot import Snapshot

T = TypeVar("T")


def modules_of(model: Callable[..., Any]) -> list[nn.Module]:
    """Every module of a model, or of the modules that a function or method names."""
    roots: list[Any] = [model, getattr(model, "__self__", None)]
    if isinstance(model, functools.partial):
        roots += [*modules_of(model.func), *model.args, *model.keywords.values()]
    elif inspect.isfunction(model):
        names = inspect.getclosurevars(model)
        roots += [*names.nonlocals.values(), *names.globals.values()]
    found = (m for root in roots if isinstance(root, nn.Module) for m in root.modules())
    return list({id(module): module for module in found}.values())


def tensors_of(model: Callable[..., Any], inputs: Any) -> list[Tensor]:
    """The tensors of a model and its inputs. Shared ones come once for each use."""
    tables = [table for module in modules_of(model) for table in tensor_tables(module)]
    own = [value for table in tables for value in table.values() if isinstance(value, Tensor)]
    return own + tensors_in(inputs)


def faked(model: Callable[..., Any], inputs: Any, run: Callable[[Any], T]) -> T:
    """Give a model tensors that hold no data, and call ``run`` on such inputs.

    Meta tensors move to the device of the other tensors, or to the CPU: PyTorch picks its kernels
    by device.
    """
    devices = [tensor.device for tensor in tensors_of(model, inputs) if not tensor.is_meta]
    home = next((device for device in devices if device.type != "cpu"), torch.device("cpu"))
    mode = fake_mode()

    def fake(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return mode.from_tensor(tensor, static_shapes=True)
        with mode:
            empty = torch.empty_strided(
                tensor.shape, tensor.stride(), dtype=tensor.dtype, device=home
            )
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(empty, tensor.requires_grad)
            return empty.requires_grad_(tensor.requires_grad)

    def run_faked(stand_ins: Any) -> T:
        with mode:
            return run(stand_ins)

    return replaced(model, inputs, fake, run_faked)


def copied(model: Callable[..., Any], inputs: Any, run: Callable[[Any], T]) -> T:
    """Give a model copies of its buffers, which a forward pass may write to, and call ``run``."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()

    def run_and_reshard(stand_ins: Any) -> T:
        try:
            return run(stand_ins)
        finally:  # FSDP2 swaps parameters as it runs, and must end as it began.
            for module in filter(_is_fsdp, modules_of(model)):
                module.reshard()  # type: ignore[operator]

    return replaced(model, inputs, copy, run_and_reshard)


def is_sharded(model: Callable[..., Any]) -> bool:
    return any(map(_is_fsdp, modules_of(model)))


def _is_fsdp(module: nn.Module) -> bool:
    return type(module).__name__.startswith("FSDP") and hasattr(type(module), "reshard")


def replaced(
    model: Callable[..., Any],
    inputs: Any,
    make: Callable[[Tensor], Tensor],
    run: Callable[[Any], T],
) -> T:
    """Swap every tensor, keeping tied ones tied, and call ``run`` on the swapped inputs.

    Afterwards all that the run set on the model is undone, and so are its random draws. This is
    no context manager, because an interrupt can keep the end of one from running.
    """
    leaves = [("", leaf) for leaf in leaves_in(inputs)]
    modules = modules_of(model)
    hooks = [hook for module in modules for table in hook_tables(module) for hook in table.values()]
    leaves += [("", each) for hook in hooks for each in _kept_by(hook)]
    state = Snapshot((("", module) for module in modules), leaves)
    stand_ins = {
        key: make(tensor)
        for key, (_, tensor) in state.tensors.items()
        if tensor.layout == torch.strided and not tensor.is_nested
    }

    def swap(tensor: Tensor) -> Tensor:
        return stand_ins.get(id(tensor), tensor)

    state.swap_tensors(swap)
    return state.run(lambda: run(map_tensors(swap, inputs)))


def _kept_by(hook: Any) -> list[Any]:
    """Where a user's hook may log what it sees."""
    if isinstance(hook, OwnHook):
        return []
    if isinstance(hook, functools.partial):
        return [*_kept_by(hook.func), *hook.args, *hook.keywords.values()]
    if not inspect.isfunction(hook):
        return [getattr(hook, "__self__", hook)]
    with suppress(ValueError):  # A variable of its closure has no value yet.
        names = inspect.getclosurevars(hook)
        values = (*names.nonlocals.values(), *names.globals.values(), *(hook.__defaults__ or ()))
        return [each for each in values if not isinstance(each, nn.Module)]
    return []


_waiting = threading.Event()


@contextmanager
def deferred() -> Iterator[None]:
    """A second Ctrl-C is raised at once. A program's own handler of the signal is left alone."""
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    _waiting.clear()
    try:
        signal.signal(signal.SIGINT, _hold)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if _waiting.is_set():
            _waiting.clear()
            raise KeyboardInterrupt from None


def poll() -> None:
    """Raise a Ctrl-C that is being held back."""
    if _waiting.is_set() and _is_main_thread():
        raise KeyboardInterrupt


def _hold(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _waiting.set()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

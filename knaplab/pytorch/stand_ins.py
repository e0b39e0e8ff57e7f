"""Stand-ins for a model's tensors, so that it can be run without being changed.

Ctrl-C is deferred while a model is in that state: Python drops an exception that falls in a
finalizer, and one that falls in a clean-up leaves it half done.
"""

import inspect
import signal
import threading
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from knaplab.pytorch.closures import captured_by
from knaplab.pytorch.private.eager import (
    hook_tables,
    leaves_in,
    map_tensors,
    tensor_tables,
    tensors_in,
)
from knaplab.pytorch.private.shape_only import fake_mode
from knaplab.pytorch.runtime.attributes import Attributes
from knaplab.pytorch.runtime.patch import OwnHook
from knaplab.pytorch.runtime.snapshot import Snapshot

T = TypeVar("T")

_interrupted = threading.Event()


def modules_of(model: Callable[..., Any]) -> list[nn.Module]:
    """Every module of a model, or of the models that a function or method refers to."""
    roots = (root for root in (model, *captured_by(model)) if isinstance(root, nn.Module))
    return list({id(module): module for root in roots for module in root.modules()}.values())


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
    state = Snapshot(Attributes((("", module) for module in modules), leaves))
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
    """The objects in which a user's hook may log what it sees."""
    if isinstance(hook, OwnHook):
        return []
    if inspect.isfunction(hook):  # It may name a whole other model, which is no log.
        return [each for each in captured_by(hook) if not isinstance(each, nn.Module)]
    return [hook, *captured_by(hook)]


def in_this_thread_only(model: nn.Module, run: Callable[[], T]) -> T:
    """Call ``run``, and hide from other threads any parameter or buffer that it replaces.

    Another thread may be reading the weights meanwhile, to differentiate by them or to save them.
    """
    tables = [
        (vars(module), name, table)
        for module in model.modules()
        for name in ("_parameters", "_buffers")
        if isinstance(table := vars(module).get(name), dict)
    ]
    try:
        for attributes, name, table in tables:
            attributes[name] = _ThreadTable(table)
        # On a GPU the backward pass would otherwise run in a thread of its own.
        with torch.autograd.set_multithreading_enabled(False):
            return run()
    finally:
        for attributes, name, table in tables:
            attributes[name] = table


def with_children(module: nn.Module, children: dict[str, nn.Module], run: Callable[[], T]) -> T:
    """Call ``run`` with some of a module's children replaced, for this thread only."""
    attributes = vars(module)
    table = attributes["_modules"]
    try:
        attributes["_modules"] = _ThreadTable(table)
        attributes["_modules"].update(children)
        return run()
    finally:
        attributes["_modules"] = table


class _ThreadTable(UserDict[str, Any], dict[str, Any]):  # type: ignore[misc]
    """A dict that is a private copy in the thread that made it, and the original in any other."""

    def __init__(self, shared: dict[str, Any]) -> None:
        self._shared, self._private = shared, {threading.get_ident(): dict(shared)}

    @property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._private.get(threading.get_ident(), self._shared)

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (self.data,)


@contextmanager
def deferring_interrupts() -> Iterator[None]:
    """Hold Ctrl-C back until `poll` or the end. A second one, or a program's own handler, wins."""
    if not _is_main_thread() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    _interrupted.clear()
    try:
        signal.signal(signal.SIGINT, _hold)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if _interrupted.is_set():
            _interrupted.clear()
            raise KeyboardInterrupt from None


def poll() -> None:
    """Raise a Ctrl-C that is being held back."""
    if _interrupted.is_set() and _is_main_thread():
        raise KeyboardInterrupt


def _hold(*_: object) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _interrupted.set()


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()

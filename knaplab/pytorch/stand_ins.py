"""Stand-ins for a model's tensors, so that it can be run without being changed."""

import functools
import inspect
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from knaplab.pytorch.private.fakes import fake_mode
from knaplab.pytorch.private.tensors import map_tensors, tensor_tables, tensors_in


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


def _tables_of(model: Callable[..., Any]) -> list[dict[str, Any]]:
    return [table for module in modules_of(model) for table in tensor_tables(module)]


def tensors_of(model: Callable[..., Any], inputs: Any) -> list[Tensor]:
    """The tensors of a model and its inputs. Shared ones come once for each use."""
    tables = _tables_of(model)
    own = [value for table in tables for value in table.values() if isinstance(value, Tensor)]
    return own + tensors_in(inputs)


@contextmanager
def faked(model: Callable[..., Any], inputs: Any) -> Iterator[Any]:
    """Give a model tensors that hold no data, and yield such inputs.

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

    with replaced(model, inputs, fake) as stand_ins, mode:
        yield stand_ins


@contextmanager
def copied(model: Callable[..., Any], inputs: Any) -> Iterator[Any]:
    """Give a model copies of its buffers, which a forward pass may write to, and yield inputs."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()

    with replaced(model, inputs, copy) as stand_ins:
        try:
            yield stand_ins
        finally:  # FSDP2 swaps parameters as it runs, and must end as it began.
            for module in filter(_is_fsdp, modules_of(model)):
                module.reshard()  # type: ignore[operator]


def is_sharded(model: Callable[..., Any]) -> bool:
    return any(map(_is_fsdp, modules_of(model)))


def _is_fsdp(module: nn.Module) -> bool:
    return type(module).__name__.startswith("FSDP") and hasattr(type(module), "reshard")


@contextmanager
def replaced(
    model: Callable[..., Any], inputs: Any, make: Callable[[Tensor], Tensor]
) -> Iterator[Any]:
    """Swap every tensor, keeping tied ones tied. Afterwards undo all that a run may have set."""
    originals = {id(tensor): tensor for tensor in tensors_of(model, inputs)}
    stand_ins = {key: make(tensor) for key, tensor in originals.items()}
    tables = _tables_of(model)
    before = [dict(table) for table in tables]
    gpus = sorted({tensor.device.index for tensor in originals.values() if tensor.is_cuda})
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        for table in tables:
            table.update({k: stand_ins[id(v)] for k, v in table.items() if isinstance(v, Tensor)})
        with torch.random.fork_rng(devices=gpus):
            yield map_tensors(lambda tensor: stand_ins[id(tensor)], inputs)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for table, entries in zip(tables, before, strict=True):
            table.clear()
            table.update(entries)

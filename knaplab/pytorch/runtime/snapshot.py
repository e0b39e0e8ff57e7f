"""A snapshot of attributes and random generators, in which code can be run again."""

import ctypes
import pickle
import random
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from knaplab.pytorch.runtime.attributes import Attributes, Contents, Swap

T = TypeVar("T")


class Accessor(NamedTuple):
    """The getter and setter of some state that is no attribute, such as a generator's."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


class Snapshot:
    """Some attributes, with the present state of their generators and of the global ones.

    Attributes
    ----------
    with_tensors, tensors
        As in `Attributes`.
    accessors
        Each generator, with its state.
    """

    def __init__(self, *found: Attributes) -> None:
        self.with_tensors = [each.with_tensors for each in found]
        self._without_tensors = [each.without_tensors for each in found]
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        for each in found:
            self.tensors = {**self.tensors, **each.tensors, **self.tensors}
        devices = {tensor.device for _, tensor in self.tensors.values()}
        self.accelerators = {device for device in devices if device.type not in ("cpu", "meta")}
        accessors = [_accessor_of(generator) for each in found for generator in each.generators]
        accessors += _global_generators(self.accelerators)
        self.accessors = [(accessor, accessor.read()) for accessor in accessors]

    @property
    def contents(self) -> list[Contents]:
        return self.with_tensors + self._without_tensors

    def add_accessor(self, accessor: Accessor) -> None:
        self.accessors.append((accessor, accessor.read()))

    def forget_unused_generators(self) -> None:
        """Drop the generators that were not used. Other threads may draw from the global ones."""
        self.accessors = [
            (accessor, was) for accessor, was in self.accessors if accessor.read() != was
        ]

    def swap_tensors(self, swap: Swap) -> None:
        """Replace the tensors in the snapshot. The modules keep their own."""
        self.with_tensors = [each.swapped(swap) for each in self.with_tensors]

    def run(self, function: Callable[[], T]) -> T:
        """Restore this state and call a function. Then undo both, and all that it changed."""
        now = [each if each.is_current() else Contents(each.containers) for each in self.contents]
        accessors = [(accessor, accessor.read()) for accessor, _ in self.accessors]
        try:
            try:
                _restore([each for each in self.contents if each not in now], self.accessors)
                return function()
            finally:
                _restore(now, accessors)
        except BaseException:  # An interrupt may have cut the restoring above short.
            _restore(now, accessors)
            raise


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy nested tuples, lists and dicts, applying a function to their leaves."""
    if type(value) is dict:
        return {key: mapped(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(function, each) for each in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(function, each) for each in value)
    return function(value)


def _restore(contents: list[Contents], accessors: list[tuple[Accessor, Any]]) -> None:
    for each in contents:
        each.restore()
    for accessor, value in accessors:
        accessor.write(value)


def _global_generators(accelerators: set[torch.device]) -> list[Accessor]:
    accessors = [_accessor_of(torch.default_generator), Accessor(random.getstate, random.setstate)]
    if numpy := sys.modules.get("numpy.random"):
        accessors.append(_pickled(partial(numpy.get_state, legacy=False), numpy.set_state))
    for device in accelerators:
        module = torch.get_device_module(device)
        read, write = module.get_rng_state, module.set_rng_state
        accessors.append(_as_bytes(partial(read, device), partial(write, device=device)))
    return accessors


def _accessor_of(generator: Any) -> Accessor:
    if isinstance(generator, torch.Generator):
        return _as_bytes(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random):
        return Accessor(generator.getstate, generator.setstate)
    if bits := getattr(generator, "bit_generator", None):
        return _pickled(lambda: bits.state, partial(setattr, bits, "state"))
    return _pickled(partial(generator.get_state, legacy=False), generator.set_state)


def bytes_in(tensor: Tensor) -> bytes:
    """A copy of a contiguous tensor of the CPU's, made with no operator."""
    return ctypes.string_at(tensor.data_ptr(), tensor.nbytes)


def _as_bytes(read: Callable[[], Tensor], write: Callable[[Tensor], object]) -> Accessor:
    """In Python's memory, a state counts in no step's peak."""
    return Accessor(
        lambda: bytearray(bytes_in(read())),
        lambda state: write(torch.frombuffer(state, dtype=torch.uint8)),
    )


def _pickled(read: Callable[[], Any], write: Callable[[Any], object]) -> Accessor:
    """NumPy's states hold arrays, so they are pickled to be comparable with `==`."""
    return Accessor(lambda: pickle.dumps(read(), 5), lambda state: write(pickle.loads(state)))

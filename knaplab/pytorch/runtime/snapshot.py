"""A snapshot of modules' attributes and of the random generators, in which code can be run again.

The snapshot is shallow: it copies lists, dicts and objects' attributes, but not tensors.
"""

import argparse
import pickle
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterable
from functools import cache, partial
from operator import is_
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
Swap = Callable[[Tensor], Tensor]

_DEPTH = 3  # Of containers and objects inside a module's attribute.
_LONGEST = 1000  # A longer container is copied, but not searched.
_IMMUTABLE_TYPES = frozenset({bool, int, float, str, type(None), torch.dtype, torch.device})
_OWN_TENSORS = frozenset({"_parameters", "_buffers"})
# Every module has these, and no forward pass reads them.
_UNREAD = frozenset(
    {name for name in vars(nn.Module()) if "backward" in name or "state_dict" in name} | {"forward"}
)
_THREADING_TYPES = (threading.Thread, type(threading.Lock()), type(threading.RLock()))


class Accessor(NamedTuple):
    """The getter and setter of some state that is no attribute, such as a generator's."""

    read: Callable[[], Any]
    write: Callable[[Any], object]


class Snapshot:
    """The attributes of some modules and other objects, as they are now.

    Attributes
    ----------
    contents
        Each container that was found, with a copy of it.
    accessors
        Each generator that was found, and the global ones, with its state.
    tensors
        By identity, each tensor that was found, with a name such as "norm.running_mean".
    """

    def __init__(
        self, modules: Iterable[tuple[str, nn.Module]], others: Iterable[tuple[str, Any]] = ()
    ) -> None:
        self.contents: list[tuple[Any, Any]] = []
        self.accessors: list[tuple[Accessor, Any]] = []
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        named = list(modules)
        self._seen = {id(module) for _, module in named}
        for path, module in named:
            self._add_object(f"{path}." if path else "", module, 0)
        for name, value in others:
            self._add(name, value, 1)
        self._add_global_generators()

    def add_accessor(self, accessor: Accessor) -> None:
        self.accessors.append((accessor, accessor.read()))

    def forget_unused_generators(self) -> None:
        """Drop the generators that were not used. Other threads may draw from the global ones."""
        self.accessors = [
            (accessor, was) for accessor, was in self.accessors if accessor.read() != was
        ]

    def swap_tensors(self, swap: Swap) -> None:
        """Replace the tensors in the snapshot. The modules keep their own."""
        self.contents = [(live, _swapped(copy, swap)) for live, copy in self.contents]

    def run(self, function: Callable[[], T]) -> T:
        """Restore this state and call a function. Then undo both, and all that it changed."""
        contents = [(live, _copy(live)) for live, _ in self.contents]
        accessors = [(accessor, accessor.read()) for accessor, _ in self.accessors]
        try:
            try:
                _restore(self.contents, self.accessors)
                return function()
            finally:
                _restore(contents, accessors)
        except BaseException:  # An interrupt may have cut the restoring above short.
            _restore(contents, accessors)
            raise

    def _add(self, name: str, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self.tensors[id(value)] = name, value
        elif isinstance(value, dict | list | set | deque | tuple):
            self._add_container(name, value, depth)
        elif accessor := _generator_accessor(value):
            self.add_accessor(accessor)
        elif depth < _DEPTH and _is_plain(value):
            self._add_object(f"{name}.", value, depth)

    def _add_container(self, name: str, container: Any, depth: int) -> None:
        if not isinstance(container, tuple):
            self.contents.append((container, _copy(container)))
        if depth <= _DEPTH and len(container) <= _LONGEST:
            items = container.items() if isinstance(container, dict) else enumerate(container)
            for key, value in list(items):
                if type(value) not in _IMMUTABLE_TYPES:
                    self._add(f"{name}[{key!r}]", value, depth + 1)

    def _add_object(self, prefix: str, owner: Any, depth: int) -> None:
        attributes = dict(vars(owner))
        self.contents.append((vars(owner), attributes))
        for key, value in (*attributes.items(), *_class_attributes(type(owner))):
            if type(value) in _IMMUTABLE_TYPES or key in _UNREAD:
                continue
            if key in _OWN_TENSORS:
                self.contents.append((value, dict(value)))
                for name, tensor in value.items():
                    self._add(prefix + name, tensor, depth + 1)
            elif key == "_modules" or (isinstance(value, dict) and not value):
                self.contents.append((value, dict(value)))
            else:
                self._add(f"{prefix}{key}", value, depth + 1)

    def _add_global_generators(self) -> None:
        self._add("", torch.default_generator, 0)
        self.add_accessor(Accessor(random.getstate, random.setstate))
        if numpy := sys.modules.get("numpy.random"):
            self.add_accessor(_pickled(partial(numpy.get_state, legacy=False), numpy.set_state))
        for device in self.accelerators():
            module = torch.get_device_module(device)
            read, write = module.get_rng_state, module.set_rng_state
            self.add_accessor(_as_bytes(partial(read, device), partial(write, device=device)))

    def accelerators(self) -> set[torch.device]:
        devices = {tensor.device for _, tensor in self.tensors.values()}
        return {device for device in devices if device.type not in ("cpu", "meta")}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """Copy nested tuples, lists and dicts, applying a function to their leaves."""
    if type(value) is dict:
        return {key: mapped(function, each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(mapped(function, each) for each in value)
    if isinstance(value, tuple) and hasattr(value, "_make"):
        return value._make(mapped(function, each) for each in value)
    return function(value)


def _swapped(copy: Any, swap: Swap) -> Any:
    if not copy or len(copy) > _LONGEST:
        return copy
    if isinstance(copy, dict):
        return {key: _swapped_value(value, swap) for key, value in copy.items()}
    return [_swapped_value(value, swap) for value in copy]


def _swapped_value(value: Any, swap: Swap) -> Any:
    if type(value) is tuple and any(isinstance(each, Tensor) for each in value):
        return tuple(_swapped_value(each, swap) for each in value)
    return swap(value) if isinstance(value, Tensor) else value


def _copy(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _restore(contents: list[tuple[Any, Any]], accessors: list[tuple[Accessor, Any]]) -> None:
    """Write only what differs, so that other threads never see an emptied table of weights."""
    for live, copy in contents:
        if not (live or copy):
            continue
        if isinstance(live, dict):
            if list(live) != list(copy) or not all(map(is_, live.values(), copy.values())):
                _restore_dict(live, copy)
        elif len(live) != len(copy) or not all(map(is_, live, copy)):
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(copy)
    for accessor, value in accessors:
        accessor.write(value)


def _restore_dict(live: dict[Any, Any], copy: dict[Any, Any]) -> None:
    for key in live.keys() - copy.keys():
        del live[key]
    for key, value in copy.items():
        if key not in live or live[key] is not value:
            live[key] = value
    if list(live) != list(copy):  # Hooks run in their table's order.
        for key in copy:
            live[key] = live.pop(key)


def _generator_accessor(value: Any) -> Accessor | None:
    if isinstance(value, torch.Generator):
        return _as_bytes(value.get_state, value.set_state)
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return Accessor(value.getstate, value.setstate)
    if numpy := sys.modules.get("numpy.random"):
        if isinstance(value, numpy.RandomState):
            return _pickled(partial(value.get_state, legacy=False), value.set_state)
        if isinstance(value, numpy.Generator):
            bits = value.bit_generator
            return _pickled(lambda: bits.state, partial(setattr, bits, "state"))
    return None


def _as_bytes(read: Callable[[], Tensor], write: Callable[[Tensor], object]) -> Accessor:
    return Accessor(
        lambda: bytearray(read().tolist()),
        lambda state: write(torch.frombuffer(state, dtype=torch.uint8)),
    )


def _pickled(read: Callable[[], Any], write: Callable[[Any], object]) -> Accessor:
    """NumPy's states hold arrays, so they are pickled to be comparable with `==`."""
    return Accessor(lambda: pickle.dumps(read()), lambda state: write(pickle.loads(state)))


def _is_plain(value: Any) -> bool:
    """Whether an object's attributes are all of its state, and no other thread works on them."""
    if isinstance(value, nn.Module | types.SimpleNamespace | argparse.Namespace):
        return True
    return (
        not _is_foreign(type(value))
        and type(getattr(value, "__dict__", None)) is dict
        and not any(isinstance(each, _THREADING_TYPES) for each in vars(value).values())
    )


def _is_foreign(kind: type) -> bool:
    package = kind.__module__.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "numpy")


def _class_attributes(kind: type) -> list[tuple[str, Any]]:
    """A class's mutable attributes, such as a list of all its instances' auxiliary losses."""
    return [(name, getattr(kind, name, None)) for name in _shared_names(kind)]


@cache
def _shared_names(kind: type) -> list[str]:
    return [
        name
        for base in kind.__mro__
        if not _is_foreign(base)
        for name, value in vars(base).items()
        if not name.startswith("__")
        and isinstance(value, list | dict | set | Tensor | torch.Generator | random.Random)
    ]

"""The containers, tensors and generators that some modules' attributes lead to.

The search is shallow: it copies lists, dicts and objects' attributes, but not tensors.
"""

import argparse
import random
import sys
import threading
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property
from itertools import chain, compress
from operator import is_, methodcaller
from typing import Any

import torch
from torch import Tensor, nn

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


class Contents:
    """Some ``containers``, and ``copies`` of what they hold: by default, of what they hold now."""

    def __init__(self, containers: list[Any], copies: list[Any] | None = None) -> None:
        self.containers = containers
        self.copies = list(map(_copy, containers)) if copies is None else copies

    @cached_property
    def _flat(self) -> tuple[list[int], list[Any], list[Any], list[Any]]:
        """The sizes, the containers and the dicts that are not empty, and all that is in them."""
        sizes = list(map(len, self.copies))
        filled, copies = (list(compress(each, sizes)) for each in (self.containers, self.copies))
        are_dicts = [type(copy) is dict for copy in copies]
        items = _keys_and_values(copies, compress(copies, are_dicts))
        return sizes, filled, list(compress(filled, are_dicts)), list(items)

    def is_current(self) -> bool:
        """Whether each container holds the very same objects. A block has a thousand of them."""
        sizes, filled, dicts, items = self._flat
        is_as_long = list(map(len, self.containers)) == sizes
        return is_as_long and all(map(is_, _keys_and_values(filled, dicts), items))

    def restore(self) -> None:
        """Write only what differs, so that other threads never see an emptied table of weights."""
        if self.is_current():
            return
        for live, copy in zip(self.containers, self.copies, strict=True):
            if not (live or copy):
                continue
            if not copy:
                live.clear()
            elif isinstance(live, dict):
                if list(live) != list(copy) or not all(map(is_, live.values(), copy.values())):
                    _restore_dict(live, copy)
            elif len(live) != len(copy) or not all(map(is_, live, copy)):
                live.clear()
                (live.update if isinstance(live, set) else live.extend)(copy)

    def swapped(self, swap: Swap) -> "Contents":
        """The same, with other tensors in the copies."""
        return Contents(self.containers, [_swapped(copy, swap) for copy in self.copies])


class Attributes:
    """What some named modules, and other named objects, hold now.

    Attributes
    ----------
    with_tensors, without_tensors
        The containers that were found, by whether they hold a tensor themselves.
    tensors
        By identity, each tensor that was found, with a name such as "norm.running_mean".
    generators
        The random generators that were found.
    """

    def __init__(
        self, modules: Iterable[tuple[str, nn.Module]], others: Iterable[tuple[str, Any]] = ()
    ) -> None:
        self.modules = list(modules)
        self.tensors: dict[int, tuple[str, Tensor]] = {}
        self.generators: list[Any] = []
        self._found: dict[bool, list[Any]] = {True: [], False: []}
        self._bindings: dict[tuple[int, str], tuple[Any, str, Any]] = {}  # In no container.
        self._seen = {id(module) for _, module in self.modules}
        for path, module in self.modules:
            self._add_object(f"{path}." if path else "", module, 0)
        for name, value in others:
            self._add(name, value, 1)
        self.with_tensors, self.without_tensors = map(Contents, self._found.values())

    def is_current(self) -> bool:
        """Whether a new search would find the same."""
        bindings = self._bindings.values()
        return (
            self.with_tensors.is_current()
            and self.without_tensors.is_current()
            and all(getattr(owner, name, None) is value for owner, name, value in bindings)
        )

    def _add(self, name: str, value: Any, depth: int) -> bool:
        """Search a value. Return whether it is a tensor, or a tuple that may hold one."""
        if id(value) not in self._seen:
            self._seen.add(id(value))
            if isinstance(value, Tensor):
                self.tensors[id(value)] = name, value
            elif isinstance(value, dict | list | set | deque | tuple):
                self._add_container(name, value, depth)
            elif _is_generator(value):
                self.generators.append(value)
            elif depth < _DEPTH and _is_plain(value):
                self._add_object(f"{name}.", value, depth)
        return isinstance(value, Tensor | tuple)

    def _add_container(self, name: str, container: Any, depth: int) -> None:
        has_tensors = 0 < len(container) <= _LONGEST and depth > _DEPTH  # It may have some.
        if depth <= _DEPTH and len(container) <= _LONGEST:
            items = container.items() if isinstance(container, dict) else enumerate(container)
            for key, value in list(items):
                if type(value) not in _IMMUTABLE_TYPES:
                    has_tensors |= self._add(f"{name}[{key!r}]", value, depth + 1)
        if not isinstance(container, tuple):
            self._found[has_tensors].append(container)

    def _add_object(self, prefix: str, owner: Any, depth: int) -> None:
        shared, has_tensors = _class_attributes(type(owner)), False
        self._bindings[id(owner), ""] = owner, "__dict__", vars(owner)
        self._bindings |= {(id(type(owner)), pair[0]): (type(owner), *pair) for pair in shared}
        for key, value in (*vars(owner).items(), *shared):
            if type(value) in _IMMUTABLE_TYPES or key in _UNREAD:
                continue
            if key == "_modules" or (isinstance(value, dict) and not value):
                self._found[False].append(value)
            elif key in _OWN_TENSORS:
                self._found[True].append(value)
                for name, tensor in value.items():
                    self._add(prefix + name, tensor, depth + 1)
            else:
                has_tensors |= self._add(f"{prefix}{key}", value, depth + 1)
        self._found[has_tensors].append(vars(owner))


class AttributeCache:
    """One block's `Attributes`, from call to call. Checking them is far quicker than searching.

    They are kept only if their tensors, weights apart, are those of the search before. A tensor
    that is set for one step would otherwise outlive it.
    """

    def __init__(self) -> None:
        self._kept: Attributes | None = None
        self._tensors: list[weakref.ref[Tensor]] = []

    def of(self, block: nn.Module) -> Attributes:
        if (kept := self._kept) and kept.modules[0][1] is block and kept.is_current():
            return kept
        found = Attributes(block.named_modules())
        tensors = [each for _, each in found.tensors.values() if not isinstance(each, nn.Parameter)]
        is_steady = [id(reference()) for reference in self._tensors] == list(map(id, tensors))
        self._kept, self._tensors = found if is_steady else None, list(map(weakref.ref, tensors))
        return found

    def __reduce__(self) -> tuple[Any, ...]:
        return AttributeCache, ()


def _keys_and_values(containers: Iterable[Any], dicts: Iterable[Any]) -> Iterator[Any]:
    return chain.from_iterable(chain(containers, map(methodcaller("values"), dicts)))


def _copy(container: Any) -> Any:
    if not container:  # Most are, and each new object brings a garbage collection nearer.
        return ()
    return dict(container) if isinstance(container, dict) else list(container)


def _swapped(copy: Any, swap: Swap) -> Any:
    if isinstance(copy, dict):
        return {key: _swapped_value(value, swap) for key, value in copy.items()}
    return [_swapped_value(value, swap) for value in copy]


def _swapped_value(value: Any, swap: Swap) -> Any:
    if type(value) is tuple and any(isinstance(each, Tensor) for each in value):
        return tuple(_swapped_value(each, swap) for each in value)
    return swap(value) if isinstance(value, Tensor) else value


def _restore_dict(live: dict[Any, Any], copy: dict[Any, Any]) -> None:
    for key in live.keys() - copy.keys():
        del live[key]
    for key, value in copy.items():
        if key not in live or live[key] is not value:
            live[key] = value
    if list(live) != list(copy):  # Hooks run in their table's order.
        for key in copy:
            live[key] = live.pop(key)


def _is_generator(value: Any) -> bool:
    numpy = sys.modules.get("numpy.random")
    kinds = torch.Generator, random.Random, (numpy.RandomState, numpy.Generator) if numpy else ()
    return isinstance(value, kinds) and not isinstance(value, random.SystemRandom)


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

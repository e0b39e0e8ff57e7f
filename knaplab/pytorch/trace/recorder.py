"""Record one pass: what each operator allocates, when that is freed, and what autograd saves.

Autograd is given only the layout of each saved tensor, and gets a blank tensor back. So a pass
holds almost no memory even on real data, and a tensor's life ends when Python frees it.
"""

import math
import random
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from knaplab import progress
from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.timeline import FUSED_ATTENTION
from knaplab.peak.checkpoints.trace import OUTSIDE
from knaplab.pytorch import stand_ins
from knaplab.pytorch.costs import estimated_workspace, flops_of, promoted_copies
from knaplab.pytorch.private.eager import (
    is_view,
    named_arguments,
    without_saved_tensors_hooks,
    written_arguments,
)
from knaplab.pytorch.private.shape_only import ShapeOnly, TensorLayout, TorchDispatchMode
from knaplab.pytorch.trace.meta_ops import MetaOps, described, storage_of, without_offsets

aten = torch.ops.aten

NEVER = -1
NESTED = (
    "The step has a nested tensor, whose memory cannot be traced. Pad the batch, or pass the rows "
    "and their offsets as plain tensors."
)
HIGH, LOW = 0.999, 0.001
_MOST_AT_ONCE, _MOST_DRAWS = 256, 2048
_GIVE_ADDRESS = ("data_ptr", "numpy", "__dlpack__")
_UNIFORM = ("rand", "rand_like", "uniform_", "bernoulli", "bernoulli_")
_FUNCTIONS = (
    (random, "random"),
    (random, "uniform"),
    (np.random, "random"),
    (np.random, "rand"),
    (np.random, "uniform"),
)


class Endless(Exception):
    """The model keeps drawing until it gets a number other than the pinned one."""


class Draws:
    """Pins the random numbers by which a model may decide what to run, as layer drop does.

    Every small uniform draw falls at the share ``at`` of its range. None leaves it to chance.
    """

    def __init__(self, at: float | None) -> None:
        self._at, self._thread = at, threading.get_ident()
        self.count = 0

    def pin(self, operator: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Overwrite the result of one of PyTorch's operators, if it is such a draw."""
        name = operator.overloadpacket.__name__
        if self._at is None or name not in _UNIFORM or type(result) is not Tensor:
            return
        if result.ndim <= 1 and result.numel() <= _MOST_AT_ONCE:
            named = named_arguments(operator, args, kwargs)
            value = self._between(named.get("from", 0), named.get("to", 1))
            result.fill_(round(value) if name.startswith("bernoulli") else value)

    @contextmanager
    def pinning_python(self) -> Iterator[None]:
        with ExitStack() as stack:
            for module, name in _FUNCTIONS:
                pinned = partial(self._call, getattr(module, name), name == "uniform")
                stack.enter_context(patch.object(module, name, pinned))
            yield

    def _call(self, draw: Callable[..., Any], has_range: bool, *args: Any, **kwargs: Any) -> Any:
        result = draw(*args, **kwargs)
        is_pinned = self._at is not None and threading.get_ident() == self._thread
        if is_pinned and isinstance(result, float) and not kwargs:
            return self._between(*(args[:2] if has_range else ()))
        return result

    def _between(self, low: float = 0, high: float = 1) -> float:
        self.count += 1
        if self.count > _MOST_DRAWS:
            raise Endless
        return low + (high - low) * (self._at or 0)


@dataclass
class Operation:
    """One operator's call. ``key`` is the operator and its layouts, and ``made`` its new bytes."""

    module: str
    op: str
    key: Any = None
    dispatches: int = 0
    flops: int = 0
    moved: int = 0
    drawn: int = 0
    made: int = 0
    workspace: int = 0
    is_savable: bool = False
    repeats: int = 1


@dataclass
class Allocation:
    size: int
    born: int
    dies: int = NEVER


@dataclass
class Save:
    tensor: int
    call: int
    released: int = NEVER


@dataclass
class OpenCall:
    """A block's call. The backward pass enters it at ``returned``, and leaves at ``left``."""

    block: int
    start: int
    stop: int
    inputs: tuple[int, ...]
    end: int = 0
    replay: int = NEVER
    returned: int = NEVER
    left: int = NEVER
    is_used_early: bool = False  # A gradient is taken through it during the forward pass.


@dataclass
class _SavedLayout:
    """What autograd holds in a saved tensor's place."""

    layout: TensorLayout
    call: int
    value: Tensor | None


class Recorder(TorchDispatchMode):
    """The dispatch mode that records a pass.

    With ``shapes`` nothing large is computed. For ``logs_values``, see `Batch`.
    """

    def __init__(
        self, shapes: MetaOps | None, draws: Draws, kernels: str, *, logs_values: bool = False
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws, self._kernels, self._logs_values = draws, kernels, logs_values
        self.operations: list[Operation] = []
        self.tensors: list[Allocation] = []
        self.saves: list[Save] = []
        self.calls: list[OpenCall] = []
        self.repeats = 1  # The runs that each operation now stands for.
        self.modules, self.call = [""], OUTSIDE
        self.writes: list[tuple[int, int, Any]] = []  # An operation, its call, a storage's key.
        self.is_summing = False  # Between two nodes, where autograd adds up gradients.
        self.sums: list[tuple[int, int]] = []  # Each such sum, and the tensor that it adds to.
        self._shapes, self._dispatches, self._is_paused = shapes, 0, False
        self.backward_start, self._is_in_operator = NEVER, False
        self._numbers: dict[int, int] = {}
        self._overwritten: dict[Any, tuple[Tensor, Tensor]] = {}
        # Python drops an interrupt that falls in a finalizer, so a death only joins a list.
        self._dead: list[weakref.ref[Any]] = []
        self._watched: dict[int, tuple[weakref.ref[Any], int, Allocation | Save]] = {}

    def number_of(self, tensor: Tensor) -> int | None:
        """A tensor's place in ``tensors``, or None if it existed before the step."""
        self._record_deaths()
        return self._numbers.get(id(storage_of(tensor)))

    def key_of(self, tensor: Tensor) -> Any:
        number = self.number_of(tensor)
        return ("resident", id(storage_of(tensor))) if number is None else number

    def mark(self, op: str) -> int:
        """Add an operation in which nothing runs, as a marker, and return its number."""
        self._record_deaths()
        self.operations.append(Operation(self.modules[-1], op))
        return len(self.operations) - 1

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    @contextmanager
    def watching_addresses(self) -> Iterator[None]:
        """Bar saving a result whose address is taken, since a kernel may overwrite it unseen."""
        thread = threading.get_ident()

        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def take(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
                # An operator's schema says what its kernel writes.
                is_unseen = threading.get_ident() == thread and not self._is_in_operator
                if is_unseen and (number := self.number_of(tensor)) is not None:
                    self.operations[self.tensors[number].born].is_savable = False
                return method(tensor, *args, **kwargs)

            return take

        methods: dict[str, Any] = {name: watched(getattr(Tensor, name)) for name in _GIVE_ADDRESS}
        with patch.multiple(Tensor, **methods):
            yield

    @contextmanager
    def allowing_transforms(self) -> Iterator[None]:
        """Let `torch.func` run. It refuses a checkpoint's hooks too, so it bars one around it."""
        disable = torch.autograd.graph.disable_saved_tensors_hooks

        @contextmanager
        def disabled(message: str) -> Iterator[None]:
            if self.call != OUTSIDE:
                self.calls[self.call].is_used_early = True
            with without_saved_tensors_hooks(), disable(message):
                yield

        with patch.object(torch.autograd.graph, "disable_saved_tensors_hooks", disabled):
            yield

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        stand_ins.poll()
        progress.report()
        if "jagged" in func.__name__:
            raise InvalidProblem(NESTED)
        if func is aten._local_scalar_dense.default and self._is_only_logged(*args):
            return 1.0
        kwargs, inputs = kwargs or {}, list[Tensor]()
        layouts = described(args, inputs)
        named = tuple((name, described(value, inputs)) for name, value in kwargs.items())
        # 1 and 1.0 are equal, but give results of different types.
        key, writes = (func, layouts, named, tuple(map(type, args))), list[Tensor]()
        if written := written_arguments(func):
            described([named_arguments(func, args, kwargs).get(name) for name in written], writes)
            self._keep_originals(writes)
        call = partial(func, *args, **kwargs)
        try:
            self._is_in_operator = True
            result = self._shapes.run(key, inputs, writes, call) if self._shapes else call()
        finally:
            self._is_in_operator = False
        self._draws.pin(func, args, kwargs, result)
        if not self._is_paused:
            self._record(key, (args, kwargs), inputs, writes, result)
        return result

    def _is_only_logged(self, tensor: Tensor) -> bool:
        is_outside = self._logs_values and len(self.modules) == 1
        return is_outside and isinstance(tensor, ShapeOnly) and tensor.is_floating_point()

    def _keep_originals(self, writes: list[Tensor]) -> None:
        """Copy the user's own tensors before an operator overwrites them, for `undo_writes`."""
        for tensor in writes:
            key = id(storage_of(tensor)), described(tensor, [])
            is_users = type(tensor) is not ShapeOnly and self.number_of(tensor) is None
            if is_users and key not in self._overwritten:
                self._overwritten[key] = tensor.detach(), tensor.detach().clone()

    def undo_writes(self) -> None:
        for tensor, original in reversed(self._overwritten.values()):
            if tensor.shape == original.shape:
                tensor.data.copy_(original)
        self._overwritten.clear()

    def _record(
        self, key: Any, arguments: Any, inputs: list[Tensor], writes: list[Tensor], result: Any
    ) -> None:
        self._record_deaths()
        func, now, outputs = key[0], len(self.operations), list[Tensor]()
        self._dispatches += self.repeats * (func is not aten.detach.default)
        described(result, outputs)
        known = {id(storage_of(tensor)) for tensor in inputs}
        if func is aten.lift_fresh.default:
            known.clear()  # Its input was made from Python's numbers just now, unseen.
        fresh = {id(s): s for s in map(storage_of, outputs) if id(s) not in known}
        if not (fresh or writes):
            return
        name = func.overloadpacket.__name__
        for identity, storage in fresh.items():
            self._numbers[identity] = len(self.tensors)
            self.tensors.append(Allocation(storage.nbytes(), now))
            self._watch(storage, self.tensors[-1])
        if "batch_norm" in name:  # It updates its statistics without saying so.
            writes = [tensor for tensor in inputs[1:] if self.number_of(tensor) is None]
        self.writes += [(now, self.call, self.key_of(tensor)) for tensor in writes]
        is_sum = self.is_summing and func is aten.add.Tensor and _is_whole(inputs[0])
        if is_sum and (number := self.number_of(inputs[0])) is not None:
            self.sums.append((len(self.tensors) - 1, number))
        made, flops = (
            sum(storage.nbytes() for storage in fresh.values()),
            flops_of(func, arguments[0], arguments[1], result),
        )
        draws = is_random(func, *arguments)
        is_costly = flops > 0 or bool(FUSED_ATTENTION.match(name))
        self.operations.append(
            Operation(
                self.modules[-1],
                name,
                without_offsets(key),
                self._dispatches,
                self.repeats * flops,
                moved=0 if "empty" in name else self.repeats * (made + sum(map(_bytes, inputs))),
                repeats=self.repeats,
                drawn=self.repeats * math.prod(outputs[0].shape) if draws and outputs else 0,
                made=made,
                workspace=estimated_workspace(name, inputs, made)
                + (promoted_copies(func, inputs) if self._kernels == "cpu" else 0),
                # Skipping a draw would shift every later one, so no random operator is saved.
                # Nor is one that stands for several, as the memory of their results is not traced.
                is_savable=is_costly and not draws and not writes and self.repeats == 1,
            )
        )
        self._dispatches = 0

    def _watch(self, thing: Any, entry: Allocation | Save) -> None:
        reference = weakref.ref(thing, self._dead.append)
        self._watched[id(reference)] = reference, id(thing), entry

    def _record_deaths(self) -> None:
        """Date the tensors that were freed since the last operation."""
        while self._dead:
            _, identity, entry = self._watched.pop(id(self._dead.pop()))
            if isinstance(entry, Save):
                entry.released = len(self.operations)
            else:
                entry.dies = len(self.operations)
                del self._numbers[identity]

    def pack(self, tensor: Tensor) -> _SavedLayout:
        number, value = self.number_of(tensor), None
        if type(tensor) is not ShapeOnly and (number is None or not tensor.is_floating_point()):
            with self.paused():  # Indices and masks decide the backward pass's shapes.
                value = tensor.detach() if number is None else tensor.detach().clone()
        saved = _SavedLayout(described(tensor, []), self.call, value)
        if self.call != OUTSIDE:
            self.calls[self.call].stop = len(self.operations)
        self.saves.append(Save(NEVER if number is None else number, self.call))
        self._watch(saved, self.saves[-1])
        return saved

    def unpack(self, saved: _SavedLayout) -> Tensor:
        if saved.call != OUTSIDE and self.backward_start == NEVER:
            self.calls[saved.call].is_used_early = True
        elif saved.call != OUTSIDE and self.calls[saved.call].replay == NEVER:
            self.calls[saved.call].replay = self.mark("recompute")
        if saved.value is not None:
            return saved.value
        with self.paused():
            return self._shapes.blank(saved.layout) if self._shapes else saved.layout.zeros()


def _bytes(tensor: Tensor) -> int:
    """What an operator reads of a tensor. It reads an expanded one only once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _is_whole(tensor: Tensor) -> bool:
    """Whether autograd could add into a gradient in place, as it does when no mode is watching."""
    return (
        not is_view(tensor)
        and math.prod(tensor.shape) * tensor.element_size() == storage_of(tensor).nbytes()
    )


def is_random(operator: Any, args: Any, kwargs: Any) -> bool:
    # PyTorch's attention has the tag even with dropout off, and flash-attn's never has it.
    if "attention" in str(operator) or FUSED_ATTENTION.match(operator.overloadpacket.__name__):
        return bool(named_arguments(operator, args, kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in operator.tags

"""Lazy logits: the head returns a tensor that holds only the hidden rows and a formula.

Operations that treat rows independently are deferred too, and a loss runs in chunks of rows.
Anything else computes the logits in full, so every use gets the right values and gradients.
"""

import sys
import threading
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.pytorch.runtime.chunked_loss import Formula, HeadCall, chunked_loss
from knaplab.pytorch.runtime.patch import ModelLock
from knaplab.pytorch.runtime.pieces import (
    DRAWS,
    Pieces,
    RowwiseCall,
    as_trained,
    obstacle_in,
    row_by_row,
    runs_unsplit,
)
from knaplab.pytorch.runtime.snapshot import mapped
from knaplab.pytorch.runtime.verifier import Verifier

_NEEDS_NO_VALUES = frozenset(
    {"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "layout", "nbytes"}
    | {"element_size", "requires_grad", "grad_fn", "output_nr", "_base", "_version", "stride"}
    | {"is_floating_point", "is_complex", "is_contiguous", "is_inference", "is_leaf", "is_cuda"}
    | {"is_cpu", "is_meta", "is_nested", "is_sparse", "is_quantized", "get_device"}
)
_FACTORIES = frozenset({"new_zeros", "new_ones", "new_empty", "new_full", "new_tensor"})
_CASTS = frozenset({"to", "type", "type_as", "float", "double", "half", "bfloat16"})


class Logits(Tensor):
    """Logits that are not computed yet. ``axis`` is the classes' dimension, from the end."""

    formula: Formula
    pieces: Pieces
    hidden: Tensor
    axis: int
    _hidden_version: int
    _stored: Tensor | None = None
    _whole: Tensor | None = None
    _counter: Tensor | None = None
    # Shared with its views: a version counter for each that was computed, and its count then.
    _computed: dict[int, tuple[Tensor, int]]

    @staticmethod
    def __new__(cls: Any, formula: Formula, hidden: Tensor, axis: int) -> "Logits":
        shape = list(hidden.shape[:-1])
        shape.insert(hidden.ndim + axis, formula.sample.shape[-1])
        made: Logits = Tensor._make_wrapper_subclass(
            cls, shape, dtype=formula.sample.dtype, device=hidden.device
        )
        made.formula, made.hidden, made.axis = formula, hidden, axis
        made.pieces, made._hidden_version, made._computed = formula.pieces(), hidden._version, {}
        return made

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__
        name = func.__self__.__name__ if name == "__get__" else name
        # FSDP2 and profilers hook outputs to learn when their backward pass begins.
        is_timing = name == "register_hook" and _module_of(args[1]).startswith("torch.")
        if name in _NEEDS_NO_VALUES or is_timing:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        first = args[0] if args else None
        if name in _FACTORIES or (name in _CASTS and not isinstance(first, Logits)):
            args = mapped(lambda t: t.formula.sample if isinstance(t, Logits) else t, args)
            return func(*args, **kwargs)
        if isinstance(first, Logits) and first._stored is None and name in _OPERATIONS:
            first._check_unedited()
            with as_trained(first.formula.weights):
                result = _OPERATIONS[name](first, func, args[1:], kwargs)
            if result is not NotImplemented:
                return result
        if name in ("register_hook", "retain_grad", "grad"):
            mapped(_check_own_gradient, args[1] if func is torch.autograd.grad else first)
        args, kwargs = mapped(lambda t: t.whole(name) if isinstance(t, cls) else t, (args, kwargs))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached from C++. The gradient of such a use comes back through `_Link`."""
        args, kwargs = mapped(
            lambda t: t._computed_values(str(func)) if isinstance(t, cls) else t, (args, kwargs)
        )
        return func(*args, **(kwargs or {}))

    def whole(self, operation: str) -> Tensor:
        """Compute the logits, and return the ordinary tensor that replaces them from now on."""
        is_kept = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.enable_grad():
            values = self._computed_values(operation)
            if self._whole is None:
                self.formula.call.kept += self.nbytes * is_kept
                self._whole = _Whole.apply(self, [values])
        return self._whole

    def derived(
        self, *, formula: Formula | None = None, hidden: Tensor | None = None, axis: int = 0
    ) -> Tensor:
        """Logits with another formula, or a view of these with other hidden rows."""
        rows = self.hidden if hidden is None else hidden
        made = deferred(formula or self.formula, rows, axis or self.axis, self)
        if hidden is not None:
            made._computed = self._computed
        # Inside an autograd.Function, deferred logits would hide its backward pass from the loss.
        return made if torch.is_grad_enabled() else made.whole("an operation without gradients")

    def _computed_values(self, operation: str) -> Tensor:
        self._check_unedited()
        if self._stored is None:
            self.formula.check(is_loss=False)
            self.formula.call.on_read(operation, self.formula.call.kept + self.nbytes)
            self._stored = self.pieces.values(self.hidden).movedim(-1, self.axis)
            counter = self._stored.detach()
            counter.data = counter.new_empty(0)
            self._computed[id(counter)] = counter, counter._version
            self._counter = counter
        return self._stored

    def _check_unedited(self) -> None:
        if any(t._version != n for t, n in self._computed.values() if t is not self._counter) or (
            self._stored is None and self.hidden._version != self._hidden_version
        ):
            raise RuntimeError(
                "These logits are computed when they are read, and a view of them, or the head's "
                "input, was changed in place. Change a clone(), or plan with chunks=False."
            )


def deferred(formula: Formula, hidden: Tensor, axis: int = -1, parent: Any = None) -> Logits:
    logits: Logits = _Link.apply(formula, axis, parent, hidden, *formula.weights)
    return logits


class _Link(torch.autograd.Function):
    """Puts lazy logits in the graph. It gets a gradient only if they were computed in full."""

    @staticmethod
    def forward(ctx: Any, formula: Formula, axis: int, _: Any, hidden: Tensor, *__: Any) -> Logits:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden)
        logits = Logits(formula, hidden, axis)
        ctx.call, ctx.pieces, ctx.axis = formula.call, logits.pieces, axis
        return logits

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        while ctx.call.unread:
            ctx.pieces.part.verifier.compare(*ctx.call.unread.pop())
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        (hidden,) = ctx.saved_tensors
        rows = row_by_row(gradient.movedim(ctx.axis, -1), hidden)
        return None, None, None, *ctx.pieces.gradients(hidden, lambda at, _: rows[at])


class _Whole(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, __: Logits, values: list[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Any:
        return gradient, None


def _check_own_gradient(tensor: Any) -> None:
    if isinstance(tensor, Logits) and tensor.formula.call.has_loss:
        raise RuntimeError(
            "The loss was computed in chunks, so the logits get no gradient of their own. "
            "Plan with chunks=False."
        )


def _module_of(hook: Any) -> str:
    return str(getattr(hook, "__module__", ""))


# Each handler below takes logits, a function and its other arguments. It returns NotImplemented
# if it cannot do without the full logits.


def _cast(logits: Logits, func: Any, args: Any, kwargs: Any) -> Any:
    like = func(logits.formula.sample, *args, **kwargs)
    if not isinstance(like, Tensor) or like.device != logits.device or not like.is_floating_point():
        return NotImplemented
    if like is logits.formula.sample:
        return logits
    return logits.derived(formula=logits.formula.then(Tensor.to, like.dtype))


def _elementwise(logits: Logits, func: Any, args: Any, kwargs: Any) -> Any:
    """A scale, a soft cap or a bias. Any other tensor must be the same for every row."""
    for other in (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)):
        classes = other.shape[-1] if other.ndim and logits.axis == -1 else 1
        if isinstance(other, Logits) or other.numel() != classes or other.ndim > logits.ndim:
            return NotImplemented
    return logits.derived(formula=logits.formula.then(func, *args, **kwargs))


def _product(logits: Logits, func: Any, args: Any, kwargs: Any) -> Any:
    """A matrix product, for a head that is applied as a function after the last norm."""
    others = [each for each in (*args, *kwargs.values()) if each is not None]
    shapes = [None if isinstance(each, Logits) else each.ndim for each in others]
    if logits.axis != -1 or shapes not in ([2], [2, 1]):
        return NotImplemented
    return logits.derived(formula=logits.formula.then(func, *args, **kwargs))


def _reshape(logits: Logits, func: Any, args: Any, kwargs: Any) -> Any:
    like = func(logits.formula.sample[0, 0].expand(logits.shape), *args, **kwargs)
    if logits.axis != -1 or like.shape[-1:] != logits.shape[-1:] or like.dtype != logits.dtype:
        return NotImplemented
    return logits.derived(hidden=logits.hidden.reshape(*like.shape[:-1], logits.hidden.shape[-1]))


def _transpose(logits: Logits, func: Any, args: Any, kwargs: Any) -> Any:
    numbered = logits.formula.sample.as_strided([1] * logits.ndim, [*range(1, logits.ndim + 1)])
    order = [stride - 1 for stride in func(numbered, *args, **kwargs).stride()]
    axis = order.index(logits.ndim + logits.axis) - logits.ndim
    hidden = logits.hidden.movedim(-1, logits.axis).permute(order).movedim(axis, -1)
    return logits.derived(hidden=hidden, axis=axis)


def _index(logits: Logits, _: Any, args: Any, __: Any) -> Any:
    index = args[0] if isinstance(args[0], tuple) else (args[0],)
    parts = [each for each in index if each is not None and each is not ...]
    if logits.axis != -1 or not all(type(p) in (int, slice) or torch.is_tensor(p) for p in parts):
        return NotImplemented
    dimensions = sum(p.ndim if getattr(p, "dtype", None) is torch.bool else 1 for p in parts)
    if dimensions < logits.ndim and not any(each is ... for each in index[:-1]):
        return logits.derived(hidden=logits.hidden[index])
    if not isinstance(classes := index[-1], slice):
        return NotImplemented
    formula = logits.formula
    if classes != slice(None):
        formula = formula.then(lambda matrix: matrix[:, classes])
    return logits.derived(formula=formula, hidden=logits.hidden[(*index[:-1], slice(None))])


def _split(logits: Logits, func: Any, args: Any, kwargs: Any) -> Any:
    dimension = args[1] if len(args) > 1 else kwargs.get("dim", 0)
    if logits.axis != -1 or dimension in (-1, logits.ndim - 1):
        return NotImplemented
    return tuple(logits.derived(hidden=rows) for rows in func(logits.hidden, *args, **kwargs))


def _over_classes(logits: Logits, func: Any, args: Any, kwargs: Any) -> Any:
    """Defer a softmax. Compute a reduction or a gather now, in chunks, as its result is small."""
    names = ("dim", {"gather": "index", "argmax": "keepdim"}.get(func.__name__, "keepdim"))
    named = dict(zip(names, args, strict=False)) | kwargs
    if logits.axis != -1 or named.pop("dim", None) not in (-1, logits.ndim - 1):
        return NotImplemented
    if "softmax" in func.__name__:
        dtype = named.get("dtype", named.get("keepdim"))
        return logits.derived(formula=logits.formula.then(func, dim=-1, dtype=dtype))
    if (index := named.pop("index", None)) is not None:
        if index.shape[:-1] != logits.shape[:-1]:
            return NotImplemented
        index = row_by_row(index, logits.hidden)

    def last(chunk: Tensor, span: slice, _: Any) -> Any:
        return func(chunk, -1, *(() if index is None else (index[span],)), **named)

    call, pieces = logits.formula.call, logits.formula.pieces(last)
    is_loss = func.__name__ != "argmax" and torch.is_grad_enabled()
    logits.formula.check(is_loss=is_loss and not call.is_used)
    call.has_loss |= is_loss
    return pieces(logits.hidden, logits) if is_loss else pieces.values(logits.hidden)


def _loss(logits: Logits, func: Any, args: Any, options: Any) -> Any:
    (target,), weight = args, options["weight"]
    if (
        logits.ndim + logits.axis != 1
        or target.dtype != torch.int64
        or target.shape != logits.hidden.shape[:-1]
        or (options["size_average"], options["reduce"]) != (None, None)
        or options["reduction"] not in ("none", "sum", "mean")
        or (weight is not None and weight.requires_grad)
    ):
        return NotImplemented
    logits.formula.check(is_loss=torch.is_grad_enabled())
    logits.formula.call.has_loss |= torch.is_grad_enabled()
    return chunked_loss(logits.formula, logits, logits.hidden, func, target, options)


def _clone(logits: Logits, *_: Any) -> Any:
    """DistributedDataParallel clones outputs in passing. Anyone else wants the values."""
    modules = (frame.f_globals.get("__name__") for frame, _ in walk_stack(sys._getframe(2)))
    caller = next(name for name in modules if name != "torch._dynamo.eval_frame")
    if caller != "torch.nn.parallel.distributed":
        return NotImplemented
    return Logits(logits.formula, logits.hidden, logits.axis)


_ARITHMETIC = ("add", "sub", "mul", "div", "truediv", "true_divide", "neg", "tanh", "sigmoid")
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_CASTS, _cast),
    **{form.format(name): _elementwise for name in _ARITHMETIC for form in ("{}", "__{}__")},
    **dict.fromkeys(("__radd__", "__rmul__", "clamp", "clip"), _elementwise),
    **dict.fromkeys(("linear", "matmul", "__matmul__"), _product),
    **dict.fromkeys(("view", "reshape", "flatten", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("transpose", "permute", "movedim", "swapaxes"), _transpose),
    **dict.fromkeys(("softmax", "log_softmax"), _over_classes),
    **dict.fromkeys(("logsumexp", "sum", "argmax", "gather"), _over_classes),
    **dict.fromkeys(("cross_entropy", "nll_loss"), _loss),
    **dict.fromkeys(("chunk", "split"), _split),
    "__getitem__": _index,
    "clone": _clone,
    "contiguous": lambda logits, *_: logits,
}


class InChunks:
    """Makes a model's head return lazy logits, as the ``around`` of a `Patch`.

    A chunk has ``size`` rows. ``warn`` is called with a message if the head has to run unsplit. For
    ``on_read``, see `HeadCall`.
    """

    def __init__(
        self,
        model: nn.Module,
        path: str,
        size: int,
        lock: ModelLock,
        verify_every: int,
        warn: Callable[[str], object],
        on_read: Callable[[str, int], object],
    ) -> None:
        self._model, self._path, self._size, self._lock = model, path, size, lock
        self._verifier, self._warn, self._on_read = Verifier(path, verify_every), warn, on_read

    def __call__(self, head: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if runs_unsplit(head):
            return forward(*args, **kwargs)
        return self._run(head, forward, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, head: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        obstacle = obstacle_in(head, args, kwargs)
        if not obstacle and not args[0].numel():
            return forward(*args)
        if not obstacle and (formula := self._formula(head, forward, *args)):
            return deferred(formula, *args)
        self._warn(f"{self._path!r} runs without chunks, because it {obstacle or DRAWS}")
        return forward(*args, **kwargs)

    def _formula(self, head: nn.Module, forward: Any, hidden: torch.Tensor) -> Formula | None:
        names = self._path.split(".")
        around = [self._model.get_submodule(".".join(names[:n])) for n in range(len(names) + 1)]
        owners = [module for module in reversed(around) if hasattr(module, "unshard")]
        with self._lock.held_for(threading.current_thread()), torch.no_grad():
            part = RowwiseCall(self._verifier, head, forward, hidden, self._lock, owners)
            row = hidden[(0,) * (hidden.ndim - 1)][None].clone()
            sample = part.run_forward(lambda: part(row, slice(0, 1), {}))
        if sample is None:
            return None
        call = HeadCall(part, row, self._size, self._on_read)
        dtypes = {each.dtype for each in (sample, hidden, *part.weights)}
        return Formula(call, sample, has_float16=torch.float16 in dtypes)

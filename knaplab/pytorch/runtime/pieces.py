"""Run a function of a tensor's rows on a few rows at a time, in both passes.

A piece of the loss is a chunk, and a piece of a block's part, such as its MLP, is a tile.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from knaplab.pytorch.runtime.attributes import Attributes
from knaplab.pytorch.runtime.block_inputs import BlockInputs, no_autocast_cache
from knaplab.pytorch.runtime.patch import ModelLock, OwnHook, Patch
from knaplab.pytorch.runtime.sketches import Sketches
from knaplab.pytorch.runtime.verifier import Verifier

Aliases = Mapping[int, Tensor]  # By a weight's identity, the tensor to use in its place.
RowFunction = Callable[[Tensor, slice, Aliases], Tensor]  # Is given some rows, and their position.

DRAWS = "draws random numbers"
HOOKED = "has a hook inside it, which would see only some of the rows"


def obstacle_in(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> str:
    """Why a call of a module cannot run in pieces, or "" if nothing shows before it runs."""
    rows = args[0] if len(args) == 1 and not kwargs else None
    if not (isinstance(rows, Tensor) and rows.is_floating_point() and rows.ndim > 1):
        return "is not called with one tensor of rows"
    for inner in list(module.modules())[1:]:
        hooks = [*inner._forward_pre_hooks.values(), *inner._forward_hooks.values()]
        hooks += [*inner._backward_pre_hooks.values(), *inner._backward_hooks.values()]
        if hasattr(inner, "unshard") or not all(isinstance(hook, OwnHook) for hook in hooks):
            return HOOKED
    return ""


@contextmanager
def as_trained(weights: Sequence[Tensor]) -> Iterator[None]:
    """Set requires_grad on weights that had it in the forward pass, and may have lost it since."""
    with ExitStack() as stack:
        for weight in (each for each in weights if not each.requires_grad):
            stack.callback(weight.requires_grad_().requires_grad_, False)
        yield


class RowwiseCall:
    """One call of a module that treats rows independently. It can be repeated on any of the rows.

    ``owners`` are the FSDP2 modules around it, which may free its weights before it is repeated.
    """

    def __init__(
        self,
        verifier: Verifier,
        module: nn.Module,
        forward: Callable[[Tensor], Tensor],
        rows: Tensor,
        lock: ModelLock,
        owners: Sequence[Any] = (),
    ) -> None:
        self.verifier, self._forward, self._owners = verifier, forward, owners
        self.is_verified = verifier.is_due(always=lock.is_shared)
        self._turn = verifier.verified
        self._lock, self._thread = lock, threading.current_thread()
        self._device, self._ones = rows.device, (None,) * (rows.ndim - 2)
        own = Attributes(module.named_modules())
        # The empty tensor shows whose autocast to replay, even if the module has no weights.
        self.inputs = BlockInputs(own, (rows.detach().new_empty(0),), {}, ())
        self.weights = [tensor for tensor in self.inputs.tensors() if tensor.requires_grad]
        self._is_first = True

    def run_forward(self, run: Callable[[], Tensor]) -> Tensor | None:
        """Return ``run()``, or None if it draws random numbers: pieces would draw other ones."""
        generator = torch if self._device.type == "cpu" else torch.get_device_module(self._device)
        device = () if generator is torch else (self._device,)
        before = generator.get_rng_state(*device)
        with no_autocast_cache():
            result = run()
        self._is_first = False
        self.inputs.end_forward()
        if torch.equal(generator.get_rng_state(*device), before):
            return result
        generator.set_rng_state(before, *device)
        return None

    def sketches(self, rows: Tensor) -> Sketches:
        """Empty sketches. A result in float32 may come from narrower numbers, with their noise."""
        sketches = Sketches(self._turn)
        for dtype in (rows.dtype, *self.inputs.dtypes()):
            sketches.allow_for(dtype, rows.device)
        return sketches

    def is_freed(self) -> bool:
        tensors = self.inputs.tensors() if self._owners else []
        return any(each.numel() and not each.untyped_storage().size() for each in tensors)

    def gather(self) -> None:
        for owner in self._owners:
            if self.is_freed():
                owner.unshard()

    def __call__(self, rows: Tensor, _: slice, aliases: Aliases) -> Tensor:
        is_recording = torch.is_grad_enabled()

        def run(*_: Tensor) -> Tensor:
            with torch.set_grad_enabled(is_recording):
                return self._forward(rows[self._ones]).flatten(0, -2)

        if self._is_first:
            return run()
        with self._lock.held_for(self._thread):
            values: Tensor = self.inputs.replay(run, aliases)
        return values


class Pieces:
    """A function of each row and of some ``weights``, for ``size`` rows at a time.

    It serves one tensor of rows: each later pass over them is compared with the first.
    """

    def __init__(
        self, part: RowwiseCall, function: RowFunction, weights: Sequence[Tensor], size: int
    ) -> None:
        self.part, self._function, self.weights, self._size = part, function, weights, size
        self._first: Sketches | None = None

    def __call__(self, rows: Tensor, after: Tensor | None = None) -> Tensor:
        """Compute the values, saving only the rows. The backward pass also visits ``after``."""
        saved = _Saved.apply(rows, *self.weights)
        values: Tensor = _InPieces.apply(self, saved, after, rows, *self.weights)
        return values

    def values(self, rows: Tensor) -> Tensor:
        """Compute the values, with no autograd graph."""
        self.part.gather()
        with torch.no_grad(), self._verifying(rows) as note:
            matrix = rows.detach().reshape(-1, rows.shape[-1])
            for span in self.spans(matrix):
                piece = note(self._function(matrix[span], span, {}))
                if span.start == 0:
                    values = piece.new_empty((*rows.shape[:-1], *piece.shape[1:]))
                values.view(len(matrix), *piece.shape[1:])[span] = piece
                del piece
        return values

    def gradients(
        self, rows: Tensor, upstream: Callable[[slice, Tensor], Tensor]
    ) -> list[Tensor | None]:
        """The gradients of the rows and weights. ``upstream`` gives that of a piece's values."""
        self.part.gather()
        if changed := self.part.inputs.changed():
            cause = f"its {changed[0]} was changed in place after the forward pass"
            raise self.part.verifier.error(cause, "Change it after the backward pass.")
        with torch.enable_grad():
            matrix = rows.reshape(-1, rows.shape[-1])
        totals: list[Any] = [torch.empty_like(matrix) if rows.requires_grad else None]
        totals += [None] * len(self.weights)
        with self._verifying(rows) as note:
            for span in self.spans(matrix):
                found = self._piece_gradients(matrix, span, lambda at, v: upstream(at, note(v)))
                while found:
                    place, gradient = found.popitem()
                    if place == 0:
                        totals[0][span] = gradient
                    elif totals[place] is not None:
                        totals[place] += gradient
                    else:  # A sum in 16 bits would lose digits with every piece.
                        dtype = widened(gradient) if len(matrix) > self._size else gradient.dtype
                        totals[place] = gradient.to(dtype)
                    del gradient
        return [totals[0].reshape(rows.shape) if rows.requires_grad else None, *totals[1:]]

    @contextmanager
    def _verifying(self, rows: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
        """Yield a function through which to pass each piece's values."""
        sketches = self.part.sketches(rows)

        def note(values: Tensor) -> Tensor:
            sketches.add(values if self.part.is_verified else None)
            return values

        yield note
        sketches.close()
        if self._first is None:
            self._first = sketches
        elif self.part.is_verified:
            self.part.verifier.compare(self._first, sketches)

    def _piece_gradients(
        self, matrix: Tensor, span: slice, upstream: Callable[[slice, Tensor], Tensor]
    ) -> dict[int, Tensor]:
        """By index, the rows being 0. Autograd stops at aliases, so no hook fires twice."""
        is_differentiated = torch.is_grad_enabled()
        with (
            torch.autocast(matrix.device.type, enabled=False),
            saved_tensors_hooks(Tensor.detach, lambda tensor: tensor),  # Not an outer checkpoint's.
            torch.enable_grad(),
            as_trained(self.weights),
        ):
            rows, aliases = matrix[span], {id(each): each.view_as(each) for each in self.weights}
            values = self._function(rows, span, aliases)
            wanted = {n: t for n, t in enumerate((rows, *aliases.values())) if t.requires_grad}
            if not values.requires_grad:
                return {}
            found = torch.autograd.grad(
                values,
                list(wanted.values()),
                upstream(span, values.detach()),
                create_graph=is_differentiated,
                allow_unused=True,
            )
        return {n: each for n, each in zip(wanted, found, strict=True) if each is not None}

    def spans(self, matrix: Tensor) -> Iterable[slice]:
        return [slice(n, n + self._size) for n in range(0, max(1, len(matrix)), self._size)]


def widened(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def row_by_row(gradient: Tensor, rows: Tensor) -> Tensor:
    """Flatten the leading dimensions of a gradient, which are those of ``rows``, into one."""
    return gradient.reshape(rows.shape[:-1].numel(), *gradient.shape[rows.ndim - 1 :])


class _Saved(torch.autograd.Function):
    """Saves the rows before the pieces run, so that a checkpoint's recomputation can stop here."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, *_: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return (None,) * len(ctx.needs_input_grad)


class _InPieces(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, pieces: Pieces, saved: Tensor, _: Any, rows: Tensor, *__: Any) -> Tensor:
        ctx.pieces, ctx.saver = pieces, saved.grad_fn
        return pieces.values(rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        (rows,) = ctx.saver.saved_tensors
        gradient = row_by_row(gradient, rows)
        return None, None, None, *ctx.pieces.gradients(rows, lambda span, _: gradient[span])


def runs_unsplit(module: nn.Module) -> bool:
    """Nothing is split without gradients, in DataParallel's replicas, or inside a whole graph."""
    if not torch.is_grad_enabled() or getattr(module, "_is_replica", False):
        return True
    return torch.compiler.is_compiling() and needs_one_graph()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def needs_one_graph() -> bool:
    """Whether the running compilation would fail if some code left its graph."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return bool(tracer.one_graph or tracer.error_on_graph_break)


class InTiles:
    """Runs some ``parts`` of one block in ``count`` tiles each, as the ``around`` of a `Patch`.

    ``warn`` is called with a message if a part has to run unsplit.
    """

    def __init__(
        self,
        path: str,
        parts: Sequence[str],
        count: int,
        lock: ModelLock,
        verify_every: int,
        warn: Callable[[str], object],
    ) -> None:
        self._count, self._lock, self._warn = count, lock, warn
        self._verifiers = {n: Verifier(f"{path}.{n}".rstrip("."), verify_every) for n in parts}

    def __call__(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if runs_unsplit(block):
            return forward(*args, **kwargs)
        return self._run_block(block, forward, args, kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run_block(self, block: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with self._lock.held_for(threading.current_thread()), ExitStack() as stack:
            for name in self._verifiers:
                around = partial(self._run, name)
                if name:
                    stack.callback(Patch(block.get_submodule(name), around).remove)
                else:
                    forward = partial(around, block, forward)
            return forward(*args, **kwargs)

    def _run(self, name: str, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if runs_unsplit(module):
            return forward(*args, **kwargs)
        verifier, obstacle = self._verifiers[name], obstacle_in(module, args, kwargs)
        if not obstacle:
            (rows,) = args
            part = RowwiseCall(verifier, module, forward, rows, self._lock)
            size = max(1, -(-rows.shape[:-1].numel() // self._count))
            pieces = Pieces(part, part, part.weights, size)
            if (values := part.run_forward(lambda: pieces(rows))) is not None:
                return values
        self._warn(f"{verifier.path!r} runs without tiles, because it {obstacle or DRAWS}")
        return forward(*args, **kwargs)

"""The formula that turns a hidden row into logits, and the loss computed in chunks of rows."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from knaplab.pytorch.runtime.pieces import Aliases, Pieces, RowFunction, RowwiseCall, widened
from knaplab.pytorch.runtime.sketches import Sketches
from knaplab.pytorch.runtime.snapshot import mapped

_READ_EARLIER = "Read them, or keep logits.detach(), before {}. Or plan with chunks=False."


@dataclass
class HeadCall:
    """One call of the head.

    Attributes
    ----------
    size
        The rows in a chunk.
    on_read
        Called with the operation and the bytes, before logits are computed in full.
    kept
        The bytes of logits that were computed with gradients on, which a graph may still hold.
    unread
        The first row's logits at the head's call and at the loss, for the backward pass to compare.
    """

    part: RowwiseCall
    first_row: Tensor
    size: int
    on_read: Callable[[str, int], object]
    is_used: bool = False
    has_loss: bool = False
    kept: int = 0
    unread: list[tuple[Sketches, Sketches]] = field(default_factory=list)


@dataclass(frozen=True)
class Formula:
    """The head, and the operations that followed it.

    Attributes
    ----------
    sample
        The first row's logits. They show the width and dtype of all, and any change of weights.
    operands
        The other tensors in those operations, with their versions.
    trained
        Those of them that needed gradients then.
    """

    call: HeadCall
    sample: Tensor
    steps: tuple[RowFunction, ...] = ()
    operands: tuple[tuple[Tensor, int], ...] = ()
    trained: tuple[Tensor, ...] = ()
    has_float16: bool = False

    @property
    def weights(self) -> list[Tensor]:
        tensors = [*self.call.part.weights, *self.trained]
        return list({id(tensor): tensor for tensor in tensors}.values())

    def then(self, function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> "Formula":
        """Append an operation, which is called with a matrix of logits and these arguments."""
        leaves: list[Any] = []
        mapped(leaves.append, (args, kwargs))
        operands = [(leaf, leaf._version) for leaf in leaves if isinstance(leaf, Tensor)]

        def step(logits: Tensor, _: slice, aliases: Aliases) -> Tensor:
            rest, named = mapped(lambda leaf: aliases.get(id(leaf), leaf), (args, kwargs))
            return function(logits, *rest, **named).flatten(0, -2)

        with torch.no_grad():
            sample = self._as_now(step)(self.sample, slice(0, 1), {})
        return replace(
            self,
            sample=sample,
            steps=(*self.steps, self._as_now(step)),
            operands=(*self.operands, *operands),
            trained=(*self.trained, *(t for t, _ in operands if t.requires_grad)),
            has_float16=self.has_float16 or sample.dtype == torch.float16,
        )

    def pieces(self, *last: RowFunction) -> Pieces:
        """The logits in chunks, or what a ``last`` step makes of them."""
        steps: list[RowFunction] = [self.call.part, *self.steps, *map(self._as_now, last)]

        def function(rows: Tensor, span: slice, aliases: Aliases) -> Tensor:
            for step in steps:
                rows = step(rows, span, aliases)
            return rows

        return Pieces(self.call.part, function, self.weights, self.call.size)

    def check(self, *, is_loss: bool) -> None:
        """Raise if the logits would now differ from those at the time of the head's call."""
        call, is_first = self.call, not self.call.is_used
        # Gathering needs every rank, and a loop may log from one alone.
        if not (is_first or is_loss) and call.part.is_freed():
            raise RuntimeError(
                "These logits were never computed, and FSDP2 has sharded the head's weights again. "
                + _READ_EARLIER.format("the backward pass")
            )
        call.is_used = True
        if any(tensor._version != version for tensor, version in self.operands):
            raise RuntimeError(
                "These logits were never computed, and a scale, bias or weight that was applied to "
                "them has been changed in place since. " + _READ_EARLIER.format("that change")
            )
        is_changed = bool(call.part.inputs.changed())
        # Some optimizers leave version counters alone. Tensor subclasses may have no values.
        if not is_changed and type(self.sample) is Tensor:
            if not (is_first and is_loss):
                again = self.pieces().values(call.first_row)
                is_changed = not torch.allclose(again, self.sample, rtol=0, atol=0, equal_nan=True)
            elif call.part.is_verified:  # Every step comes here, so it must not wait for a GPU.
                again = self.pieces().values(call.first_row)
                call.unread.append((Sketches.of([self.sample]), Sketches.of([again])))
        if is_changed:
            head = call.part.verifier.path
            raise RuntimeError(
                f"These logits were never computed, and the weights of {head!r} have changed since "
                "the forward pass. " + _READ_EARLIER.format("the optimizer's step")
            )

    def _as_now(self, step: RowFunction) -> RowFunction:
        """Wrap a step so that it always runs under the current autocast settings."""
        kind = self.sample.device.type
        autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def run(rows: Tensor, span: slice, aliases: Aliases) -> Tensor:
            with torch.autocast(*autocast, cache_enabled=False):
                return step(rows, span, aliases)

        return run


def chunked_loss(
    formula: Formula,
    logits: Tensor,
    hidden: Tensor,
    loss: Callable[..., Tensor],
    target: Tensor,
    options: dict[str, Any],
) -> Tensor:
    """Compute `cross_entropy` or `nll_loss` chunk by chunk. ``options`` are all of its keywords."""
    labels, reduction, weight = target.flatten(), options["reduction"], options["weight"]
    each_row = options | {"reduction": "none"}
    pieces = formula.pieces(lambda chunk, span, _: loss(chunk, labels[span], **each_row))
    if reduction == "none":
        return pieces(hidden, logits)
    counts = labels != options["ignore_index"]
    wide = widened(formula.sample)
    if reduction == "sum":  # A mean's divisor belongs to the whole batch, not to a chunk.
        divisor = torch.ones((), dtype=wide, device=labels.device)
    else:
        divisor = (counts if weight is None else weight[labels * counts] * counts).sum(dtype=wide)
    # In float16, gradients underflow unless they wait for the GradScaler's factor.
    if formula.has_float16 or not (torch.is_grad_enabled() and logits.requires_grad):
        losses = pieces(hidden, logits)
        return (losses.sum(dtype=wide) / divisor).to(losses.dtype)
    total: Tensor = _WithGradients.apply(
        pieces, divisor, counts.any(), logits, hidden, *pieces.weights
    )
    return total


class _WithGradients(torch.autograd.Function):
    """A loss whose gradients are computed with it, so that no logit is computed twice."""

    @staticmethod
    def forward(
        ctx: Any, pieces: Pieces, divisor: Tensor, counts: Tensor, _: Any, hidden: Tensor, *__: Any
    ) -> Tensor:
        total, dtypes = torch.zeros_like(divisor), []

        def upstream(_: slice, losses: Tensor) -> Tensor:
            total.add_(losses.sum(dtype=total.dtype))
            dtypes.append(losses.dtype)
            return divisor.reciprocal().to(losses.dtype).expand_as(losses)

        ctx.pieces, ctx.gradients = pieces, pieces.gradients(hidden, upstream)
        ctx.save_for_backward(hidden, divisor, counts)
        return (total / divisor).to(dtypes[0])

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> Any:
        hidden, divisor, counts = ctx.saved_tensors
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None or torch.is_grad_enabled():  # Run again, or with create_graph.
            gradients = ctx.pieces.gradients(
                hidden, lambda _, losses: (scale / divisor).to(losses.dtype).expand_as(losses)
            )
        else:
            scale = scale.where(counts, 0)  # With every row ignored, it may be infinite.
            for gradient in gradients:
                if gradient is not None:
                    gradient.mul_(scale)
        return None, None, None, None, *gradients

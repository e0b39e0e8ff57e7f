"""A checkpoint: a forward pass that saves nothing, and its recomputation for the backward pass.

The graph is the forward pass's own, and only its saved tensors are recomputed. If those are
the same, so are the gradients. Sketches check that, without keeping the original tensors.
"""

import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from knaplab.pytorch.runtime.attributes import AttributeCache, Attributes
from knaplab.pytorch.runtime.block_inputs import BlockInputs, no_autocast_cache
from knaplab.pytorch.runtime.patch import ModelLock, holds_cache, never_compiled
from knaplab.pytorch.runtime.selective import KeptResults, tensors_within
from knaplab.pytorch.runtime.sketches import Sketches
from knaplab.pytorch.runtime.verifier import VERIFY_EVERY, RecomputeError, Verifier, after_backward

# These save a tensor before they fill it, or fill only a part of it.
_UNFINISHED = ("Rrelu", "CtcLoss", "EmbeddingBag")
_CHANGE_LATER = "Change it after the backward pass, or assign a new tensor."


class Checkpoint:
    """Runs one block under a checkpoint, as the ``around`` of a `Patch`.

    It keeps the results of the ``saved`` operations, and copies the ``buffers`` before they are
    written. For ``verify_every``, see `Verifier`.
    """

    def __init__(
        self,
        path: str,
        saved: Sequence[str],
        buffers: Sequence[str],
        lock: ModelLock,
        verify_every: int = VERIFY_EVERY,
    ) -> None:
        self.saved, self.buffers = frozenset(saved), frozenset(buffers)
        self.lock, self.verifier, self.always_verify = lock, Verifier(path, verify_every), False
        self._attributes = AttributeCache()

    def __call__(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or holds_cache(args, kwargs):
            return forward(*args, **kwargs)
        if not torch.compiler.is_compiling():
            return self._run(block, forward, args, kwargs)

        def traced(*args: Any, **kwargs: Any) -> Any:
            # The compiler gives up on a block with side effects, and then runs this as it stands.
            if torch.compiler.is_compiling():
                return forward(*args, **kwargs)
            return self._run(block, forward, args, kwargs)

        return checkpoint(traced, *args, use_reentrant=False, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, block: nn.Module, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        # DataParallel's replicas share nothing, and may wait for one another.
        is_replica = "_is_replica" in vars(block)
        lock = ModelLock() if is_replica else self.lock
        with lock.held_for(threading.current_thread()):
            is_verified = self.verifier.is_due(always=self.always_verify or lock.is_shared)
            own = Attributes(block.named_modules()) if is_replica else self._attributes.of(block)
            inputs = BlockInputs(own, args, kwargs, self.buffers)
            call = _CheckpointedCall(self, forward, inputs, lock, is_verified)
            return call.run_forward(own, args, kwargs)


class _Placeholder:
    """What autograd holds in place of a saved tensor. It is filled from recomputation until use."""

    tensor: Tensor | None = None
    version = 0


class _StopEarly(BaseException):
    """Ends a recomputation at its last saved tensor."""


class _Pass:
    """What one pass of a block saved: a description of each tensor, and its values if verified."""

    def __init__(self, names: dict[int, str], is_verified: bool, turn: int) -> None:
        self._names, self._is_verified = names, is_verified
        # For each tensor: its dtype, its shape, and whether it is a weight or a view of one.
        self.kinds: list[tuple[torch.dtype, Any, bool]] = []
        # For each weight: its name if the block holds it, its offset and its version.
        self.weights: list[tuple[str | None, Any, int]] = []
        self.sketches = Sketches(turn)

    def add(self, tensor: Tensor) -> None:
        if (base := tensor._base) is None:
            base = tensor
        is_weight = type(base) is not Tensor and isinstance(base, nn.Parameter)
        self.kinds.append((tensor.dtype, None if tensor.is_nested else tensor.shape, is_weight))
        if is_weight:  # Autograd would hold the weight itself, so no values are read.
            offset = tensor.storage_offset() if tensor.layout == torch.strided else 0
            self.weights.append((self._names.get(id(base)), offset, tensor._version))
        elif self._is_verified:
            self.sketches.add(tensor)

    def compare_by(self, output: Any) -> None:
        """Let the block's output stand in for saved tensors that were not finished."""
        if self._is_verified:
            self.sketches = Sketches.of(tensors_within(output))


class _CheckpointedCall:
    """One call of a block, for as long as its graph needs it."""

    def __init__(
        self,
        owner: Checkpoint,
        forward: Any,
        inputs: BlockInputs,
        lock: ModelLock,
        is_verified: bool,
    ) -> None:
        self.owner, self.forward, self.inputs = owner, forward, inputs
        self.is_verified, self.verifier = is_verified, owner.verifier
        self.lock, self.thread = lock, threading.current_thread()
        self.placeholders: list[weakref.ref[_Placeholder]] = []
        self.new_pass = partial(_Pass, inputs.names(), is_verified, self.verifier.verified)
        self.first, self.runs_to_end = self.new_pass(), False

    def run_forward(self, block: Attributes, args: Any, kwargs: dict[str, Any]) -> Any:
        self.modules = block.modules  # Nothing else holds one of DataParallel's replicas this long.
        self.kept = KeptResults(self.owner.saved, block.modules) if self.owner.saved else None
        with (
            no_autocast_cache(),
            self.kept.keeping() if self.kept else nullcontext(),
            saved_tensors_hooks(self._pack, self._unpack),
        ):
            output = self.forward(*args, **kwargs)
        self.runs_to_end = saves_unfinished(tensors_within(output), self.inputs.graph_inputs)
        if self.runs_to_end:
            self.first.compare_by(output)
        self.first.sketches.close()
        self.inputs.end_forward()
        return output

    @never_compiled
    def _pack(self, tensor: Tensor) -> _Placeholder:
        placeholder = _Placeholder()
        self.placeholders.append(weakref.ref(placeholder))
        self.first.add(tensor)
        return placeholder

    def _unpack(self, placeholder: _Placeholder) -> Tensor:
        if placeholder.tensor is None:
            with self.lock.held_for(self.thread):
                self._fill_placeholders()
        tensor, placeholder.tensor = placeholder.tensor, None
        if tensor is None or tensor._version != placeholder.version:
            cause = "it changes a tensor in place that its backward pass needs"
            raise self.verifier.error(cause, "")
        return tensor

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fill_placeholders(self) -> None:
        changed = self.inputs.changed()
        if changed and not self.is_verified:
            raise self.verifier.error(
                f"its {changed[0]} was changed in place after the block began",
                f"{_CHANGE_LATER} If the result does not depend on it, pass verify_every=1.",
            )
        # A write through .data leaves the version counter alone, and would happen twice.
        buffers = self.inputs.shared_buffers if self.is_verified else {}
        before = {name: Sketches.of([buffer]) for name, buffer in buffers.items()}
        made, second = self._recompute()
        for name, buffer in buffers.items():
            after_backward(partial(self._check_buffer, name, before[name], Sketches.of([buffer])))
        circumstance = f", and its {changed[0]} was changed in place" if changed else ""
        circumstance += " while another thread used the model" if self.lock.is_shared else ""
        self._check_kinds(second, circumstance)
        if self.is_verified:
            self.verifier.compare(self.first.sketches, second.sketches.close(), circumstance)
        self.owner.always_verify |= bool(changed)
        for reference, (tensor, version) in zip(self.placeholders, made, strict=True):
            if placeholder := reference():
                placeholder.tensor, placeholder.version = tensor, version
        made.clear()

    def _recompute(self) -> tuple[list[tuple[Tensor, int]], _Pass]:
        """Run the block again. Return its saved tensors, with versions, and their description."""
        made: list[tuple[Tensor, int]] = []
        second = self.new_pass()

        @never_compiled
        def pack(tensor: Tensor) -> int:
            made.append((tensor.detach(), tensor._version))
            second.add(tensor)
            if len(made) == len(self.placeholders) and not self.runs_to_end:
                raise _StopEarly
            return len(made) - 1

        def unpack(place: int) -> Tensor:
            if not made:
                raise self.verifier.error(
                    "it stored a result of its recomputation, and that was used later"
                )
            return made[place][0]

        def run(*args: Any, **kwargs: Any) -> None:
            with suppress(_StopEarly):
                reusing = self.kept.reusing() if self.kept else nullcontext()
                with reusing, saved_tensors_hooks(pack, unpack):
                    output = self.forward(*args, **kwargs)
                if self.runs_to_end:
                    second.compare_by(output)

        try:
            self.inputs.replay(run)
        except (torch.OutOfMemoryError, RecomputeError):
            raise
        except Exception as error:
            raise self.verifier.error(f"its recomputation raised {error!r:.200}") from error
        return made, second

    def _check_kinds(self, second: _Pass, circumstance: str) -> None:
        """Compare all that the host knows of the two passes."""

        def error(difference: str) -> RecomputeError:
            return self.verifier.error(f"its recomputation {difference}{circumstance}")

        for kind, other in zip(self.first.kinds, second.kinds, strict=False):
            if kind != other:
                raise error(f"made {_worded(*other)} where the forward pass made {_worded(*kind)}")
        if len(second.kinds) != len(self.first.kinds):
            raise error(f"saved {len(second.kinds)} tensors instead of {len(self.first.kinds)}")
        for was, now in zip(self.first.weights, second.weights, strict=True):
            if was == now or not ((name := was[0]) and now[0]):
                continue
            if was[:2] != now[:2]:
                raise error(f"used other weights where the forward pass used {name}")
            if name in self.inputs.changed():
                cause = f"its {name} was changed in place after the block used it"
                raise self.verifier.error(cause, _CHANGE_LATER)

    def _check_buffer(self, name: str, before: Sketches, after: Sketches) -> None:
        if before.difference(after) != (0, True):
            raise self.verifier.error(
                f"its {name} was changed in place again by the recomputation",
                "Write it under torch.no_grad, and not through .data.",
            )


def _worded(dtype: torch.dtype, shape: torch.Size | None, is_weight: bool) -> str:
    sides = "nested" if shape is None else list(shape)
    return f"a {dtype} {'weight' if is_weight else 'tensor'} of shape {sides}"


def saves_unfinished(outputs: list[Tensor], inputs: set[Any]) -> bool:
    """Whether a block saves a tensor before filling it, so that recomputing cannot stop early."""
    seen, waiting = {None, *inputs}, [(tensor.grad_fn, 0) for tensor in outputs]
    for node, _ in waiting:
        if node is not None and node not in seen:
            seen.add(node)
            waiting += node.next_functions
    return any(kind.__name__.startswith(_UNFINISHED) for kind in set(map(type, seen - inputs)))

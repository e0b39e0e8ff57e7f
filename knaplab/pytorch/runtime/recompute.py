"""A checkpoint: a first pass that saves nothing, and a second one for the backward pass.

The graph is the first pass's own, and only its saved tensors come from the second. So if those
are the same, the gradients are the plain model's.

A few numbers from a tensor, by which two passes are compared without keeping the first.
"""

import math
import re
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from knaplab.pytorch.runtime.block_inputs import Inputs, no_autocast_cache
from knaplab.pytorch.runtime.patch import OwnHook, Turns, holds_cache
from knaplab.pytorch.runtime.snapshot import mapped

_VERIFY_FIRST = 3
_SAMPLES = 64
_STRIDE = 2_654_435_761  # A prime, so that the samples fall in no one row or column.
# Kernels with atomics round differently from run to run, and that can tip a comparison.
_LEAST_TOLERANCE, _ROUNDINGS, _TIPPED_SAMPLES = 1e-4, 4, 2


class Schedule:
    """Which calls are compared: the first few, and then one in ``every``. With 0, none."""

    def __init__(self, every: int) -> None:
        self.every, self.calls, self.verified = every, 0, 0

    def is_due(self, *, is_doubted: bool = False) -> bool:
        self.calls += 1
        return self.every > 0 and (
            is_doubted or self.verified < _VERIFY_FIRST or self.calls % self.every == 0
        )


class Fingerprint(NamedTuple):
    """``totals`` are the sum and the norm, which see a change that the samples miss."""

    samples: list[float]
    totals: tuple[float, ...]
    epsilon: float


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    """None for weights, and for what may be a kernel's workspace or seed and so holds anything."""
    count, is_float = tensor.numel(), tensor.is_floating_point() or tensor.is_complex()
    base = tensor if tensor._base is None else tensor._base
    if (
        type(base) is not Tensor
        or tensor.layout != torch.strided
        or tensor.is_nested
        or tensor.is_meta
        or count <= (0 if is_float else 2)
        or (tensor.element_size() == 1 and tensor.dtype != torch.bool)
    ):
        return None
    data = tensor.detach()
    if data.is_complex():
        data = torch.view_as_real(data.resolve_conj())
    places = [number * _STRIDE % count for number in range(min(count, _SAMPLES))]
    samples = data.take(torch.tensor(places, device=data.device)).tolist()
    if not is_float:
        return Fingerprint(samples, (), 0)
    totals = data.sum().item(), torch.linalg.vector_norm(data).item()
    return Fingerprint(samples, totals, torch.finfo(data.dtype).eps)


def tolerance_of(prints: list[Fingerprint | None]) -> float:
    """The narrowest float in a block limits the accuracy of all that comes after it."""
    return max([_LEAST_TOLERANCE, *(_ROUNDINGS * each.epsilon for each in prints if each)])


def are_alike(first: Fingerprint | None, second: Fingerprint | None, tolerance: float) -> bool:
    if first is None or second is None:
        return True
    pairs = list(zip(first.samples, second.samples, strict=True))
    allowed = _TIPPED_SAMPLES * len(pairs) // _SAMPLES
    if not first.totals:
        return sum(a != b for a, b in pairs) <= allowed
    if sum(_differ(a, b, tolerance * _largest(first.samples)) for a, b in pairs) > allowed:
        return False
    (total, norm), (other_total, other_norm) = first.totals, second.totals
    return not (
        _differ(norm, other_norm, tolerance * _largest([norm]))
        or _differ(total, other_total, tolerance * _ROUNDINGS * _largest([total, norm]))
    )


def _largest(numbers: list[float]) -> float:
    return max((abs(number) for number in numbers if math.isfinite(number)), default=0)


def _differ(first: float, second: float, allowed: float) -> bool:
    if math.isfinite(first) or math.isfinite(second):
        return not abs(first - second) <= allowed
    return False


VERIFY_EVERY = 101  # A prime, so that it falls on every part of a loop in turn.
# Each device, and flash-attn, has its own operator. To save one is to save whichever runs.
FUSED_ATTENTION = re.compile(
    r"\b(_scaled_dot_product_(flash|efficient|cudnn|fused)_attention(_for_cpu|_overrideable)?"
    r"|_flash_attn(_varlen)?_forward)$"
)
# These save a tensor before they fill it, or fill only a part of it.
_UNFINISHED = ("Rrelu", "CtcLoss", "EmbeddingBag")
_ADVICE = (
    "A checkpoint restores the block's arguments, attributes and random generators, but not global "
    "variables, closures or NumPy arrays. Keep such state in an attribute of the block, or leave "
    "the block out with blocks=."
)


class RecomputeError(RuntimeError):
    """A block's second pass did not repeat its first, so its gradients would be wrong."""


def recompute_error(path: str, cause: str, advice: str = _ADVICE) -> RecomputeError:
    return RecomputeError(
        f"The block {path!r} cannot be recomputed: {cause}. "
        f"Do not use this step's gradients. {advice}".strip()
    )


class Checkpoint:
    """Runs one block under a checkpoint, as the ``around`` of a `Patch`.

    It keeps the results of the ``saved`` operations, and copies the ``buffers`` before they are
    written. It compares the two passes of the first calls, and then of one in ``verify_every``.
    """

    def __init__(
        self,
        path: str,
        saved: Sequence[str],
        buffers: Sequence[str],
        turns: Turns,
        verify_every: int = VERIFY_EVERY,
    ) -> None:
        self.path, self.saved, self.buffers = path, frozenset(saved), frozenset(buffers)
        self.turns, self.schedule, self.is_doubted = turns, Schedule(verify_every), False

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
        turns = Turns() if getattr(block, "_is_replica", False) else self.turns
        with turns.taken(threading.current_thread()):
            is_verified = self.schedule.is_due(is_doubted=self.is_doubted or turns.are_shared)
            inputs = Inputs(block, args, kwargs, self.buffers)
            return _CheckpointedCall(self, forward, inputs, turns, is_verified).first_pass(
                block, args, kwargs
            )


class _Placeholder:
    """What autograd holds in a saved tensor's place. It is filled only until that is used."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self.version = 0


class _StopEarly(BaseException):
    """Ends a second pass at its last saved tensor."""


class _CheckpointedCall:
    """One call of a block, for as long as its graph needs it."""

    def __init__(
        self, owner: Checkpoint, forward: Any, inputs: Inputs, turns: Turns, is_verified: bool
    ) -> None:
        self.owner, self.forward, self.inputs, self.is_verified = (
            owner,
            forward,
            inputs,
            is_verified,
        )
        self.turns, self.thread = turns, threading.current_thread()
        self.slots: list[tuple[weakref.ref[_Placeholder], str]] = []
        self.prints: list[Fingerprint | None] = []
        self.runs_whole = False
        self.selective: AbstractContextManager[Any] = nullcontext()

    def first_pass(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self.block = block  # Nothing else holds one of DataParallel's replicas this long.
        with (
            no_autocast_cache(),
            _saving(block, self.owner.saved) as selective,
            saved_tensors_hooks(self._pack, self._unpack),
        ):
            output = self.forward(*args, **kwargs)
        self.selective = selective
        self.runs_whole = saves_unfinished(_tensors(output), self.inputs.graph_inputs)
        if self.runs_whole and self.is_verified:
            self.prints = [*map(fingerprint, _tensors(output))]
        self.inputs.end_first_pass()
        return output

    def _pack(self, tensor: Tensor) -> _Placeholder:
        slot = _Placeholder()
        self.slots.append((weakref.ref(slot), _kind_of(tensor)))
        if self.is_verified:
            self.prints.append(fingerprint(tensor))
        return slot

    def _unpack(self, slot: _Placeholder) -> Tensor:
        if slot.tensor is None:
            with self.turns.taken(self.thread):
                self._second_pass()
        tensor, slot.tensor = slot.tensor, None
        if tensor is None or tensor._version != slot.version:
            raise self._error("it changes a tensor in place that its backward pass needs", "")
        return tensor

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _second_pass(self) -> None:
        changed = self.inputs.changed()
        if changed and not self.is_verified:
            raise self._error(
                f"its {changed[0]} was changed in place after the block began",
                "Change it after the backward pass, or assign a new tensor. If the block's result "
                "does not depend on it, pass verify_every=1.",
            )
        made, prints = self._recomputed()
        difference = self._difference(made, prints)
        if difference:
            cause = f", and its {changed[0]} was changed in place" if changed else ""
            raise self._error(f"its second pass {difference}{cause}")
        self.owner.schedule.verified += self.is_verified
        self.owner.is_doubted |= bool(changed)
        for (reference, _), (tensor, version) in zip(self.slots, made, strict=True):
            if slot := reference():
                slot.tensor, slot.version = tensor, version
        made.clear()

    def _recomputed(self) -> tuple[list[tuple[Tensor, int]], list[Fingerprint | None]]:
        """The second pass's saved tensors with their versions, and its fingerprints."""
        made: list[tuple[Tensor, int]] = []
        prints: list[Fingerprint | None] = []
        # Saved results serve one backward pass. A later one computes them too.
        selective, self.selective = self.selective, nullcontext()

        def pack(tensor: Tensor) -> int:
            made.append((tensor.detach(), tensor._version))
            if self.is_verified:
                prints.append(fingerprint(tensor))
            if len(made) == len(self.slots) and not self.runs_whole:
                raise _StopEarly
            return len(made) - 1

        def unpack(place: int) -> Tensor:
            if not made:
                raise self._error("it stored a result of its second pass, and that was used later")
            return made[place][0]

        def run(*args: Any, **kwargs: Any) -> None:
            with suppress(_StopEarly):
                with selective, saved_tensors_hooks(pack, unpack):
                    output = self.forward(*args, **kwargs)
                if self.runs_whole and self.is_verified:
                    prints[:] = map(fingerprint, _tensors(output))

        try:
            self.inputs.replay(run)
        except (torch.OutOfMemoryError, RecomputeError):
            raise
        except Exception as error:
            raise self._error(f"its second pass raised {error!r:.200}") from error
        return made, prints

    def _difference(self, made: list[tuple[Tensor, int]], prints: list[Fingerprint | None]) -> str:
        for (_, kind), (tensor, _) in zip(self.slots, made, strict=False):
            if _kind_of(tensor) != kind:
                return f"made {_kind_of(tensor)} where the first made {kind}"
        if len(made) != len(self.slots):
            return f"saved {len(made)} tensors, where the first saved {len(self.slots)}"
        tolerance = tolerance_of(self.prints)
        pairs = zip(self.prints, prints, strict=False)
        if not all(are_alike(first, second, tolerance) for first, second in pairs):
            shared = " while another thread used the model" if self.turns.are_shared else ""
            return f"gave other values than the first{shared}"
        return ""

    def _error(self, cause: str, advice: str = _ADVICE) -> RecomputeError:
        return recompute_error(self.owner.path, cause, advice)


def saves_unfinished(outputs: list[Tensor], inputs: set[Any]) -> bool:
    """Whether a block must run to its end, as its saved tensors cannot be taken as they come."""
    seen, waiting = {None, *inputs}, [tensor.grad_fn for tensor in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            if type(node).__name__.startswith(_UNFINISHED):
                return True
            seen.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return False


@contextmanager
def _saving(block: nn.Module, saved: frozenset[str]) -> Iterator[AbstractContextManager[Any]]:
    """Keep the results of some operations. Yield the context in which a second pass gets them."""
    if not saved:
        yield nullcontext()
        return
    running: defaultdict[int, list[str]] = defaultdict(list)  # Each thread's nested modules.
    attending = {name.rpartition(":")[0] for name in saved if FUSED_ATTENTION.search(name)}

    def enter(name: str, *_: Any) -> None:
        running[threading.get_ident()].append(name)

    def leave(*_: Any) -> None:
        del running[threading.get_ident()][-1:]

    def policy(_: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
        module = "".join(running[threading.get_ident()][-1:])
        name = operator.__name__.partition(".")[0]
        if module in attending and FUSED_ATTENTION.match(name):
            names = (argument.name for argument in operator._schema.arguments)
            # Skipping its draws would shift every later one.
            return not (dict(zip(names, args, strict=False)) | kwargs).get("dropout_p")
        return f"{module}:{name}" in saved

    keeping, reusing = create_selective_checkpoint_contexts(policy)
    with ExitStack() as stack:
        for name, module in block.named_modules():
            stack.enter_context(module.register_forward_pre_hook(OwnHook(enter, name)))
            stack.enter_context(module.register_forward_hook(OwnHook(leave)))
        with keeping:
            yield reusing


def _tensors(output: Any) -> list[Tensor]:
    leaves: list[Any] = []
    mapped(leaves.append, dict(output) if isinstance(output, dict) else output)
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _kind_of(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {'nested' if tensor.is_nested else [*tensor.shape]}"

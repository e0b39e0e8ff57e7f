"""A checkpoint: a forward pass that saves nothing, and its recomputation for the backward pass.

The graph is the forward pass's own, and only its saved tensors are recomputed. If those are
the same, so are the gradients. Fingerprints check that, without keeping the original tensors.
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

from knaplab.pytorch.runtime.block_inputs import BlockInputs, no_autocast_cache
from knaplab.pytorch.runtime.patch import ModelLock, OwnHook, holds_cache
from knaplab.pytorch.runtime.snapshot import mapped

VERIFY_EVERY = 101  # A prime, so that every micro-batch of a training loop gets its turn.
# Each device, and flash-attn, has its own operator. A plan's name for one matches all.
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

_VERIFY_FIRST = 3
_SAMPLES = 64
_STRIDE = 2_654_435_761  # A prime, so that the samples fall in no one row or column.
# Kernels with atomics round differently from run to run, which can flip a few samples.
_LEAST_TOLERANCE, _ROUNDINGS, _FLIPPED_SAMPLES = 1e-4, 4, 2


class Schedule:
    """Which calls are verified: the first few, and then one in ``every``. With 0, none."""

    def __init__(self, every: int) -> None:
        self.every, self.calls, self.verified = every, 0, 0

    def is_due(self, *, always_verify: bool = False) -> bool:
        self.calls += 1
        return self.every > 0 and (
            always_verify or self.verified < _VERIFY_FIRST or self.calls % self.every == 0
        )


class Fingerprint(NamedTuple):
    """A few numbers from a tensor. ``totals``, its sum and norm, catch what the samples miss."""

    samples: list[float]
    totals: tuple[float, ...]
    epsilon: float


def fingerprint(tensor: Tensor) -> Fingerprint | None:
    """Sample a tensor. Weights give None, as do kernels' workspaces and seeds, which may differ."""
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


def tolerance_of(fingerprints: list[Fingerprint | None]) -> float:
    """The relative tolerance for a block, which its least precise dtype sets."""
    return max([_LEAST_TOLERANCE, *(_ROUNDINGS * each.epsilon for each in fingerprints if each)])


def are_alike(first: Fingerprint | None, second: Fingerprint | None, tolerance: float) -> bool:
    if first is None or second is None:
        return True
    pairs = list(zip(first.samples, second.samples, strict=True))
    allowed = _FLIPPED_SAMPLES * len(pairs) // _SAMPLES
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


class RecomputeError(RuntimeError):
    """A block's recomputation differed from its forward pass, so its gradients would be wrong."""


def recompute_error(path: str, cause: str, advice: str = _ADVICE) -> RecomputeError:
    return RecomputeError(
        f"The block {path!r} cannot be recomputed: {cause}. "
        f"Do not use this step's gradients. {advice}".strip()
    )


class Checkpoint:
    """Runs one block under a checkpoint, as the ``around`` of a `Patch`.

    It keeps the results of the ``saved`` operations, and copies the ``buffers`` before they are
    written. It verifies the recomputation of the first calls, and then of one in ``verify_every``.
    """

    def __init__(
        self,
        path: str,
        saved: Sequence[str],
        buffers: Sequence[str],
        lock: ModelLock,
        verify_every: int = VERIFY_EVERY,
    ) -> None:
        self.path, self.saved, self.buffers = path, frozenset(saved), frozenset(buffers)
        self.lock, self.schedule, self.always_verify = lock, Schedule(verify_every), False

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
        lock = ModelLock() if getattr(block, "_is_replica", False) else self.lock
        with lock.held_for(threading.current_thread()):
            is_verified = self.schedule.is_due(always_verify=self.always_verify or lock.is_shared)
            inputs = BlockInputs(block, args, kwargs, self.buffers)
            call = _CheckpointedCall(self, forward, inputs, lock, is_verified)
            return call.run_forward(block, args, kwargs)


class _Placeholder:
    """What autograd holds in place of a saved tensor. It is filled from recomputation until use."""

    def __init__(self) -> None:
        self.tensor: Tensor | None = None
        self.version = 0


class _StopEarly(BaseException):
    """Ends a recomputation at its last saved tensor."""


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
        self.is_verified = is_verified
        self.lock, self.thread = lock, threading.current_thread()
        self.placeholders: list[tuple[weakref.ref[_Placeholder], str]] = []
        self.fingerprints: list[Fingerprint | None] = []
        self.runs_to_end = False
        self.selective: AbstractContextManager[Any] = nullcontext()

    def run_forward(self, block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        self.block = block  # Nothing else holds one of DataParallel's replicas this long.
        with (
            no_autocast_cache(),
            _saving(block, self.owner.saved) as selective,
            saved_tensors_hooks(self._pack, self._unpack),
        ):
            output = self.forward(*args, **kwargs)
        self.selective = selective
        self.runs_to_end = saves_unfinished(_tensors(output), self.inputs.graph_inputs)
        if self.runs_to_end and self.is_verified:
            self.fingerprints = [*map(fingerprint, _tensors(output))]
        self.inputs.end_forward()
        return output

    def _pack(self, tensor: Tensor) -> _Placeholder:
        placeholder = _Placeholder()
        self.placeholders.append((weakref.ref(placeholder), _describe(tensor)))
        if self.is_verified:
            self.fingerprints.append(fingerprint(tensor))
        return placeholder

    def _unpack(self, placeholder: _Placeholder) -> Tensor:
        if placeholder.tensor is None:
            with self.lock.held_for(self.thread):
                self._fill_placeholders()
        tensor, placeholder.tensor = placeholder.tensor, None
        if tensor is None or tensor._version != placeholder.version:
            raise self._error("it changes a tensor in place that its backward pass needs", "")
        return tensor

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _fill_placeholders(self) -> None:
        changed = self.inputs.changed()
        if changed and not self.is_verified:
            raise self._error(
                f"its {changed[0]} was changed in place after the block began",
                "Change it after the backward pass, or assign a new tensor. If the block's result "
                "does not depend on it, pass verify_every=1.",
            )
        made, fingerprints = self._recompute()
        difference = self._difference(made, fingerprints)
        if difference:
            cause = f", and its {changed[0]} was changed in place" if changed else ""
            raise self._error(f"its recomputation {difference}{cause}")
        self.owner.schedule.verified += self.is_verified
        self.owner.always_verify |= bool(changed)
        for (reference, _), (tensor, version) in zip(self.placeholders, made, strict=True):
            if placeholder := reference():
                placeholder.tensor, placeholder.version = tensor, version
        made.clear()

    def _recompute(self) -> tuple[list[tuple[Tensor, int]], list[Fingerprint | None]]:
        """Run the block again. Return its saved tensors, with versions, and its fingerprints."""
        made: list[tuple[Tensor, int]] = []
        fingerprints: list[Fingerprint | None] = []
        # Saved results serve one backward pass. A later one computes them too.
        selective, self.selective = self.selective, nullcontext()

        def pack(tensor: Tensor) -> int:
            made.append((tensor.detach(), tensor._version))
            if self.is_verified:
                fingerprints.append(fingerprint(tensor))
            if len(made) == len(self.placeholders) and not self.runs_to_end:
                raise _StopEarly
            return len(made) - 1

        def unpack(place: int) -> Tensor:
            if not made:
                raise self._error(
                    "it stored a result of its recomputation, and that was used later"
                )
            return made[place][0]

        def run(*args: Any, **kwargs: Any) -> None:
            with suppress(_StopEarly):
                with selective, saved_tensors_hooks(pack, unpack):
                    output = self.forward(*args, **kwargs)
                if self.runs_to_end and self.is_verified:
                    fingerprints[:] = map(fingerprint, _tensors(output))

        try:
            self.inputs.replay(run)
        except (torch.OutOfMemoryError, RecomputeError):
            raise
        except Exception as error:
            raise self._error(f"its recomputation raised {error!r:.200}") from error
        return made, fingerprints

    def _difference(
        self, made: list[tuple[Tensor, int]], fingerprints: list[Fingerprint | None]
    ) -> str:
        for (_, kind), (tensor, _) in zip(self.placeholders, made, strict=False):
            if _describe(tensor) != kind:
                return f"made {_describe(tensor)} where the forward pass made {kind}"
        if len(made) != len(self.placeholders):
            return f"saved {len(made)} tensors instead of {len(self.placeholders)}"
        tolerance = tolerance_of(self.fingerprints)
        pairs = zip(self.fingerprints, fingerprints, strict=False)
        if not all(are_alike(first, second, tolerance) for first, second in pairs):
            shared = " while another thread used the model" if self.lock.is_shared else ""
            return f"gave other values than the forward pass{shared}"
        return ""

    def _error(self, cause: str, advice: str = _ADVICE) -> RecomputeError:
        return recompute_error(self.owner.path, cause, advice)


def saves_unfinished(outputs: list[Tensor], inputs: set[Any]) -> bool:
    """Whether a block saves a tensor before filling it, so that recomputing cannot stop early."""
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
    """Keep the results of some operations. Yield the context in which recomputation reuses them."""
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
            # Skipping its random draws would shift every later one.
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


def _describe(tensor: Tensor) -> str:
    return f"a {tensor.dtype} tensor of shape {'nested' if tensor.is_nested else [*tensor.shape]}"

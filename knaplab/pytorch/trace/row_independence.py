"""Find the modules that can run in chunks or tiles, by proving that they treat rows separately.

A row is a vector along the input's last dimension. The invariant: the memory of each tensor that
is derived from the input holds one equal stretch for each row, in order, and a stretch depends on
its own row alone. An operator that is not known to preserve this ends the proof.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from knaplab.peak.checkpoints.choices import Splittable
from knaplab.pytorch.huggingface import fuses_loss
from knaplab.pytorch.measuring import graph_of
from knaplab.pytorch.private.eager import named_arguments, tensors_in, written_arguments
from knaplab.pytorch.private.shape_only import TorchDispatchMode
from knaplab.pytorch.runtime.attributes import Attributes
from knaplab.pytorch.runtime.block_inputs import no_autocast_cache
from knaplab.pytorch.runtime.patch import OwnHook, Patch
from knaplab.pytorch.runtime.pieces import DRAWS, HOOKED, obstacle_in
from knaplab.pytorch.runtime.snapshot import Snapshot
from knaplab.pytorch.trace.blocks import is_composite
from knaplab.pytorch.trace.meta_ops import described, storage_of
from knaplab.pytorch.trace.recorder import Draws, is_random

_COPIES = ("_to_copy", "clone", "zeros_like", "ones_like", "empty_like")
_PRODUCTS = {"mm": "self", "addmm": "mat1", "gemm_4bit": "A"}  # The factor that holds the rows.
_NORMS = ("native_layer_norm", "_fused_rms_norm")
_ALONG_A_DIMENSION = frozenset(
    {"sum", "mean", "var", "var_mean", "std", "amax", "amin", "linalg_vector_norm", "logsumexp"}
    | {"_softmax", "_log_softmax", "cumsum", "cat", "glu"}
)


class Unproved(Exception):
    """The proof failed. The message completes a sentence that begins with the module's name."""


class Proof(NamedTuple):
    """What a proof found. ``saved`` is the bytes that autograd keeps, besides input and output."""

    saved: int
    has_products: bool


def prove(module: nn.Module, forward: Callable[[Tensor], Any], given: Tensor) -> Proof:
    """Run a module on all rows and on two of them, and check that it does the same to both."""
    piece = given.reshape(-1, given.shape[-1])[:2][(None,) * (given.ndim - 2)]
    if piece.shape[-2] < 2:
        raise Unproved("is given a single row")
    whole, small = (_followed(module, forward, rows) for rows in (given, piece))
    if whole.log != small.log:
        raise Unproved("depends on how many rows it is given")
    return Proof(whole.saved, any(name in _PRODUCTS for name, *_ in whole.log))


def _followed(module: nn.Module, forward: Callable[[Tensor], Any], given: Tensor) -> "_Follower":
    rows = given.detach().clone(memory_format=torch.contiguous_format)
    rows.requires_grad_(given.requires_grad)
    state, follower = Snapshot(Attributes(module.named_modules())), _Follower(rows)

    def run() -> None:
        hooks = torch.autograd.graph.saved_tensors_hooks(follower.pack, lambda _: rows)
        with no_autocast_cache(), hooks, follower, _NoHooks():
            output = forward(rows)
        follower.finish(output)
        own, graph = {id(rows), *state.tensors}, graph_of(output)
        if any(map(_has_own_backward, graph)):
            raise Unproved("has a backward pass of its own, which may mix rows")
        if any(id(n.variable) not in own for n in graph if hasattr(n, "variable")):
            raise Unproved("uses a trained tensor that is not one of its own")
        if not all(each.is_current() for each in state.contents):
            raise Unproved("changes its attributes as it runs")
        if any(each.read() != was for each, was in state.accessors):
            raise Unproved(DRAWS)

    state.run(run)
    return follower


def _has_own_backward(node: Any) -> bool:
    """Whether a node's backward is custom code, which no proof covers. We trust bitsandbytes's."""
    function = getattr(node, "_forward_cls", None)
    return function is not None and not function.__module__.startswith("bitsandbytes.")


class _NoHooks(TorchFunctionMode):
    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.register_hook, Tensor.retain_grad):
            raise Unproved(HOOKED)
        return func(*args, **(kwargs or {}))


class _Follower(TorchDispatchMode):
    """Checks the invariant at each operator, and logs it with all its arguments but the rows."""

    def __init__(self, rows: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._input, self._count = rows, rows.shape[:-1].numel()
        self.log: list[tuple[Any, ...]] = []
        self.saved = 0
        self._derived: weakref.WeakSet[Any] = weakref.WeakSet([storage_of(rows)])
        self._made: weakref.WeakSet[Any] = weakref.WeakSet()
        self._packed: weakref.WeakSet[Any] = weakref.WeakSet([storage_of(rows)])

    def pack(self, tensor: Tensor) -> None:
        if self._is_derived(tensor) and storage_of(tensor) not in self._packed:
            self._packed.add(storage_of(tensor))
            self.saved += storage_of(tensor).nbytes()

    def finish(self, output: Any) -> None:
        if not (
            isinstance(output, Tensor)
            and output.is_floating_point()
            and output.shape[:-1] == self._input.shape[:-1]
            and self._is_derived(output)
            and storage_of(output) is not storage_of(self._input)
        ):
            raise Unproved("does not return one new row for each that it is given")
        self._inner_dimensions(output, "its result")
        if len(self._derived) > 2:
            raise Unproved("keeps some of its rows for later")
        self.saved -= storage_of(output).nbytes() * (storage_of(output) in self._packed)

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, named = func.overloadpacket.__name__, named_arguments(func, args, kwargs or {})
        if is_random(func, args, kwargs or {}):
            raise Unproved(DRAWS)
        written = tensors_in([named.get(each) for each in written_arguments(func)])
        if not all(storage_of(tensor) in self._made for tensor in written):
            raise Unproved("writes to its input or to a tensor of its own")
        inputs = tensors_in(named)
        result = func(*args, **(kwargs or {}))
        known = {id(storage_of(tensor)) for tensor in inputs}
        fresh = [each for each in tensors_in(result) if id(storage_of(each)) not in known]
        if name == "lift_fresh":  # Python's numbers went into it, unseen.
            self.log.append((name, result.tolist()))
        elif fresh or written or not tensors_in(result):
            if any(map(self._is_derived, inputs)):
                self._derived.update(map(storage_of, fresh))
                self._check(func, named, [*fresh, *written])
            self._made.update(map(storage_of, fresh))
            if name != "clone":
                self.log.append((name, *map(self._logged, named.values())))
        return result

    def _check(self, func: Any, named: dict[str, Any], results: list[Tensor]) -> None:
        name, inputs = func.overloadpacket.__name__, tensors_in(named)
        rows = [each for each in inputs if self._is_derived(each)]
        others = [each for each in inputs if not self._is_derived(each)]
        inner, *rest = {self._inner_dimensions(each, name) for each in rows}
        outer = [self._inner_dimensions(each, name) for each in results]
        if name in _PRODUCTS:
            bias = named["self"] if name == "addmm" else None
            is_kept = inner == 1 and len(rows) == 1 and rows[0] is named[_PRODUCTS[name]]
            is_kept &= bias is None or bias.shape[:-1].numel() == 1
        elif name in _NORMS:
            is_kept = len(rows) == 1 and len(named["normalized_shape"]) <= inner
        elif name in _ALONG_A_DIMENSION:
            along = named.get("dim", -1 if name == "glu" else None)
            along = [along] if isinstance(along, int) else along or [0]
            first = rows[0].ndim - inner
            is_kept = not others and all(each % rows[0].ndim >= first for each in along)
        else:
            is_kept = torch.Tag.pointwise in func.tags or name in _COPIES
            is_kept &= set(outer) == {inner}
            is_kept &= all(each.shape[: max(0, each.ndim - inner)].numel() == 1 for each in others)
        if rest or not (is_kept and results):
            raise Unproved(f"may mix rows, in {name}")

    def _inner_dimensions(self, tensor: Tensor, name: str) -> int:
        """How many of its last dimensions lie within one row's stretch. The others count rows."""
        shape, strides = tensor.shape, tensor.stride()
        width, rest = divmod(storage_of(tensor).nbytes(), self._count * tensor.element_size())
        lead = next((n for n in range(tensor.ndim + 1) if shape[:n].numel() == self._count), 0)
        reach = sum((n - 1) * step for n, step in zip(shape[lead:], strides[lead:], strict=True))
        is_in_order = all(
            shape[n] == 1 or strides[n] == width * math.prod(shape[n + 1 : lead])
            for n in range(lead)
        )
        is_within = tensor.storage_offset() + reach < width
        if rest or not (lead and is_in_order and is_within and self._is_derived(tensor)):
            raise Unproved(f"may mix rows, in {name}")
        return tensor.ndim - lead

    def _is_derived(self, tensor: Tensor) -> bool:
        return storage_of(tensor) in self._derived

    def _logged(self, value: Any) -> Any:
        return None if any(map(self._is_derived, tensors_in(value))) else described(value, [])


class _Seen(NamedTuple):
    """A module's call: the rows and bytes that it is given, and the elements that it returns."""

    rows: int
    given: int
    returned: int
    proof: Proof


class Surveyor:
    """Finds a model's head and the parts to tile, by trying the proof on each module that runs.

    ``samples`` has, for each block that may get tiles, the block whose proof it shares. With None,
    each has its own.
    """

    def __init__(
        self, model: nn.Module, paths: list[str], samples: Mapping[str, str] | None = None
    ) -> None:
        self._model, self._is_proving, self._is_fused = model, False, False
        # LoRA's layers on a head repeat, so they count as blocks. They are a part of that head.
        self._paths = [path for path in paths if is_composite(model.get_submodule(path))]
        self._single_layers = set(paths) - set(self._paths)
        self._samples = {path: path for path in paths} if samples is None else samples
        self._unproved = set(self._paths) - set(self._samples.values())
        self._proved: dict[str, _Seen] = {}
        self._obstacles: dict[str, str] = {}
        self._after_blocks: dict[str, int] = {}  # The elements that each returned.

    def attach(self, draws: Draws) -> set[str]:
        """Patch the model for a traced pass, which removes the patches again."""
        self._model.register_forward_pre_hook(OwnHook(self._before_model), with_kwargs=True)
        unpatched = {"", *self._single_layers, *(o for path in self._paths for o in _outer(path))}
        for path, module in self._model.named_modules():
            if path not in unpatched and self._unproved.isdisjoint(_outer(path)):
                Patch(module, partial(self._call, path, draws))
        return self._single_layers

    def _before_model(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._is_fused |= torch.is_grad_enabled() and fuses_loss(kwargs)

    def _call(
        self, path: str, draws: Draws, module: nn.Module, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        count = draws.count
        output = forward(*args, **kwargs)
        if self._is_proving or not torch.is_grad_enabled():
            return output
        returned = output.numel() if isinstance(output, Tensor) else 0
        if path in self._paths:
            self._after_blocks.clear()
        else:
            self._after_blocks[path] = returned
        if path in self._unproved:
            return output
        try:
            self._is_proving = True
            if obstacle := obstacle_in(module, args, kwargs) or (draws.count > count and DRAWS):
                raise Unproved(obstacle)
            (rows,) = args
            proof = prove(module, forward, rows)
            self._proved[path] = _Seen(rows.shape[:-1].numel(), rows.nbytes, returned, proof)
        except Unproved as error:
            self._obstacles[path] = str(error)
        except torch.OutOfMemoryError:
            raise
        except Exception:
            self._obstacles[path] = "cannot run on some of the rows alone"
        finally:
            self._is_proving = False
        return output

    def survey(self) -> Splittable:
        proved = {path: seen for path, seen in self._proved.items() if path not in self._obstacles}
        outermost = {
            path: seen for path, seen in proved.items() if proved.keys().isdisjoint(_outer(path))
        }
        parts = {block: _worth_tiling(block, outermost) for block in self._paths}
        rows = [
            outermost[f"{block}.{name}".rstrip(".")].rows
            for block in parts
            for name in parts[block]
        ]
        # Of the modules that return the most, the last to end is the outermost.
        largest = sorted(self._after_blocks, key=self._after_blocks.__getitem__)[::-1]
        head = next((path for path in largest if path in outermost), "")
        obstacle = "no module after the last block treats rows separately" * (not head)
        if largest and largest[0] in self._obstacles:
            obstacle = f"{largest[0]!r} {self._obstacles[largest[0]]}"
        if self._is_fused:
            head, obstacle = "", "the trainer fuses it with the head already"
        return Splittable(
            head,
            outermost[head].rows if head else 0,
            obstacle,
            {
                block: own
                for block in self._paths
                if (own := parts.get(self._samples.get(block, "")))
            },
            min(rows, default=0),
        )


def _outer(path: str) -> list[str]:
    """The paths of the modules that hold a module, without the model's own."""
    return [path[:n] for n, letter in enumerate(path) if letter == "."]


def _worth_tiling(block: str, proved: dict[str, _Seen]) -> tuple[str, ...]:
    """The parts that save the most, as an MLP does, and those that cost little, as a norm does."""
    own = {path: seen for path, seen in proved.items() if f"{path}.".startswith(f"{block}.")}
    most = max((seen.proof.saved for seen in own.values()), default=0)
    return tuple(
        path.removeprefix(block).lstrip(".")
        for path, seen in own.items()
        if 2 * seen.proof.saved >= max(seen.given, most * seen.proof.has_products)
    )

"""Everything that one call of a block could read, kept so that the call can be recomputed."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from copy import copy as shallow_copy
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.pytorch.runtime.attributes import Attributes, Contents
from knaplab.pytorch.runtime.snapshot import Accessor, Snapshot, mapped

_SMALL_BYTES = 4096
_ATTENTION_KERNELS = ("flash", "mem_efficient", "math", "cudnn")


class BlockInputs:
    """A block's arguments, attributes, generators and autocast, from just before its forward pass.

    ``own`` is what the block holds. ``buffers`` names the tensors that it is known to write, which
    are copied.
    """

    def __init__(
        self, own: Attributes, args: Any, kwargs: dict[str, Any], buffers: Collection[str]
    ) -> None:
        leaves: list[tuple[str, Any]] = []
        for name, value in (*enumerate(args), *kwargs.items()):
            mapped(lambda leaf, name=name: leaves.append((f"argument {name}", leaf)), value)  # type: ignore[misc]
        self._state = state = Snapshot(own, Attributes((), leaves))
        self.graph_inputs = {tensor.grad_fn for _, tensor in state.tensors.values()}
        kinds = {"cpu", *(device.type for device in state.accelerators)}
        self._autocasts = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in kinds
        ]
        self._default_device = torch.get_default_device()

        kept: dict[int, Tensor] = {}
        self._copies: list[Tensor] = []  # Every recomputation gets its own copy of these.
        self._shared: list[tuple[str, Tensor, int]] = []
        for key, (name, tensor) in state.tensors.items():
            if tensor.is_inference():
                continue
            if is_copied(name, tensor, buffers):
                kept[key] = _like(tensor, tensor.detach().clone())
                self._copies.append(kept[key])
                continue
            if tensor.grad_fn is not None:  # Its graph would keep an earlier step alive.
                kept[key] = _like(tensor, tensor.detach())
            self._shared.append((name, kept.get(key, tensor), tensor._version))
        if any(hasattr(tensor, "to_local") for _, tensor, _ in self._shared):
            state.with_tensors = list(map(_without_shards, state.with_tensors))
        if kept.keys() - {id(leaf) for _, leaf in leaves}:
            state.swap_tensors(lambda tensor: kept.get(id(tensor), tensor))
        # A copy, as a list that grows later would keep its new tensors alive.
        self._arguments = mapped(lambda leaf: kept.get(id(leaf), leaf), (args, kwargs))
        state.tensors, self._unchanged = {}, reparametrized(own)
        owned = {id(buffer) for _, each in own.modules for buffer in each._buffers.values()}
        self.shared_buffers = {name: t for name, t, _ in self._shared if id(t) in owned}

    def end_forward(self) -> None:
        self._copies += [t for _, t, version in self._shared if self._is_changed(t, version)]
        self._state.forget_unused_generators()
        self._state.add_accessor(_kernel_flags([t for _, t, _ in self._shared if t.is_leaf]))
        self.graph_inputs = set()

    def changed(self) -> list[str]:
        """The names of the uncopied tensors that have been written in place since."""
        return [name for name, tensor, version in self._shared if self._is_changed(tensor, version)]

    def _is_changed(self, tensor: Tensor, version: int) -> bool:
        return tensor._version != version and id(tensor) not in self._unchanged

    def names(self) -> dict[int, str]:
        """By identity, the names of `tensors`."""
        return {id(tensor): name for name, tensor, _ in self._shared}

    def dtypes(self) -> set[torch.dtype]:
        """The dtypes that the block may compute in."""
        autocasts = {dtype for _, dtype, is_enabled in self._autocasts if is_enabled}
        return autocasts | {tensor.dtype for tensor in self.tensors()}

    def tensors(self) -> list[Tensor]:
        """The tensors that are shared with the model, not copied."""
        return [tensor for _, tensor, _ in self._shared]

    def replay(
        self, function: Callable[..., Any], aliases: Mapping[int, Tensor] | None = None
    ) -> Any:
        """Call a function on the arguments, in the forward pass's state, and undo its side effects.

        ``aliases`` replace the tensors with those identities.
        """
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            for kind, dtype, enabled in self._autocasts:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            if torch.get_default_device() != self._default_device:
                stack.enter_context(self._default_device)
            scratch = {id(tensor): _scratch(tensor) for tensor in self._copies}
            scratch |= aliases or {}
            state = shallow_copy(self._state)
            if scratch:
                state.swap_tensors(lambda tensor: scratch.get(id(tensor), tensor))
            args, kwargs = mapped(lambda leaf: scratch.get(id(leaf), leaf), self._arguments)
            return state.run(lambda: function(*args, **kwargs))


def is_copied(name: str, tensor: Tensor, buffers: Collection[str]) -> bool:
    """Whether a tensor is copied before the forward pass, in case something writes to it."""
    # Batch norm writes to its statistics without raising their version counters.
    if name in buffers or name.endswith(("running_mean", "running_var")):
        return True
    is_attribute = "[" not in name and not name.startswith("argument ")
    return (
        is_attribute
        and type(tensor) is Tensor
        and not tensor.requires_grad
        and tensor.layout == torch.strided
        and tensor.nbytes <= _SMALL_BYTES
    )


def reparametrized(block: Attributes) -> set[int]:
    """The identities of the weights that peft overwrites with themselves in every call."""
    wrappers: list[Any] = [m for _, m in block.modules if type(m).__name__ == "ParamWrapper"]
    return {id(each.get_param()) for each in wrappers}


@contextmanager
def no_autocast_cache() -> Iterator[None]:
    """Turn off autocast's cache: its casts would outlive the block, and change what it saves."""
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        yield
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _like(tensor: Tensor, data: Tensor) -> Tensor:
    if type(tensor) is nn.Parameter:
        return nn.Parameter(data, tensor.requires_grad)
    if type(tensor) is Tensor:
        vars(data).update(vars(tensor))
    return data.requires_grad_(tensor.requires_grad)


def _scratch(tensor: Tensor) -> Tensor:
    if type(tensor) is nn.Parameter:
        return _like(tensor, tensor.detach().clone())
    return tensor.clone()


def _without_shards(contents: Contents) -> Contents:
    """FSDP2 moves weights in and out of some tables, and must find them as it left them."""
    pairs = zip(contents.containers, contents.copies, strict=True)
    return Contents([live for live, copy in pairs if not _holds_shards(copy)])


def _holds_shards(content: Any) -> bool:
    return isinstance(content, dict) and any(
        isinstance(value, nn.Parameter) and hasattr(value, "to_local") for value in content.values()
    )


def _kernel_flags(leaves: list[Tensor]) -> Accessor:
    """The flags that decide which kernels run and what they save. peft toggles requires_grad."""
    cuda = torch.backends.cuda

    def read() -> Any:
        kernels = [getattr(cuda, f"{name}_sdp_enabled")() for name in _ATTENTION_KERNELS]
        return torch.get_default_dtype(), kernels, [leaf.requires_grad for leaf in leaves]

    def write(switches: Any) -> None:
        if switches == read():
            return
        dtype, kernels, flags = switches
        torch.set_default_dtype(dtype)
        for name, is_enabled in zip(_ATTENTION_KERNELS, kernels, strict=True):
            getattr(cuda, f"enable_{name}_sdp")(is_enabled)
        for leaf, flag in zip(leaves, flags, strict=True):
            leaf.requires_grad_(flag)

    return Accessor(read, write)

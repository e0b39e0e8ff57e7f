"""Private details of eager mode: pytrees, modules, operator schemas, autograd and FSDP2."""

import dataclasses
import gc
import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple, cast

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

_DEEPEST, _LONGEST = 8, 1000  # Beyond these, an argument holds a data set or the whole program.
# FSDP2, DDP and quantized layers add these to a real step, around results that count already.
_WRAPPERS_NODES = ("RegisterPostBackward", "_DDPSink", "ToCopy")


def leaves_in(tree: Any) -> list[Any]:
    """The values inside nested tuples, lists, dicts and Hugging Face outputs."""
    return tree_leaves(tree)


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors among the leaves, and those inside dataclasses and mappings of any class."""
    return _tensors_in(tree, _fields_of, set())


def tensors_held_by(tree: Any) -> list[torch.Tensor]:
    """The tensors among the leaves, and those inside objects of any class but modules."""
    return _tensors_in(tree, _attributes_of, set())


def _tensors_in(
    tree: Any, parts_of: Callable[[Any], list[Any]], entered: set[int], depth: int = 0
) -> list[torch.Tensor]:
    tensors = []
    for leaf in tree_leaves(tree):
        if isinstance(leaf, torch.Tensor):
            tensors.append(leaf)
        elif depth < _DEEPEST and id(leaf) not in entered and (parts := parts_of(leaf)):
            entered.add(id(leaf))
            tensors += _tensors_in(parts, parts_of, entered, depth + 1)
    return tensors


def _fields_of(value: Any) -> list[Any]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, each.name, None) for each in dataclasses.fields(value)]
    return list(value.values()) if isinstance(value, Mapping) else []


def _attributes_of(value: Any) -> list[Any]:
    if callable(value) or isinstance(value, ModuleType):
        return []
    parts = gc.get_referents(value)  # Its attributes, slots and items.
    parts = [each for part in parts for each in (part.values() if type(part) is dict else [part])]
    return [each for each in parts if type(each) not in (list, dict) or len(each) <= _LONGEST]


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], tree: Any) -> Any:
    """Copy a nested structure with each tensor replaced."""
    return tree_map_only(torch.Tensor, function, tree)


def tensor_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """The dicts in which a module keeps its parameters, buffers and other attributes."""
    return [module._parameters, module._buffers, vars(module)]


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """Unwrap a model from `torch.compile`, whose backend would override ours."""
    return getattr(model, "_orig_mod", model)


def compiled_in(model: nn.Module) -> list[str]:
    """The paths of the submodules that `torch.compile` has wrapped, or compiled in place."""
    return [
        path
        for path, module in model.named_modules()
        if path and (path.endswith("_orig_mod") or module._compiled_call_impl is not None)
    ]


def hook_tables(module: torch.nn.Module) -> list[dict[int, Any]]:
    """The dicts in which a module keeps its forward hooks."""
    return [module._forward_pre_hooks, module._forward_hooks]


def set_global_hook(owner: object, hook: Callable[..., None] | None) -> None:
    """Set or remove an owner's forward hook for all modules. It is given their keywords too.

    PyTorch's own function takes a new key each time, for which compiled code would be recompiled.
    """
    tables, key = cast(Any, nn.modules.module), -id(owner)
    if hook:
        tables._global_forward_hooks_with_kwargs[key] = True
        tables._global_forward_hooks[key] = hook
    else:
        tables._global_forward_hooks.pop(key, None)
        tables._global_forward_hooks_with_kwargs.pop(key, None)


@contextmanager
def without_saved_tensors_hooks() -> Iterator[None]:
    """Set aside the hooks for saved tensors, all of which `torch.func` refuses."""
    autograd, hooks = cast(Any, torch._C._autograd), []
    try:
        while pair := autograd._top_saved_tensors_default_hooks(True):
            hooks.append(pair)
            autograd._pop_saved_tensors_default_hooks()
        yield
    finally:
        for pair in reversed(hooks):
            autograd._push_saved_tensors_default_hooks(*pair)


def named_arguments(operator: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """The explicit arguments of a call of an operator, by name."""
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | dict(kwargs)


@cache
def written_arguments(operator: Any) -> list[str]:
    """The names of the arguments that an operator writes to."""
    arguments = operator._schema.arguments
    return [each.name for each in arguments if each.alias_info and each.alias_info.is_write]


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def running_backward() -> int | None:
    """The id of the backward pass that this thread is running, if any."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def backward_roots() -> Sequence[Any]:
    """What the running backward pass started from. Only a CPU's pass runs in the calling thread."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name != "_engine_run_backward":
        frame = frame.f_back
    return frame.f_locals["t_outputs"] if frame else ()


def next_node_number() -> int:
    """The number of this thread's next autograd node. They count up."""
    return torch._C._autograd._get_sequence_nr()


def result_sizes(nodes: Iterable[Any], numbers: range) -> list[int]:
    """The elements of each result, scalars apart, of the autograd nodes with those numbers."""
    return [
        math.prod(shape)
        for node in nodes
        if node._sequence_nr() in numbers and not node.name().startswith(_WRAPPERS_NODES)
        for result in node._input_metadata
        if not result.is_nested_tensor and (shape := result.shape)
    ]


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_replica(module: nn.Module) -> bool:
    """Whether DataParallel made this module."""
    return "_is_replica" in vars(module)


class Sharding(NamedTuple):
    """How FSDP2 runs a model, as in `Loop`. ``dtype`` is that of gathered weights, if it is set."""

    shards: int
    is_unsynced: bool
    stays_gathered: bool
    dtype: torch.dtype | None


def sharding_of(modules: list[nn.Module], blocks: Sequence[str] = ()) -> Sharding:
    """Read FSDP2's settings from a model's modules, of which the model itself is the first.

    Weights outside ``blocks`` always count as gathered, since accelerate keeps a head's so.
    """
    groups = [(group, module) for module in modules for group in _parameter_groups(module)]
    dtypes = (group.mp_policy.param_dtype for group, _ in groups)
    gathered = [module for group, module in groups if not _reshards(group)]
    gathered = [module for module in gathered if module is not modules[0]]
    named = dict(modules[0].named_modules()) if gathered else {}
    in_blocks = {module for path in blocks if path in named for module in named[path].modules()}
    return Sharding(
        max((getattr(group.mesh_info, "shard_mesh_size", 1) for group, _ in groups), default=1),
        any(not group.reduce_grads for group, _ in groups),
        any(not in_blocks.isdisjoint(module.modules()) for module in gathered),
        next(filter(None, dtypes), None),
    )


def _parameter_groups(module: nn.Module) -> list[Any]:
    """The sets of weights that FSDP2 gathers for a module. PyTorch 2.11 has at most one."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return []
    state = cast(Any, module)._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def _reshards(group: Any) -> bool:
    return bool(group.reshard_after_backward and group.post_forward_mesh_info == group.mesh_info)


def is_profiling() -> bool:
    """Whether a profiler is running. Only one can."""
    return bool(torch._C._autograd._profiler_enabled())


def cpu_allocations(run: Callable[[], object]) -> list[int]:
    """The bytes of each allocation (positive) and release (negative) in a call, in order."""
    # The newer profiler writes to stderr each time that it starts and stops.
    profiler, autograd = torch._C._profiler, cast(Any, torch._C._autograd)
    only_memory = False, True, False, False, False
    state, experimental = profiler.ProfilerState.CPU, profiler._ExperimentalConfig()
    autograd._enable_profiler_legacy(profiler.ProfilerConfig(state, *only_memory, experimental))
    try:
        run()
    finally:
        threads = autograd._disable_profiler_legacy()
    events = [e for thread in threads for e in thread if e.kind() == "memory_alloc"]
    return [event.cpu_memory_usage() for event in sorted(events, key=lambda e: e.start_us())]

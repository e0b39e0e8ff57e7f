"""Read a step's signature from a model and its arguments."""

import dataclasses
import inspect
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.peak.checkpoints.signature import (
    MODE,
    TRAINED,
    USUAL,
    WRAPPER,
    Dropouts,
    Shapes,
    StepSignature,
    checksum,
    gathered_in,
    operator_settings,
)
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.peak.checkpoints.trace import digest_from
from knaplab.pytorch import gpu
from knaplab.pytorch.huggingface import arguments_that_count, attention_of
from knaplab.pytorch.private.eager import leaves_in, sharding_of, tensor_tables, tensors_in
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.blocks import class_lines

_LONGEST_VALUE = 40
_WRAPPED = "a wrapper around forward (accelerate's makes the outputs float32)"


def signature_of(
    modules: list[nn.Module], batch: Batch, loop: Loop, paths: list[str]
) -> StepSignature:
    """Describe a step. ``modules`` are the model's, itself first, and ``paths`` its blocks'.

    Autocast is left out, because a model may enter it inside ``forward``.
    """
    model, parameters, sharding = modules[0], parameters_in(modules), sharding_of(modules, paths)
    loop = loop._replace(
        shards=sharding.shards,
        is_unsynced=sharding.is_unsynced or loop.is_unsynced,
        stays_gathered=sharding.stays_gathered or loop.stays_gathered,
    )
    kernels = "cuda" if batch.as_gpu else gpu.kernels_on(gpu.home_of(parameters))
    settings = {
        MODE: _mode(modules, batch.keeps_mode),
        **weight_settings(modules, parameters, is_sharded=sharding.shards > 1),
        **operator_settings(kernels, attention_of(model), dropouts_in(modules)),
        WRAPPER: _WRAPPED if "forward" in vars(model) else USUAL[WRAPPER],
        **batch.settings(),
        **gathered_in(_name(sharding.dtype or "")),
    }
    named = dict(_flattened(arguments_that_count(model, _by_name(model, batch))))
    arguments = {name: _kind(value) for name, value in named.items() if value is not None}
    values = {name: words for name, value in named.items() if (words := _value(value))}
    shapes = shapes_in((), named)
    return StepSignature(shapes, arguments, values, settings, loop, has_own_loss=batch.has_own_loss)


def shapes_in(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Shapes:
    """The shape of each tensor among some arguments, by its position or keyword."""
    shapes = {}
    for name, value in (*enumerate(args), *kwargs.items()):
        tensors = [value] if isinstance(value, Tensor) else tensors_in(value)
        for number, tensor in enumerate(tensors):
            if tensor.ndim:
                shapes[f"{name}[{number}]" if number else str(name)] = tuple(tensor.shape)
    return shapes


def digest_of(model: nn.Module, attention: str | None = None) -> str:
    """Hash a model's module paths and classes, and its attention implementation."""
    return digest_from(class_lines(model), attention or attention_of(model))


def autocast_of(kernels: str) -> str:
    """Autocast's dtype on a kind of device, or "" if it is off."""
    return _name(torch.get_autocast_dtype(kernels)) if torch.is_autocast_enabled(kernels) else ""


def weights_dtype_of(model: nn.Module) -> str:
    """The dtype of most of a model's floating-point weights, once FSDP2 has gathered them."""
    counts = Counter({torch.float32: 0})
    for weight in model.parameters():
        counts[weight.dtype] += weight.numel() * weight.is_floating_point()
    return _name(sharding_of(list(model.modules())).dtype or counts.most_common(1)[0][0])


def parameters_in(modules: list[nn.Module]) -> list[Tensor]:
    """List the modules' parameters. It runs on every step, and `parameters()` is too slow."""
    tables = (tensor_tables(module)[0] for module in modules)
    return list({id(p): p for table in tables for p in table.values() if p is not None}.values())


def dropouts_in(modules: list[nn.Module]) -> Dropouts:
    return [
        (number, name)
        for number, module in enumerate(modules)
        for name, value in vars(module).items()
        if type(value) is float and value and (name == "p" or "drop" in name)
    ]


def weight_settings(
    modules: list[nn.Module], parameters: list[Tensor], *, is_sharded: bool
) -> dict[str, str]:
    """Word a model's weights, and which of them are trained."""
    sizes, trains = [p.numel() for p in parameters], [p.requires_grad for p in parameters]
    trained = sum(size for size, is_trained in zip(sizes, trains, strict=True) if is_trained)
    # FSDP2 changes a weight's dtype as it gathers it.
    dtypes = ["sharded"] if is_sharded else sorted(map(_name, {p.dtype for p in parameters}))
    return {
        "weights": f"{sum(sizes):,} {' and '.join(dtypes)} weights in {len(modules):,} modules",
        TRAINED: f"{trained:,} trained parameters (set {checksum(trains)})",
    }


def _mode(modules: list[nn.Module], keeps_mode: bool) -> str:
    modes = [module.training or not (keeps_mode or modules[0].training) for module in modules]
    mode = USUAL[MODE] if modes[0] else "evaluation mode, as after eval()"
    if others := modes.count(not modes[0]):
        mode += f" with {others} modules in the other mode (set {checksum(modes)})"
    return mode


def _by_name(model: nn.Module, batch: Batch) -> dict[str, Any]:
    """A call's arguments, without those that have their default value."""
    names, defaults = _parameters_of(type(model).forward)
    given = {names[n] if n < len(names) else str(n): value for n, value in enumerate(batch.args)}
    return {
        name: value
        for name, value in (given | batch.kwargs).items()
        if not (type(value) is type(defaults.get(name)) and value == defaults.get(name))
    }


@cache
def _parameters_of(forward: Any) -> tuple[list[str], dict[str, Any]]:
    """The names of the positional parameters, and the defaults that are simple values."""
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return (
        [each.name for each in parameters if each.kind < each.VAR_POSITIONAL],
        {
            each.name: each.default
            for each in parameters
            if isinstance(each.default, int | float | str)
        },
    )


def _flattened(named: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield arguments by name. Each entry of a dict or a dataclass counts as one of its own."""
    for key, value in named.items():
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = {each.name: getattr(value, each.name) for each in dataclasses.fields(value)}
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        gradient = " that needs a gradient" if value.requires_grad else ""
        return f"a {value.ndim}-D {_name(value.dtype)} tensor{gradient}"
    if isinstance(value, list | tuple):
        leaves = leaves_in(value)
        # A list of numbers or text, such as the rows' names, may be as long as it likes.
        count = sum(isinstance(leaf, Tensor) for leaf in leaves)
        kinds = sorted({_kind(leaf) for leaf in leaves if not isinstance(leaf, list | tuple)})
        return f"a list with {count} tensors ({', '.join(kinds)})"
    if isinstance(value, bool | Enum):
        return str(value)
    if isinstance(value, numbers.Real):
        return "a number" if value else "0"
    return "text" if isinstance(value, str) else f"a {type(value).__name__}"


def _value(value: Any) -> str:
    """Word a number, a text or a list of those. Any other value gives ""."""
    leaves = leaves_in(value) if isinstance(value, list | tuple) else [value]
    words = ", ".join(
        repr(leaf)
        for leaf in leaves
        if isinstance(leaf, numbers.Real | str) and not isinstance(leaf, bool)
    )
    return words if len(words) <= _LONGEST_VALUE else f"a long value ({checksum(words)})"


def _name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")

"""The memory of any optimizer, from trials of a copy of it on small tensors."""

import copy
import math
import warnings
from collections import Counter, defaultdict
from typing import Any, NamedTuple

import torch
from torch import nn

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.peak.checkpoints.device import LEAST_PAGED, OPTIMIZERS, Optimizer, optimizer_named
from knaplab.pytorch import gpu
from knaplab.pytorch.measuring import keeping_random_state, peak_of
from knaplab.pytorch.private.eager import tensors_in

_MOST_ELEMENTS, _MANY = 2**18, 8
_WRAPPED_IN = ("optimizer", "optim")  # By trainers, and by ZeroRedundancyOptimizer.
_LBFGS_VECTORS = 4  # Beside its history: the direction, two gradients and a difference.


class _Kind(NamedTuple):
    """Parameters that an optimizer treats alike. ``options`` are their own, in bitsandbytes."""

    group: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    options: tuple[tuple[str, Any], ...]

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


def optimizer_of(optimizer: Any, model: nn.Module) -> Optimizer:
    """Measure an optimizer, or look it up by name. Its own state and parameters are not touched."""
    if isinstance(optimizer, str):
        return _named(optimizer_named(optimizer), model)
    if isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer):
        optimizer = optimizer([each for each in model.parameters() if each.requires_grad])  # type: ignore[call-arg]
    for name in _WRAPPED_IN:
        while isinstance(getattr(optimizer, name, None), torch.optim.Optimizer):
            optimizer = getattr(optimizer, name)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InvalidProblem(
            f"optimizer is {optimizer!r:.60}: give a torch.optim.Optimizer, or one of the names "
            f"{', '.join(OPTIMIZERS)}."
        )
    label = type(optimizer).__name__
    if isinstance(optimizer, torch.optim.LBFGS):  # Its state grows over many steps.
        state = 2 * optimizer.defaults["history_size"] + _LBFGS_VECTORS
        return Optimizer(label, state, _LBFGS_VECTORS, 0, is_batched=True)
    try:
        return _measured(optimizer, label)
    except torch.OutOfMemoryError as error:
        raise OutOfMemory(
            f"The GPU has no room for a trial step of {label} on one tensor of each shape: "
            f"{error!s:.300}"
        ) from None
    except Exception as error:
        raise InvalidProblem(
            f"A trial step of {label} failed ({error!r:.200}), so its memory is unknown: give "
            f"optimizer= the name of one like it, from {', '.join(OPTIMIZERS)}."
        ) from error


def _named(optimizer: Optimizer, model: nn.Module) -> Optimizer:
    """Refine a named optimizer for a model: Adafactor's state follows from the weights' shapes."""
    if optimizer is not OPTIMIZERS["adafactor"]:
        return optimizer
    shapes = (each.shape for each in model.parameters() if each.requires_grad)
    numbers = sum(s[:-2].numel() * sum(s[-2:]) if len(s) > 1 else s.numel() for s in shapes)
    return optimizer._replace(measured_state=numbers * torch.float32.itemsize)


def _measured(optimizer: torch.optim.Optimizer, label: str) -> Optimizer:
    kinds = Counter(
        _Kind(number, each.shape, each.dtype, each.device, _options_of(optimizer, number, place))
        for number, group in enumerate(optimizer.param_groups)
        for place, each in enumerate(group["params"])
        if each.requires_grad and each.numel()
    )
    state = 0.0
    for kind, count in kinds.items():
        is_paged = getattr(optimizer, "is_paged", False) and (
            kind.device.type == "meta" or gpu.is_gpu(kind.device)
        )
        if not (is_paged and kind.shape.numel() >= LEAST_PAGED):
            state += count * kind.nbytes * _OptimizerTrial(optimizer, kind, 1).state()
    largest = {kind.group: kind for kind in sorted(kinds, key=lambda kind: kind.nbytes)}
    # The largest parameter of all sets the peak of a step that takes them in turn.
    most = max((kind.nbytes for kind in kinds), default=1)
    together = one_by_one = 0.0
    for kind in largest.values():
        one, many = (_OptimizerTrial(optimizer, kind, count).temporaries() for count in (1, _MANY))
        if many > 2 * one + 1:
            together = max(together, many / _MANY)
        one_by_one = max(one_by_one, one * kind.nbytes / most)
    return Optimizer(
        label, 0, together, one_by_one, is_batched=together > 0, measured_state=math.ceil(state)
    )


def _options_of(optimizer: Any, group: int, place: int) -> tuple[tuple[str, Any], ...]:
    if not hasattr(optimizer, "mng"):
        return ()
    manager, parameter = optimizer.mng, optimizer.param_groups[group]["params"][place]
    options = manager.index2config.get((group, place), {}) | manager.pid2config.get(
        id(parameter), {}
    )
    for module, name, own in manager.module_weight_config_triple:
        options |= own if getattr(module, name) is parameter else {}
    return tuple(options.items())


class _OptimizerTrial:
    """A copy of an optimizer that has taken one step. Its figures are in copies of a parameter."""

    def __init__(self, optimizer: Any, kind: _Kind, count: int) -> None:
        self._device = torch.device("cpu") if kind.device.type == "meta" else kind.device
        ones = torch.ones(_shrunk(kind.shape), dtype=kind.dtype, device=self._device)
        self._parameters = [nn.Parameter(ones.clone()) for _ in range(count)]
        for each in self._parameters:
            each.grad = ones.to_sparse(1) if isinstance(optimizer, torch.optim.SparseAdam) else ones
        self._copy = _copy_for(optimizer, kind, self._parameters)
        self._step()

    def _step(self) -> None:
        with keeping_random_state(self._device), warnings.catch_warnings(action="ignore"):
            self._copy.step()

    def state(self) -> float:
        parameter = self._parameters[0]
        # bitsandbytes's tables of quantised values are shared by all parameters.
        own = [value for name, value in self._copy.state[parameter].items() if "qmap" not in name]
        return sum(each.nbytes for each in tensors_in(own) if each.ndim) / parameter.nbytes

    def temporaries(self) -> float:
        return math.ceil(100 * peak_of(self._step, self._device) / self._parameters[0].nbytes) / 100


def _shrunk(shape: torch.Size) -> list[int]:
    """Halve the longest side until the tensor is small. A factored state then counts too high."""
    sides = list(shape)
    while math.prod(sides) > _MOST_ELEMENTS:
        sides[sides.index(max(sides))] //= 2
    return sides


def _copy_for(optimizer: Any, kind: _Kind, parameters: list[nn.Parameter]) -> Any:
    """A copy with other parameters and no state, and without hooks or a scheduler's wrapper."""
    group = optimizer.param_groups[kind.group] | {"params": parameters}
    is_default = group.get("foreach", False) is None and not group.get("fused")
    if is_default and kind.device.type == "meta" and type(optimizer) is not torch.optim.Adafactor:
        group["foreach"] = True  # As on a GPU, where the model will probably go.
    instead: dict[int, Any] = {id(p): p.new_empty(0) for p in tensors_in(optimizer.param_groups)}
    instead |= {id(optimizer.param_groups): [group], id(optimizer.state): defaultdict(dict)}
    if hasattr(optimizer, "mng"):  # bitsandbytes's managers are global, and hold whole modules.
        instead[id(optimizer.page_mng)] = None
        manager = instead[id(optimizer.mng)] = copy.copy(optimizer.mng)
        manager.initialize()
        manager.pid2config = {id(each): dict(kind.options) for each in parameters}
    own = {k: v for k, v in vars(optimizer).items() if k != "step" and not k.endswith("_hooks")}
    made = object.__new__(type(optimizer))
    vars(made).update(copy.deepcopy(own, instead), is_paged=False)
    torch.optim.Optimizer.__setstate__(made, {})  # It adds empty tables of hooks.
    if callable(getattr(made, "train", None)):  # Schedule-free optimizers step only in this mode.
        made.train()
    return made

"""The memory of any optimizer, from a trial on a few small tensors."""

import copy
import math
from collections import defaultdict

import torch
from torch import nn

from knaplab.errors import InvalidProblem
from knaplab.peak.checkpoints.device import OPTIMIZERS, Optimizer, optimizer_named
from knaplab.pytorch.measuring import keeping_random_state, peak_of
from knaplab.pytorch.private.tensors import tensors_in

_SIDE, _MANY = 128, 8


def optimizer_of(optimizer: object) -> Optimizer:
    """An optimizer's own state and parameters are not touched."""
    if isinstance(optimizer, str):
        return optimizer_named(optimizer)
    if isinstance(optimizer, type) and issubclass(optimizer, torch.optim.Optimizer):
        optimizer = optimizer([nn.Parameter(torch.zeros(1))])  # type: ignore[call-arg]
    while not isinstance(optimizer, str) and hasattr(optimizer, "optimizer"):  # Trainers wrap it.
        optimizer = optimizer.optimizer
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InvalidProblem(
            f"optimizer is {optimizer!r:.60}: give a torch.optim.Optimizer, or one of the names "
            f"{', '.join(OPTIMIZERS)}."
        )
    try:
        trials = [
            [_trial(optimizer, group, n) for n in (1, _MANY)] for group in optimizer.param_groups
        ]
    except Exception as error:
        raise InvalidProblem(
            f"A trial step of {type(optimizer).__name__} failed ({error}), "
            "so its memory is unknown: "
            f"give the name of one like it, from {', '.join(OPTIMIZERS)}."
        ) from error
    (state, one), (_, many) = max(trials)
    if many > one + 2:
        return Optimizer(type(optimizer).__name__, state, many / _MANY, 0, is_batched=True)
    return Optimizer(type(optimizer).__name__, state, 0, one, is_batched=False)


def _trial(
    optimizer: torch.optim.Optimizer, group: dict[str, object], count: int
) -> tuple[float, float]:
    """The state for each parameter, and a step's temporaries, in copies of one parameter."""
    like = tensors_in(group["params"])[0]
    device = torch.device("cpu") if like.is_meta else like.device
    parameters = [
        nn.Parameter(torch.ones(_SIDE, _SIDE, dtype=like.dtype, device=device))
        for _ in range(count)
    ]
    for parameter in parameters:
        parameter.grad = torch.ones_like(parameter)
    trial = copy.copy(optimizer)  # As in pickling, this leaves out hooks and a scheduler's wrapper.
    trial.state, trial.param_groups = defaultdict(dict), [group | {"params": parameters}]
    with keeping_random_state(device):
        trial.step()
        temporary = peak_of(trial.step, device)
    size = parameters[0].nbytes
    state = sum(tensor.nbytes for tensor in tensors_in(trial.state[parameters[0]]) if tensor.ndim)
    return state / size, math.ceil(100 * temporary / size) / 100

"""What autograd's engine is doing at this moment, and whether DataParallel made a module."""

import torch
from torch import nn


def running_backward() -> int | None:
    """The number of the backward pass that this thread is in."""
    number = torch._C._current_graph_task_id()
    return None if number < 0 else number


def retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_replica(module: nn.Module) -> bool:
    return "_is_replica" in vars(module)

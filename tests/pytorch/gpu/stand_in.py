"""A stand-in GPU: inside `standing_in`, a run on the CPU takes the branches that CUDA would."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from knaplab.pytorch import gpu
from tests.pytorch.gpu import allocator
from tests.pytorch.gpu.card import Card


@contextmanager
def standing_in(name="H100", **memory):
    """Make the CPU a "T4" or an "H100", and yield its `Card`, which ``memory`` sets up.

    Only the tensors that are made inside are on the card, so build the model there.
    """
    with ExitStack() as stack:
        card = Card(stack.enter_context(allocator.counting()), name, **memory)
        stack.enter_context(patch.object(gpu, "is_gpu", lambda device: device.type == "cpu"))
        for function in Card.FUNCTIONS:
            for module in (torch.cuda, torch.cuda.memory):
                if hasattr(module, function):
                    stack.enter_context(patch.object(module, function, _counted(card, function)))
        yield card


def _counted(card, name):
    def function(*args, **kwargs):
        card.calls[name] += 1
        return getattr(card, name)(*args, **kwargs)

    return function

"""A stand-in GPU: inside `standing_in`, a run on the CPU takes the branches that CUDA would."""

import warnings
from contextlib import ExitStack, contextmanager
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import torch

from knaplab.pytorch import gpu
from knaplab.pytorch.runtime import sketches
from tests.pytorch.gpu import allocator, attention, autocast, backward_thread, libraries, operators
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
        stack.enter_context(_cudas_operators(card))
        stack.enter_context(backward_thread.installed())
        stack.enter_context(_sketches_on_the_card(card))
        for each in libraries.patches(card):
            stack.enter_context(each)
        yield card


@contextmanager
def _cudas_operators(card):
    order = torch._C._get_sdp_priority_order()
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # That kernels are overridden.
            attention.register(library, card)
            autocast.register(library)
            operators.register(library, card)
        torch._C._set_sdp_priority_order(attention.PRIORITY)
        try:
            yield
        finally:
            torch._C._set_sdp_priority_order(order)


@contextmanager
def _sketches_on_the_card(card):
    """They take its memory until they are copied to the host, and reading them waits for that."""
    copy = sketches.Sketches._copy_to_host
    event = SimpleNamespace(synchronize=lambda: card.calls.update(["wait for a copy"]))
    stream = SimpleNamespace(record_event=lambda: event)

    def copy_to_host(self):
        _stacked = torch.stack([self._rows[number] for number in self._on_a_gpu])
        with allocator.uncounted():
            copy(self)

    with (
        patch.object(sketches, "_is_on_a_gpu", lambda _: True),
        patch.object(sketches, "_weights", cache(sketches._weights.__wrapped__)),
        patch.object(sketches.Sketches, "_copy_to_host", copy_to_host),
        patch.object(torch.accelerator, "current_stream", lambda _: stream),
    ):
        yield


def _counted(card, name):
    def function(*args, **kwargs):
        card.calls[name] += 1
        return getattr(card, name)(*args, **kwargs)

    return function

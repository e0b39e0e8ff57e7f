"""Real steps, and what must be the same after them."""

import copy
import warnings
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch
from torch import nn

import knaplab.pytorch as kt
from knaplab import PlanWarning
from knaplab.peak.checkpoints import prices
from knaplab.pytorch.measuring import loss_of
from knaplab.pytorch.small_models import build

small = partial(build, width=64, batch=2, tokens=96, layers=4)


@contextmanager
def told(*patterns):
    """Expect exactly these warnings, in this order, and each as a `PlanWarning`."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    ours = [each for each in caught if each.category is PlanWarning or "knaplab" in each.filename]
    assert len(ours) == len(patterns), [str(each.message) for each in ours]
    for each, pattern in zip(ours, patterns, strict=True):
        assert pytest.RaisesExc(PlanWarning, match=pattern).matches(each.message), each.message


def call(model, batch):
    return model(**batch) if isinstance(batch, dict) else model(batch)


def peak(model, batch, accumulate=True, around=nullcontext):
    def step():
        with around():
            return call(model, batch)

    return kt.measure_peak(step, accumulate=accumulate)


def train(model, batch, around=nullcontext):
    torch.manual_seed(1)
    model.zero_grad()
    with around():
        loss = loss_of(call(model, batch))
    loss.backward()
    gradients = {name: p.grad for name, p in model.named_parameters()}
    return loss.detach(), gradients, dict(model.named_buffers()), torch.get_rng_state()


def assert_trains_alike(model, eager, batch, around=nullcontext):
    torch.testing.assert_close(train(model, batch, around), train(eager, batch, around))


def saving_at_no_cost():
    """Let tiny models get selective checkpoints, which pay only at real sizes."""
    return patch.multiple(prices, SELECTIVE_OPERATOR=0, ITEM=0, ITEM_OPERATOR=0)


def planned_midway(model, batch, share=0.5, **options):
    """Set a plan between the lowest peak and no checkpoints. Return it, and the model as it was."""
    eager = copy.deepcopy(model)
    with saving_at_no_cost():
        lowest = kt.checkpoint(model, batch, peak="min", **options)
        limit = lowest.limit + share * (lowest.peak_without_checkpoints - lowest.limit)
        return kt.checkpoint(model, batch, peak=int(limit), **options), eager


def perceptron(layers=6, width=64, inside=nn.GELU):
    torch.manual_seed(0)
    blocks = [
        nn.Sequential(nn.Linear(width, 4 * width), inside(), nn.Linear(4 * width, width))
        for _ in range(layers)
    ]
    return nn.Sequential(*blocks), torch.randn(512, width)


def distilgpt2():
    import transformers

    try:
        return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError:
        pytest.skip("the Hugging Face Hub cannot be reached")

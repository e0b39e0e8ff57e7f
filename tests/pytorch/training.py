"""Real steps, and what must be the same after them."""

import copy
from contextlib import nullcontext

import torch
from torch import nn

import knaplab.pytorch as kt
from knaplab.pytorch.measuring import loss_of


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


def planned_midway(model, batch, share=0.5, **options):
    """Set a plan between the lowest peak and no checkpoints. Return it, and the model as it was."""
    eager = copy.deepcopy(model)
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

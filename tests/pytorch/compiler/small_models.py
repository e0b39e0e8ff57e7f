"""Tiny models, and a training step whose results can be compared."""

import copy

import torch
import torch.nn.functional as F
from torch import nn


def mlp(width=16, depth=3):
    torch.manual_seed(0)
    layers = [layer for _ in range(depth) for layer in (nn.Linear(width, width), nn.GELU())]
    return nn.Sequential(*layers), torch.randn(64, width)


def convnet():
    torch.manual_seed(0)
    blocks = [(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(3)]
    return nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(4, 4, 8, 8)


class Transformer(nn.Module):
    """One block that returns its dropout masks, and can be made to use given ones.

    Inductor draws other numbers than eager mode, so equal seeds are not enough to compare them.
    """

    def __init__(self, width=8):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x, masks=None):
        drawn = []

        def drop(values):
            kept = F.dropout(values, 0.5) if masks is None else values * masks[len(drawn)] * 2
            drawn.append(kept != 0)
            return kept

        query, key, value = self.qkv(x).chunk(3, dim=-1)
        x = x + drop((query @ key.mT / 8).softmax(dim=-1)) @ value
        x = x + drop(self.down(self.up(x).tanh()))
        return x.square().mean(), drawn


def transformer():
    torch.manual_seed(0)
    return Transformer(), torch.randn(4, 8, 8)


class Broken(nn.Module):
    """Two graphs, the second twice as deep."""

    def __init__(self):
        super().__init__()
        self.first, self.second = mlp(depth=2)[0], mlp(depth=4)[0]

    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)


def results(model, loss):
    model.zero_grad()
    loss.backward()
    return [loss.detach(), *(p.grad.clone() for p in model.parameters()), *model.buffers()]


def assert_matches_eager(model, step, x):
    """Compare the loss, the gradients and the buffers after one step from the same seed."""
    twin = copy.deepcopy(model)
    torch.manual_seed(1)
    expected = results(twin, twin(x).square().mean())
    torch.manual_seed(1)
    torch.testing.assert_close(results(model, step(x).square().mean()), expected)


def assert_keeps_masks(model, step, x):
    """Compare with an eager step that uses the masks of the compiled forward pass."""
    loss, masks = step(x)
    assert all(0.3 < mask.float().mean() < 0.7 for mask in masks)
    compiled = results(model, loss)
    torch.testing.assert_close(compiled, results(model, model(x, masks)[0]))


def saved_bytes(model, step, x):
    """Count what autograd really holds after a forward pass, without parameters and the input."""
    storages = {}

    def count(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        step(x)
    given = {t.untyped_storage().data_ptr() for t in (x, *model.parameters(), *model.buffers())}
    return sum(storage.nbytes() for address, storage in storages.items() if address not in given)

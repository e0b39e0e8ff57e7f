"""A home-made language model, and checks that a plan with chunks or tiles changes nothing."""

import copy
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

import knaplab.pytorch as kt
from tests.pytorch.training import peak, train

WORDS, WIDTH = 600, 32
# For gpt(tokens=512).
SAMPLE = Path(__file__).parents[2] / "peak/checkpoints/samples/sample_plan_3.json"


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(
            nn.Linear(WIDTH, 16 * WIDTH), nn.GELU(), nn.Dropout(0.0), nn.Linear(16 * WIDTH, WIDTH)
        )

    def forward(self, hidden):
        hidden = hidden + hidden.cumsum(1) / 50
        return hidden + self.mlp(self.norm(hidden))


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].reshape(-1, WORDS), labels[:, 1:].flatten())


class Gpt(nn.Module):
    """It returns its logits, and their loss if it is given labels."""

    def __init__(self, loss=shifted, *, is_tied=False):
        super().__init__()
        self.embedding, self.loss = nn.Embedding(WORDS, WIDTH), loss
        self.blocks = nn.Sequential(Block(), Block(), Block())
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WORDS)
        if is_tied:
            self.head.weight = self.embedding.weight

    def logits_of(self, hidden):
        return self.head(hidden)

    def forward(self, ids, labels=None):
        logits = self.logits_of(self.norm(self.blocks(self.embedding(ids))))
        return logits if labels is None else {"logits": logits, "loss": self.loss(logits, labels)}


def gpt(*args, kind=Gpt, tokens=256, **options):
    torch.manual_seed(0)
    ids = torch.randint(WORDS, (2, tokens))
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)
    labels[0, : tokens // 2] = -100  # Whole chunks are ignored.
    return kind(*args, **options), {"ids": ids, "labels": labels}


def lowest(model, batch, **options):
    """Set the plan with the lowest peak. Return it, and the model as it was."""
    plain = copy.deepcopy(model)
    return kt.checkpoint(model, batch, peak="min", chunks=True, **options), plain


def distance(found, expected):
    """Of all gradients together, as a share of their norm."""
    assert [k for k, g in found.items() if g is None] == [
        k for k, g in expected.items() if g is None
    ]
    pairs = [(found[k].double(), g.double()) for k, g in expected.items() if g is not None]
    return (
        sum((a - b).square().sum() for a, b in pairs) / sum(b.square().sum() for _, b in pairs)
    ) ** 0.5


def assert_agrees(model, plain, batch, *around):
    (loss, gradients, *_), (expected_loss, expected, *_) = (
        train(each, batch, *around) for each in (model, plain)
    )
    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=1e-6)
    assert distance(gradients, expected) < 1e-5
    largest = max(each.norm() for each in expected.values() if each is not None)
    for name, each in expected.items():  # A key's bias gets only rounding errors.
        if each is not None:
            assert (gradients[name] - each).norm() <= 1e-5 * max(each.norm(), 0.01 * largest), name
    for each in (model, plain):
        each.zero_grad()


def assert_holds(plan, model, batch, *around, within=0.02):
    measured = peak(model, batch, plan.accumulate, *around)
    assert (1 - within) * plan.peak <= measured <= plan.limit, (plan, measured)

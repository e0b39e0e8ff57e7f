"""A model that takes more than its trace shows, and single steps of it."""

import torch
from torch import nn

from knaplab.pytorch.measuring import peak_of
from tests.pytorch.training import perceptron


class Leaky(nn.Module):
    """It holds ``extra`` bytes in each step, as a kernel might: no operator shows them."""

    def __init__(self):
        super().__init__()
        self.blocks, self.extra = perceptron(8)[0], 0

    def forward(self, rows):
        with torch._C._DisableTorchDispatch():
            held = torch.empty(self.extra, dtype=torch.uint8, device=rows.device)
        rows = self.blocks[0](rows)
        rows.register_hook(lambda gradient, held=held: gradient)
        return self.blocks[1:](rows)


def step(model, batch):
    model(batch).sum().backward()


def next_peak(model, batch):
    """Of one more step, with the gradients that it adds to."""
    gradients = sum(each.grad.nbytes for each in model.parameters())
    return gradients + peak_of(lambda: step(model, batch), batch.device)

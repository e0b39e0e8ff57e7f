"""Only what is proved to treat rows separately runs in tiles."""

import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import knaplab.pytorch as kt
from knaplab.pytorch.runtime.patch import ModelLock
from knaplab.pytorch.runtime.pieces import InTiles
from knaplab.pytorch.trace.row_independence import Unproved, prove
from tests.pytorch.runtime.models import assert_agrees, assert_holds, gpt, lowest
from tests.pytorch.training import peak, perceptron, told, train

pytestmark = pytest.mark.usefixtures("few_counts")
OUTSIDE = nn.Parameter(torch.ones(8))


class Does(nn.Linear):
    """Its batch, tokens and width are all 8, so no shape tells the dimensions apart."""

    def __init__(self, what):
        super().__init__(8, 8)
        self.what, self.seen = what, []

    def forward(self, rows):
        return self.what(self, super().forward(rows))


def clipped(gradient):
    return gradient / gradient.norm()


class Clips(torch.autograd.Function):
    forward = staticmethod(lambda _, rows: rows.clone())
    backward = staticmethod(lambda _, gradient: clipped(gradient))


SEPARATE = {
    "gate": lambda _, x: F.silu(x[..., :4]) * x[..., 4:],
    "rms": lambda _, x: (x * x.double().pow(2).mean(-1, keepdim=True).rsqrt()).float(),
    "layer norm": lambda m, x: F.layer_norm(x, [8], m.bias),
    "groups": lambda _, x: x.unflatten(-1, (2, 4)).softmax(-1).flatten(-2),
    "cat": lambda _, x: torch.cat([x, x.relu()], -1),
    "in place": lambda m, x: x.mul_(2).add_(m.bias.detach()),
    "dropout that is off": lambda _, x: F.dropout(x, 0.0).sin(),
}
MIXING = {
    "over the batch": lambda _, x: x - x.mean(0),
    "over time": lambda _, x: x.softmax(-2),
    "over all": lambda _, x: x / x.abs().max(),
    "cumulative": lambda _, x: x.cumsum(1),
    "transposed": lambda _, x: x.transpose(1, 2).sin(),
    "reordered": lambda _, x: x.transpose(0, 1).contiguous(),
    "rolled": lambda _, x: x.roll(1, 1),
    "first row": lambda _, x: x + x[:1, :1],
    "by position": lambda _, x: x + torch.arange(x.shape[1])[:, None],
    "by count": lambda _, x: x / x.shape[1],
    "by a hidden count": lambda _, x: x / torch.tensor(float(x.shape[1])),
    "attention": lambda _, x: x @ x.transpose(1, 2) @ x,
    "norm over time": lambda _, x: F.layer_norm(x, x.shape[1:]),
    "batch norm": lambda _, x: F.batch_norm(x.flatten(0, 1), None, None, training=True).view_as(x),
    "mixed in by zeros": lambda _, x: x + 0 * x.mean(1, keepdim=True),
    "by value": lambda _, x: x if x.sum() > 0 else -x,
    "dropout": lambda _, x: F.dropout(x, 0.1),
    "python's random": lambda _, x: x.sin() if random.random() < 2 else x,
    "collects": lambda m, x: m.seen.append(x.square()) or x,
    "counts": lambda m, x: m.seen.append(1) or x,
    "writes": lambda m, x: x + m.bias.detach().add_(0),
    "in its backward pass": lambda _, x: Clips.apply(x),
    "in a hook": lambda _, x: x.register_hook(clipped) and x,
    "a weight from outside": lambda _, x: x * OUTSIDE,
}


@pytest.mark.parametrize("name", SEPARATE)
def test_what_is_proved_gives_the_same_in_pieces(name):
    module, rows = Does(SEPARATE[name]), torch.randn(8, 8, 8, requires_grad=True)
    assert prove(module, module.forward, rows).has_products
    pieces = [module(piece[None])[0] for piece in rows.flatten(0, 1).split(5)]
    torch.testing.assert_close(torch.cat(pieces), module(rows).flatten(0, 1))


@pytest.mark.parametrize("batch", [8, 1])
@pytest.mark.parametrize("name", MIXING)
def test_nothing_else_is_proved(name, batch):
    module = Does(MIXING[name])
    with pytest.raises(Unproved):
        prove(module, module.forward, torch.randn(batch, 8, 8))
    assert module.seen == []


@pytest.mark.slow
def test_tiles_are_taken_only_where_the_limit_needs_them():
    model, batch = gpt(tokens=1024)
    floor, plain = lowest(model, batch)
    limits = [int(floor.limit * share) for share in (1, 1.4, 2.5, 4, 7, 30)]
    plans = [kt.checkpoint(model, batch, peak=limit, chunks=True) for limit in limits]
    pieces = [max((each.pieces for each in plan.tiles), default=0) for plan in plans]
    assert pieces == sorted(pieces, reverse=True)
    assert len(set(pieces)) >= 3
    assert pieces[-2] == 0
    assert plans[-2].chunks.pieces < floor.chunks.pieces
    assert not any(plans[-1].splits)
    for plan in plans[1:3]:
        assert_holds(kt.apply(model, plan), model, batch)
        assert_agrees(model, plain, batch)


def test_a_narrow_block_is_left_whole():
    model, batch = gpt(tokens=1024)
    model.blocks[1].mlp = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32))
    plan, _ = lowest(model, batch)
    plan = kt.checkpoint(model, batch, peak=int(1.5 * plan.limit))
    assert [each.block for each in plan.tiles] == ["blocks.0", "blocks.2"]


def test_a_whole_block_runs_in_tiles_and_its_recompute_is_counted():
    from torch.utils.flop_counter import FlopCounterMode

    model, batch = perceptron(2)
    plan, plain = lowest(model, batch := batch.repeat(8, 1))
    assert {each.parts for each in plan.tiles} == {("",)}
    assert "The loss cannot be chunked" in plan.notes[0]
    assert_holds(plan, model, batch)
    assert_agrees(model, plain, batch)
    flops = []
    for run in (lambda: plain(batch), lambda: train(plain, batch), lambda: train(model, batch)):
        with FlopCounterMode(display=False) as counter:
            run()
        flops.append(counter.get_total_flops())
    assert plan.recompute == pytest.approx((flops[2] - flops[1]) / flops[0])


@pytest.mark.parametrize("change", ["dropout", "hook", "backward hook"])
def test_a_part_that_can_no_longer_be_tiled_runs_whole(change):
    model, batch = gpt(tokens=512)
    plan, plain = lowest(model, batch)
    exec(plan.code(), names := {})
    names["apply"](model := copy.deepcopy(plain))
    for each in (model, plain):
        mlp = each.blocks[1].mlp
        if change == "dropout":
            mlp[2].p = 0.5
        elif change == "backward hook":
            mlp[1].register_full_backward_hook(lambda _, own, __: (clipped(own[0]),))
        else:
            mlp[1].register_forward_hook(lambda _, __, rows: rows - rows.mean(1, keepdim=True))
    with pytest.warns(UserWarning, match="'blocks.1.mlp' runs without tiles, because it"):
        assert_agrees(model, plain, batch)


def test_dropout_after_planning_is_planned_without_its_tiles():
    model, batch = gpt(tokens=512)
    plan, plain = lowest(model, batch)
    for each in (model, plain):
        each.blocks[1].mlp[2].p = 0.5
    with told("1 dropout rates above 0, not 0.* planned anew"):
        assert_agrees(model, plain, batch)
    assert peak(model, batch) > plan.limit


strength = 1.0


def test_a_tile_that_is_not_repeated_is_an_error(monkeypatch):
    class Scaled(nn.GELU):
        def forward(self, rows):
            return super().forward(rows * strength)

    model, batch = perceptron(1, inside=Scaled)
    plan, _ = lowest(model, batch, blocks="0")
    assert plan.tiles
    loss = model(batch).sum()
    monkeypatch.setitem(globals(), "strength", 2.0)
    with pytest.raises(kt.RecomputeError, match="'0' cannot be recomputed: its recomputation gave"):
        loss.backward()


def test_a_change_to_one_element_of_a_large_tile_shows_in_a_later_step():
    scale = np.ones(64, "float32")

    class Scaling(nn.Sequential):
        def forward(self, rows):
            values = super().forward(rows)
            values[0] *= torch.tensor(scale)
            return values

    block = Scaling(*perceptron(1)[0][0])
    run = partial(InTiles("0", [""], 2, ModelLock(), 1, print), block, block.forward)
    rows = torch.randn(2**14, 64)
    caught = []
    for _ in range(4):
        scale[40] = 1
        loss = run(rows).sum()
        scale[40] = 100
        try:
            loss.backward()
        except kt.RecomputeError:
            caught.append(True)
            break
        caught.append(False)
    assert caught == [False, False, True]

"""The loss in chunks is the plain model's loss, in every form."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import knaplab.pytorch as kt
from knaplab.pytorch.runtime.logits import InChunks
from knaplab.pytorch.runtime.patch import ModelLock, Patch
from tests.pytorch.runtime.models import (
    WIDTH,
    WORDS,
    Gpt,
    assert_agrees,
    assert_holds,
    distance,
    gpt,
    lowest,
    shifted,
)
from tests.pytorch.training import peak, train

pytestmark = [
    pytest.mark.filterwarnings("error:.*(planned|may not hold)"),
    pytest.mark.usefixtures("few_counts"),
]
WEIGHTS = torch.linspace(0.1, 2, WORDS)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels.view(-1), **options)


def gathered(logits, labels):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(0)[..., None])
    return -(picked[..., 0] * (labels >= 0)).sum(1).div(100).sigmoid().log().mean()


LOSSES = {
    "shifted": shifted,
    "contiguous": lambda x, y: flat(x[..., :-1, :].contiguous(), y[..., 1:].contiguous()),
    "soft cap": lambda x, y: flat(torch.tanh(x / 0.5) * 0.5, y),
    "scale and bias": lambda x, y: flat(2 * x.float() - WEIGHTS[None], y),
    "padded vocabulary": lambda x, y: flat(x[..., :500].contiguous(), y.clamp(max=499)),
    "smoothing": partial(flat, label_smoothing=0.1),
    "class weights": partial(flat, weight=WEIGHTS),
    "weights and smoothing": partial(flat, weight=WEIGHTS, label_smoothing=0.2),
    "another ignore_index": lambda x, y: flat(x, y.clamp(0), ignore_index=0, weight=WEIGHTS),
    "sum": lambda x, y: flat(x, y, reduction="sum") / 77,
    "none": lambda x, y: (flat(x, y, reduction="none") * torch.arange(y.numel())).mean() / 99,
    "module": lambda x, y: nn.CrossEntropyLoss()(x.flatten(0, 1), y.flatten()),
    "classes second": lambda x, y: F.cross_entropy(x.transpose(1, 2), y),
    "time first": lambda x, y: F.cross_entropy(x.permute(1, 2, 0), y.T),
    "masked rows": lambda x, y: F.cross_entropy(x[y >= 0], y[y >= 0]),
    "repeated rows": lambda x, y: flat(x[torch.tensor([1, 1, 0])], y[[1, 1, 0]]),
    "halves": lambda x, y: flat(x.chunk(2)[1], y[1]) - flat(x.split(128, dim=-2)[1][0], y[0, 128:]),
    "nll": lambda x, y: F.nll_loss(F.log_softmax(x, dim=-1).flatten(0, 1), y.flatten()),
    "z-loss": lambda x, y: flat(x, y) + 0.01 * x.logsumexp(-1).square().mean(),
    "gathered": gathered,
    "smoothed by hand": lambda x, y: (
        gathered(x, y) - x.log_softmax(-1).sum(-1, True, dtype=torch.float64).mean().float() / WORDS
    ),
    "accuracy": lambda x, y: flat(x, y) + (x.argmax(-1) == y).float().mean(),
}


def chunked(model, size=50):
    """Chunks with no plan. Return the model as it was, and a list of what reads whole logits."""
    plain, reads = copy.deepcopy(model), []
    around = InChunks(
        model, "head", size, ModelLock(), 1, pytest.fail, lambda name, _: reads.append(name)
    )
    Patch(model.head, around)
    return plain, reads


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_agrees_and_never_needs_the_logits(name):
    model, batch = gpt(LOSSES[name], is_tied=len(name) % 2)
    plain, reads = chunked(model)
    assert_agrees(model, plain, batch)
    assert reads == []


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, logits, how):
        return how(logits)

    @staticmethod
    def backward(_, gradient):
        return -gradient, None


def masked_in_place(logits, labels):
    logits[..., 0] = -9.0
    logits /= 2
    return flat(logits, labels)


NEED_THE_LOGITS = {
    "mixes rows": lambda x, y: flat(x - x.mean(1, keepdim=True), y),
    "a bias for each row": lambda x, y: flat(x * torch.arange(256.0)[:, None] / 99, y),
    "softmax over time": lambda x, y: flat(x.softmax(1), y),
    "soft labels": lambda x, y: F.cross_entropy(x[0], F.one_hot(y[1].clamp(0), WORDS).float()),
    "another split": lambda x, y: F.cross_entropy(
        x.view(-1, 300), y.clamp(0, 9).repeat(1, 2).flatten()
    ),
    "both": lambda x, y: flat(x, y) + x.square().mean(),
    "one class": lambda x, y: x[..., 3].square().mean(),
    "in place": masked_in_place,
    "a function that clones": lambda x, y: flat(Reversed.apply(x, torch.clone), y),
    "a function that scales": lambda x, y: flat(Reversed.apply(x, lambda t: t * 1), y),
    "a function that passes on": lambda x, y: flat(Reversed.apply(x / 2, lambda t: t), y),
    "detached": lambda x, y: flat(x, y) * x.detach().std(),
}


@pytest.mark.parametrize("name", NEED_THE_LOGITS)
def test_any_other_use_gets_the_right_gradients_too(name):
    model, batch = gpt(NEED_THE_LOGITS[name])
    plain, reads = chunked(model)
    assert_agrees(model, plain, batch)
    assert reads


@pytest.mark.parametrize("loss", [flat, lambda x, y: flat(x, y, reduction="sum") / 0])
def test_rows_that_are_all_ignored_give_no_gradient(loss):
    model, batch = gpt(loss)
    plain, _ = chunked(model)
    batch["labels"][:] = -100
    found, expected = (train(each, batch)[:2] for each in (model, plain))
    assert expected[0].isnan()
    torch.testing.assert_close(found, expected, equal_nan=True)


def test_chunks_compute_nothing_twice():
    model, batch = gpt(flat)
    plain, reads = chunked(model)
    flops = []
    for each in (model, plain):
        with FlopCounterMode(display=False) as counter:
            train(each, batch)
        flops.append(counter.get_total_flops())
    sample = 2 * WIDTH * WORDS  # One row, at the head's call and again at the loss.
    assert (flops[0] - flops[1], reads) == (2 * sample, [])


def test_second_passes_and_hooks_on_the_weight():
    def gradients(model):
        seen = []
        model.head.weight.register_hook(seen.append)
        loss = model(**batch)["loss"]
        (3 * loss).backward(retain_graph=True)
        (slope,) = torch.autograd.grad(loss, model.norm.weight, create_graph=True)
        (loss + 100 * slope.square().sum()).backward()
        return seen, [each.grad for each in model.parameters()]

    model, batch = gpt()
    plain, _ = chunked(model)
    torch.testing.assert_close(gradients(model), gradients(plain))


@pytest.mark.parametrize("name", ["soft cap", "gathered"])
def test_a_head_that_is_frozen_only_during_the_loss_is_trained(name):
    def gradients(model):
        logits = model(batch["ids"]) * model.norm.weight[0] + model.head.bias
        model.requires_grad_(False)  # As peft's disable_adapter does.
        loss = LOSSES[name](logits, batch["labels"])
        assert not model.head.weight.requires_grad
        model.requires_grad_(True)
        loss.backward()
        return {key: each.grad for key, each in model.named_parameters()}

    model, batch = gpt()
    plain, reads = chunked(model)
    assert distance(gradients(model), gradients(plain)) < 1e-5
    assert reads == []


class Functional(Gpt):
    """Its head is no module, and its logits have a trained scale."""

    def logits_of(self, hidden):
        return hidden @ self.embedding.weight.T * self.head.bias[0].exp()


@pytest.mark.parametrize(
    ("options", "head"), [({}, "head"), ({"is_tied": True}, "head"), ({"kind": Functional}, "norm")]
)
@pytest.mark.parametrize("accumulate", [True, False])
def test_the_head_is_found_and_the_peak_predicted(options, head, accumulate):
    model, batch = gpt(tokens=1024, **options)
    plan, plain = lowest(model, batch, accumulate=accumulate)
    assert plan.chunks.head == head
    assert plan.limit < kt.checkpoint(copy.deepcopy(plain), batch, peak="min").limit / 4
    assert_holds(plan, model, batch, within=0.03)
    assert_agrees(model, plain, batch)
    assert_agrees(model, plain, {name: tensor[:1, 150:] for name, tensor in batch.items()})


@pytest.mark.parametrize("name", ["none", "gathered", "masked rows"])
def test_a_loss_outside_the_model(name):
    model, batch = gpt(tokens=512)
    ids = batch["ids"]

    def loss(logits):
        return LOSSES[name](logits, batch["labels"])

    plan, plain = lowest(model, ids, loss=loss)
    assert plan.chunks
    assert kt.measure_peak(lambda: loss(model(ids)), accumulate=True) <= plan.limit
    for each in (model, plain):
        loss(each(ids)).backward()
    assert distance(*({k: p.grad for k, p in m.named_parameters()} for m in (model, plain))) < 1e-5


@pytest.mark.parametrize("mode", ["weights", "autocast"])
def test_bfloat16_is_no_further_from_float32_than_the_plain_model(mode):
    model, batch = gpt(lambda x, y: flat(x.float(), y), tokens=1024)
    exact = train(copy.deepcopy(model), batch)[1]
    around = partial(torch.autocast, "cpu", torch.bfloat16, mode == "autocast")
    with around():
        plan, plain = lowest(model.bfloat16() if mode == "weights" else model, batch)
    assert plan.chunks.pieces >= 8
    assert plan.tiles
    ours, theirs = (distance(train(each, batch, around)[1], exact) for each in (model, plain))
    assert ours <= 1.03 * theirs  # They round in other places.
    assert_holds(plan, model, batch, around, within=0.05)


def test_float16_gradients_wait_for_the_scaler():
    def gradients(model):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters())
        with around():
            loss = model(**batch)["loss"]
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        return {name: each.grad for name, each in model.named_parameters()}

    model, batch = gpt(flat, tokens=4096)
    exact = train(copy.deepcopy(model), batch)[1]
    plain, reads = chunked(model, 1024)
    around = partial(torch.autocast, "cpu", torch.float16)
    assert distance(gradients(model), exact) <= 1.03 * distance(gradients(plain), exact)
    assert reads == []


@pytest.mark.parametrize("kind", ["frozen", "lora", "4-bit"])
@pytest.mark.slow
def test_other_heads(kind):
    import peft

    model, batch = gpt(tokens=1024)
    if kind == "4-bit":
        import bitsandbytes as bnb

        for path in ["head", *(f"blocks.{n}.mlp.{m}" for n in range(3) for m in (0, 3))]:
            old = model.get_submodule(path)
            new = bnb.nn.Linear4bit(old.in_features, old.out_features, quant_type="nf4")
            new.load_state_dict(old.state_dict())
            model.set_submodule(path, new.to("cpu"))
        model.is_loaded_in_4bit = True
    if kind == "frozen":
        model.head.requires_grad_(False)
    else:
        config = peft.LoraConfig(target_modules=r"head|.*mlp\.[03]", init_lora_weights=False)
        model = peft.get_peft_model(model, config)
    plan, plain = lowest(model, batch)
    assert plan.chunks.head.endswith("head")
    assert plan.tiles
    assert peak(model, batch) <= plan.limit < peak(plain, batch) / 5
    assert_agrees(model, plain, batch)


def test_a_head_that_is_named_as_a_block():
    model, batch = gpt(tokens=512)
    plan, plain = lowest(model, batch, blocks=nn.Linear)
    assert peak(model, batch) <= plan.limit
    assert_agrees(model, plain, batch)

"""A user who asks for the logits gets the right ones, or a clear error."""

import copy
import io
from dataclasses import replace
from functools import partial

import pytest
import torch

import knaplab.pytorch as kt
from tests.pytorch.runtime.models import SAMPLE, gpt
from tests.pytorch.training import told


@pytest.fixture
def models():
    """Under a plan that has not warned of anything yet."""
    model, batch = gpt(tokens=512)
    plain = copy.deepcopy(model)
    kt.apply(model, SAMPLE)
    return model, plain, batch


def saved_and_loaded(logits):
    torch.save(logits, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READERS = [
    lambda x: x.detach().numpy(),
    lambda x: torch.tensor(x[1, 3].tolist()),
    lambda x: x.topk(3).values,
    lambda x: torch.cat([x, x.half().float()]),
    lambda x: x.transpose(1, 2)[:, 5],
    lambda x: x.data,
    lambda x: x.clone(),
    lambda x: (x.shape, x.new_zeros(2), torch.ones(2, dtype=torch.half).to(x), len(x)),
    saved_and_loaded,
]


@pytest.mark.filterwarnings("ignore:.*logits at once")
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READERS)
def test_logits_are_right_before_and_after_the_backward_pass(models, read, mode):
    model, plain, batch = models
    expected = read(plain(**batch)["logits"])
    for is_after in (True, False):
        output = model(**batch)
        if is_after:
            output["loss"].backward()
        with mode():
            torch.testing.assert_close(read(output["logits"]), expected)


def test_only_a_read_that_may_pass_the_limit_is_told(models):
    model, plain, batch = models
    with told():
        found = model(**batch)["logits"].argmax(-1)
    assert torch.equal(found, plain(**batch)["logits"].argmax(-1))
    with told("std needs 2.46 MB of logits at once. The limit of .* may not hold"):
        model(**batch)["logits"].std()
        assert "tensor(" in repr(model(**batch)["logits"])


def test_slices_that_a_graph_holds_add_up(models):
    model, _, batch = models
    plan = kt.apply(model, SAMPLE)
    kt.apply(model, replace(plan, limit=plan.peak + 10**6))
    logits = model(**batch)["logits"]
    with told():
        sum(piece.std() for piece in logits[:, :100].split(10, 1))
    with told("std needs .* of logits at once"):
        sum(piece.std() for piece in logits[:, 100:].split(10, 1))


@pytest.mark.parametrize("how", ["fused", "plain", "data"])
def test_logits_after_the_weights_have_changed_are_an_error(models, how):
    model, plain, batch = models
    output = model(**batch)
    with told("logits at once"):
        kept = output["logits"][:, :200].detach()
    output["loss"].backward()
    if how == "data":
        model.head.weight.data -= 0.01 * model.head.weight.grad
    else:
        torch.optim.AdamW(model.parameters(), 1e-5, fused=how == "fused").step()
    for read in (torch.Tensor.detach, lambda x: x.argmax(-1), lambda x: x[0, -1].sum()):
        with pytest.raises(RuntimeError, match="the weights of 'head' have changed"):
            read(output["logits"])
    torch.testing.assert_close(kept, plain(**batch)["logits"][:, :200])


@pytest.mark.filterwarnings("ignore:.*logits at once")
def test_what_cannot_be_right_is_refused(models):
    model, _, batch = models
    logits, loss = model(**batch).values()
    for ask in (lambda x: x.retain_grad(), lambda x: x.grad, partial(torch.autograd.grad, loss)):
        with pytest.raises(RuntimeError, match="no gradient of their own"):
            ask(logits)
    biased = logits + (bias := torch.zeros(logits.shape[-1]))
    bias += 1
    with pytest.raises(RuntimeError, match="bias or weight that was applied to them"):
        biased.sum()
    logits[:, -1].detach().zero_()
    with pytest.raises(RuntimeError, match=r"a view of them, .* was changed in place"):
        logits.sum()


def test_evaluation_gets_ordinary_tensors(models):
    model, plain, batch = models
    with torch.no_grad():
        output = model.eval()(**batch)
        torch.testing.assert_close(output, plain(**batch), rtol=0, atol=0)
    assert type(output["logits"]) is torch.Tensor
    kt.apply(model.train(), None)
    assert type(model(**batch)["logits"]) is torch.Tensor
    assert not any("forward" in vars(module) for module in model.modules())

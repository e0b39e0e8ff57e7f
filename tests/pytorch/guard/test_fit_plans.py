"""A plan from ``knaplab fit`` knows only its blocks' shapes, and must serve the real model."""

import copy
import random
from dataclasses import replace

import pytest

pytest.importorskip("torch")

import torch
import transformers
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.masking_utils import flash_attention_mask

import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory
from knaplab.peak.checkpoints import timeline
from knaplab.pytorch.runtime import recompute
from tests.pytorch.guard.test_limits import small, told
from tests.pytorch.training import assert_trains_alike, peak, perceptron, planned_midway

pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold)")
FUSED = "_scaled_dot_product_flash_attention"
NAMES = [
    FUSED,
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
]


def downloaded(model, batch, share=0.5):
    """Set a plan without a signature. Return it, and the model as it was."""
    plan, plain = planned_midway(model, batch, share)
    return kt.apply(model, replace(plan, signature=None)), plain


def padded(batch, length):
    shorter = {name: tensor[:, :length].clone() for name, tensor in batch.items()}
    shorter["attention_mask"] = torch.ones_like(shorter["input_ids"])
    shorter["attention_mask"][1, length // 2 :] = 0
    return shorter


def saving(plan, operator):
    saved = (f"self_attn:{operator}",)
    blocks = tuple(block._replace(checkpoint=True, saved=saved) for block in plan.blocks)
    return replace(plan, blocks=blocks, signature=None)


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


@torch.library.custom_op("knaplab_tests::_flash_attn_forward", mutates_args=())
def flash_operator(hidden: Tensor, dropout_p: float) -> Tensor:
    CALLS.append(dropout_p)
    return functional.dropout(torch.ones_like(hidden), dropout_p)


CALLS = []
flash_operator.register_fake(lambda hidden, dropout_p: torch.empty_like(hidden))


def flash(module, query, key, value, attention_mask, **_):
    """Like flash-attn, it takes a 2-D mask or none. Padding on the right needs no masking."""
    assert attention_mask is None or attention_mask.ndim == 2
    output = functional.scaled_dot_product_attention(
        query, key, value, is_causal=True, enable_gqa=True
    )
    return output.transpose(1, 2), None


def with_operator(module, query, key, value, attention_mask, dropout=0.0, **_):
    output = query * flash_operator(query.detach(), dropout)
    return functional.dropout(output, dropout).transpose(1, 2), None


@pytest.fixture
def switch(monkeypatch):
    def to(model, name, attention=flash):
        monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, attention)
        masks = transformers.AttentionMaskInterface._global_mapping
        monkeypatch.setitem(masks, name, flash_attention_mask)
        model.config._attn_implementation = name

    return to


def test_whisper_trains_its_positions_only_when_it_is_loaded(tmp_path, traces):
    built, batch = small("Whisper")
    built.save_pretrained(tmp_path)
    loaded = type(built).from_pretrained(tmp_path).train()
    frozen = [name for name, p in built.named_parameters() if not p.requires_grad]
    assert frozen == ["model.encoder.embed_positions.weight"]
    plan, _ = downloaded(loaded, batch)
    assert peak(loaded, batch) <= plan.limit
    assert not traces
    plain = copy.deepcopy(built)
    kt.apply(built, plan)
    assert peak(built, batch) <= plan.limit
    assert_trains_alike(built, plain, batch)
    assert len(traces) == 1
    with pytest.raises(OutOfMemory, match="larger than"), told("trains fewer"):
        built(**{name: torch.cat([tensor] * 2) for name, tensor in batch.items()})
    with pytest.raises(InvalidProblem, match="trains other parameters"):
        kt.apply(loaded, downloaded(plain, batch)[0])


def test_fewer_parameters_that_need_more_memory_are_told():
    model, batch = perceptron()
    model.requires_grad_(False)[-1].requires_grad_(True)
    plan, _ = downloaded(model, batch, 1)
    model.requires_grad_(False)[0][0].requires_grad_(True)
    kt.apply(model, plan)
    with told("trains fewer.*may not hold"):
        assert peak(model, batch) > plan.limit


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.slow
def test_small_padded_batches_are_silent_and_seldom_traced(order, is_wrapped, traces):
    model, batch = small("Llama")
    plan, plain = downloaded(model, batch)
    if is_wrapped:  # As by accelerate.
        model.forward = lambda **batch: type(model).forward(model, **batch)
    lengths = sorted(range(16, 72, 2), reverse=order == "falling")
    if order == "shuffled":
        random.Random(0).shuffle(lengths)
    for length in lengths:
        assert peak(model, padded(batch, length)) <= plan.limit
    assert 1 <= len(traces) <= (1 if order == "falling" else 5)
    assert_trains_alike(model, plain, padded(batch, 40))
    assert peak(model, batch) <= plan.limit


def test_padding_that_passes_the_limit_is_told_once_and_traced_no_more(traces):
    model, batch = small("Llama")
    plan, plain = downloaded(model, batch, 0.9)
    plan = kt.apply(model, replace(plan, limit=plan.peak + 10**4))
    assert peak(model, padded(batch, 40)) <= plan.limit
    with told("attention_mask.*may not hold.*knaplab fit --padded"):
        for length in (95, 96):
            assert peak(model, padded(batch, length)) > plan.limit
        assert_trains_alike(model, plain, padded(batch, 96))
    assert len(traces) == 2


@pytest.mark.parametrize("grown", [0, 1])
def test_a_larger_padded_batch_is_refused(grown):
    model, batch = small("Llama")
    kt.apply(model, replace(kt.checkpoint(model, batch, peak="1 GB"), signature=None))
    model(**padded(batch, 96))
    larger = {name: torch.cat([tensor] * 2, grown) for name, tensor in batch.items()}
    with pytest.raises(OutOfMemory, match="larger than"):
        model(**padded(larger, 100))


def test_a_larger_batch_of_another_rank_is_refused():
    model, batch = perceptron()
    plan, _ = downloaded(model, batch)
    assert peak(model, batch.view(4, 128, 64)[:3]) <= plan.limit
    with pytest.raises(OutOfMemory, match=r"\[2, 512, 64\], not \[512, 64\]"):
        model(torch.stack([batch, batch]))


def test_a_plan_for_padding_takes_unpadded_batches_and_a_flat_mask(switch, traces):
    model, batch = small("Llama")
    plan, _ = downloaded(model, padded(batch, 96))
    for each in (batch, padded(batch, 96), padded(batch, 50)):
        assert peak(model, each) <= plan.limit
    assert not traces
    switch(model, "flash_attention_2")
    for each in (batch, padded(batch, 96), padded(batch, 50)):
        assert peak(model, each) <= plan.limit


@pytest.mark.parametrize("is_signed", [False, True])
@pytest.mark.parametrize(
    "name", ["flash_attention_2", "flash_attention_3", "kernels-community/flash-attn2"]
)
@pytest.mark.slow
def test_a_plan_for_sdpa_serves_flash_attention(name, is_signed, switch):
    model, batch = small("Llama")
    plan, plain = planned_midway(model, batch)
    switch(model, name)
    kt.apply(model, plan if is_signed else replace(plan, signature=None))
    assert peak(model, batch) <= plan.limit
    assert_trains_alike(model, plain, batch)
    with pytest.raises(InvalidProblem, match="another attention"):
        kt.apply(plain, kt.checkpoint(model, batch, peak="min"))
    plain.set_attn_implementation("eager")
    with pytest.raises(InvalidProblem, match="another attention"):
        kt.apply(plain, plan)


def test_new_plans_have_one_name_for_fused_attention():
    model, batch = small("Llama")
    plan = kt.checkpoint(model, batch, peak="min")
    assert {op for op in plan.problem.ops if "attention" in op} == {FUSED}
    assert timeline.FUSED_ATTENTION == recompute.FUSED_ATTENTION


@pytest.mark.parametrize("way", ["applied", "traced", "exported"])
@pytest.mark.parametrize("name", NAMES)
def test_any_name_saves_any_fused_attention(name, way):
    model, batch = small("Llama")
    plain, plan = copy.deepcopy(model), saving(kt.checkpoint(model, batch, peak="1 GB"), name)
    kt.apply(model, None if way == "exported" else plan)
    if way == "exported":
        exec(plan.code(), program := {"__name__": "plan"})
        program["apply"](model)
    batch = padded(batch, 50) if way == "traced" else batch
    loss = model(**batch).loss
    with Operators() as ran:
        loss.backward()
    assert "mm" in ran.names
    assert NAMES[1] not in ran.names
    assert_trains_alike(model, plain, batch)
    with sdpa_kernel(SDPBackend.MATH):
        assert_trains_alike(model, plain, batch)


@pytest.mark.parametrize(("dropout", "calls"), [(0.0, 4), (0.5, 8)])
def test_flash_attns_operator_is_saved_unless_it_draws(dropout, calls, switch):
    model, batch = small("Llama")
    plain, plan = copy.deepcopy(model), saving(kt.checkpoint(model, batch, peak="1 GB"), FUSED)
    for each in (model, plain):
        switch(each, "flash_attention_2", with_operator)
        for layer in each.model.layers:
            layer.self_attn.attention_dropout = dropout
    kt.apply(model, plan)
    CALLS.clear()
    model(**batch).loss.backward()
    assert len(CALLS) == calls
    assert_trains_alike(model, plain, batch)

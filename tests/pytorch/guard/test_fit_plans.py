"""Plans from ``knaplab fit``, and version 1 files with no signature, on the real model."""

import copy
import itertools
import json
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

import knaplab
import knaplab.pytorch as kt
from knaplab import InvalidProblem, OutOfMemory
from knaplab.peak.checkpoints import timeline
from knaplab.peak.fit import Answer, Question
from knaplab.peak.fit.models import configured
from knaplab.pytorch import building
from knaplab.pytorch.fit_accuracy import SMALL, real_model, traced_here
from knaplab.pytorch.runtime import selective
from knaplab.pytorch.trace.template_jobs import with_templates
from tests.pytorch.training import (
    assert_trains_alike,
    peak,
    perceptron,
    planned_midway,
    small,
    told,
)

pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold)")
FUSED = "_scaled_dot_product_flash_attention"
NAMES = [
    FUSED,
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
]


def unsigned(model, batch, share=0.5):
    """Set a plan without a signature. Return it, and the model as it was."""
    plan, plain = planned_midway(model, batch, share)
    return kt.apply(model, replace(plan, signature=None)), plain


def fitted(config, share=None, **dials):
    """Return fit's plan for the CPU, the real model and a batch. ``share`` tightens the limit."""
    asked = Question("1 TB", 2, 256, "fp32", kernels="cpu", **{"chunks": False} | dials)
    answer = Answer(traced_here(config, asked), asked)
    if share:
        room = share * answer.usage.peak
        answer = answer.but(memory=int(1.06 * (answer.bytes - answer.usage.peak + room)))
    model = real_model(config, asked)
    batch = building.batch_for(model.config, torch.float32, 2, 256, padded=asked.padded)
    return answer.plan(), model, batch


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


@pytest.mark.parametrize(
    ("name", "dials"),
    [
        ("Llama", {}),
        ("Llama", {"lora": 4, "lora_dropout": 0.1, "padded": True}),
        ("GPT-2", {"accumulate": False}),
        ("ViT", {}),
    ],
)
def test_fits_plan_has_the_signature_of_the_real_step(name, dials, tmp_path, traces):
    plan, model, batch = fitted(SMALL[name], **dials)
    real = kt.checkpoint(model, batch, peak="1 TB", accumulate=plan.accumulate).signature
    stated = {k: v for k, v in real.settings.items() if k not in ("weights", "trained")}
    stated["limit"] = plan.signature.settings["limit"]
    assert plan.signature == real._replace(settings=stated, inputs={})
    knaplab.write(plan, tmp_path / "plan.json")
    kt.apply(model, tmp_path / "plan.json")
    for _ in range(2):
        model(**batch).loss.backward()
    assert len(traces) == 1  # For the modules' inputs.


@pytest.mark.parametrize(
    ("config", "dials"),
    [
        (SMALL["Llama"], {"lora": 8, "lora_dropout": 0.1, "padded": True}),
        (SMALL["Llama"], {"lora": 8, "lora_dropout": 0.1, "quantize": "4bit"}),
        (SMALL["Llama"] | {"model_type": "gemma3_text", "num_hidden_layers": 7}, {}),
        ({"model_type": "gpt2", "n_layer": 3}, {}),
        ({"model_type": "bert", "num_hidden_layers": 3}, {"lora": 4, "lora_dropout": 0.1}),
        ({"model_type": "vit", "num_hidden_layers": 3, "num_labels": 1000}, {}),
    ],
    ids=lambda each: each.get("model_type") or " ".join(each),
)
def test_a_bundled_template_has_the_signature_of_a_fresh_one(config, dials):
    asked = Question("1 TB", 3, 100, **dials)
    bundled = configured("small", json.dumps(config).encode())
    fresh = with_templates(replace(bundled, member=None), asked, lambda _: None)
    assert Answer(bundled, asked).plan().signature == Answer(fresh, asked).plan().signature


@pytest.mark.parametrize("is_signed", [True, False])
def test_dropout_that_fit_did_not_know_is_told(is_signed):
    plan, model, batch = fitted(SMALL["Llama"], share=0.8)
    assert plan.limit < plan.peak_without_checkpoints
    kt.apply(model, plan if is_signed else replace(plan, signature=None))
    assert peak(model, batch) <= plan.limit
    for layer in model.model.layers:
        layer.self_attn.attention_dropout = 0.1
    with told("may not hold.*predicted peak"):
        assert peak(model, batch) > plan.limit


def test_fits_plan_notices_an_edit_a_larger_batch_and_later_freezing():
    plan, model, batch = fitted(SMALL["Llama"], share=0.8)
    kt.apply(model, replace(plan, blocks=tuple(b._replace(checkpoint=False) for b in plan.blocks)))
    with told("edited the plan's choices.*may not hold"):
        assert peak(model, batch) > plan.limit
    kt.apply(model, replace(plan, peak=plan.peak // 2, limit=plan.limit // 2))
    with told("edited the plan's limit.*may not hold"):
        model(**batch)
    kt.apply(model, plan)
    with pytest.raises(OutOfMemory, match="larger than"):
        model(**{name: torch.cat([tensor] * 2) for name, tensor in batch.items()})
    model.lm_head.requires_grad_(False)
    with told("trained parameters.*may not hold"):
        model(**batch)


def test_fits_plan_serves_accelerates_wrapper_with_a_mask():
    from accelerate.utils import convert_outputs_to_fp32

    plan, model, batch = fitted(SMALL["Llama"], share=0.8)
    kt.apply(model, plan)
    model.forward = convert_outputs_to_fp32(model.forward)
    assert peak(model, padded(batch, 256)) <= plan.limit


def test_fits_chunks_serve_a_loss_outside_the_model():
    plan, model, batch = fitted(SMALL["Llama"] | {"vocab_size": 32000}, share=0.5, chunks=True)
    assert plan.chunks
    kt.apply(model, plan)

    def step():
        logits = model(batch["input_ids"]).logits
        return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    with told("labels is left out.*may not hold"):
        assert kt.measure_peak(step, accumulate=True) <= plan.limit


def test_a_version_1_file_is_traced_at_its_first_step_only(traces):
    model, batch = small("Llama")
    plan, _ = unsigned(model, batch)
    for each in (batch, batch, {name: tensor[:1] for name, tensor in batch.items()}):
        assert peak(model, each) <= plan.limit
    assert len(traces) == 1


def test_whisper_trains_its_positions_only_when_it_is_loaded(tmp_path, traces):
    built, batch = small("Whisper")
    built.save_pretrained(tmp_path)
    loaded = type(built).from_pretrained(tmp_path).train()
    frozen = [name for name, p in built.named_parameters() if not p.requires_grad]
    assert frozen == ["model.encoder.embed_positions.weight"]
    plan, _ = unsigned(loaded, batch)
    assert peak(loaded, batch) <= plan.limit
    traces.clear()
    plain = copy.deepcopy(built)
    kt.apply(built, plan)
    assert peak(built, batch) <= plan.limit
    assert_trains_alike(built, plain, batch)
    assert len(traces) == 1
    with pytest.raises(OutOfMemory, match="larger than"):
        built(**{name: torch.cat([tensor] * 2) for name, tensor in batch.items()})
    with pytest.raises(InvalidProblem, match="trains other parameters"):
        kt.apply(loaded, unsigned(plain, batch)[0])


def test_fewer_parameters_that_need_more_memory_are_told():
    model, batch = perceptron()
    model.requires_grad_(False)[-1].requires_grad_(True)
    plan, _ = unsigned(model, batch, 1)
    model.requires_grad_(False)[0][0].requires_grad_(True)
    kt.apply(model, plan)
    with told("no signature.*may not hold"):
        assert peak(model, batch) > plan.limit


@pytest.mark.parametrize("order", ["rising", "falling", "shuffled"])
@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.slow
@pytest.mark.long
def test_small_padded_batches_are_silent_and_traced_only_at_a_new_length(order, is_wrapped, traces):
    model, batch = small("Llama")
    plan, plain = unsigned(model, batch)
    if is_wrapped:  # As by accelerate.
        model.forward = lambda **batch: type(model).forward(model, **batch)
    lengths = sorted(range(16, 72, 2), reverse=order == "falling")
    if order == "shuffled":
        random.Random(0).shuffle(lengths)
    for length in lengths:
        assert peak(model, padded(batch, length)) <= plan.limit
    assert len(traces) == len(set(itertools.accumulate(lengths, max)))
    assert_trains_alike(model, plain, padded(batch, 40))
    assert peak(model, batch) <= plan.limit


def test_padding_that_passes_the_limit_is_told_once(traces):
    model, batch = small("Llama")
    plan, plain = unsigned(model, batch, 0.9)
    plan = kt.apply(model, replace(plan, limit=plan.peak + 10**4))
    assert peak(model, padded(batch, 40)) <= plan.limit
    with told("may not hold.*knaplab fit --padded"):
        for length in (95, 96):
            assert peak(model, padded(batch, length)) > plan.limit
        assert_trains_alike(model, plain, padded(batch, 96))
    assert len(traces) == 3


@pytest.mark.parametrize("grown", [0, 1])
def test_a_larger_padded_batch_is_refused(grown):
    model, batch = small("Llama")
    kt.apply(model, replace(kt.checkpoint(model, batch, peak="1 GB"), signature=None))
    model(**padded(batch, 96))
    larger = {name: torch.cat([tensor] * 2, grown) for name, tensor in batch.items()}
    with pytest.raises(OutOfMemory, match="larger than"):
        model(**padded(larger, 100))


@pytest.mark.parametrize("is_signed", [True, False])
def test_a_larger_batch_is_refused_even_after_it_has_run_in_evaluation(is_signed):
    model, batch = perceptron()
    plan, _ = planned_midway(model, batch)
    kt.apply(model, plan if is_signed else replace(plan, signature=None))
    larger = torch.cat([batch, batch])
    with told("evaluation mode.*may not hold"):
        model.eval()(larger)
    with pytest.raises(OutOfMemory, match="larger than"):
        model.train()(larger)


def test_a_larger_batch_of_another_rank_is_refused():
    model, batch = perceptron()
    plan, _ = unsigned(model, batch)
    assert peak(model, batch.view(4, 128, 64)[:3]) <= plan.limit
    with pytest.raises(OutOfMemory, match=r"\[2, 512, 64\], not \[512, 64\]"):
        model(torch.stack([batch, batch]))


def test_a_plan_for_padding_takes_unpadded_batches_and_a_flat_mask(switch, traces):
    model, batch = small("Llama")
    plan = kt.apply(model, planned_midway(model, padded(batch, 96))[0])
    for each in (batch, padded(batch, 96), padded(batch, 50)):
        assert peak(model, each) <= plan.limit
    assert len(traces) == 1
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
    assert timeline.FUSED_ATTENTION == selective.FUSED_ATTENTION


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
    model(**batch).loss.backward()  # The first step is traced, which calls it too.
    CALLS.clear()
    model(**batch).loss.backward()
    assert len(CALLS) == calls
    assert_trains_alike(model, plain, batch)

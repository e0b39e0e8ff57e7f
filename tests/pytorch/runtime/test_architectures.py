"""No architecture has code of its own, so each is planned and trained like any other model."""

import copy
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers as hf

import knaplab.pytorch as kt
from knaplab.pytorch.measuring import peak_of
from tests.pytorch.ranks import on_two_ranks
from tests.pytorch.runtime.models import assert_agrees, assert_holds
from tests.pytorch.training import distilgpt2

pytestmark = pytest.mark.filterwarnings("error:.*(planned|may not hold)")

WORDS = 4000
# Each family's configuration takes the fields that it has.
SIZES = {
    ("vocab_size", "decoder_vocab_size"): WORDS,
    ("hidden_size", "d_model", "embedding_size", "word_embed_proj_dim"): 32,
    ("intermediate_size", "moe_intermediate_size", "ffn_dim", "d_ff", "hidden_dim"): 64,
    ("encoder_ffn_dim", "decoder_ffn_dim", "ffn_hidden_size"): 64,
    ("num_hidden_layers", "num_decoder_layers", "encoder_layers", "decoder_layers"): 2,
    ("num_attention_heads", "num_key_value_heads"): 2,
    ("encoder_attention_heads", "decoder_attention_heads", "num_experts_per_tok"): 2,
    ("num_local_experts", "num_experts"): 4,
    ("head_dim", "d_kv"): 16,
    ("rotary_dim",): 8,
    ("max_position_embeddings",): 256,
    ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"): 1,
}
CAUSAL = (
    "bloom cohere falcon gemma gemma2 gemma3_text gpt2 gpt_bigcode gpt_neox gptj granite llama "
    "mistral mixtral olmo2 opt phi phi3 qwen2 qwen3 qwen3_moe stablelm starcoder2"
)
MASKED = "albert bert deberta-v2 distilbert electra modernbert roberta"
ENCODER_DECODER = "bart marian mbart mt5 pegasus t5"
FAMILIES = {
    **dict.fromkeys(CAUSAL.split(), hf.AutoModelForCausalLM),
    **dict.fromkeys(MASKED.split(), hf.AutoModelForMaskedLM),
    **dict.fromkeys(ENCODER_DECODER.split(), hf.AutoModelForSeq2SeqLM),
}


def small(family, tokens=96):
    usual = hf.AutoConfig.for_model(family)
    fields = {*usual.to_dict(), *usual.attribute_map}
    fields |= {"decoder_start_token_id"} if usual.is_encoder_decoder else set()
    sizes = {name: size for names, size in SIZES.items() for name in names if name in fields}
    torch.manual_seed(0)
    model = FAMILIES[family].from_config(hf.AutoConfig.for_model(family, **sizes))
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_()
    ids = torch.randint(3, WORDS, (2, tokens))
    labels = ids.masked_fill(torch.rand(ids.shape) < 0.2, -100)
    return model.train(), {"input_ids": ids, "labels": labels}


def below_the_floor(model, batch, share=0.6):
    """Set a plan that no checkpoints alone could meet. Return it, and the model as it was."""
    plain = copy.deepcopy(model)
    floor = kt.checkpoint(model, batch, peak="min").limit
    return kt.checkpoint(model, batch, peak=int(share * floor)), plain


@pytest.mark.parametrize(
    "family",
    [
        name if name in ("gemma2", "bert", "bart") else pytest.param(name, marks=pytest.mark.slow)
        for name in FAMILIES
    ],
)
def test_an_architecture_goes_below_its_floor(family):
    model, batch = small(family)
    plan, plain = below_the_floor(model, batch)
    assert plan.chunks
    assert_holds(plan, model, batch)
    assert_agrees(model, plain, batch)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_trainer_accumulates_evaluates_and_generates(bf16, tmp_path):
    class Measured(hf.Trainer):
        highest = 0

        def training_step(self, *args, **kwargs):
            step, losses = partial(super().training_step, *args, **kwargs), []
            peak = peak_of(lambda: losses.append(step()), torch.device("cpu"))
            self.highest = max(self.highest, peak)
            return losses[0]

    model, batch = small("llama")
    with torch.autocast("cpu", enabled=bf16):
        plan, plain = below_the_floor(model, batch)
    # Uneven counts of labels, so that the Trainer's own divisor matters.
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(96) < 10 * n, -100)}
        for n, ids in enumerate(torch.randint(3, WORDS, (8, 96)))
    ]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "bf16": bf16}
    options |= {"max_steps": 3, "use_cpu": True, "optim": "sgd", "learning_rate": 1.0}
    runs = []
    for each in (model, plain):
        arguments = hf.TrainingArguments(tmp_path, report_to=[], save_strategy="no", **options)
        trainer = Measured(each, arguments, train_dataset=rows, eval_dataset=rows)
        runs.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
        assert (trainer.highest <= plan.limit) == (each is model)
    assert runs[0] == pytest.approx(runs[1], rel=1e-3 if bf16 else 1e-5)
    if not bf16:
        torch.testing.assert_close(model.state_dict(), plain.state_dict())
        prompt = {"input_ids": batch["input_ids"][:1, :4], "max_new_tokens": 8}
        assert torch.equal(model.generate(**prompt), plain.generate(**prompt))


@pytest.mark.slow
@pytest.mark.long
def test_a_pretrained_model_learns_the_same_for_20_steps():
    model = distilgpt2().train()
    tokenizer = hf.AutoTokenizer.from_pretrained(model.name_or_path)
    text = " ".join(f"Step {n} saves {n * n} bytes, and recomputes the rest." for n in range(120))
    pieces = tokenizer(text, return_tensors="pt").input_ids[:, : 20 * 64].split(64, 1)
    batches, plain = [{"input_ids": ids, "labels": ids} for ids in pieces], copy.deepcopy(model)
    # Only a long batch needs chunks. Smaller ones split the short batches that keep this quick.
    plan = kt.checkpoint(model, dict.fromkeys(batches[0], torch.cat(pieces)), peak="900 MB")
    kt.apply(model, replace(plan, chunks=plan.chunks._replace(rows=24)))

    def losses(model):
        torch.manual_seed(0)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        for batch in batches:
            (loss := model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    expected = list(losses(plain))
    assert list(losses(model)) == pytest.approx(expected, rel=1e-3)
    assert expected[-1] < 0.8 * expected[0]


@pytest.mark.slow
def test_two_ranks(tmp_path):
    first, second = on_two_ranks("tests.pytorch.runtime.ranks", tmp_path)
    assert [each["plan"] for each in first] == [each["plan"] for each in second]
    for each in first + second:
        assert each["distance"] < 1e-5, each
        assert each["peak"] <= each["limit"], each
        assert each["warnings"] == [], each

"""How far the estimates of `knaplab fit` are from real training on the CPU and from new traces."""

import json
import random
import tempfile
from collections.abc import Callable
from typing import Any

import torch

import knaplab.pytorch as kt
from knaplab.peak.catalogue import MODELS
from knaplab.peak.checkpoints.choices import Splits
from knaplab.peak.fit.answer import Answer
from knaplab.peak.fit.configuration import Config
from knaplab.peak.fit.families import FAMILIES
from knaplab.peak.fit.models import Model, configured
from knaplab.peak.fit.question import ALL_LINEAR, PRECISIONS, Question
from knaplab.pytorch import building
from knaplab.pytorch.huggingface import quantisation_bytes
from knaplab.pytorch.measuring import peak_of
from knaplab.pytorch.trace import template_jobs
from knaplab.pytorch.trace.template_tracer import Shape, Tracer

SMALL = {entry.title: entry.config for name, entry in MODELS.items() if name.startswith("tiny-")}
OPTIONS: dict[str, dict[str, Any]] = {
    "QLoRA": {"lora": 8, "quantize": "4bit"},
    "LoRA on q and v, with dropout": {
        "lora": 8,
        "lora_targets": "q_proj,v_proj",
        "lora_dropout": 0.1,
    },
    "Padded": {"precision": "fp32", "padded": True},
    "Chunks and tiles": {"precision": "fp32", "lora": 8, "chunks": True},
    "bf16-autocast": {"precision": "bf16-autocast", "lora": 8},
    "fp16": {"precision": "fp16", "lora": 8},
}
_GLOO_TRIES = 7  # gloo frees its buffers on another thread, so the peak varies.


def traced_here(config: Config, asked: Question) -> Model:
    """As the worker would trace it."""
    model = configured("small", json.dumps(config).encode())
    return template_jobs.with_templates(model, asked, lambda _: None)


def real_model(config: Config, asked: Question) -> Any:
    """With weights, and loaded by transformers itself if it is quantized."""
    import peft
    import transformers

    model: Any = building.build(building.config_of(config), asked.precision, 0)
    dtype = building.weights_dtype(asked.precision, asked.lora)
    if asked.quantize:
        settings: Any = transformers.BitsAndBytesConfig
        bits = settings(
            load_in_4bit=True, bnb_4bit_compute_dtype=dtype, bnb_4bit_use_double_quant=True
        )
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            model = type(model).from_pretrained(folder, quantization_config=bits, dtype=dtype)
    else:
        model = model.to(dtype)
    model.config.use_cache = False
    if asked.lora:
        names = asked.lora_targets
        targets = names if names == ALL_LINEAR else names.split(",")
        lora = peft.LoraConfig(
            r=asked.lora, target_modules=targets, lora_dropout=asked.lora_dropout
        )
        model = peft.get_peft_model(model, lora)
    return model.train()


def really_used(config: Config, asked: Question, prepare: Callable[[Any], object] = id) -> int:
    """The most that all tensors take in real AdamW steps on the CPU, once its state exists."""
    model, dtype = real_model(config, asked), building.weights_dtype(asked.precision, asked.lora)
    batch = building.batch_for(model.config, dtype, asked.batch, asked.tokens, padded=asked.padded)
    autocast = getattr(torch, PRECISIONS[asked.precision].autocast, None)
    prepare(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def train() -> None:
        for _ in range(2 if asked.accumulate else 1):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
                output = model(**batch)
            output.loss.backward()
        del output
        optimizer.step()
        optimizer.zero_grad()

    train()
    peak = min(
        peak_of(train, torch.device("cpu")) for _ in range(_GLOO_TRIES if asked.devices > 1 else 1)
    )
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    held = [*model.parameters(), *model.buffers(), *batch.values(), *state]
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in held)
    return peak + sum(tensor.nbytes for tensor in local) + quantisation_bytes(model)


def real_error(config: Config, asked: Question, model: Model) -> float:
    """With ``chunks=True`` it trains under the plan for a device that is only just large enough."""
    answer = Answer(model, asked)
    if asked.chunks:
        least = answer.but(memory=1000)
        answer = answer.but(memory=int(1.1 * (least.bytes + least.device.reserve)))
    return answer.bytes / really_used(config, asked, lambda m: kt.apply(m, answer.plan())) - 1


def some_member(kind: str, chance: random.Random) -> tuple[Model, Question]:
    """A model of a bundled family and a question, at random, that its templates cover."""
    pick, family = chance.choice, FAMILIES[kind]
    config = {"model_type": kind, "num_hidden_layers": pick([1, 4, 7]), **family.traced}
    if family.has_widths:
        heads = pick([8, 12, 40])
        config |= {
            "vocab_size": pick([32_000, 50_257, 262_144]),
            "hidden_size": heads * pick([64, 96]),
            "intermediate_size": pick([2816, 13_824]),
            "num_attention_heads": heads,
            "num_key_value_heads": pick([1, 4, heads]),
            "head_dim": pick([64, 128]),
            "max_position_embeddings": 2**17,
            "tie_word_embeddings": pick([True, False]),
        }
        config |= {"sliding_window": pick([512, 4096])} if family.sliding else {}
    model = configured(kind, json.dumps(config).encode())
    memory: Any = pick(["T4", "H100"])
    asked = Question(
        memory,
        pick([1, 2, 5]),
        min(pick([77, 511, 3001, 20_000]), model.most_tokens or 77),
        pick(list(PRECISIONS)),
        lora=pick([0, 8, 64]),
        quantize=pick([None, "4bit"]),
        lora_targets=pick([ALL_LINEAR, "q_proj,v_proj"]),
        lora_dropout=pick([0, 0.1]),
        padded=pick([True, False]),
    )
    return (model, asked) if model.knows(asked) else some_member(kind, chance)


def template_errors(model: Model, asked: Question) -> list[float]:
    """Against fresh traces of the whole model, without chunks and tiles and with them."""
    variant, step, shape = model.variant(asked), model.step(asked), Shape(asked.batch, asked.tokens)
    tracer = Tracer(model.config, variant, asked.lora)
    return [
        error
        for splits in (Splits(), template_jobs.some_splits(step.survey()))
        for error in template_jobs.errors(step.trace(splits), tracer.trace(variant, shape, splits))
    ]

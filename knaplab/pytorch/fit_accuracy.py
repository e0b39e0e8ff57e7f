"""How far the estimates of `knaplab fit` are from published GPU runs, CPU training and new traces.

The tests and `knaplab bench fit` both use these.
"""

import json
import random
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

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
_CONFIGS = {
    "Mistral 7B": MODELS["mistral-7b"].config | {"vocab_size": 32_000, "sliding_window": 4096},
    "Llama-3 8B": MODELS["llama3-8b"].config,
}
_LORA = {"lora": 16, "lora_targets": "q_proj,k_proj,v_proj,o_proj", "lora_dropout": 0.1}
_AUTOCAST = {"precision": "bf16-autocast"}
_QLORA = _LORA | _AUTOCAST | {"quantize": "4bit"}
_LIGER = _AUTOCAST | {"chunks": True}


class Published(NamedTuple):
    """A published peak: `max_memory_allocated` on an A100 80 GB.

    The figures are from scripts/benchmarks/refs of foundation-model-stack/fms-acceleration, at
    ``commit``. Every run is the Hugging Face Trainer's, on 4,096 packed tokens, with flash-attn
    and a checkpoint of every block.
    """

    model: str
    method: str
    devices: int
    batch: int
    settings: dict[str, Any]
    commit: str
    bytes: int

    def estimate(self) -> int:
        model = configured(self.model, json.dumps(_CONFIGS[self.model]).encode())
        card: Any = "A100-80GB"
        question = Question(
            card, self.batch, 4096, accumulate=False, devices=self.devices, **self.settings
        )
        return Answer(model, question).bytes_with_all_checkpoints


# The settings are model-labelled from that project's files.
PUBLISHED_RUNS = (
    Published("Mistral 7B", "every weight", 1, 4, {}, "24bdadb", 72_434_837_504),
    Published("Mistral 7B", "every weight", 2, 2, {}, "24bdadb", 36_225_939_968),
    Published("Mistral 7B", "LoRA", 1, 4, _LORA, "24bdadb", 26_704_571_904),
    Published("Mistral 7B", "LoRA", 2, 4, _LORA, "24bdadb", 21_959_827_968),
    Published("Mistral 7B", "LoRA, autocast", 1, 4, _LORA | _AUTOCAST, "4e81c64", 25_681_144_320),
    Published(
        "Mistral 7B", "LoRA, float16", 1, 4, _LORA | {"lora_dropout": 0}, "f1895b7", 26_108_963_328
    ),
    Published("Mistral 7B", "QLoRA", 1, 4, _QLORA, "24bdadb", 16_373_838_336),
    Published("Mistral 7B", "QLoRA", 2, 4, _QLORA, "24bdadb", 15_970_067_968),
    Published("Llama-3 8B", "every weight, Liger", 1, 4, _LIGER, "733992a", 80_318_097_408),
    Published("Llama-3 8B", "LoRA, Liger", 1, 4, _LORA | _LIGER, "733992a", 24_905_936_896),
    Published("Llama-3 8B", "QLoRA, Liger", 1, 4, _QLORA | _LIGER, "733992a", 14_411_297_792),
)


def traced_here(config: Config, asked: Question) -> Model:
    """As `traced_model`, but in this process."""
    model = configured("small", json.dumps(config).encode())
    return template_jobs.with_templates(model, asked, lambda _: None)


def real_model(config: Config, asked: Question) -> Any:
    """Build the model with weights. A quantized one is loaded by transformers itself."""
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
    """The peak of all tensors in real AdamW steps on the CPU, once the optimizer has state."""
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
    """The estimate's relative error. With ``chunks=True`` the device is only just large enough."""
    answer = Answer(model, asked)
    if asked.chunks:
        least = answer.but(memory=1000)
        answer = answer.but(memory=int(1.1 * (least.bytes + least.device.reserve)))
    return answer.bytes / really_used(config, asked, lambda m: kt.apply(m, answer.plan())) - 1


def some_member(kind: str, chance: random.Random) -> tuple[Model, Question]:
    """A random model of a bundled family, and a random question that its templates cover."""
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
    """The errors against new traces of the whole model, without chunks and tiles and with them."""
    variant, step, shape = model.variant(asked), model.step(asked), Shape(asked.batch, asked.tokens)
    tracer = Tracer(model.config, variant, asked.lora)
    return [
        error
        for splits in (Splits(), template_jobs.some_splits(step.survey()))
        for error in template_jobs.errors(step.trace(splits), tracer.trace(variant, shape, splits))
    ]

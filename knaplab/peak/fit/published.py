"""Published memory peaks of fine-tuning on GPUs, to check the estimates against.

The figures are `max_memory_allocated` on an A100 80 GB, from the files in scripts/benchmarks/refs
of foundation-model-stack/fms-acceleration. Every run is the Hugging Face Trainer's, on 4,096 packed
tokens, with flash-attn and a checkpoint of every block. The settings are model-labelled from that
project's files.
"""

import json
from typing import Any, NamedTuple

from knaplab.peak.catalogue import MODELS
from knaplab.peak.fit.answer import Answer
from knaplab.peak.fit.models import configured
from knaplab.peak.fit.question import Question

_CONFIGS = {
    "Mistral 7B": MODELS["mistral-7b"].config | {"vocab_size": 32_000, "sliding_window": 4096},
    "Llama-3 8B": MODELS["llama3-8b"].config,
}
_LORA = {"lora": 16, "lora_targets": "q_proj,k_proj,v_proj,o_proj", "lora_dropout": 0.1}
_AUTOCAST = {"precision": "bf16-autocast"}
_QLORA = _LORA | _AUTOCAST | {"quantize": "4bit"}
_LIGER = _AUTOCAST | {"chunks": True}


class Published(NamedTuple):
    """One measured run. ``commit`` is the commit of fms-acceleration that holds the figure."""

    model: str
    method: str
    devices: int
    batch: int
    settings: dict[str, Any]
    commit: str
    bytes: int

    def estimate(self) -> int:
        model = configured(self.model, json.dumps(_CONFIGS[self.model]).encode())
        question = Question(
            "A100-80GB", self.batch, 4096, accumulate=False, devices=self.devices, **self.settings
        )
        return Answer(model, question).bytes_with_all_checkpoints


RUNS = (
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

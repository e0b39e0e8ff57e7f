"""The models and GPUs that knaplab knows by name. To add one, add a row."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.units import parse_size

_LEAST_BYTES, _MOST_BYTES = 1000, 10**15


@dataclass(frozen=True)
class KnownModel:
    """A Hugging Face configuration, and what it is used for.

    Attributes
    ----------
    hub_name
        Where its public ``config.json`` is. ``knaplab fit`` bundles each model that has one.
    inputs, precision
        The shapes of a batch, and the weights' precision. ``knaplab capture`` offers each model
        that has inputs.
    has_weights
        Whether it is small enough to be built with seeded weights, and trained on a laptop.
    """

    title: str
    config: dict[str, Any]
    hub_name: str = ""
    inputs: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    precision: str = "fp32"
    has_weights: bool = False


def _decoder(family: str, sizes: tuple[int, ...], *, tied: bool, **more: Any) -> dict[str, Any]:
    names = (
        "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads "
        "num_key_value_heads head_dim max_position_embeddings"
    )
    fields = dict(zip(names.split(), sizes, strict=True))
    return {"model_type": family, "tie_word_embeddings": tied} | fields | more


def _narrow(family: str, layers: int, mlp: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": layers}
    return {"model_type": family, "intermediate_size": mlp} | sizes | more


def _narrow_gpt2(layers: int, **more: Any) -> dict[str, Any]:
    return {"model_type": "gpt2", "n_embd": 128, "n_head": 4, "n_layer": layers} | more


def _text(batch: int, tokens: int) -> dict[str, tuple[int, ...]]:
    return {"input_ids": (batch, tokens), "labels": (batch, tokens)}


def _images(batch: int, side: int) -> dict[str, tuple[int, ...]]:
    return {"pixel_values": (batch, 3, side, side), "labels": (batch,)}


_TEN_CLASSES = {"num_labels": 10, "problem_type": "single_label_classification"}
_SMALL_IMAGES = {"image_size": 64, "patch_size": 8}
_WHISPER_STACKS = {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 12), ("attention_heads", 12), ("ffn_dim", 3072))
}

# A configuration holds only what differs from the defaults of transformers.
MODELS = {
    "llama3.2-1b": KnownModel(
        "Llama 3.2 1B",
        _decoder("llama", (128_256, 2048, 8192, 16, 32, 8, 64, 131_072), tied=True),
        "meta-llama/Llama-3.2-1B",
    ),
    "llama3.2-3b": KnownModel(
        "Llama 3.2 3B",
        _decoder("llama", (128_256, 3072, 8192, 28, 24, 8, 128, 131_072), tied=True),
        "meta-llama/Llama-3.2-3B",
    ),
    "llama3-8b": KnownModel(
        "Llama-3 8B",
        _decoder("llama", (128_256, 4096, 14_336, 32, 32, 8, 128, 8192), tied=False),
        "meta-llama/Meta-Llama-3-8B",
        _text(1, 4096),
        precision="bf16",
    ),
    "llama3.1-8b": KnownModel(
        "Llama 3.1 8B",
        _decoder("llama", (128_256, 4096, 14_336, 32, 32, 8, 128, 131_072), tied=False),
        "meta-llama/Llama-3.1-8B",
    ),
    "llama3.1-70b": KnownModel(
        "Llama 3.1 70B",
        _decoder("llama", (128_256, 8192, 28_672, 80, 64, 8, 128, 131_072), tied=False),
        "meta-llama/Llama-3.1-70B",
    ),
    "qwen2.5-7b": KnownModel(
        "Qwen2.5 7B",
        _decoder("qwen2", (152_064, 3584, 18_944, 28, 28, 4, 128, 131_072), tied=False),
        "Qwen/Qwen2.5-7B",
    ),
    "qwen3-0.6b": KnownModel(
        "Qwen3 0.6B",
        _decoder("qwen3", (151_936, 1024, 3072, 28, 16, 8, 128, 40_960), tied=True),
        "Qwen/Qwen3-0.6B",
    ),
    "qwen3-8b": KnownModel(
        "Qwen3 8B",
        _decoder("qwen3", (151_936, 4096, 12_288, 36, 32, 8, 128, 40_960), tied=False),
        "Qwen/Qwen3-8B",
    ),
    "qwen3-14b": KnownModel(
        "Qwen3 14B",
        _decoder("qwen3", (151_936, 5120, 17_408, 40, 40, 8, 128, 40_960), tied=False),
        "Qwen/Qwen3-14B",
    ),
    "qwen3-32b": KnownModel(
        "Qwen3 32B",
        _decoder("qwen3", (151_936, 5120, 25_600, 64, 64, 8, 128, 40_960), tied=False),
        "Qwen/Qwen3-32B",
    ),
    "qwen3-30b-a3b": KnownModel(
        "Qwen3 30B-A3B",
        _decoder(
            "qwen3_moe",
            (151_936, 2048, 6144, 48, 32, 4, 128, 40_960),
            tied=False,
            num_experts=128,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
            norm_topk_prob=True,
        ),
        "Qwen/Qwen3-30B-A3B",
    ),
    "mistral-7b": KnownModel(
        "Mistral 7B",
        _decoder(
            "mistral",
            (32_768, 4096, 14_336, 32, 32, 8, 128, 32_768),
            tied=False,
            sliding_window=None,
        ),
        "mistralai/Mistral-7B-v0.3",
    ),
    "gemma3-1b": KnownModel(
        "Gemma 3 1B",
        _decoder(
            "gemma3_text",
            (262_144, 1152, 6912, 26, 4, 1, 256, 32_768),
            tied=True,
            sliding_window=512,
        ),
        "google/gemma-3-1b-pt",
    ),
    "gpt2": KnownModel("GPT-2", {"model_type": "gpt2"}, "openai-community/gpt2", _text(8, 1024)),
    "bert-base": KnownModel(
        "BERT base", {"model_type": "bert"}, "google-bert/bert-base-uncased", _text(16, 512)
    ),
    "vit-base": KnownModel(
        "ViT base",
        {"model_type": "vit", "num_labels": 1000},
        "google/vit-base-patch16-224",
        _images(32, 224),
    ),
    "resnet50": KnownModel(
        "ResNet-50", {"model_type": "resnet", "num_labels": 1000}, inputs=_images(32, 224)
    ),
    "t5-small": KnownModel(
        "T5 small",
        {"model_type": "t5", "decoder_start_token_id": 0},
        inputs={"input_ids": (16, 512), "labels": (16, 128)},
    ),
    "whisper-small": KnownModel(
        "Whisper small",
        {"model_type": "whisper", "d_model": 768} | _WHISPER_STACKS,
        inputs={"input_features": (8, 80, 3000), "labels": (8, 128)},
    ),
    "small-llama": KnownModel(
        "Small Llama",
        _narrow("llama", 6, 344, vocab_size=512),
        inputs=_text(4, 256),
        has_weights=True,
    ),
    "small-gpt2": KnownModel(
        "Small GPT-2",
        _narrow_gpt2(6, vocab_size=512, n_positions=128, bos_token_id=0, eos_token_id=0),
        inputs=_text(8, 128),
        has_weights=True,
    ),
    "small-vit": KnownModel(
        "Small ViT",
        _narrow("vit", 6, 512, **_SMALL_IMAGES, **_TEN_CLASSES),
        inputs=_images(16, 64),
        has_weights=True,
    ),
    "small-resnet": KnownModel(
        "Small ResNet",
        {"model_type": "resnet", "embedding_size": 16, "hidden_sizes": [64, 128, 256]}
        | {"depths": [3, 3, 2], **_TEN_CLASSES},
        inputs=_images(16, 96),
        has_weights=True,
    ),
    # `knaplab bench fit` compares its estimates for these with real training.
    "tiny-llama": KnownModel(
        "Llama", _narrow("llama", 3, 384, vocab_size=1000, num_key_value_heads=2)
    ),
    "tiny-gpt2": KnownModel("GPT-2", _narrow_gpt2(3, vocab_size=1000)),
    "tiny-bert": KnownModel("BERT", _narrow("bert", 3, 384, vocab_size=1000)),
    "tiny-vit": KnownModel("ViT", _narrow("vit", 3, 384, num_labels=10, **_SMALL_IMAGES)),
}


class Card(NamedTuple):
    """A GPU.

    Attributes
    ----------
    memory
        The bytes that PyTorch sees on it, from public logs.
    teraflops, float32_teraflops, bandwidth
        NVIDIA's peak figures: dense 16-bit products with float32 sums, float32 ones, and GB/s.
    is_old
        Whether it is from before Ampere, and so has no flash attention and no native bfloat16.
    """

    name: str
    memory: int
    teraflops: float = 0
    float32_teraflops: float = 0
    bandwidth: float = 0
    is_old: bool = False


CARDS = {  # Smallest first. The speeds of the A100 and later data-centre cards are for SXM.
    card.name: card
    for card in (
        Card("T4", 15_640_000_000, 65, 8.1, 300, is_old=True),
        Card("L4", 23_660_000_000, 121, 30.3, 300),
        Card("A10G", 23_680_000_000, 70, 35, 600),
        Card("RTX-4090", 25_300_000_000, 165, 82.6, 1008),
        Card("RTX-3090", 25_400_000_000, 71, 35.6, 936),
        Card("RTX-5090", 33_700_000_000, 210, 105, 1792),
        Card("A100-40GB", 42_400_000_000, 312, 19.5, 1555),
        Card("L40S", 47_670_000_000, 362, 91.6, 864),
        Card("RTX-A6000", 50_900_000_000, 155, 38.7, 768),
        Card("A100-80GB", 85_000_000_000, 312, 19.5, 2039),
        Card("H100", 85_000_000_000, 989, 67, 3350),
        Card("H200", 150_000_000_000, 989, 67, 4800),
        Card("B200", 191_000_000_000, 2250, 75, 7700),
    )
}


def card_called(device_name: str) -> str:
    """The card for a name of CUDA's, such as "NVIDIA A100-SXM4-80GB", or "" if it is unknown."""
    words = set(re.split(r"[\s-]", device_name.upper()))
    known = (name for name in CARDS if words >= set(name.split("-")))
    return "" if "LAPTOP" in words else next(known, "")


def card_of(given: float | str, label: str) -> Card:
    """A card by its name, in any spelling, or one with no name from a size such as "24 GB"."""
    if isinstance(given, str):
        by_key = {_key(name): card for name, card in CARDS.items()}
        if (key := _key(given)) in by_key:
            return by_key[key]
        if given.strip()[:1].isalpha():
            near = [card.name for each, card in by_key.items() if key and each.startswith(key)]
            raise InvalidProblem(
                f"{label} is {given!r:.40}: give a size such as '24 GB', or a card "
                f"({', '.join(near or CARDS)})."
            )
    memory = int(parse_size(given, label))
    if not _LEAST_BYTES <= memory <= _MOST_BYTES:
        raise InvalidProblem(f"{label} is {memory:,} bytes: give a size such as '24 GB'.")
    return Card("", memory)


def _key(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|[\s_-]", "", name.lower())

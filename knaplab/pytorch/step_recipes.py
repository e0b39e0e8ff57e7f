"""Models small enough to train for real on a laptop, with seeded weights and inputs."""

from collections.abc import Callable
from typing import Any

import torch

from knaplab.pytorch.recipes import Built, Recipe, gpt2_model

_VOCABULARY = 512


def _real(title: str, make: Callable[[Any], Built]) -> Recipe:
    def on_cpu(hf: Any) -> Built:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return make(hf)

    return Recipe(title, on_cpu)


def _text(batch: int, length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(_VOCABULARY, (batch, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _images(batch: int, side: int) -> dict[str, torch.Tensor]:
    return {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(10, (batch,)),
    }


def _llama(hf: Any) -> Built:
    config = hf.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=6,
        num_attention_heads=4,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _text(4, 256)


def _gpt2(hf: Any) -> Built:
    model = gpt2_model(
        hf,
        vocab_size=_VOCABULARY,
        n_embd=128,
        n_layer=6,
        n_head=4,
        n_positions=128,
        bos_token_id=0,
        eos_token_id=0,
    )
    return model, _text(8, 128)


def _vit(hf: Any) -> Built:
    config = hf.ViTConfig(
        hidden_size=128,
        intermediate_size=512,
        num_hidden_layers=6,
        num_attention_heads=4,
        image_size=64,
        patch_size=8,
        num_labels=10,
        problem_type="single_label_classification",
    )
    return hf.ViTForImageClassification(config), _images(16, 64)


def _resnet(hf: Any) -> Built:
    config = hf.ResNetConfig(
        embedding_size=16,
        hidden_sizes=[64, 128, 256],
        depths=[3, 3, 2],
        num_labels=10,
        problem_type="single_label_classification",
    )
    return hf.ResNetForImageClassification(config), _images(16, 96)


SMALL_RECIPES = {
    "small-llama": _real("Small Llama", _llama),
    "small-gpt2": _real("Small GPT-2", _gpt2),
    "small-vit": _real("Small ViT", _vit),
    "small-resnet": _real("Small ResNet", _resnet),
}

"""The bundled models, built from their public configurations with no weights and no download."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from knaplab.errors import INSTALL_TORCH

Built = tuple[nn.Module, dict[str, Tensor]]

# Inductor's items, with dropout left as masks and no need of a C++ compiler.
BACKEND = "aot_eager_decomp_partition"
_VOCABULARY = 512


@dataclass(frozen=True)
class Recipe:
    """A model's title, and a function from the `transformers` module to it and its inputs."""

    title: str
    make: Callable[[Any], Built]

    def build(self) -> Built:
        """Return the model in training mode and its keyword inputs, all on the meta device."""
        try:
            import transformers
        except ModuleNotFoundError:
            raise ImportError(f"The recipes need transformers: {INSTALL_TORCH}") from None
        with torch.device("meta"):
            model, inputs = self.make(transformers)
        return model.train(), inputs


def _tokens(*shape: int) -> Tensor:
    return torch.zeros(shape, dtype=torch.long)


def _text(batch: int, length: int) -> dict[str, Tensor]:
    return {"input_ids": _tokens(batch, length), "labels": _tokens(batch, length)}


def _images(batch: int) -> dict[str, Tensor]:
    return {"pixel_values": torch.zeros(batch, 3, 224, 224), "labels": _tokens(batch)}


def _bert_base(hf: Any) -> Built:
    return hf.BertForMaskedLM(hf.BertConfig()), _text(16, 512)


def _gpt2_model(hf: Any, **sizes: int) -> nn.Module:
    """A GPT-2 that trains as one graph."""
    model: Any = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, **sizes))
    model.loss_type = "ForCausalLM"  # Without it a logged warning breaks the graph.
    return cast(nn.Module, model)


def _gpt2(hf: Any) -> Built:
    return _gpt2_model(hf), _text(8, 1024)


def _llama3_8b(hf: Any) -> Built:
    config = hf.LlamaConfig(
        vocab_size=128_256,
        hidden_size=4096,
        intermediate_size=14_336,
        num_hidden_layers=32,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config).to(torch.bfloat16), _text(1, 4096)


def _resnet50(hf: Any) -> Built:
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)), _images(32)


def _t5_small(hf: Any) -> Built:
    config = hf.T5Config(decoder_start_token_id=0, use_cache=False)
    inputs = {"input_ids": _tokens(16, 512), "labels": _tokens(16, 128)}
    return hf.T5ForConditionalGeneration(config), inputs


def _vit_base(hf: Any) -> Built:
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)), _images(32)


def _whisper_small(hf: Any) -> Built:
    config = hf.WhisperConfig(
        d_model=768,
        encoder_layers=12,
        decoder_layers=12,
        encoder_attention_heads=12,
        decoder_attention_heads=12,
        encoder_ffn_dim=3072,
        decoder_ffn_dim=3072,
        use_cache=False,
    )
    inputs = {"input_features": torch.zeros(8, 80, 3000), "labels": _tokens(8, 128)}
    return hf.WhisperForConditionalGeneration(config), inputs


RECIPES = {
    "bert-base": Recipe("BERT base", _bert_base),
    "gpt2": Recipe("GPT-2", _gpt2),
    "llama3-8b": Recipe("Llama-3 8B", _llama3_8b),
    "resnet50": Recipe("ResNet-50", _resnet50),
    "t5-small": Recipe("T5 small", _t5_small),
    "vit-base": Recipe("ViT base", _vit_base),
    "whisper-small": Recipe("Whisper small", _whisper_small),
}


def _real(title: str, make: Callable[[Any], Built]) -> Recipe:
    """A model small enough to train for real on a laptop, with seeded weights and inputs."""

    def on_cpu(hf: Any) -> Built:
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            return make(hf)

    return Recipe(title, on_cpu)


def _random_text(batch: int, length: int) -> dict[str, torch.Tensor]:
    tokens = torch.randint(_VOCABULARY, (batch, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _random_images(batch: int, side: int) -> dict[str, torch.Tensor]:
    return {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(10, (batch,)),
    }


def _small_llama(hf: Any) -> Built:
    config = hf.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=6,
        num_attention_heads=4,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _random_text(4, 256)


def _small_gpt2(hf: Any) -> Built:
    model = _gpt2_model(
        hf,
        vocab_size=_VOCABULARY,
        n_embd=128,
        n_layer=6,
        n_head=4,
        n_positions=128,
        bos_token_id=0,
        eos_token_id=0,
    )
    return model, _random_text(8, 128)


def _small_vit(hf: Any) -> Built:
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
    return hf.ViTForImageClassification(config), _random_images(16, 64)


def _small_resnet(hf: Any) -> Built:
    config = hf.ResNetConfig(
        embedding_size=16,
        hidden_sizes=[64, 128, 256],
        depths=[3, 3, 2],
        num_labels=10,
        problem_type="single_label_classification",
    )
    return hf.ResNetForImageClassification(config), _random_images(16, 96)


SMALL_RECIPES = {
    "small-llama": _real("Small Llama", _small_llama),
    "small-gpt2": _real("Small GPT-2", _small_gpt2),
    "small-vit": _real("Small ViT", _small_vit),
    "small-resnet": _real("Small ResNet", _small_resnet),
}

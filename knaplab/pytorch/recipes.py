"""The bundled models, built from their public configurations with no weights and no download."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

Built = tuple[nn.Module, dict[str, Tensor]]

# Inductor's items, with dropout left as masks and no need of a C++ compiler.
BACKEND = "aot_eager_decomp_partition"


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
            raise ImportError(
                'The recipes need transformers: pip install "transformers>=4.56" '
                '(or pip install ".[recipes]" in a clone of knaplab).'
            ) from None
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


def gpt2_model(hf: Any, **sizes: int) -> nn.Module:
    """A GPT-2 that trains as one graph."""
    model: Any = hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, **sizes))
    model.loss_type = "ForCausalLM"  # Without it a logged warning breaks the graph.
    return cast(nn.Module, model)


def _gpt2(hf: Any) -> Built:
    return gpt2_model(hf), _text(8, 1024)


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

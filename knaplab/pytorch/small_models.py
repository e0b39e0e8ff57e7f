"""Small and scaled-down models with seeded weights, which the tests and `knaplab bench` train."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_VOCABULARY = 512
# Published models with every width divided by 16. Their vocabularies are as large, in proportion.
SCALED: dict[str, tuple[str, dict[str, Any]]] = {
    "Llama 3.2 1B": ("llama", {"sizes": (128, 512, 16, 8016), "heads": (4, 1, 32)}),
    "Qwen3 0.6B": ("qwen3", {"sizes": (64, 192, 28, 9496), "heads": (4, 2, 32)}),
    "Gemma 3 1B": ("gemma3_text", {"sizes": (72, 432, 26, 16384), "heads": (4, 1, 16)}),
    "T5 base": ("t5", {"sizes": (48, 192, 12, 2008), "heads": (3, 3, 16)}),
}

Built = tuple[nn.Module, Any]


def build(name: str, width: int = 128, batch: int = 4, tokens: int = 128, layers: int = 6) -> Built:
    """A model in training mode, and a batch. Images have about ``tokens`` patches."""
    import transformers

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, inputs = ARCHITECTURES[name](transformers, width, batch, tokens, layers)
    return model.train(), inputs


def _text(batch: int, tokens: int) -> dict[str, Any]:
    ids = torch.randint(3, _VOCABULARY, (batch, tokens))
    return {"input_ids": ids, "labels": ids}


def _images(batch: int, side: int) -> dict[str, Any]:
    return {
        "pixel_values": torch.randn(batch, 3, side, side),
        "labels": torch.randint(10, (batch,)),
    }


def _sizes(width: int, layers: int, ratio: float = 4) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": int(ratio * width),
        "num_hidden_layers": layers,
        "num_attention_heads": 4,
    }


def _decoder(family: str, **more: Any) -> Callable[..., Built]:
    def make(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
        sizes = _sizes(width, layers, 2.75) | {"num_key_value_heads": 2, "head_dim": width // 4}
        config = hf.AutoConfig.for_model(family, vocab_size=_VOCABULARY, **sizes, **more)
        return hf.AutoModelForCausalLM.from_config(config), _text(batch, tokens)

    return make


def _gpt2(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
    sizes = {"n_embd": width, "n_layer": layers, "n_head": 4, "n_positions": 2 * tokens}
    config = hf.GPT2Config(vocab_size=_VOCABULARY, bos_token_id=0, eos_token_id=0, **sizes)
    return hf.GPT2LMHeadModel(config), _text(batch, tokens)


def _bert(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
    config = hf.BertConfig(vocab_size=_VOCABULARY, **_sizes(width, layers))
    return hf.BertForMaskedLM(config), _text(batch, tokens)


def _t5(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
    sizes = {"d_model": width, "d_ff": 4 * width, "d_kv": width // 4, "num_heads": 4}
    config = hf.T5Config(
        vocab_size=_VOCABULARY, num_layers=layers // 2, decoder_start_token_id=0, **sizes
    )
    return hf.T5ForConditionalGeneration(config), _text(batch, tokens)


def _whisper(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
    stack = {"layers": layers // 2, "attention_heads": 4, "ffn_dim": 4 * width}
    config = hf.WhisperConfig(
        vocab_size=_VOCABULARY,
        d_model=width,
        max_source_positions=tokens,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in stack.items()},
        **{f"{kind}_token_id": 1 for kind in ("pad", "bos", "eos", "decoder_start")},
    )
    inputs = {"input_features": torch.randn(batch, 80, 2 * tokens)}
    return hf.WhisperForConditionalGeneration(config), inputs | {
        "labels": _text(batch, tokens // 2)["labels"]
    }


def _vit(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
    side = 8 * round(tokens**0.5)
    config = hf.ViTConfig(image_size=side, patch_size=8, num_labels=10, **_sizes(width, layers))
    return hf.ViTForImageClassification(config), _images(batch, side)


def _swin(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
    stages = {"depths": [2, layers - 2], "num_heads": [2, 4], "window_size": 4}
    config = hf.SwinConfig(image_size=64, embed_dim=width // 2, num_labels=10, **stages)
    return hf.SwinForImageClassification(config), _images(batch, 64)


def _resnet(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
    stages = {
        "hidden_sizes": [width // 2, width, 2 * width],
        "depths": [layers // 2, layers // 2, 2],
    }
    config = hf.ResNetConfig(embedding_size=16, num_labels=10, **stages)
    return hf.ResNetForImageClassification(config), _images(2 * batch, 96)


def _encoder(hf: Any, width: int, batch: int, tokens: int, layers: int) -> Built:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
    return nn.TransformerEncoder(layer, layers), torch.randn(batch, tokens, width)


ARCHITECTURES: dict[str, Callable[..., Built]] = {
    "Llama": _decoder("llama"),
    "Qwen3": _decoder("qwen3"),
    "Gemma 2": _decoder("gemma2", sliding_window=64, attn_implementation="eager"),
    "GPT-2": _gpt2,
    "Mixtral": _decoder("mixtral", num_local_experts=4),
    "BERT": _bert,
    "T5": _t5,
    "Whisper": _whisper,
    "ViT": _vit,
    "Swin": _swin,
    "ResNet": _resnet,
    "nn.TransformerEncoder": _encoder,
}


def build_scaled(name: str, tokens: int = 2048, *, lora: bool = False, wider: int = 1) -> Built:
    """Build one of `SCALED`, ``wider`` times as wide. T5 gets its tokens as sequences of 256."""
    import transformers as hf

    family, shape = SCALED[name]
    (width, inner, layers, vocabulary), (heads, shared, size) = shape["sizes"], shape["heads"]
    width, inner, vocabulary, heads, shared = (
        wider * each for each in (width, inner, vocabulary, heads, shared)
    )
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    kind: Any
    if family == "t5":
        kind, rows = hf.AutoModelForSeq2SeqLM, max(1, tokens // 256)
        sizes |= {"d_ff": inner, "d_kv": size, "num_decoder_layers": layers}
        sizes |= {"decoder_start_token_id": 0}
    else:
        kind, rows = hf.AutoModelForCausalLM, 1
        sizes |= {"intermediate_size": inner, "num_key_value_heads": shared, "head_dim": size}
        sizes |= {"sliding_window": 512} if family == "gemma3_text" else {}
    config = hf.AutoConfig.for_model(
        family, vocab_size=vocabulary, tie_word_embeddings=True, **sizes
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, ids = kind.from_config(config), torch.randint(3, vocabulary, (rows, tokens // rows))
        if lora:
            import peft

            adapters = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
            model = peft.get_peft_model(model, adapters)
    return model.train(), {"input_ids": ids, "labels": ids}

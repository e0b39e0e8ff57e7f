"""Hugging Face configurations: a model and a batch from one, usually on the meta device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem
from knaplab.peak.fit.configuration import Quantization
from knaplab.peak.fit.question import ALL_LINEAR, PRECISIONS

# These name code or kernels to download, or a format that `build` applies itself. "eager" is kept.
_IGNORED = (
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "quantization_config",
    "custom_pipelines",
)
_HEADS = (
    "ForCausalLM",
    "LMHeadModel",
    "ForMaskedLM",
    "ForConditionalGeneration",
    "ForImageClassification",
    "ForSequenceClassification",
    "ForTokenClassification",
)
_MAPPINGS = (
    "IMAGE_TEXT_TO_TEXT",
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
)


def config_of(fields: dict[str, Any]) -> Any:
    import transformers

    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise InvalidProblem(
            f"transformers {transformers.__version__} does not know the model type "
            f"{fields['model_type']!r:.60}, and knaplab never runs a model's own code. Upgrade "
            "transformers, or load the model yourself and call kt.checkpoint."
        )
    return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(_cleaned(fields))


def _cleaned(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {
        key: _cleaned(each)
        for key, each in value.items()
        if each == "eager" or not any(word in key for word in _IGNORED)
    }


def class_of(config: Any) -> Any:
    """The configuration's own class if it computes a loss, and else the usual one that does."""
    import transformers

    for name in config.architectures or ():
        if str(name).endswith(_HEADS) and hasattr(transformers, name):
            return getattr(transformers, name)
    for task in _MAPPINGS:
        if type(config) in (mapping := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise InvalidProblem(
        f"A model of the type {config.model_type!r} has no language or image-classification head: "
        "load it yourself and call kt.checkpoint."
    )


def build(
    config: Any,
    precision: str,
    rank: int,
    *,
    targets: str = ALL_LINEAR,
    dropout: float = 0.0,
    quantization: Quantization | None = None,
    edit: Callable[[nn.Module], object] = lambda _: None,
) -> nn.Module:
    """The model in training mode, on the default device. ``edit`` is given it before LoRA is."""
    model = class_of(config)(config).to(weights_dtype(precision, rank))
    model.requires_grad_()  # As from_pretrained does, even for what a constructor freezes.
    if quantization:
        _quantize(
            model, quantization, PRECISIONS[precision].autocast or PRECISIONS[precision].frozen
        )
    edit(model)  # Only now, as a configuration may leave some layers unquantized, by their numbers.
    if rank:
        import peft

        modules = targets if targets == ALL_LINEAR else targets.split(",")
        for name in () if targets == ALL_LINEAR else modules:
            if not any(f".{path}".endswith(f".{name}") for path, _ in model.named_modules()):
                raise InvalidProblem(f"LoRA's target {name!r} names no layer of this model.")
        settings = peft.LoraConfig(r=rank, target_modules=modules, lora_dropout=dropout)
        try:
            model = peft.get_peft_model(model, settings)
        except ValueError as error:
            raise InvalidProblem(f"peft cannot add this LoRA: {error!s:.300}") from None
    trained: nn.Module = model.train()
    return trained


def weights_dtype(precision: str, rank: int) -> Any:
    return getattr(torch, PRECISIONS[precision].weights(rank > 0))


def _quantize(model: Any, quantization: Quantization, computing: str) -> None:
    """Give a model on the meta device bitsandbytes's layers. Their scales are left empty."""
    from bitsandbytes.functional import QuantState
    from transformers import BitsAndBytesConfig
    from transformers.integrations.bitsandbytes import replace_with_bnb_linear
    from transformers.quantizers.base import get_keys_to_not_convert

    dtype = torch.float32 if quantization.computes_in_float32 else getattr(torch, computing)
    settings: Any = BitsAndBytesConfig
    skipped = (
        get_keys_to_not_convert(model) if quantization.skipped is None else quantization.skipped
    )
    weights = model.dtype
    replace_with_bnb_linear(
        model, list(skipped), settings(load_in_4bit=True, bnb_4bit_compute_dtype=dtype)
    )
    for layer in (each for each in model.modules() if hasattr(each, "quant_state")):
        shape, packed = layer.weight.shape, layer.weight
        data = torch.empty((shape.numel() + 1) // 2, 1, dtype=torch.uint8)
        state = QuantState(torch.empty(0), shape, blocksize=64, quant_type="nf4", dtype=weights)  # type: ignore[no-untyped-call]
        layer.weight = type(packed)(data, False, state, bnb_quantized=True)
        if layer.bias is not None:
            layer.bias = nn.Parameter(layer.bias.to(weights), requires_grad=False)
    model.is_loaded_in_4bit = True


def batch_for(
    config: Any, dtype: torch.dtype, batch: int, tokens: int, *, padded: bool = False
) -> dict[str, Tensor]:
    """Inputs and labels of the right shapes, on the default device."""
    kind = class_of(config)
    is_one_label = kind.__name__.endswith(("ImageClassification", "SequenceClassification"))
    inputs = {
        "labels": torch.zeros((batch,) if is_one_label else (batch, tokens), dtype=torch.long)
    }
    if kind.main_input_name == "pixel_values":
        return inputs | {"pixel_values": pixels_for(config, dtype, batch)}
    if padded:
        name = "attention_mask" if kind.main_input_name == "input_ids" else "decoder_attention_mask"
        inputs[name] = torch.ones(batch, tokens, dtype=torch.long)
        inputs[name][0, -1] = 0
    if kind.main_input_name == "input_features":
        frames = config.num_mel_bins, 2 * config.max_source_positions
        return inputs | {"input_features": torch.zeros(batch, *frames, dtype=dtype)}
    return inputs | {"input_ids": torch.ones(batch, tokens, dtype=torch.long)}


def pixels_for(config: Any, dtype: torch.dtype, images: int) -> Tensor:
    side = getattr(config, "image_size", 224)
    sides = (side, side) if isinstance(side, int) else side
    return torch.zeros(images, getattr(config, "num_channels", 3), *sides, dtype=dtype)

"""Build a model and a batch from a Hugging Face configuration, with no download.

`knaplab fit` traces these, usually on the meta device, and `knaplab capture` offers `RECIPES`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from knaplab.errors import TRANSFORMERS, InvalidProblem, require
from knaplab.peak.catalogue import MODELS, KnownModel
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
# The recipes' backend. It gives Inductor's items, keeps dropout's masks and needs no C++ compiler.
BACKEND = "aot_eager_decomp_partition"


def config_of(fields: dict[str, Any]) -> Any:
    import transformers

    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise InvalidProblem(
            f"transformers {transformers.__version__} does not know the model type "
            f"{fields['model_type']!r:.60}, and knaplab never runs a model's own code. Upgrade "
            "transformers, or load the model yourself and call kt.checkpoint."
        )
    try:
        return transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(_cleaned(fields))
    except Exception as error:  # Each model's checks raise their own kinds.
        raise InvalidProblem(f"transformers refuses this configuration: {said(error)}") from None


def said(error: Exception) -> str:
    """Another library's error, on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _cleaned(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, dict):
        return value
    if list(value) == ["__float__"]:  # How transformers writes an infinity.
        return float(value["__float__"])
    return {
        key: _cleaned(each)
        for key, each in value.items()
        if each == "eager" or not any(word in key for word in _IGNORED)
    }


def layer_configs(config: Any) -> list[Any]:
    """Each layer's own configuration, if they differ, and else the one for all."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def class_of(config: Any) -> Any:
    """The configuration's own class if it computes a loss, and else the usual one that does."""
    import transformers

    for name in config.architectures or ():
        kind = getattr(transformers, name, None) if str(name).endswith(_HEADS) else None
        if kind and isinstance(config, kind.config_class):  # Not the text half of a larger model.
            return kind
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
    """Build the model in training mode, on the default device. ``edit`` runs before LoRA."""
    kind = class_of(config)
    try:
        model = kind(config).to(weights_dtype(precision, rank))
    except Exception as error:
        raise InvalidProblem(
            f"transformers cannot build {kind.__name__} from this configuration: {said(error)}"
        ) from None
    model.requires_grad_()  # As from_pretrained does, even for what a constructor freezes.
    if quantization:
        dtypes = PRECISIONS[precision]
        _quantize(model, quantization, dtypes.autocast or dtypes.frozen)
    edit(model)  # After quantizing, which may skip layers by their original numbers.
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
            raise InvalidProblem(
                f"peft cannot add this LoRA: {str(error)[:300].rstrip('.')}. Name the layers with "
                "--lora-targets, or in the page's LoRA targets."
            ) from None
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
    if (skipped := quantization.skipped) is None:
        skipped = tuple(get_keys_to_not_convert(model))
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
    label_shape = (batch,) if is_one_label else (batch, tokens)
    inputs = {"labels": torch.zeros(label_shape, dtype=torch.long)}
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


class Stack:
    """A model's list of layers. Tracing one of each kind is as quick for any depth.

    ``samples`` has the index of the first layer, and of one layer of each kind after it. ``layers``
    has, for every layer, which sample stands for it, counting from 1. Both are empty if the model
    has no list as long as its configuration says.
    """

    def __init__(self, model: Any) -> None:
        self._text = model.config.get_text_config()
        count = (
            0 if model.config.is_encoder_decoder else getattr(self._text, "num_hidden_layers", 0)
        )
        lists = [m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == count > 1]
        empty = nn.ModuleList()
        self.modules = max(
            lists, key=lambda m: sum(p.numel() for p in m.parameters()), default=empty
        )
        self._types = getattr(self._text, "layer_types", None)
        kinds = [
            (n > 0, self._types and self._types[n], _kind(m)) for n, m in enumerate(self.modules)
        ]
        distinct = list(dict.fromkeys(kinds))
        self.samples = [kinds.index(kind) for kind in distinct]
        self.layers = tuple(1 + distinct.index(kind) for kind in kinds)

    def keep(self, numbers: list[int]) -> None:
        """Leave only some layers. The model must then run `with_kept_types`."""
        kept = [self.modules[number] for number in numbers]
        del self.modules[:]
        self.modules.extend(kept)
        self._text.num_hidden_layers = len(kept)
        self._types = self._types and [self._types[number] for number in numbers]

    def with_kept_types(self) -> AbstractContextManager[Any]:
        """Give the configuration the kept layers' types. On its class, as some derive them."""
        if not self._types:
            return nullcontext()
        types = property(lambda _: self._types)
        return patch.object(type(self._text), "layer_types", types, create=True)


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    """What tells layers apart: their modules, their shapes and which settings are on."""
    switches = [
        (name, bool(value))
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | None) and not name.endswith(("idx", "index", "_id"))
    ]
    return (*map(type, layer.modules()), *(p.shape for p in layer.parameters()), *switches)


@dataclass(frozen=True)
class Recipe:
    """A catalogue entry that `knaplab capture` can build."""

    entry: KnownModel

    @property
    def title(self) -> str:
        return self.entry.title

    def build(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """Return the model in training mode and its keyword inputs.

        A small model is seeded and on the CPU. Any other is on the meta device.
        """
        require("A recipe", TRANSFORMERS)
        config = config_of(self.entry.config)
        if hasattr(config, "use_cache"):
            config.use_cache = False
        device = torch.device("cpu" if self.entry.has_weights else "meta")
        with device, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = build(config, self.entry.precision, 0)
            inputs = self._inputs(getattr(config, "vocab_size", config.num_labels))
        if config.model_type == "gpt2":
            vars(model)["loss_type"] = "ForCausalLM"  # Without it a warning breaks the graph.
        return model, inputs

    def _inputs(self, classes: int) -> dict[str, Tensor]:
        (name, shape), (_, labels) = self.entry.inputs.items()
        given = torch.randint(classes, shape) if name == "input_ids" else torch.randn(shape)
        targets = given.clone() if labels == shape else torch.randint(classes, labels)
        return {name: given, "labels": targets}


_OFFERED = {name: Recipe(entry) for name, entry in MODELS.items() if entry.inputs}
RECIPES = {name: each for name, each in sorted(_OFFERED.items()) if not each.entry.has_weights}
SMALL_RECIPES = {name: each for name, each in _OFFERED.items() if each.entry.has_weights}

"""Hugging Face configurations: a model and a batch from one, usually on the meta device.

Models that take more than text: which ones they are, and images for those that are known.

Shorten a model to one layer of each kind, so that a trace takes no longer for a deep one.

The models that `knaplab capture` builds from their configurations, with no download.
"""

import importlib.util
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from knaplab.errors import INSTALL_TORCH, InvalidProblem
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


_MEDIA = re.compile("pixel|patches|image|visual|video|audio|input_features|input_values")
# These resize every image to one size, and put its tokens in the places of a special one.
_WITH_FIXED_IMAGES = ("llava", "gemma3", "paligemma")


def other_inputs(config: Any) -> list[str]:
    """The inputs of a model that `batch_for` does not supply."""
    kind = class_of(config)
    if kind.__name__.endswith("ImageClassification") or config.model_type == "whisper":
        return []
    names = [name for name in inspect.signature(kind.forward).parameters if _MEDIA.search(name)]
    return names or [name for name in config.sub_configs if re.match("vision|audio", name)]


def tokens_of_an_image(config: Any) -> int:
    """0 unless the model's images can be supplied."""
    if config.model_type not in _WITH_FIXED_IMAGES:
        return 0
    vision = config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2
    has_class_token = vision.model_type == "clip_vision_model"
    drops_first = getattr(config, "vision_feature_select_strategy", "") == "default"
    return int(getattr(config, "mm_tokens_per_image", patches + has_class_token - drops_first))


def with_images(
    config: Any, inputs: dict[str, Tensor], dtype: torch.dtype, images: int
) -> dict[str, Tensor]:
    """A batch in which each sequence begins with some images."""
    names, each = other_inputs(config), tokens_of_an_image(config)
    if names and ((images and not each) or "input_ids" not in inputs):
        raise InvalidProblem(
            f"{class_of(config).__name__} also takes {', '.join(names[:3])}, which knaplab cannot "
            "supply, so an estimate would be too low. Load the model and call kt.checkpoint with "
            "a real batch, or ask with 0 images if you train it on text alone."
        )
    if not each:
        return inputs
    ids = torch.full(inputs["input_ids"].shape, int(config.image_token_id == 0), device="cpu")
    ids[:, : images * each] = config.image_token_id
    more = {"input_ids": ids}
    if config.model_type != "llava":  # Gemma marks its images, and PaliGemma what follows them.
        more["token_type_ids"] = (
            (ids == config.image_token_id) ^ (config.model_type != "gemma3")
        ).long()
    if images:
        more["pixel_values"] = pixels_for(config.vision_config, dtype, len(ids) * images)
    return inputs | more


class Stack:
    """A model's list of layers, if it has one as long as its configuration says.

    Attributes
    ----------
    samples, layers
        The number of the first layer and of one of each kind after it, and for every layer the
        position among those of the one that stands for it, from 1.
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
        """Leave only some layers, in the model and in its configuration."""
        kept = [self.modules[number] for number in numbers]
        del self.modules[:]
        self.modules.extend(kept)
        self._text.num_hidden_layers = len(kept)
        if self._types:
            self._text.layer_types = [self._types[number] for number in numbers]


def _kind(layer: nn.Module) -> tuple[Any, ...]:
    """Its modules, their shapes, and which of their plain settings are on."""
    switches = [
        (name, bool(value))
        for module in layer.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | float | None) and not name.endswith(("idx", "index", "_id"))
    ]
    return (*map(type, layer.modules()), *(p.shape for p in layer.parameters()), *switches)


# Inductor's items, with dropout left as masks and no need of a C++ compiler.
BACKEND = "aot_eager_decomp_partition"


@dataclass(frozen=True)
class Recipe:
    entry: KnownModel

    @property
    def title(self) -> str:
        return self.entry.title

    def build(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """Return the model in training mode and its keyword inputs.

        A small model is seeded and on the CPU. Any other is on the meta device.
        """
        if not importlib.util.find_spec("transformers"):
            raise ImportError(f"The recipes need transformers: {INSTALL_TORCH}")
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

"""Hugging Face configurations: fetching one, and building its model on the meta device."""

from typing import Any

import torch
from torch import Tensor, nn

from knaplab.errors import InvalidProblem

# These name code or kernels to download, or a format of weights that is not traced.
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
    "MASKED_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "CAUSAL_LM",
    "IMAGE_CLASSIFICATION",
)


def fetch(name: str) -> bytes:
    """Download a model's config.json, and nothing else."""
    from huggingface_hub import errors, hf_hub_download

    instead = "or upload its config.json"
    try:
        with open(hf_hub_download(name, "config.json"), "rb") as file:  # noqa: PTH123
            return file.read()
    except errors.GatedRepoError:
        advice = f"is gated: accept its terms on the Hub and set HF_TOKEN, {instead}"
    except errors.RepositoryNotFoundError:
        advice = f"is unknown or private on the Hub: check the name or set HF_TOKEN, {instead}"
    except errors.LocalEntryNotFoundError:
        advice = f"could not be fetched: check the name and the connection to the Hub, {instead}"
    except errors.EntryNotFoundError:
        advice = "has no config.json on the Hub: name a model for transformers"
    except (OSError, ValueError) as error:
        advice = f"could not be fetched ({type(error).__name__}): try again, {instead}"
    raise InvalidProblem(f"The model {name!r} {advice}.")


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
        if not any(word in key for word in _IGNORED)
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


def build(config: Any, precision: str, rank: int) -> nn.Module:
    """The model in training mode, on the default device."""
    model = class_of(config)(config)
    model = model.to(torch.bfloat16 if precision == "bf16" else torch.float32)
    if rank:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules="all-linear"))
    trained: nn.Module = model.train()
    return trained


def batch_for(config: Any, precision: str, batch: int, tokens: int) -> dict[str, Tensor]:
    """Inputs and labels of the right shapes, on the default device."""
    kind, dtype = class_of(config), torch.bfloat16 if precision == "bf16" else torch.float32
    is_one_label = kind.__name__.endswith(("ImageClassification", "SequenceClassification"))
    inputs = {
        "labels": torch.zeros((batch,) if is_one_label else (batch, tokens), dtype=torch.long)
    }
    if kind.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        sides = (side, side) if isinstance(side, int) else side
        return inputs | {
            "pixel_values": torch.zeros(
                batch, getattr(config, "num_channels", 3), *sides, dtype=dtype
            )
        }
    if kind.main_input_name == "input_features":
        frames = config.num_mel_bins, 2 * config.max_source_positions
        return inputs | {"input_features": torch.zeros(batch, *frames, dtype=dtype)}
    return inputs | {"input_ids": torch.ones(batch, tokens, dtype=torch.long)}

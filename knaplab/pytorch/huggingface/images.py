"""Models that take more than text: which ones they are, and images for those that are known."""

import inspect
import re
from typing import Any

import torch
from torch import Tensor

from knaplab.errors import InvalidProblem
from knaplab.pytorch.huggingface.configs import class_of, pixels_for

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

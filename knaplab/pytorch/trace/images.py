"""The images of a vision-language model's batch, for `knaplab fit`."""

import inspect
import re
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from knaplab.errors import InvalidProblem
from knaplab.peak.fit.question import Variant
from knaplab.pytorch import building

_MEDIA = re.compile("pixel|patches|image|visual|video|audio|input_features|input_values")
# These resize every image to one size, and put its tokens in the places of a special one.
_WITH_FIXED_IMAGES = ("llava", "gemma3", "paligemma")
_QWEN = re.compile(r"qwen(2_vl|2_5_vl|3_vl|3_5)(_moe)?")  # An image's tokens grow with its size.
_AT_ONCE = "flash_for_equal_images"  # With "flash" in its name, it is given all images together.


def other_inputs(config: Any) -> list[str]:
    """The inputs of a model that `building.batch_for` does not supply."""
    kind = building.class_of(config)
    if kind.__name__.endswith("ImageClassification") or config.model_type == "whisper":
        return []
    names = [name for name in inspect.signature(kind.forward).parameters if _MEDIA.search(name)]
    return names or [name for name in config.sub_configs if re.match("vision|audio", name)]


def fixed_tokens(config: Any) -> int:
    """The tokens that every image takes, or 0 if they vary or knaplab cannot supply images."""
    if config.model_type not in _WITH_FIXED_IMAGES:
        return 0
    vision = config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2
    has_class_token = vision.model_type == "clip_vision_model"
    drops_first = getattr(config, "vision_feature_select_strategy", "") == "default"
    return int(getattr(config, "mm_tokens_per_image", patches + has_class_token - drops_first))


def token_side(config: Any) -> int:
    """Where images may have any size, the side of one token's square in pixels. Else 0."""
    if not _QWEN.fullmatch(config.model_type):
        return 0
    return int(config.vision_config.patch_size * config.vision_config.spatial_merge_size)


def with_images(
    config: Any, inputs: dict[str, Tensor], dtype: torch.dtype, variant: Variant
) -> dict[str, Tensor]:
    """A batch in which each sequence begins with some images, as a processor would make it."""
    names, each = other_inputs(config), fixed_tokens(config) or variant.image_side**2
    if names and "input_ids" not in inputs:
        raise InvalidProblem(
            f"{building.class_of(config).__name__} also takes {', '.join(names[:3])}, which "
            "knaplab cannot supply, so an estimate would be too low. Load the model and call "
            "kt.checkpoint with a real batch."
        )
    if not each:
        return inputs
    ids = torch.full(inputs["input_ids"].shape, int(config.image_token_id == 0), device="cpu")
    ids[:, : variant.images * each] = config.image_token_id
    is_image, count = ids == config.image_token_id, len(ids) * variant.images
    vision = config.vision_config
    more = {"input_ids": ids}
    if variant.image_side:
        side = variant.image_side * vision.spatial_merge_size
        patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        more["mm_token_type_ids"] = is_image.long()
        more["image_grid_thw"] = torch.tensor([[1, side, side]] * count, device="cpu")
        return inputs | more | {"pixel_values": torch.zeros(count * side**2, patch)}
    if config.model_type != "llava":  # Gemma marks its images, and PaliGemma what follows them.
        more["token_type_ids"] = (is_image if config.model_type == "gemma3" else ~is_image).long()
    if count:
        more["pixel_values"] = building.pixels_for(vision, dtype, count)
    return inputs | more


def take_images_at_once(model: Any, variant: Variant) -> None:
    """Stop Qwen from looping over its images, as a template needs the same operators for any batch.

    They become the frames of one video, which attend only within themselves too.
    """
    import transformers

    if variant.image_side:
        vision = model.config.vision_config
        patches = (variant.image_side * vision.spatial_merge_size) ** 2
        transformers.AttentionInterface.register(_AT_ONCE, _attention)
        vision._attn_implementation, vision.patches_of_an_image = _AT_ONCE, patches
        model.model.register_forward_pre_hook(partial(_as_one_video, vision), with_kwargs=True)
        model.model.language_model._deepstack_process = _with_features


def _as_one_video(vision: Any, _: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Also supply the indices that the model would work out image by image."""
    grid, rows = kwargs["image_grid_thw"], len(kwargs["pixel_values"])
    indices = partial(torch.empty, dtype=torch.long, device=kwargs["pixel_values"].device)
    given = {
        "image_grid_thw": torch.tensor([[len(grid), *grid[0, 1:].tolist()]]),
        "position_ids": indices(3, *kwargs["input_ids"].shape).zero_(),
        "image_position_ids": indices(rows, 2),
    }
    if hasattr(vision, "num_position_embeddings"):
        weights = indices(rows, 4, dtype=torch.float32)
        given |= {"image_interp_indices": indices(rows, 4), "image_interp_weights": weights}
    if hasattr(vision, "window_size"):
        window = torch.tensor([0, (vision.window_size // vision.patch_size) ** 2])
        order = indices(rows // vision.spatial_merge_size**2)
        given |= {"image_window_index": order, "image_cu_window_seqlens": window}
    return args, kwargs | given


def _with_features(hidden: Tensor, _: Tensor, features: Tensor) -> Tensor:
    """Qwen3-VL adds its images' features to some layers' results, by a mask that has no formula."""
    rows = features.new_empty(len(features), dtype=torch.long)
    return hidden.flatten(0, 1).index_add(0, rows, features).view_as(hidden)


def _attention(module: Any, *heads: Tensor, max_length_q: int, **_: Any) -> tuple[Tensor, None]:
    """Attention within equal groups of patches: images, or windows of at least that length."""
    patches = module.config.patches_of_an_image
    length = next(n for n in range(min(max_length_q, patches), patches + 1) if patches % n == 0)
    groups = (each[0].unflatten(1, (-1, length)).transpose(0, 1) for each in heads)
    output = functional.scaled_dot_product_attention(*groups).transpose(1, 2)
    return output.clone(memory_format=torch.contiguous_format), None  # The loop joins its results.

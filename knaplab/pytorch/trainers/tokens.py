"""Batches of tokens, as collators make them: longer, or with fewer rows."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from knaplab.errors import InvalidProblem
from knaplab.pytorch.huggingface import packed_positions, padding_masks

Inputs = dict[str, Any]


def as_inputs(batch: Any) -> Inputs:
    if not isinstance(batch, Mapping):
        raise InvalidProblem(
            f"A batch is a {type(batch).__name__}: a trainer is planned from the dict that its "
            "collator returns. A limit goes in peak= or memory=."
        )
    return dict(batch)


def needs_mask(inputs: Mapping[str, Any]) -> bool:
    """Whether rows are padded or packed. Otherwise transformers makes no attention mask."""
    positions = packed_positions(inputs)
    is_packed = positions is not None and (positions[:, 1:] == 0).any()
    return bool(is_packed) or not all(mask.all() for mask in padding_masks(inputs).values())


def with_length(inputs: Inputs, length: int) -> Inputs:
    """Cut or extend ``input_ids``, and all that has an entry for each token, to a length."""
    shape, changed = inputs["input_ids"].shape, {}
    for name, value in inputs.items():
        if name.startswith("cu_seq_lens_"):
            changed[name] = value.masked_fill(value >= min(shape[1], length), length)
        elif name.startswith("max_length_"):
            changed[name] = length
        elif isinstance(value, Tensor) and value.shape[:2] == shape:
            changed[name] = _repeating_last(value, length)[:, :length]
    return inputs | changed


def with_generated(inputs: Inputs, prompt: int, completion: int) -> Inputs:
    """A batch of prompts and their completions, with each part at least so long."""
    before, after = (inputs[name].shape[1] for name in ("prompt_ids", "completion_ids"))
    prompt, completion = max(prompt, before), max(completion, after)
    lengths = {after: completion, before + after: prompt + completion}
    longer = {}
    for name, value in inputs.items():
        if isinstance(value, Tensor) and value.ndim > 1 and not name.startswith(("pixel", "image")):
            length = prompt if name.startswith("prompt") else lengths.get(value.shape[1], 0)
            longer[name] = _repeating_last(value, length)
    return inputs | longer


def with_fewer_rows(inputs: Inputs, size: int, fewer: int) -> Inputs:
    """A batch of ``size`` examples, cut to ``fewer``. An example may have several rows."""
    return {
        name: value[: len(value) * fewer // size]
        if isinstance(value, Tensor) and value.ndim and len(value) % size == 0
        else value
        for name, value in inputs.items()
    }


def _repeating_last(tensor: Tensor, length: int) -> Tensor:
    columns = torch.arange(max(length, tensor.shape[1]), device=tensor.device)
    return tensor[:, columns.clamp(max=tensor.shape[1] - 1)]

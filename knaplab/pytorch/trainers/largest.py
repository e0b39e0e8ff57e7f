"""The largest batch that a trainer's data and its length limit can give."""

from collections.abc import Callable, Sized
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from torch.utils.data import IterableDataset

from knaplab.errors import InvalidProblem
from knaplab.pytorch.trainers import tokens
from knaplab.pytorch.trainers.rows import Rows

_PROMPTS_AT_ONCE = 1000


class Largest(NamedTuple):
    """``of`` gives the inputs for the trainer's batch ``size``, or for a smaller one.

    Attributes
    ----------
    with_mask
        Whether batches may be padded or packed.
    is_sure
        Whether no batch can be larger.
    source
        Where it comes from, in words.
    """

    of: Callable[[int], tokens.Inputs]
    size: int
    with_mask: bool
    is_sure: bool
    source: str


def why_unknown(trainer: Any) -> str:
    """Why the batches are known only once training starts, or ""."""
    if hasattr(trainer, "max_completion_length"):
        return "the trainer generates its data"
    dataset = trainer.train_dataset
    if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
        return "the data is streamed"
    if not len(dataset):
        raise InvalidProblem("The trainer's train_dataset has no rows.")
    is_even = getattr(trainer.args, "train_sampling_strategy", "") != "batch_rebalance"
    has_size = is_even and _batch_size(trainer, trainer.get_train_dataloader())
    return "" if has_size else "the batches differ in size"


def from_rows(trainer: Any) -> Largest:
    loader = trainer.get_train_dataloader()
    rows, size = Rows(loader.dataset, loader.collate_fn), _batch_size(trainer, loader)
    if trainer.accelerator.num_processes == 1:  # Several ranks fill a batch up by repeating rows.
        size = min(size, len(loader.dataset))
    config = getattr(trainer.model, "config", None)
    of = partial(rows.largest, has_decoder_side=getattr(config, "is_encoder_decoder", False))
    if rows.are_all_seen:
        return Largest(of, size, rows.need_mask(size), True, "the largest batch of its data")
    return _to_the_limit(trainer, of, size, "the largest batch of a sample of its data")


def given(trainer: Any, inputs: tokens.Inputs) -> Largest:
    size = trainer.args.train_batch_size
    return Largest(partial(tokens.with_fewer_rows, inputs, size), size, True, True, "your batch")


def from_first(trainer: Any, inputs: tokens.Inputs) -> Largest:
    size = trainer.args.train_batch_size
    if "completion_ids" not in inputs:
        of = partial(tokens.with_fewer_rows, inputs, size)
        return _to_the_limit(trainer, of, size, "its first batch")
    prompt = _longest_prompt(trainer)
    completion = _padded(trainer, trainer.max_completion_length or 0)
    longest = tokens.with_generated(inputs, _padded(trainer, prompt), completion)
    parts = {"the longest prompt": prompt, "the longest completion": completion}
    source = " and ".join(words for words, is_known in parts.items() if is_known)
    of = partial(tokens.with_fewer_rows, longest, size)
    return Largest(of, size, True, all(parts.values()), source or "its first batch")


def _to_the_limit(
    trainer: Any, of: Callable[[int], tokens.Inputs], size: int, source: str
) -> Largest:
    if not (limit := getattr(trainer.args, "max_length", None)):
        return Largest(of, size, True, False, source)
    positions = getattr(getattr(trainer.model, "config", None), "max_position_embeddings", 0)
    limit = min(limit, positions) if positions > 0 else limit

    def longest(fewer: int) -> tokens.Inputs:
        if not getattr(trainer, "padding_free", False):
            return tokens.with_length(of(fewer), _padded(trainer, limit))
        length = _padded(trainer, fewer * limit)  # All the examples are in one row.
        return tokens.with_length(of(size), length)

    has_only_tokens = not any("pixel" in name for name in of(size))
    return Largest(longest, size, True, has_only_tokens, "its length limit")


def _batch_size(trainer: Any, loader: Any) -> int:
    """Of one rank, or 0 if a sampler of its own decides."""
    with suppress(AttributeError, TypeError):
        return int(loader.total_batch_size // trainer.accelerator.num_processes)
    return int(getattr(loader, "batch_size", None) or 0)


def _padded(trainer: Any, length: int) -> int:
    multiple: int = getattr(trainer.args, "pad_to_multiple_of", None) or 1
    return -(-length // multiple) * multiple


def _longest_prompt(trainer: Any) -> int:
    """In tokens, or 0 if that is unknown, as for streams, images and environments."""
    dataset = trainer.train_dataset
    if not isinstance(dataset, Sized) or {"image", "images"} & set(trainer.train_dataset[0]):
        return 0
    try:
        prompts = list(trainer.train_dataset["prompt"])
        groups = (
            prompts[n : n + _PROMPTS_AT_ONCE] for n in range(0, len(prompts), _PROMPTS_AT_ONCE)
        )
        return max(len(ids) for group in groups for ids in trainer._tokenize_prompts(group)[0])
    except Exception:
        return 0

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
    kind
        The class of mapping that the trainer's inputs come in.
    source
        Where the batch comes from, in words.
    is_sure
        Whether no batch can be larger.
    with_mask
        Whether batches may be padded or packed.
    """

    of: Callable[[int], tokens.Inputs]
    size: int
    kind: type
    source: str
    is_sure: bool = False
    with_mask: bool = True


def generates(trainer: Any) -> bool:
    return hasattr(trainer, "max_completion_length")


def why_unknown(trainer: Any) -> str:
    """Why the batches are known only once training starts, or ""."""
    if generates(trainer):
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
    found = Largest(of, size, rows.kind, "the largest batch of a sample of its data")
    if not rows.are_all_seen:
        return _to_the_limit(trainer, found)
    source = "the largest batch of its data"
    return found._replace(source=source, is_sure=True, with_mask=rows.need_mask(size))


def given(trainer: Any, batch: Any) -> Largest:
    size = trainer.args.train_batch_size
    of = partial(tokens.with_fewer_rows, tokens.as_inputs(batch), size)
    return Largest(of, size, type(batch), "your batch", is_sure=True)


def from_first(trainer: Any, batch: Any) -> Largest:
    first = given(trainer, batch)._replace(source="its first batch", is_sure=False)
    if "completion_ids" not in batch:
        return _to_the_limit(trainer, first)
    prompt = _padded(trainer, _longest_prompt(trainer))
    completion = _padded(trainer, getattr(trainer, "max_completion_length", None) or 0)
    parts = {"the longest prompt": prompt, "the longest completion": completion}
    return first._replace(
        of=lambda size: tokens.with_generated(first.of(size), prompt, completion),
        source=" and ".join(words for words, length in parts.items() if length) or first.source,
        is_sure=all(parts.values()),
    )


def _to_the_limit(trainer: Any, found: Largest) -> Largest:
    limit, whole = getattr(trainer.args, "max_length", None), found.of(found.size)
    if not limit or "input_ids" not in whole:
        return found
    positions = getattr(getattr(trainer.model, "config", None), "max_position_embeddings", 0)
    limit = min(limit, positions) if positions > 0 else limit

    def longest(size: int) -> tokens.Inputs:
        if getattr(trainer, "padding_free", False):  # All the examples are in one row.
            return tokens.with_length(whole, _padded(trainer, size * limit))
        return tokens.with_length(found.of(size), _padded(trainer, limit))

    has_only_tokens = not any("pixel" in name for name in whole)
    return found._replace(of=longest, source="its length limit", is_sure=has_only_tokens)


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

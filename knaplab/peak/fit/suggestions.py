"""Suggest changes that would make a set-up fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from knaplab.peak.catalogue import CARDS
from knaplab.peak.checkpoints.device import RESERVE_SHARE
from knaplab.peak.fit.estimate import Estimate
from knaplab.peak.fit.question import FOUR_BIT, PRECISIONS
from knaplab.units import format_size, parse_size

Changes = dict[str, Any]

_USUAL_RANK, _MOST_SUGGESTIONS, _MOST_IN_A_NODE = 16, 3, 8
_LEAST_SHARE_OF_TOKENS = 1 / 8  # A shorter sequence is another task.


class Suggestion(NamedTuple):
    """A change, in words and as fields of the question. ``answer.but(**changes)`` fits."""

    words: str
    changes: Changes


def suggestions_for(estimate: Estimate) -> list[Suggestion]:
    """Suggest up to two changes on the same device, and then other hardware."""
    found = list(islice(_on_this_device(estimate), _MOST_SUGGESTIONS - 1))
    found += [] if found else _leanest_on_a_larger_card(estimate)
    found += islice(_on_other_devices(estimate), _MOST_SUGGESTIONS - len(found))
    return [Suggestion(_words(each), each) for each in found or [_enough_memory(estimate)]]


def methods(estimate: Estimate) -> list[Changes]:
    """The ways to train, from the one that was asked for to the leanest."""
    lora = {} if estimate.question.lora else {"lora": _USUAL_RANK}
    methods: list[Changes] = [{}, *([lora] if lora else [])]
    if not estimate.model.quantization(estimate.question):
        methods.append(lora | {"quantize": FOUR_BIT})
    return methods


def untraced_method(estimate: Estimate) -> str:
    """The first leaner way to train that cannot be judged without a trace, unless one fits."""
    for method in methods(estimate)[1:]:
        if not estimate.model.knows(replace(estimate.question, **method)):
            return _words(method)
        if estimate.fits_with(**method):
            break
    return ""


def _on_this_device(estimate: Estimate) -> Iterator[Changes]:
    """Yield each method that fits, unless it allows a smaller batch than an earlier one."""
    most = 0
    for method in methods(estimate):
        if changes := _with_fewest_savings(estimate, method):
            changed = replace(estimate.question, **changes)
            if changed.batch * changed.tokens >= most:
                most = changed.batch * changed.tokens
                yield changes


def _leanest_on_a_larger_card(estimate: Estimate) -> list[Changes]:
    method = methods(estimate)[-1]
    if not (method and estimate.model.knows(replace(estimate.question, **method))):
        return []
    card = estimate.but(**method).smallest_card
    return [method | {"memory": card}] if card and card != estimate.smallest_card else []


def _with_fewest_savings(estimate: Estimate, method: Changes) -> Changes | None:
    """Add savings in turn until a method fits, and then drop those that are not needed."""
    taken: Changes = {}
    for saving in [{}, *_savings(estimate)]:
        taken |= saving
        if estimate.fits_with(**method, **taken):
            break
    else:
        return None
    for field in reversed(list(taken)):
        without = {name: value for name, value in taken.items() if name != field}
        taken = without if estimate.fits_with(**method, **without) else taken
    if "tokens" in taken:
        taken["tokens"] = estimate.but(**method, **taken).longest_tokens
    elif "batch" in taken:
        taken["batch"] = estimate.but(**method, **taken).largest_batch
    return method | taken


def _savings(estimate: Estimate) -> Iterator[Changes]:
    """Yield ways to save memory. Those that change the training least come first."""
    question, optimizer, model = estimate.question, estimate.optimizer, estimate.model
    is_adam = optimizer.label.startswith("Adam") and not optimizer.state_width
    if question.chunks is False:
        yield {"chunks": True}
    if is_adam and optimizer.together:
        yield {"optimizer": "adamw-fused"}
    if question.is_old_card:
        yield {"precision": "fp16"}
    if question.batch > 1:
        yield {"batch": 1}
    if not question.is_old_card and PRECISIONS[question.precision].trained == "float32":
        yield {"precision": "bf16"}
    if is_adam:
        yield {"optimizer": "adamw-8bit"}
    if model.most_tokens and not model.only_tokens:
        share = int(question.tokens * _LEAST_SHARE_OF_TOKENS)
        yield {"tokens": max(model.fewest_tokens(question), share)}


def _on_other_devices(estimate: Estimate) -> Iterator[Changes]:
    question = estimate.question
    if estimate.smallest_card:
        yield {"memory": estimate.smallest_card}
    counts = [2**power for power in range(1, 7) if 2**power > question.devices]
    here = ({"devices": n} for n in counts if n <= _MOST_IN_A_NODE)
    larger = question.kernels == "cuda" and question.memory < CARDS["A100-80GB"].memory
    rented: Changes = {"memory": "A100-80GB"} if larger else {}
    many = (rented | {"devices": n} for n in counts if not estimate.smallest_card)
    for options in (here, many):
        if changes := next((each for each in options if estimate.fits_with(**each)), None):
            yield changes
            return


def _enough_memory(estimate: Estimate) -> Changes:
    """The last resort: a device that is just large enough."""
    fixed = estimate.reserve - int(RESERVE_SHARE * estimate.question.memory)
    least = 1.005 * (estimate.bytes + fixed) / (1 - RESERVE_SHARE)  # Printing rounds.
    return {"memory": min(int(parse_size(format_size(int(least)), "memory")), 10**15)}


def _words(changes: Changes) -> str:
    words = []
    for field, value in changes.items():
        match field:
            case "lora":
                words.append(f"{'4-bit Q' * ('quantize' in changes)}LoRA of rank {value}")
            case "quantize" if "lora" not in changes:
                words.append("4-bit weights")
            case "chunks":
                words.append("chunks and tiles")
            case "optimizer":
                words.append("fused AdamW" if value == "adamw-fused" else "8-bit AdamW")
            case "batch":
                words.append(f"a batch of {value:,}")
            case "tokens":
                words.append(f"{value:,} tokens")
            case "precision":
                words.append("bfloat16 weights" if value == "bf16" else "float16 autocast")
            case "memory":
                words.append(
                    f"the {value}" if value in CARDS else f"a device of {format_size(value)}"
                )
            case "devices":
                words.append(f"FSDP2 over {value} devices")
    first, *rest = words
    link = "on" if [*changes][-1] == "memory" else "with"
    return f"{first} {link} {' and '.join(rest)}" if rest else first

"""The changes that people would make to a set-up that does not fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from knaplab.peak.catalogue import CARDS
from knaplab.peak.checkpoints.device import RESERVE_SHARE
from knaplab.peak.fit.question import FOUR_BIT, PRECISIONS
from knaplab.units import format_size, parse_size

if TYPE_CHECKING:
    from knaplab.peak.fit.answer import Answer

Changes = dict[str, Any]

_USUAL_RANK, _MOST_ROUTES, _MOST_IN_A_NODE = 16, 3, 8
_LEAST_SHARE_OF_TOKENS = 1 / 8  # A shorter sequence is another task.


class Route(NamedTuple):
    """``answer.but(**route.changes)`` fits."""

    words: str
    changes: Changes


def routes_from(answer: "Answer") -> list[Route]:
    """Up to two on the same device, and then other hardware."""
    found = list(islice(_on_this_device(answer), _MOST_ROUTES - 1))
    found += [] if found else _leanest_on_a_larger_card(answer)
    found += islice(_on_other_devices(answer), _MOST_ROUTES - len(found))
    return [Route(_words(each), each) for each in found or [_enough_memory(answer)]]


def _methods(answer: "Answer") -> list[Changes]:
    """The ways to train, from the one that was asked for to the leanest."""
    lora = {} if answer.question.lora else {"lora": _USUAL_RANK}
    methods: list[Changes] = [{}, *([lora] if lora else [])]
    if not answer.model.quantization(answer.question):
        methods.append(lora | {"quantize": FOUR_BIT})
    return methods


def _on_this_device(answer: "Answer") -> Iterator[Changes]:
    """A leaner method is no use if it allows a smaller batch than one before it."""
    most = 0
    for method in _methods(answer):
        if changes := _with_least_else(answer, method):
            changed = replace(answer.question, **changes)
            if changed.batch * changed.tokens >= most:
                most = changed.batch * changed.tokens
                yield changes


def _leanest_on_a_larger_card(answer: "Answer") -> list[Changes]:
    method = _methods(answer)[-1]
    if not (method and answer.model.knows(replace(answer.question, **method))):
        return []
    card = answer.but(**method).smallest_card
    return [method | {"memory": card}] if card and card != answer.smallest_card else []


def _with_least_else(answer: "Answer", method: Changes) -> Changes | None:
    """Pull levers in turn until it fits, and then let go of those that are not needed."""
    pulled: Changes = {}
    for lever in [{}, *_levers(answer)]:
        pulled |= lever
        if answer.fits_with(**method, **pulled):
            break
    else:
        return None
    for dial in reversed(list(pulled)):
        without = {name: value for name, value in pulled.items() if name != dial}
        pulled = without if answer.fits_with(**method, **without) else pulled
    if "tokens" in pulled:
        pulled["tokens"] = answer.but(**method, **pulled).longest_tokens
    elif "batch" in pulled:
        pulled["batch"] = answer.but(**method, **pulled).largest_batch
    return method | pulled


def _levers(answer: "Answer") -> Iterator[Changes]:
    """Those that leave the training much as it is come first."""
    question, optimizer, model = answer.question, answer.optimizer, answer.model
    is_adam = optimizer.label.startswith("Adam") and not optimizer.state_width
    if question.chunks is False:
        yield {"chunks": True}
    if is_adam and optimizer.together:
        yield {"optimizer": "adamw-fused"}
    if question.is_old_card:
        yield {"precision": "fp16"}
    if answer.is_unfused and model.is_grouped:
        yield {"padded": True}  # With a mask, transformers repeats the heads for a fused kernel.
    if question.batch > 1:
        yield {"batch": 1}
    if not question.is_old_card and PRECISIONS[question.precision].trained == "float32":
        yield {"precision": "bf16"}
    if is_adam:
        yield {"optimizer": "adamw-8bit"}
    if model.most_tokens and not model.only_tokens:
        share = int(question.tokens * _LEAST_SHARE_OF_TOKENS)
        yield {"tokens": max(model.fewest_tokens(question), share)}


def _on_other_devices(answer: "Answer") -> Iterator[Changes]:
    question = answer.question
    if answer.smallest_card:
        yield {"memory": answer.smallest_card}
    counts = [2**power for power in range(1, 7) if 2**power > question.devices]
    here = ({"devices": n} for n in counts if n <= _MOST_IN_A_NODE)
    larger = question.kernels == "cuda" and question.memory < CARDS["A100-80GB"].memory
    rented: Changes = {"memory": "A100-80GB"} if larger else {}
    many = (rented | {"devices": n} for n in counts if not answer.smallest_card)
    for options in (here, many):
        if changes := next((each for each in options if answer.fits_with(**each)), None):
            yield changes
            return


def _enough_memory(answer: "Answer") -> Changes:
    fixed = answer.reserve - int(RESERVE_SHARE * answer.question.memory)
    least = 1.005 * (answer.bytes + fixed) / (1 - RESERVE_SHARE)  # Printing rounds.
    return {"memory": min(int(parse_size(format_size(int(least)), "memory")), 10**15)}


def _words(changes: Changes) -> str:
    words = []
    for dial, value in changes.items():
        match dial:
            case "lora":
                words.append(f"{'4-bit Q' * ('quantize' in changes)}LoRA of rank {value}")
            case "quantize" if "lora" not in changes:
                words.append("4-bit weights")
            case "chunks":
                words.append("chunks and tiles")
            case "padded":
                words.append("padded batches")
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

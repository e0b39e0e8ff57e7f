"""The time that planning takes, as a multiple of the same model's plan with checkpoints alone."""

import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from knaplab.bench import Report, counting, times
from knaplab.errors import OutOfMemory
from knaplab.peak.catalogue import MODELS
from knaplab.pytorch import building
from knaplab.pytorch.checkpointing import checkpoint
from knaplab.pytorch.guard.applying import apply
from knaplab.pytorch.small_models import build_scaled
from knaplab.units import format_seconds, format_size

_LARGE = (("llama3-8b", 0), ("llama3-8b", 16), ("qwen3-0.6b", 16), ("gemma3-1b", 0))
_TOKENS, _ROWS, _ROW_TOKENS, _TARGET = 8192, 8, 256, 4


def planning(report: Report) -> None:
    _lowest_limits(*_on_meta("tiny-llama", 4, 64))  # The first plan loads numba.
    rows, ratios = [], []
    for name, rank in counting(_LARGE, "planning"):
        model, batch = _on_meta(name, rank, _TOKENS)
        (alone, floor), (lowest, least) = _lowest_limits(model, batch)
        limits = (floor + least) // 2, least * 21 // 20, least // 2
        others = [_timed(model, batch, peak=limit, chunks=True)[0] for limit in limits]
        ratios += [seconds / alone for seconds in (lowest, *others)]
        title = MODELS[name].title + ", LoRA" * bool(rank)
        rows.append([title, format_seconds(alone), *map(times, ratios[-4:]), format_size(least)])
    head = ("Model", "Checkpoints alone", "Lowest", "Halfway", "5% above it", "Refusal", "Its peak")
    report.table(f"Planning {_TOKENS:,} tokens on the meta device", head, rows)
    report.target(f"Any plan within {_TARGET}×", times(max(ratios)), max(ratios) <= _TARGET)

    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        make = partial(_trainer, folder)
        _timed(make(), peak="min", chunks=False)  # It measures the processor's kernels once.
        alone, least = _timed(make(), peak="min", chunks=False)[0], _timed(make(), peak="min")[1]
        advice = max(_timed(make(), peak=least // share)[0] for share in (2, 50)) / alone
    report.target(f"A trainer's advice within {_TARGET}×", times(advice), advice <= _TARGET)


def _on_meta(name: str, rank: int, tokens: int) -> tuple[Any, Any]:
    config = building.config_of(MODELS[name].config | {"use_cache": False})
    with torch.device("meta"):
        batch = building.batch_for(config, torch.bfloat16, 1, tokens)
        return building.build(config, "bf16", rank), batch


def _lowest_limits(model: Any, batch: Any) -> list[tuple[float, int]]:
    return [_timed(model, batch, peak="min", chunks=chunks) for chunks in (False, True)]


def _timed(model: Any, *batch: Any, **options: Any) -> tuple[float, int]:
    """The processor's seconds, and the plan's limit, or 0 if it was refused."""
    began, limit = time.process_time(), 0
    with contextlib.suppress(OutOfMemory), contextlib.redirect_stderr(io.StringIO()):
        limit = checkpoint(model, *batch, **options).limit
    seconds = time.process_time() - began
    apply(model, None)
    return seconds, limit


def _trainer(folder: str) -> Any:
    import transformers

    model = build_scaled("Llama 3.2 1B", lora=True)[0]
    rows = [dict.fromkeys(("input_ids", "labels"), [n + 3] * _ROW_TOKENS) for n in range(_ROWS)]
    arguments: Callable[..., Any] = transformers.TrainingArguments
    options = arguments(folder, per_device_train_batch_size=_ROWS, use_cpu=True, report_to=[])
    return transformers.Trainer(model, options, train_dataset=rows)

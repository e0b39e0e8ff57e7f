"""SFTTrainer with its own checkpointing, beside `kt.checkpoint(trainer)` at the same peak."""

import contextlib
import copy
import importlib
import io
import itertools
import tempfile
from collections.abc import Callable
from functools import partial
from statistics import median
from typing import Any

import torch

from knaplab.bench import Report, counting
from knaplab.pytorch.checkpointing import checkpoint
from knaplab.pytorch.costs import flops_of
from knaplab.pytorch.measuring import peak_of, seconds_of
from knaplab.pytorch.private.shape_only import TorchDispatchMode
from knaplab.pytorch.small_models import build_scaled
from knaplab.units import format_seconds, format_share, format_size

_ROWS, _ROUNDS = 8, 7
# What the real widths are divided by, and a row's tokens. The fused head's memory grows with those.
_SIZES = (8, 128), (4, 32)
_MORE = 1.25
_SLACK = 1.001  # Every plan leaves a few kilobytes of its limit free.
_CPU = torch.device("cpu")


def trainer(report: Report) -> None:
    """Run in float32, as few CPUs have quick bfloat16 kernels. All else is TRL's default."""
    rows, ratios = [], {}
    for (divisor, tokens), lora in counting(itertools.product(_SIZES, (False, True)), "trainer"):
        label = f"1/{divisor}, {_ROWS} × {tokens}" + ", LoRA" * lora
        model = build_scaled("Llama 3.2 1B", lora=lora, wider=16 // divisor)[0]
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            steps = _steps(partial(_sft, model, tokens, folder))
        plain, *others = map(_flops, steps)
        flops = [each - plain for each in others]
        peaks = [peak_of(step, _CPU) for step in steps[1:]]
        report.check(peaks[1] <= _SLACK * peaks[0], f"{label}: the plan passed its limit")
        report.check(peaks[2] <= _MORE * peaks[0], f"{label}: the plan passed its higher limit")
        rounds = [[seconds_of(step, _CPU) for step in steps] for _ in range(_ROUNDS)]
        extras = [median(own[n] / own[0] - 1 for own in rounds) for n in (1, 2, 3)]
        ratios[label] = flops[1] / flops[0]
        cells = (
            f"{format_size(peak)}, {format_share(own / flops[0])}, {extra:+.0%}"
            for peak, own, extra in zip(peaks, flops, extras, strict=True)
        )
        rows.append([label, format_seconds(median(own[0] for own in rounds)), *cells])
    head = (
        "Widths, batch",
        "Plain step",
        "Its checkpointing",
        "Ours at that peak",
        "Ours with 25% more",
    )
    title = "Llama 3.2 1B: the peak, the FLOPs recomputed as a share of theirs, and the added time"
    report.table(title, head, rows)
    print("TRL's fused head runs other code on a CPU, so this says nothing about it on a GPU.\n")
    for label, ratio in ratios.items():
        report.target(f"At most half of its recomputation ({label})", f"{ratio:.0%}", ratio <= 0.5)


def _steps(make: Callable[..., Any]) -> list[Any]:
    """A step with no checkpoints, with the trainer's, and with our plans for two limits."""
    plain = _started(make(activation_checkpointing=False))
    theirs = _started(make())
    peak, ours = peak_of(theirs, _CPU), []
    for share in (_SLACK, _MORE):
        checkpoint(made := make(), peak=int(share * peak))
        ours.append(_started(made))
    return [plain, theirs, *ours]


def _sft(model: Any, tokens: int, folder: str, **options: Any) -> Any:
    import datasets
    import tokenizers
    import transformers

    trl = importlib.import_module("trl")  # Its names are lazy, so mypy cannot see them.
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({"<pad>": 0, "<s>": 1, "</s>": 2}, "<pad>")
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    ids = torch.randint(3, 1000, (_ROWS, tokens), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row[: tokens - tokens * n // 16].tolist()} for n, row in enumerate(ids)]
    datasets.disable_progress_bars()
    quiet = {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "max_steps": 1}
    config = trl.SFTConfig(folder, use_cpu=True, bf16=False, **quiet, **options)
    data = datasets.Dataset.from_list(rows)
    return trl.SFTTrainer(copy.deepcopy(model), config, None, data, processing_class=tokenizer)


def _started(made: Any) -> Any:
    """Train for a step, which sets the trainer up, and return a function that runs another."""
    made.train()
    made.optimizer.state.clear()
    batches, count = made.get_batch_samples(iter(made.get_train_dataloader()), 1, _CPU)
    return partial(_step, made, batches[0], count)


def _step(made: Any, inputs: Any, count: Any) -> None:
    made.training_step(made.model, inputs, count)
    made.model.zero_grad()


class _Flops(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.total += flops_of(func, args, kwargs or {}, result)
        return result


def _flops(step: Any) -> int:
    with _Flops() as counter:  # type: ignore[no-untyped-call]
        step()
    return int(counter.total)

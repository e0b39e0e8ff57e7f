"""The estimates of `knaplab fit`, against real training, fresh traces and a published figure."""

import asyncio
import itertools
import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

from knaplab.bench.dashboard import drag
from knaplab.bench.report import Report, counting, timed, times
from knaplab.peak.catalogue import MODELS
from knaplab.peak.checkpoints.memory import Loop
from knaplab.peak.checkpoints.planning import Planning
from knaplab.peak.fit import Answer, Model, Question, bundled_model, model_names
from knaplab.peak.fit.formulas import Shape
from knaplab.peak.fit.models import FOLDER
from knaplab.peak.fit.question import PRECISIONS, Variant
from knaplab.pytorch import fitting
from knaplab.pytorch.huggingface import configs
from knaplab.pytorch.measuring import peak_of
from knaplab.solvers.support.child import Child, serve
from knaplab.units import format_seconds, format_size

SMALL = {entry.title: entry.config for name, entry in MODELS.items() if name.startswith("tiny-")}
_SHAPES = ((1, 250), (3, 100), (6, 40))
_TORCHTUNE_GIB = 60.0  # Its README: Llama 3.2 3B on an A100, 2 x 4,096 packed tokens, bfloat16.
_GLOO_TRIES = 7


def small_model(config: dict[str, Any], variants: list[Variant]) -> Model:
    return fitting.with_formulas(Model("small", "small", "", config, 0), variants, lambda _: None)


def really_used(
    config: dict[str, Any], asked: Question, prepare: Callable[[Any], object] = lambda _: None
) -> int:
    """The most that all tensors take in real AdamW steps on the CPU, once its state exists."""
    settings = configs.config_of(config)
    model = configs.build(settings, asked.precision, asked.lora)
    model.config.use_cache = False  # type: ignore[union-attr]
    batch = configs.batch_for(settings, asked.precision, asked.batch, asked.tokens)
    prepare(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def train() -> None:
        for _ in range(2 if asked.accumulate else 1):
            with torch.autocast("cpu", torch.bfloat16, enabled=asked.precision == "mixed"):
                output = model(**batch)
            output.loss.backward()
        del output
        optimizer.step()
        optimizer.zero_grad()

    train()
    peak = min(
        peak_of(train, torch.device("cpu")) for _ in range(_GLOO_TRIES if asked.devices > 1 else 1)
    )
    state = [tensor for each in optimizer.state.values() for tensor in each.values()]
    held = [*model.parameters(), *model.buffers(), *batch.values(), *state]
    return peak + sum(getattr(tensor, "to_local", tensor.detach)().nbytes for tensor in held)


def fit(report: Report) -> None:
    _against_real_steps(report)
    _against_two_ranks(report)
    _against_fresh_traces(report)
    published = Question(80 * 2**30, 2, 4096, accumulate=False)
    estimate = Answer(bundled_model("llama3.2-3b"), published).bytes_without_checkpoints / 2**30
    target = f"Llama 3.2 3B within 5% of torchtune's {_TORCHTUNE_GIB} GiB"
    report.target(target, f"{estimate:.1f} GiB", abs(estimate / _TORCHTUNE_GIB - 1) <= 0.05)
    dial, budget = median(asyncio.run(_dial())), median(asyncio.run(drag()))
    figure = f"{format_seconds(dial)} against {format_seconds(budget)}, {times(dial / budget)}"
    report.target(
        "An answer for Llama-3 8B within 10 drags on Trade-off", figure, dial <= 10 * budget
    )


def _against_real_steps(report: Report) -> None:
    settings = [(each, 0) for each in PRECISIONS] + [("fp32", 8), ("bf16", 8)]
    rows, worst = [], 0.0
    for name, config in counting(SMALL.items(), "real steps"):
        model, cells = small_model(config, [Variant(p, r > 0, "cpu") for p, r in settings]), []
        for precision, rank in settings:
            errors = []
            for (batch, tokens), accumulate in itertools.product(_SHAPES, (True, False)):
                asked = Question(
                    10**12,
                    batch,
                    tokens,
                    precision,
                    lora=rank,
                    accumulate=accumulate,
                    kernels="cpu",
                )
                errors.append(Answer(model, asked).bytes / really_used(config, asked) - 1)
            cells.append(f"{min(errors):+.1%} to {max(errors):+.1%}")
            worst = max(worst, *map(abs, errors))
        rows.append([name, *cells])
    head = ("Model", *(f"{precision}, LoRA" if rank else precision for precision, rank in settings))
    report.table(
        "Estimate against real AdamW steps: three shapes, with and without accumulation", head, rows
    )
    report.target("Within 3%", f"{worst:.1%}", worst <= 0.03)


def _against_two_ranks(report: Report) -> None:
    model, errors = small_model(SMALL["Llama"], [Variant("fp32", False, "cpu")]), []
    questions = [
        Question(10**12, batch, tokens, "fp32", accumulate=accumulate, devices=2, kernels="cpu")
        for (batch, tokens), accumulate in itertools.product(_SHAPES, (True, False))
    ]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [Child(__name__) for _ in range(2)]
        for rank, child in enumerate(ranks):
            child.send((rank, folder, questions))
        for used in [child.receive(None) for child in ranks]:
            errors += [
                Answer(model, asked).bytes / real - 1
                for asked, real in zip(questions, used, strict=True)
            ]
    figure = f"{min(errors):+.1%} to {max(errors):+.1%}"
    report.target("FSDP2 on two gloo ranks, within 10%", figure, max(map(abs, errors)) <= 0.1)


def _as_a_rank(rank: int, folder: str, questions: list[Question]) -> list[int]:
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def shard(model: Any) -> None:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)

    return [really_used(SMALL["Llama"], asked, shard) for asked in questions]


def formula_error(name: str, asked: Question) -> float:
    """How far a bundled model's peaks are from those of a fresh trace."""
    model = bundled_model(name)
    fresh = fitting.Tracer(model.config).record(
        asked.variant, Shape(asked.batch, asked.tokens, asked.lora)
    )
    ours, theirs = (
        Planning(record, Loop(asked.accumulate)) for record in (model.record(asked), fresh)
    )
    names = ("peak_without_checkpoints", "peak_with_every_block")
    return float(max(abs(getattr(ours, name) / getattr(theirs, name) - 1) for name in names))


def _against_fresh_traces(report: Report) -> None:
    questions = [
        Question(10**9, 1, 333, "mixed"),
        Question(10**9, 5, 3001, lora=64),
        Question(10**9, 7, 512, "fp32"),
    ]
    worst = max(
        formula_error(
            name, replace(asked, tokens=min(asked.tokens, bundled_model(name).most_tokens or 999))
        )
        for name in counting(model_names(), "fresh traces")
        for asked in questions
    )
    size = format_size(sum(path.stat().st_size for path in FOLDER.iterdir()))
    report.target(
        f"Bundled records ({size}) within 0.5% of fresh traces", f"{worst:.3%}", worst <= 0.005
    )


async def _dial() -> list[float]:
    """As for a drag: the answer, its figures, and their JSON. Every move needs a plan."""
    from knaplab.peak.tabs.fit.panel import FitPanel

    panel = FitPanel()
    panel.state.turn(model="llama3-8b", memory="80 GB", batch="1", optimizer="adamw-fused")

    def move(tokens: int) -> float:
        def work() -> str:
            panel.state.tokens = str(tokens)
            return json.dumps([panel._device.figure, panel._timeline.figure])

        return timed(work, 0)[0]

    return [move(tokens) for tokens in range(2500, 5000, 100)]


if __name__ == "__main__":
    serve(lambda job, send: _as_a_rank(*job))

"""The estimates of `knaplab fit`, against GPU runs, real training on the CPU and fresh traces."""

import asyncio
import itertools
import json
import random
import tempfile
from dataclasses import replace
from statistics import median
from typing import Any

import torch.distributed as dist

from knaplab.bench import Report, counting, timed, times
from knaplab.bench.dashboard_suite import drag
from knaplab.peak.fit import Answer, Question, bundled_model
from knaplab.peak.fit.configuration import Config
from knaplab.peak.fit.families import FAMILIES, FOLDER
from knaplab.pytorch.fit_accuracy import (
    OPTIONS,
    PUBLISHED_RUNS,
    SMALL,
    real_error,
    really_used,
    some_member,
    template_errors,
    traced_here,
)
from knaplab.solvers.support.child import Child, ChildLimits
from knaplab.units import format_seconds, format_size

_SHAPES = ((1, 250), (3, 100), (6, 40))
_TORCHTUNE_GIB = 60.0  # Its README: Llama 3.2 3B on an A100, 2 x 4,096 packed tokens, bfloat16.
_MEMBERS = 8  # Random models of each family.


def fit(report: Report) -> None:
    _against_gpus(report)
    _against_real_steps(report)
    _against_real_options(report)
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


def _against_gpus(report: Report) -> None:
    estimates = [run.estimate() for run in PUBLISHED_RUNS]
    errors = [
        estimate / run.bytes - 1 for run, estimate in zip(PUBLISHED_RUNS, estimates, strict=True)
    ]
    rows = [
        [
            f"{run.model}, {run.method}",
            f"{run.devices} x {run.batch}",
            f"{run.bytes / 1e9:.1f}",
            f"{estimate / 1e9:.1f}",
            f"{error:+.1%}",
            run.commit,
        ]
        for run, estimate, error in zip(PUBLISHED_RUNS, estimates, errors, strict=True)
    ]
    head = ("Run", "GPUs x batch", "Published GB", "Estimated GB", "Error", "Commit")
    report.table("Every block checkpointed, against runs of fms-acceleration on A100s", head, rows)
    middle, worst = median(map(abs, errors)), max(map(abs, errors))
    report.target("A median error within 3%", f"{middle:.1%}", middle <= 0.03)
    report.target("The worst within 10%", f"{worst:.1%}", worst <= 0.1)


def _errors_by_shape(config: Config, asked: Question) -> list[float]:
    model = traced_here(config, asked)
    return [
        real_error(config, replace(asked, batch=batch, tokens=tokens, accumulate=accumulate), model)
        for (batch, tokens), accumulate in itertools.product(_SHAPES, (True, False))
    ]


def _span(errors: list[float]) -> str:
    return f"{min(errors):+.1%} to {max(errors):+.1%}"


def _against_real_steps(report: Report) -> None:
    settings = [("bf16", 0), ("mixed", 0), ("fp32", 0), ("fp32", 8), ("bf16", 8)]
    questions = [Question(10**12, 3, 100, p, lora=rank, kernels="cpu") for p, rank in settings]
    errors = {
        name: [_errors_by_shape(config, asked) for asked in questions]
        for name, config in counting(SMALL.items(), "real steps")
    }
    head = ("Model", *(f"{precision}, LoRA" if rank else precision for precision, rank in settings))
    report.table(
        "Estimate against real AdamW steps: three shapes, with and without accumulation",
        head,
        [[name, *map(_span, own)] for name, own in errors.items()],
    )
    worst = max(abs(error) for own in errors.values() for each in own for error in each)
    report.target("Within 3%", f"{worst:.1%}", worst <= 0.03)


def _against_real_options(report: Report) -> None:
    errors = {
        name: _errors_by_shape(SMALL["Llama"], Question(10**12, 3, 100, kernels="cpu", **dials))
        for name, dials in counting(OPTIONS.items(), "real steps with options")
    }
    rows = [[name, _span(own)] for name, own in errors.items()]
    report.table("The same for the small Llama, with options", ("Option", "Error"), rows)
    worst = max(abs(error) for own in errors.values() for error in own)
    report.target("Within 3%", f"{worst:.1%}", worst <= 0.03)


def _against_two_ranks(report: Report) -> None:
    model, errors = traced_here(SMALL["Llama"], Question(10**12, 3, 100, "fp32", kernels="cpu")), []
    questions = [
        Question(10**12, batch, tokens, "fp32", accumulate=accumulate, devices=2, kernels="cpu")
        for (batch, tokens), accumulate in itertools.product(_SHAPES, (True, False))
    ]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [Child(_as_a_rank) for _ in range(2)]
        for rank, child in enumerate(ranks):
            child.send((rank, folder, questions))
        for used in [child.wait(ChildLimits()) for child in ranks]:
            errors += [
                Answer(model, asked).bytes / real - 1
                for asked, real in zip(questions, used, strict=True)
            ]
    report.target(
        "FSDP2 on two gloo ranks, within 10%", _span(errors), max(map(abs, errors)) <= 0.1
    )


def _as_a_rank(job: tuple[int, str, list[Question]], send: object) -> list[int]:
    from torch.distributed.fsdp import fully_shard

    rank, folder, questions = job
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def shard(model: Any) -> None:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)

    return [really_used(SMALL["Llama"], asked, shard) for asked in questions]


def _against_fresh_traces(report: Report) -> None:
    chance = random.Random(0)
    members = [some_member(kind, chance) for kind in FAMILIES for _ in range(_MEMBERS)]
    errors = [e for each in counting(members, "fresh traces") for e in template_errors(*each)]
    size = format_size(sum(path.stat().st_size for path in FOLDER.iterdir()))
    target = f"Templates ({size}) at most 0.5% below fresh traces of {len(members)} random members"
    report.target(target, f"{min(errors):+.3%} to {max(errors):+.3%}", min(errors) >= -0.005)


async def _dial() -> list[float]:
    """Time moves of the tokens dial: the answer, its figures and their JSON."""
    from knaplab.ui.fit import FitPanel

    panel = FitPanel()
    panel.state.turn(
        model="llama3-8b", memory="80 GB", batch="1", optimizer="adamw-fused", chunks=False
    )

    def move(tokens: int) -> float:
        def work() -> str:
            panel.state.tokens = str(tokens)
            return json.dumps([panel._device.figure, panel._timeline.figure])

        return timed(work, 0)[0]

    return [move(tokens) for tokens in range(2500, 5000, 100)]

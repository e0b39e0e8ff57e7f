"""The estimates of `knaplab fit`, against GPU runs, real training on the CPU and fresh traces.

Published peaks of fine-tuning on GPUs, as questions for `knaplab fit`.

The figures are `max_memory_allocated` on an A100 80 GB, from the files in scripts/benchmarks/refs
of foundation-model-stack/fms-acceleration. Every run is the Hugging Face Trainer's, on 4,096 packed
tokens, with flash-attn and a checkpoint of every block. The settings are model-labelled from that
project's files.
"""

import asyncio
import itertools
import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import knaplab.pytorch as kt
from knaplab.bench import Report, counting, timed, times
from knaplab.bench.dashboard_suite import drag
from knaplab.peak.catalogue import MODELS
from knaplab.peak.checkpoints.choices import Splits
from knaplab.peak.fit import Answer, Model, Question, bundled_model
from knaplab.peak.fit.configuration import Config
from knaplab.peak.fit.families import FAMILIES, FOLDER
from knaplab.peak.fit.models import configured
from knaplab.peak.fit.question import ALL_LINEAR, PRECISIONS
from knaplab.pytorch import building
from knaplab.pytorch.huggingface import quantisation_bytes
from knaplab.pytorch.measuring import peak_of
from knaplab.pytorch.trace import template_jobs
from knaplab.pytorch.trace.template_tracer import Shape, Tracer
from knaplab.solvers.support.child import Child, serve
from knaplab.units import format_seconds, format_size

_CONFIGS = {
    "Mistral 7B": MODELS["mistral-7b"].config | {"vocab_size": 32_000, "sliding_window": 4096},
    "Llama-3 8B": MODELS["llama3-8b"].config,
}
_LORA = {"lora": 16, "lora_targets": "q_proj,k_proj,v_proj,o_proj", "lora_dropout": 0.1}
_AUTOCAST = {"precision": "bf16-autocast"}
_QLORA = _LORA | _AUTOCAST | {"quantize": "4bit"}
_LIGER = _AUTOCAST | {"chunks": True}


class Published(NamedTuple):
    """``commit`` is the one of fms-acceleration that has the figure."""

    model: str
    method: str
    devices: int
    batch: int
    dials: dict[str, Any]
    commit: str
    bytes: int

    def estimate(self) -> int:
        model = configured(self.model, json.dumps(_CONFIGS[self.model]).encode())
        dials: dict[str, Any] = {
            "memory": "A100-80GB",
            "tokens": 4096,
            "accumulate": False,
        } | self.dials
        question = Question(batch=self.batch, devices=self.devices, **dials)
        return Answer(model, question).bytes_with_all_checkpoints


RUNS = (
    Published("Mistral 7B", "every weight", 1, 4, {}, "24bdadb", 72_434_837_504),
    Published("Mistral 7B", "every weight", 2, 2, {}, "24bdadb", 36_225_939_968),
    Published("Mistral 7B", "LoRA", 1, 4, _LORA, "24bdadb", 26_704_571_904),
    Published("Mistral 7B", "LoRA", 2, 4, _LORA, "24bdadb", 21_959_827_968),
    Published("Mistral 7B", "LoRA, autocast", 1, 4, _LORA | _AUTOCAST, "4e81c64", 25_681_144_320),
    Published(
        "Mistral 7B", "LoRA, float16", 1, 4, _LORA | {"lora_dropout": 0}, "f1895b7", 26_108_963_328
    ),
    Published("Mistral 7B", "QLoRA", 1, 4, _QLORA, "24bdadb", 16_373_838_336),
    Published("Mistral 7B", "QLoRA", 2, 4, _QLORA, "24bdadb", 15_970_067_968),
    Published("Llama-3 8B", "every weight, Liger", 1, 4, _LIGER, "733992a", 80_318_097_408),
    Published("Llama-3 8B", "LoRA, Liger", 1, 4, _LORA | _LIGER, "733992a", 24_905_936_896),
    Published("Llama-3 8B", "QLoRA, Liger", 1, 4, _QLORA | _LIGER, "733992a", 14_411_297_792),
)


SMALL = {entry.title: entry.config for name, entry in MODELS.items() if name.startswith("tiny-")}
OPTIONS: dict[str, dict[str, Any]] = {
    "QLoRA": {"lora": 8, "quantize": "4bit"},
    "LoRA on q and v, with dropout": {
        "lora": 8,
        "lora_targets": "q_proj,v_proj",
        "lora_dropout": 0.1,
    },
    "Padded": {"precision": "fp32", "padded": True},
    "Chunks and tiles": {"precision": "fp32", "lora": 8, "chunks": True},
    "bf16-autocast": {"precision": "bf16-autocast", "lora": 8},
    "fp16": {"precision": "fp16", "lora": 8},
}
_SHAPES = ((1, 250), (3, 100), (6, 40))
_TORCHTUNE_GIB = 60.0  # Its README: Llama 3.2 3B on an A100, 2 x 4,096 packed tokens, bfloat16.
_GLOO_TRIES, _MEMBERS = 7, 8


def traced_here(config: Config, asked: Question) -> Model:
    """As the worker would trace it."""
    model = configured("small", json.dumps(config).encode())
    return template_jobs.with_templates(model, asked, lambda _: None)


def real_model(config: Config, asked: Question) -> Any:
    """With weights, and loaded by transformers itself if it is quantized."""
    import peft
    import transformers

    model: Any = building.build(building.config_of(config), asked.precision, 0)
    dtype = building.weights_dtype(asked.precision, asked.lora)
    if asked.quantize:
        settings: Any = transformers.BitsAndBytesConfig
        bits = settings(
            load_in_4bit=True, bnb_4bit_compute_dtype=dtype, bnb_4bit_use_double_quant=True
        )
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            model = type(model).from_pretrained(folder, quantization_config=bits, dtype=dtype)
    else:
        model = model.to(dtype)
    model.config.use_cache = False
    if asked.lora:
        names = asked.lora_targets
        targets = names if names == ALL_LINEAR else names.split(",")
        lora = peft.LoraConfig(
            r=asked.lora, target_modules=targets, lora_dropout=asked.lora_dropout
        )
        model = peft.get_peft_model(model, lora)
    return model.train()


def really_used(config: Config, asked: Question, prepare: Callable[[Any], object] = id) -> int:
    """The most that all tensors take in real AdamW steps on the CPU, once its state exists."""
    model, dtype = real_model(config, asked), building.weights_dtype(asked.precision, asked.lora)
    batch = building.batch_for(model.config, dtype, asked.batch, asked.tokens, padded=asked.padded)
    autocast = getattr(torch, PRECISIONS[asked.precision].autocast, None)
    prepare(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def train() -> None:
        for _ in range(2 if asked.accumulate else 1):
            with torch.autocast("cpu", autocast, enabled=autocast is not None):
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
    local = (tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in held)
    return peak + sum(tensor.nbytes for tensor in local) + quantisation_bytes(model)


def real_error(config: Config, asked: Question, model: Model) -> float:
    """With ``chunks=True`` it trains under the plan for a device that is only just large enough."""
    answer = Answer(model, asked)
    if asked.chunks:
        least = answer.but(memory=1000)
        answer = answer.but(memory=int(1.1 * (least.bytes + least.device.reserve)))
    return answer.bytes / really_used(config, asked, lambda m: kt.apply(m, answer.plan())) - 1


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
    estimates = [run.estimate() for run in RUNS]
    errors = [estimate / run.bytes - 1 for run, estimate in zip(RUNS, estimates, strict=True)]
    rows = [
        [
            f"{run.model}, {run.method}",
            f"{run.devices} x {run.batch}",
            f"{run.bytes / 1e9:.1f}",
            f"{estimate / 1e9:.1f}",
            f"{error:+.1%}",
            run.commit,
        ]
        for run, estimate, error in zip(RUNS, estimates, errors, strict=True)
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
        ranks = [Child(__name__) for _ in range(2)]
        for rank, child in enumerate(ranks):
            child.send((rank, folder, questions))
        for used in [child.receive(None) for child in ranks]:
            errors += [
                Answer(model, asked).bytes / real - 1
                for asked, real in zip(questions, used, strict=True)
            ]
    report.target(
        "FSDP2 on two gloo ranks, within 10%", _span(errors), max(map(abs, errors)) <= 0.1
    )


def _as_a_rank(rank: int, folder: str, questions: list[Question]) -> list[int]:
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    def shard(model: Any) -> None:
        for part in (*model.model.layers, model):
            fully_shard(part, mesh=mesh)

    return [really_used(SMALL["Llama"], asked, shard) for asked in questions]


def some_member(kind: str, chance: random.Random) -> tuple[Model, Question]:
    """A model of a bundled family and a question, at random, that its templates cover."""
    pick, family = chance.choice, FAMILIES[kind]
    config = {"model_type": kind, "num_hidden_layers": pick([1, 4, 7]), **family.traced}
    if family.has_widths:
        heads = pick([8, 12, 40])
        config |= {
            "vocab_size": pick([32_000, 50_257, 262_144]),
            "hidden_size": heads * pick([64, 96]),
            "intermediate_size": pick([2816, 13_824]),
            "num_attention_heads": heads,
            "num_key_value_heads": pick([1, 4, heads]),
            "head_dim": pick([64, 128]),
            "max_position_embeddings": 2**17,
            "tie_word_embeddings": pick([True, False]),
        }
        config |= {"sliding_window": pick([512, 4096])} if family.sliding else {}
    model = configured(kind, json.dumps(config).encode())
    memory: Any = pick(["T4", "H100"])
    asked = Question(
        memory,
        pick([1, 2, 5]),
        min(pick([77, 511, 3001, 20_000]), model.most_tokens or 77),
        pick(list(PRECISIONS)),
        lora=pick([0, 8, 64]),
        quantize=pick([None, "4bit"]),
        lora_targets=pick([ALL_LINEAR, "q_proj,v_proj"]),
        lora_dropout=pick([0, 0.1]),
        padded=pick([True, False]),
    )
    return (model, asked) if model.knows(asked) else some_member(kind, chance)


def template_errors(model: Model, asked: Question) -> list[float]:
    """Against fresh traces of the whole model, without chunks and tiles and with them."""
    variant, step, shape = model.variant(asked), model.step(asked), Shape(asked.batch, asked.tokens)
    tracer = Tracer(model.config, variant, asked.lora)
    return [
        error
        for splits in (Splits(), template_jobs.some_splits(step.survey()))
        for error in template_jobs.errors(step.trace(splits), tracer.trace(variant, shape, splits))
    ]


def _against_fresh_traces(report: Report) -> None:
    chance = random.Random(0)
    members = [some_member(kind, chance) for kind in FAMILIES for _ in range(_MEMBERS)]
    errors = [e for each in counting(members, "fresh traces") for e in template_errors(*each)]
    size = format_size(sum(path.stat().st_size for path in FOLDER.iterdir()))
    target = f"Templates ({size}) at most 0.5% below fresh traces of {len(members)} random members"
    report.target(target, f"{min(errors):+.3%} to {max(errors):+.3%}", min(errors) >= -0.005)


async def _dial() -> list[float]:
    """As for a drag: the answer, its figures, and their JSON. Every move needs a plan."""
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


if __name__ == "__main__":
    serve(lambda job, send: _as_a_rank(*job))

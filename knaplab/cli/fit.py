"""`knaplab fit`: will this model train on this device?"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from knaplab.cli.solve import printable
from knaplab.errors import InvalidProblem
from knaplab.formats import write
from knaplab.units import format_size

EXAMPLES = """examples:
  knaplab fit llama3.2-3b --memory "80 GB" --batch 2 --tokens 4096
  knaplab fit qwen3-8b --memory 24G --lora 16 -o plan.json
  knaplab fit ./config.json --memory "16 GB" --device cpu --json
  knaplab fit --list

The exit status is 0 whether or not it fits, unless -o has no plan to write.
"""


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "fit",
        help="estimate whether a model's training fits a device",
        description=__doc__,
        epilog=EXAMPLES,
    )
    what, add = parser.add_mutually_exclusive_group(required=True), parser.add_argument
    what.add_argument(
        "model", nargs="?", help="a bundled name, a config.json or a Hugging Face name"
    )
    what.add_argument("--list", action="store_true", help="name the bundled models")
    what.add_argument("--regenerate", nargs="*", metavar="NAME", help="trace bundled models again")
    add("--memory", metavar="SIZE", help='the memory of one device, such as "24 GB"')
    add("--batch", type=int, default=1, help="sequences or images on each device (default: 1)")
    add("--tokens", type=int, help="the length of each (default: 1024, or the model's most)")
    add("--precision", choices=("bf16", "mixed", "fp32"), default="bf16", help="default: bf16")
    add("--optimizer", default="adamw", metavar="NAME", help="such as sgd (default: adamw)")
    add("--lora", type=int, default=0, metavar="RANK", help="train LoRA adapters of this rank")
    add("--no-accumulate", action="store_true", help="gradients never accumulate over batches")
    add("--devices", type=int, default=1, metavar="N", help="shard over N devices with FSDP2")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="whose kernels (default: cuda)")
    add("--json", action="store_true", help="print the answer as JSON, and nothing else")
    add("-o", "--output", type=Path, metavar="PLAN", help="write the plan, as .json or as .py")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    from dataclasses import replace

    from tqdm import tqdm

    from knaplab.formats.atomic import write_atomically
    from knaplab.peak import fit

    if options.list:
        print("\n".join(f"{name:13} {fit.bundled_model(name).title}" for name in fit.model_names()))
        return 0
    if options.regenerate is not None:
        return _regenerate(options.regenerate)
    if options.memory is None:
        raise InvalidProblem('Give the memory of one device, such as --memory "24 GB".')
    _check_output(options.output, options.model)
    question = fit.Question(
        options.memory,
        options.batch,
        fit.Question.tokens if options.tokens is None else options.tokens,
        precision=options.precision,
        optimizer=options.optimizer,
        lora=options.lora,
        accumulate=not options.no_accumulate,
        devices=options.devices,
        kernels=options.device,
    )
    with tqdm(
        desc="tracing",
        total=1.0,
        bar_format="{l_bar}{bar}| {elapsed}",
        disable=None,
        delay=1,
        leave=False,
    ) as bar:
        model = fit.traced_model(
            options.model, question, progress=lambda done: bar.update(done - bar.n)
        )
    if options.tokens is None and 0 < model.most_tokens < question.tokens:
        question = replace(question, tokens=model.most_tokens)
    answer = fit.Answer(model, question)
    print(json.dumps(_fields(answer)) if options.json else _report(answer), flush=True)
    if options.output and not answer.fits:
        print(f"knaplab: nothing fits, so {options.output} was not written.", file=sys.stderr)
        return 1
    if options.output and options.output.suffix == ".py":
        write_atomically(options.output, answer.plan().code().encode())
    elif options.output:
        write(answer.plan(), options.output)
    return 0


def _check_output(output: Path | None, model: str) -> None:
    if output is None:
        return
    if output.suffix not in (".json", ".py") or not output.parent.is_dir():
        raise InvalidProblem(
            f"Cannot write {str(output)!r}: name a .json or .py file in a folder that exists."
        )
    if output.resolve() in (Path(model).resolve(), Path(model, "config.json").resolve()):
        raise InvalidProblem(f"The plan would replace {str(output)!r}: give -o another name.")


def _fields(answer: Any) -> dict[str, Any]:
    names = (
        "fits",
        "bytes",
        "bytes_without_checkpoints",
        "recompute",
        "seconds",
        "largest_batch",
        "parts",
    )
    return {name: getattr(answer, name) for name in names} | {
        "reserve": answer.device.reserve,
        "model": answer.model.title,
        "question": vars(answer.question),
        "verdict": answer.sentence(),
        "assumptions": answer.assumptions(),
    }


def _report(answer: Any) -> str:
    question = answer.question
    shape = f"x {question.tokens:,} tokens" if answer.model.most_tokens else "images"
    rows = {name: format_size(size) for name, size in answer.parts.items()} | {
        "reserve": format_size(answer.device.reserve),
        "with no checkpoints": f"{format_size(answer.bytes_without_checkpoints)} of tensors",
        "largest batch": f"{answer.largest_batch:,}",
    }
    lines = [
        printable(f"{answer.model.title}, {question.batch:,} {shape}"),
        answer.sentence(),
        "",
        *(f"  {name:<21}{text}" for name, text in rows.items()),
        "",
        *(f"- {line}" for line in answer.assumptions()),
    ]
    return "\n".join([*lines, "", answer.snippet()] if answer.fits else lines)


def _regenerate(names: list[str]) -> int:
    from knaplab.peak.fit import model_names
    from knaplab.pytorch import fitting

    if unknown := set(names) - set(model_names()):
        raise InvalidProblem(f"{min(unknown)!r} is not one of {', '.join(model_names())}.")
    for name in names or model_names():
        fitting.regenerate(name, lambda _: None)
        print(f"wrote {name}", flush=True)
    return 0

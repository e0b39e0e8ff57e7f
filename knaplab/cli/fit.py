"""`knaplab fit`: will this model train on this device?"""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from knaplab import progress
from knaplab.cli.solve import printable
from knaplab.errors import BITSANDBYTES, PEFT, TORCH, TRANSFORMERS, InvalidProblem, require
from knaplab.formats import write
from knaplab.formats.files import check_output, write_atomically
from knaplab.units import format_share, format_size

EXAMPLES = """examples:
  knaplab fit llama3.2-3b --memory "80 GB" --batch 2 --tokens 4096
  knaplab fit qwen3-8b --memory T4 --precision fp16 --quantize 4bit --lora 16 --padded -o plan.json
  knaplab fit llama3.1-8b --memory RTX-4090 --lora 16 --tokens max
  knaplab fit ./config.json --json
  knaplab fit --list

The exit status is 0 whether or not it fits, unless -o has no plan to write.
"""
_PRECISIONS = ("bf16", "bf16-autocast", "fp16", "mixed", "fp32")
_MAX = "max"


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
    what.add_argument("--list", action="store_true", help="name the bundled models and cards")
    what.add_argument("--regenerate", nargs="*", metavar="NAME", help="trace families again")
    add("--memory", help='such as "24 GB" or T4 (default: the smallest card that fits)')
    add("--batch", type=int, default=1, help="sequences or images on each device (default: 1)")
    add("--tokens", type=_tokens, metavar="N", help="the length of each, or max (default: 1024)")
    add("--padded", action="store_true", help="batches are padded, and have an attention mask")
    add("--images", type=int, metavar="N", help="in each sequence (default: 1 if of a fixed size)")
    add("--image-size", type=int, metavar="PIXELS", help="for Qwen, their side (default: 448)")
    add("--precision", choices=_PRECISIONS, default="bf16", help="default: bf16")
    add("--optimizer", default="adamw", metavar="NAME", help="such as sgd (default: adamw)")
    add("--lora", type=int, default=0, metavar="RANK", help="train LoRA adapters of this rank")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: all-linear)")
    add("--lora-dropout", type=float, metavar="SHARE", help="such as 0.1 (default: 0)")
    add("--quantize", choices=("4bit",), help="keep the frozen weights in 4 bits, as QLoRA does")
    add(
        "--chunks",
        action=argparse.BooleanOptionalAction,
        help="allow a loss in chunks and blocks in tiles (default: if nothing else fits)",
    )
    add("--no-accumulate", action="store_true", help="gradients never accumulate over batches")
    add("--devices", type=int, default=1, metavar="N", help="shard over N devices with FSDP2")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="whose kernels (default: cuda)")
    add("--json", action="store_true", help="print the answer as JSON, and nothing else")
    add("-o", "--output", type=Path, metavar="PLAN", help="write the plan, as .json or as .py")
    parser.set_defaults(run=run)


def _tokens(text: str) -> int | str:
    try:
        return _MAX if text == _MAX else int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"{text!r:.40} is neither a whole number nor max"
        ) from None


def run(options: argparse.Namespace) -> int:
    if options.list:
        _list()
        return 0
    if options.regenerate is not None:
        return _regenerate(options.regenerate)
    if options.output:
        model = Path(options.model)
        check_output(options.output, (".json", ".py"), model, model / "config.json")
    from knaplab.peak.fit import loading

    with progress.planning(loading.TRACE_SECONDS, is_wanted=sys.stderr.isatty()):
        answer = _answer(options)
        plan = answer.plan() if options.output and answer.fits else None
        text = json.dumps(_fields(answer)) if options.json else _report(answer)
    if plan:  # First, in case the reader of a pipe leaves early.
        if options.output.suffix.lower() == ".py":
            write_atomically(options.output, plan.code().encode())
        else:
            write(plan, options.output)
    print(text, flush=True)
    if options.output and not answer.fits:
        print(f"knaplab: nothing fits, so {options.output} was not written.", file=sys.stderr)
        return 1
    return 0


def _question(options: argparse.Namespace) -> Any:
    from knaplab.peak.catalogue import CARDS
    from knaplab.peak.fit import Question

    if options.memory is None and options.device == "cpu":
        raise InvalidProblem('Give the memory of one device, such as --memory "24 GB".')
    names = ("tokens", "image_size", "lora_targets", "lora_dropout", "quantize", "chunks")
    given = {name: value for name in names if (value := getattr(options, name)) not in (None, _MAX)}
    if not options.lora and (stray := given.keys() & {"lora_targets", "lora_dropout"}):
        raise InvalidProblem(f"--{min(stray).replace('_', '-')} needs LoRA: give --lora RANK.")
    memory: Any = [*CARDS][-1] if options.memory is None else options.memory
    return Question(
        memory,
        options.batch,
        precision=options.precision,
        optimizer=options.optimizer,
        lora=options.lora,
        accumulate=not options.no_accumulate,
        devices=options.devices,
        kernels=options.device,
        padded=options.padded,
        images=options.images,
        **given,
    )


def _answer(options: argparse.Namespace) -> Any:
    from knaplab.peak import fit

    question = _question(options)
    progress.report("reading its configuration")
    model = fit.traced_model(
        options.model, question, progress=lambda done: progress.report(f"tracing, {done:.0%}")
    )
    if options.images and not model.has_images:
        raise InvalidProblem(
            f"{model.title} takes no images beside its tokens: leave out --images."
        )
    if options.image_size is not None and not (model.token_side and options.images):
        cause = "needs --images N" if model.token_side else f"does not apply to {model.title}"
        raise InvalidProblem(f"--image-size {cause}.")
    if options.tokens in (None, _MAX) and model.most_tokens:
        fewest = model.fewest_tokens(question) * (options.tokens == _MAX)
        question = replace(question, tokens=min(max(question.tokens, fewest), model.most_tokens))
        model = fit.traced_model(model, question)
    answer = fit.Answer(model, question)
    if not model.most_tokens and (options.padded or options.tokens not in (None, _MAX)):
        unused = "takes only images, so --tokens and --padded have no effect"
        print(f"knaplab: {printable(model.title)} {unused}.", file=sys.stderr)
    if options.tokens == _MAX:
        if model.only_tokens:
            raise InvalidProblem(
                "This model's memory follows no formula in the length, as with linear attention, "
                "so --tokens max cannot search for the longest. Give a number of tokens."
            )
        if answer.longest_tokens is None:
            raise InvalidProblem(
                f"--tokens max needs a length that can vary: {model.title}'s cannot."
            )
        longest = model.most_tokens if options.memory is None else answer.longest_tokens
        answer = answer.but(tokens=longest or question.tokens)
    if options.memory is None and answer.smallest_card:
        answer = answer.but(memory=answer.smallest_card)
    return answer


def _list() -> None:
    """Only the models go to standard output, so that a script can loop over them."""
    from knaplab.peak.catalogue import CARDS, MODELS
    from knaplab.peak.fit import model_names

    print(*(f"{name:14} {MODELS[name].title}" for name in model_names()), sep="\n", flush=True)
    cards = ", ".join(f"{card.name} ({format_size(card.memory)})" for card in CARDS.values())
    print(f"\nCards for --memory: {cards}", file=sys.stderr)


def _fields(answer: Any) -> dict[str, Any]:
    names = (
        "fits",
        "bytes",
        "bytes_without_checkpoints",
        "bytes_with_all_checkpoints",
        "longest_tokens",
        "smallest_card",
        "recompute",
        "seconds",
        "largest_batch",
        "parts",
        "reserve",
    )
    return {name: getattr(answer, name) for name in names} | {
        "model": answer.model.title,
        "question": vars(answer.question) | {"images": answer.model.images(answer.question)},
        "routes": [route._asdict() for route in answer.routes],
        "verdict": answer.sentence(),
        "assumptions": answer.assumptions(),
    }


def _report(answer: Any) -> str:
    from knaplab.peak.fit.answer import shape_of

    every = "with every block" + " and chunks" * bool(answer.question.chunks)
    rows = {name: format_size(size) for name, size in answer.parts.items()} | {
        "reserve": format_size(answer.reserve),
        **answer.splits.words(),
        "with no checkpoints": f"{format_size(answer.bytes_without_checkpoints)} of tensors",
        every: f"{format_size(answer.bytes_with_all_checkpoints)} of tensors",
        "largest batch": _with_a_plan(answer.largest_batch, ""),
    }
    if answer.longest_tokens is not None:
        rows["longest sequences"] = _with_a_plan(answer.longest_tokens, " tokens")
    if answer.question.kernels == "cuda":
        rows["smallest card"] = answer.smallest_card or "none is large enough"
    if answer.fits and answer.question.chunks is None:
        chunked = answer.but(chunks=True)
        if chunked.recompute < answer.recompute - 0.01:
            rows["with --chunks"] = f"only {format_share(chunked.recompute)} is recomputed"
    width = 2 + max(map(len, rows))
    routes = [f"  {route.words}: {_flags(route.changes)}" for route in answer.routes]
    lines = [
        printable(f"{answer.model.title}, {shape_of(answer)}"),
        printable(answer.sentence()),
        *(["", "It would fit with", *routes] if routes else []),
        "",
        *(f"  {name:<{width}}{text}" for name, text in rows.items()),
        "",
        *(f"- {line}" for line in answer.assumptions()),
    ]
    return "\n".join([*lines, "", answer.snippet()] if answer.fits else lines)


def _with_a_plan(most: int, unit: str) -> str:
    return f"{most:,}{unit}, with a plan" if most else "none fits"


def _flags(changes: dict[str, Any]) -> str:
    return " ".join(
        f"--{dial}" + f" {value}" * (value is not True) for dial, value in changes.items()
    )


def _regenerate(names: list[str]) -> int:
    require("--regenerate", TORCH, TRANSFORMERS, PEFT, BITSANDBYTES)
    from knaplab.peak.catalogue import MODELS
    from knaplab.peak.fit import model_names
    from knaplab.peak.fit.families import FAMILIES
    from knaplab.pytorch.trace.template_jobs import regenerate

    kinds = {name: MODELS[name].config["model_type"] for name in model_names()}
    kinds |= {kind: kind for kind in FAMILIES}
    if unknown := set(names) - set(kinds):
        raise InvalidProblem(f"{min(unknown)!r} is not one of {', '.join(kinds)}.")
    for kind in dict.fromkeys(kinds[name] for name in names or FAMILIES):
        regenerate(kind, lambda _: None)
        print(f"wrote {kind}", flush=True)
    return 0

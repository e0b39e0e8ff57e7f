"""`knaplab capture`: record the knapsacks that torch.compile would solve for a model."""

import argparse
import importlib
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from knaplab.errors import TORCH, TORCH_TO_COMPILE, TRANSFORMERS, require
from knaplab.formats import write
from knaplab.formats.files import check_output

HELP = """The factory takes no arguments and returns (model, inputs). The inputs are
a tensor, a tuple of arguments or a dict of keyword arguments. Build both under
`with torch.device("meta"):` to capture a model that does not fit in memory.

examples:
  knaplab capture my.module:make -o model.json
  knaplab capture my.module:make --kernels cuda
  knaplab capture gpt2 -o gpt2.json
  knaplab capture small-llama --step --measure -o step.json.gz
  knaplab capture --list
"""


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "capture", help="record a model's knapsack", description=__doc__, epilog=HELP
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", help="package.module:factory, or a built-in recipe")
    what.add_argument("--list", action="store_true", help="name the built-in recipes")
    parser.add_argument("-o", "--output", type=Path, help="a .json file (default: MODEL.json)")
    parser.add_argument(
        "--backend",
        help="as in torch.compile (default: inductor; for a recipe, aot_eager_decomp_partition, "
        "or aot_eager with --step)",
    )
    parser.add_argument(
        "--kernels",
        choices=("cpu", "cuda"),
        help="cuda traces a GPU's operators, with no GPU (default: those of the model's device; "
        "for a recipe without weights, cuda)",
    )
    parser.add_argument(
        "--step",
        action="store_true",
        help="record the training step, for planning the peak; the output may be .json.gz",
    )
    parser.add_argument(
        "--measure",
        action="store_true",
        help="with --step: add the peaks of real runs, which needs a module on a real device",
    )
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    started = time.monotonic()

    def progress(stage: str) -> None:
        print(f"[{time.monotonic() - started:5.1f} s] {stage}", file=sys.stderr, flush=True)

    needed = (
        [TORCH]
        if options.list
        else [TORCH_TO_COMPILE, *[TRANSFORMERS] * (":" not in options.model)]
    )
    require("knaplab capture", *needed)
    from knaplab.pytorch import building
    from knaplab.pytorch.building import SMALL_RECIPES

    if options.measure and not options.step:
        raise ValueError("--measure adds real runs to a step: give --step too.")
    every_recipe = building.RECIPES | SMALL_RECIPES
    if options.list:
        for name, known in every_recipe.items():
            print(f"{name:15} {known.title}")
        return 0
    recipe = every_recipe.get(options.model)
    if recipe is None and ":" not in options.model:
        raise ValueError(
            f"There is no recipe {options.model!r}: give package.module:factory, "
            f"or one of {', '.join(every_recipe)}."
        )
    name = options.model.split(":")[-1] + ("-step.json" if options.step else ".json")
    output = options.output or Path(name)
    check_output(output, (".json", ".json.gz") if options.step else (".json",))
    recipe_backend = "aot_eager" if options.step else building.BACKEND
    backend = options.backend or (recipe_backend if recipe else "inductor")
    progress(f"building {options.model}")
    model, args, kwargs = _unpack((recipe.build if recipe else _factory(options.model))())
    kernels = options.kernels or ("cuda" if options.model in building.RECIPES else None)
    settings: dict[str, Any] = {"backend": backend, "kernels": kernels, "progress": progress}
    settings["title"] = recipe.title if recipe else ""
    if options.step:
        from knaplab.peak.graph.step import write_step
        from knaplab.pytorch.compiler.capturing import capture_step
        from knaplab.pytorch.compiler.trials import Trials, with_measurements

        if options.measure and kernels == "cuda" and not any(p.is_cuda for p in model.parameters()):
            raise ValueError("--measure runs the step, so CUDA's kernels need a model on a GPU.")
        trials = Trials(model, args, kwargs, backend) if options.measure else None
        step = capture_step(model, args, kwargs, **settings)
        write_step(with_measurements(step, trials, progress) if trials else step, output)
        progress(f"wrote {output}")
        print(step)
        return 0
    from knaplab.pytorch.compiler.capturing import capture_as

    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: progress(f"warning: {message}")
        found = capture_as(model, args, kwargs, **settings)
    problems = found.problems
    if not problems:
        raise ValueError(f"{options.model} has no costly activation, so there is nothing to plan.")
    write(problems[0] if len(problems) == 1 else problems, output)
    progress(f"wrote {output}")
    print(*problems, sep="\n")
    return 0


def _factory(target: str) -> Callable[[], Any]:
    module_name, _, name = target.rpartition(":")
    if not all(part.isidentifier() for part in module_name.split(".")) or ".py:" in target:
        raise ValueError(f"{target!r} is not package.module:factory. For net.py, write net:make.")
    # Unlike `python -m`, an installed command does not look in the current folder.
    sys.path.insert(0, str(Path.cwd()))
    factory: Callable[[], Any] | None = getattr(importlib.import_module(module_name), name, None)
    if not callable(factory):
        raise ValueError(f"The module {module_name} has no function {name!r}.")
    return factory


def _unpack(built: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
        raise ValueError(f"The factory returned a {type(built).__name__}: return (model, inputs).")
    model, inputs = built
    if isinstance(inputs, Mapping):
        return model, (), dict(inputs)
    return model, tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}

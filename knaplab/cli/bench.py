"""`knaplab bench`: time the solvers beside their peers, and check every answer."""

import argparse
import importlib
import os
from typing import Any

from knaplab.errors import (
    ACCELERATE,
    BITSANDBYTES,
    PEFT,
    TORCH,
    TORCH_TO_COMPILE,
    TRANSFORMERS,
    TRL,
    require,
)

# A suite's module, and what it measures.
_SUITES = {
    "startup": ("solver_suites", "import, compilation and cache load"),
    "grid": ("solver_suites", "dp and hirschberg beside PyTorch's"),
    "models": ("solver_suites", "core and frontier on the real models"),
    "audit": ("solver_suites", "how often each solver is over budget or short"),
    "scale": ("solver_suites", "a million items"),
    "ratios": ("solver_suites", "problems in which many items share one ratio"),
    "public": (
        "public_suites",
        "public files, beside milp and OR-Tools (needs KNAPLAB_BENCHMARKS)",
    ),
    "hard": ("public_suites", "Jooken's instances (needs KNAPLAB_BENCHMARKS)"),
    "dashboard": ("dashboard_suite", "the first chart and a budget drag"),
    "published": ("solver_suites", "2,000 items at 3.8e8 cells: minutes, and 3 GB"),
    "checkpoints": ("checkpoint_suites", "kt.checkpoint on twelve architectures: minutes"),
    "steptime": ("checkpoint_suites", "its step times, beside the usual checkpoints: minutes"),
    "host": ("checkpoint_suites", "Python's time for a checkpoint, beside Hugging Face's"),
    "chunks": ("checkpoint_suites", "chunks and tiles on four language models: 40 minutes"),
    "planning": ("planning_suite", "the time to plan, beside checkpoints alone: minutes"),
    "trainer": (
        "trainer_suite",
        "our plan beside SFTTrainer's own (needs TRL): 12 minutes",
    ),
    "fit": ("fit_suite", "the estimates of knaplab fit, against real steps: minutes"),
    "peak": ("peak_suite", "plans for a peak limit, on real training steps: minutes"),
    "inductor": ("peak_suite", "the same under inductor: minutes"),
    "planners": ("peak_suite", "kt.checkpoint beside kt.compile(peak=): minutes"),
    "ties": ("ties_suite", "peaks under core beside PyTorch's four solvers: 20 minutes"),
    "ties-inductor": ("ties_suite", "the same under inductor, at one budget: minutes"),
}
_BY_DEFAULT = list(_SUITES)[:8]
_NEEDS = {
    "checkpoint_suites": (TORCH, TRANSFORMERS, PEFT),
    "trainer_suite": (TORCH, TRANSFORMERS, PEFT, ACCELERATE, TRL),
    "planning_suite": (TORCH, TRANSFORMERS, PEFT, ACCELERATE),
    "fit_suite": (TORCH, TRANSFORMERS, PEFT, BITSANDBYTES),
    "ties_suite": (TORCH_TO_COMPILE, TRANSFORMERS),
    "peak_suite": (TORCH_TO_COMPILE, TRANSFORMERS),
}


def register(commands: Any) -> None:
    listing = "\n".join(f"  {name:<14} {about}" for name, (_, about) in _SUITES.items())
    parser = commands.add_parser(
        "bench",
        help="time the solvers beside their peers",
        description="Print ratios from one run, as Markdown. Exit with 1 if an answer is wrong.",
        epilog=f"suites (by default, those down to {_BY_DEFAULT[-1]}):\n{listing}",
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE")
    parser.set_defaults(run=_run)


def _run(options: argparse.Namespace) -> int:
    for name in options.suites:
        if name not in _SUITES:
            raise ValueError(f"There is no suite {name!r}: choose from {', '.join(_SUITES)}.")
    needed = (each for name in options.suites for each in _NEEDS.get(_SUITES[name][0], ()))
    require(f"bench {' '.join(options.suites)}", *needed)
    os.environ["OMP_NUM_THREADS"] = "1"  # One thread each, set before torch loads.
    from knaplab.bench import Report
    from knaplab.experiments.run import environment

    print("; ".join(f"{key} {value}" for key, value in environment().items()))
    report = Report()
    for name in options.suites or _BY_DEFAULT:
        module = importlib.import_module(f"knaplab.bench.{_SUITES[name][0]}")
        getattr(module, name.replace("-", "_"))(report)
    return 0 if report.all_right else 1

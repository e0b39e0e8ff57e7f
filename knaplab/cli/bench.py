"""`knaplab bench`: time the solvers beside their peers, and check every answer."""

import argparse
import importlib
import os
from typing import Any

# A suite's module, and what it measures.
_SUITES = {
    "startup": ("scale", "import, compilation and cache load"),
    "grid": ("grids", "dp and hirschberg beside PyTorch's"),
    "models": ("models", "core and frontier on the real models"),
    "audit": ("models", "how often each solver is over budget or short"),
    "scale": ("scale", "a million items"),
    "ratios": ("ratios", "problems in which many items share one ratio"),
    "public": ("public", "public files, beside milp and OR-Tools (needs KNAPLAB_BENCHMARKS)"),
    "hard": ("public", "Jooken's instances (needs KNAPLAB_BENCHMARKS)"),
    "dashboard": ("dashboard", "the first chart and a budget drag"),
    "published": ("grids", "2,000 items at 3.8e8 cells: minutes, and 3 GB"),
    "checkpoints": ("checkpoints", "kt.checkpoint on twelve architectures: minutes"),
    "steptime": ("checkpoints", "its step times, beside the usual checkpoints: minutes"),
    "chunks": ("chunks", "chunks and tiles on four language models: 40 minutes"),
    "trainer": ("trainers", "SFTTrainer's checkpointing beside our plan (needs TRL): 12 minutes"),
    "fit": ("fit", "the estimates of knaplab fit, against real steps: minutes"),
    "peak": ("peak", "plans for a peak limit, on real training steps: minutes"),
    "inductor": ("peak", "the same under inductor: minutes"),
}
_BY_DEFAULT = list(_SUITES)[:8]


def register(commands: Any) -> None:
    listing = "\n".join(f"  {name:<12} {about}" for name, (_, about) in _SUITES.items())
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
    os.environ["OMP_NUM_THREADS"] = "1"  # One thread each, set before torch loads.
    from knaplab.bench.report import Report
    from knaplab.formats.environment import environment

    print("; ".join(f"{key} {value}" for key, value in environment().items()))
    report = Report()
    for name in options.suites or _BY_DEFAULT:
        getattr(importlib.import_module(f"knaplab.bench.{_SUITES[name][0]}"), name)(report)
    return 0 if report.all_right else 1

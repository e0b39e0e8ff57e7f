"""`knaplab check`: look for a small problem that a solver gets wrong."""

import argparse
from typing import Any

from knaplab.cli.solve import named_solver, printable
from knaplab.experiments.check_cases import KINDS
from knaplab.experiments.checking import check

EXAMPLES = """The exit status is 0 if it passes, 1 if it fails, and 2 if it could not be checked.

examples:
  knaplab check mine.py:solve
  knaplab check mine.py:quick --gap 50% --skip huge decimals tiny
  knaplab check torch-hirschberg
"""


def register(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="look for a small problem that a solver gets wrong",
        description="Try a solver on many small problems, and shrink the first that it gets wrong.",
        epilog=EXAMPLES,
    )
    add = parser.add_argument
    add("solver", metavar="FILE.py:FUNCTION", help="your function, or a solver's name")
    add("--gap", default="0", metavar="SHARE", help="how far short a plan may fall: 0.05 or 5%%")
    kinds = f"kinds of problem to leave out: {', '.join(KINDS)}"
    add("--skip", action="extend", nargs="+", default=[], metavar="KIND", help=kinds)
    add("--seed", type=int, default=0, metavar="N", help="another seed gives other problems")
    add(
        "--time-limit",
        type=float,
        default=3,
        metavar="SECONDS",
        help="for each problem (default: 3)",
    )
    add("--ram-cap", default="1 GB", metavar="SIZE", help="for each problem (default: 1 GB)")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    report = check(
        named_solver(options.solver),
        gap=options.gap,
        skip=options.skip,
        seed=options.seed,
        time_limit=options.time_limit,
        ram_cap=options.ram_cap,
    )
    print("\n".join(map(printable, str(report).splitlines())), flush=True)
    return 0 if report.passed else 1

"""The `knaplab` command. Each subcommand's module imports its heavy parts only when it runs."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any, NoReturn

from knaplab import __version__
from knaplab.cli import bench, capture, fit, serve, solve

EXAMPLES = """examples:
  knaplab                                   open the dashboard
  knaplab --solver mine.py:solve            the same, with your own solver
  knaplab check mine.py:solve               look for a problem that it gets wrong
  knaplab lab                               open the notebooks in JupyterLab
  knaplab fit llama3-8b --memory "80 GB"    will it fit?
  knaplab solve ops.csv --budget "2 GiB"    plan a table of operations
  knaplab capture my.module:make -o m.json  record a model's knapsack
  knaplab bench                             time the solvers beside their peers
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line and return its exit status."""
    sys.stderr = sys.stderr or io.StringIO()  # A closed stream is None.
    parser = _Parser(
        prog="knaplab",
        description="A lab for PyTorch's activation-memory planner.",
        epilog=EXAMPLES,
    )
    parser.add_argument("--version", action="version", version=f"knaplab {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command")
    serve.register(parser, commands)
    fit.register(commands)
    solve.register_solve(commands)
    solve.register_check(commands)
    capture.register(commands)
    bench.register(commands)
    options = parser.parse_args(arguments)
    if options.functions and options.command:
        parser.error(f"--solver before {options.command!r} has no effect: it is for the dashboard")
    try:
        if sys.stdout is None and getattr(options, "output", "none needed") is None:
            raise OSError("Standard output is closed: open it, or write a file with -o.")
        with redirect_stdout(sys.stdout or io.StringIO()):
            return int(options.run(options))
    except BrokenPipeError:
        # The reader has gone, so keep Python's last flush from failing too.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, MemoryError, OSError, ImportError) as error:
        cause = " ".join(str(error).splitlines())
        if isinstance(error, OSError) and error.strerror:  # Without its number.
            cause = f"{error.strerror}: {error.filename!r}" if error.filename else error.strerror
        print(f"knaplab: {cause}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


class _Parser(argparse.ArgumentParser):
    """Keeps examples as written, and reports a wrong flag in one line like any bad input."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")

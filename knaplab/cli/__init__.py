"""The `knaplab` command, which by itself opens the dashboard, and with `lab` the notebooks.

Each other subcommand has a module, which imports its heavy parts only when it runs.
"""

import argparse
import errno
import io
import json
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any, NoReturn

from knaplab import __version__
from knaplab.cli import bench, capture, fit, solve
from knaplab.solvers import functions
from knaplab.solvers.function_source import pickled_function
from knaplab.solvers.registry import solver_info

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
    _register_servers(parser, commands)
    fit.register(commands)
    solve.register_solve(commands)
    solve.register_check(commands)
    capture.register(commands)
    bench.register(commands)
    options = parser.parse_args(arguments)
    given = {
        "--solver": options.functions,
        "--token": options.token,
        "--no-token": options.no_token,
    }
    for flag in (flag for flag, value in given.items() if value and options.command):
        parser.error(f"{flag} before {options.command!r} has no effect: it is for the dashboard")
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


def _register_servers(parser: argparse.ArgumentParser, commands: Any) -> None:
    lab = commands.add_parser("lab", help="open the notebooks in JupyterLab")
    lab.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help="where to keep your copies (default: ./knaplab-notebooks)",
    )
    for command in (parser, lab):
        # With no defaults of its own, `lab` leaves alone a flag that was given before it.
        unset: dict[str, Any] = {"default": argparse.SUPPRESS}
        command.add_argument("--port", type=_port, help="the port to listen on", **unset)
        command.add_argument(
            "--host", help="the address to listen on (default: 127.0.0.1)", **unset
        )
        command.add_argument("--no-browser", action="store_true", help="only serve", **unset)
    access = parser.add_mutually_exclusive_group()
    access.add_argument("--token", help="the dashboard's token (default: JUPYTER_TOKEN, or random)")
    access.add_argument(
        "--no-token", action="store_true", help="let in every account on this machine"
    )
    parser.add_argument(
        "--solver",
        dest="functions",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE.py:FUNCTION",
        help="add your own solvers to the dashboard's Race and Scaling tabs",
    )
    parser.set_defaults(run=_dashboard, port=None, host="127.0.0.1", no_browser=False)
    lab.set_defaults(run=_lab)


def _port(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**16):
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 1 to 65535")
    return int(text)


def _check_free(host: str, port: int | None) -> None:
    """A port that the user names is the only one that will do. With none, the servers pick one."""
    if port is None:
        return
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        cause = (
            "is in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
        )
        raise OSError(
            f"Port {port} on {host} {cause}: give another --port, or leave it out."
        ) from None


def _dashboard(options: argparse.Namespace) -> int:
    _check_free(options.host, options.port)
    for target in options.functions:  # A fault is easier to see here than on the page.
        pickled_function(solver_info(functions.load(target)))
    targets = (":".join(map(str, functions.split_target(target))) for target in options.functions)
    os.environ[functions.SERVED] = json.dumps(list(dict.fromkeys(targets)))
    from knaplab.ui.server import serve

    open_browser, needs_token = not options.no_browser, not options.no_token
    serve(options.host, options.port, options.token, open_browser, needs_token=needs_token)
    return 0


def _lab(options: argparse.Namespace) -> int:
    _check_free(options.host, options.port)
    from knaplab.ui.server import open_lab

    open_lab(options.folder, options.host, options.port, not options.no_browser)
    return 0

"""`knaplab` and `knaplab lab`: open the dashboard or the notebooks."""

import argparse
import errno
import json
import os
import socket
from pathlib import Path
from typing import Any

from knaplab.solvers import functions
from knaplab.solvers.function_source import pickled_function
from knaplab.solvers.registry import solver_info


def register(parser: argparse.ArgumentParser, commands: Any) -> None:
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
            "--host", help="the address to listen on; any but 127.0.0.1 needs a token", **unset
        )
        command.add_argument("--no-browser", action="store_true", help="only serve", **unset)
    parser.add_argument("--token", help="the dashboard's token (default: random, where needed)")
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

    serve(options.host, options.port, options.token, not options.no_browser)
    return 0


def _lab(options: argparse.Namespace) -> int:
    _check_free(options.host, options.port)
    from knaplab.ui.server import open_lab

    open_lab(options.folder, options.host, options.port, not options.no_browser)
    return 0

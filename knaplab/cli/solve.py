"""The commands that run one solver: `knaplab solve` on a file, `knaplab check` on test cases."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.experiments.check_cases import KINDS
from knaplab.experiments.checking import check
from knaplab.formats import MAX_FILE_BYTES, loads, read, write
from knaplab.formats.files import check_output
from knaplab.formats.problems import solution_fields
from knaplab.problem import Problem, Solution, Status
from knaplab.solvers import functions
from knaplab.solvers.registry import TABLE, Solver
from knaplab.solving import solve
from knaplab.units import format_runtime, format_share, format_size

SOLVE_EXAMPLES = """examples:
  knaplab solve ops.csv --budget "2 GiB"
  knaplab solve model.json --budget 30% -o plan.csv
  knaplab solve trace.log --instance "graph 0/0"
  knaplab solve hard.kp --solver hirschberg --ram-cap "640 MB" --time-limit 60
  cat ops.csv | knaplab solve - --budget 3800000 --json
"""
CHECK_EXAMPLES = """Exit status: 0 if it passes, 1 if it fails, and 2 if it could not be checked.

examples:
  knaplab check mine.py:solve
  knaplab check mine.py:quick --gap 50% --skip huge decimals tiny
  knaplab check torch-hirschberg
"""
_SECONDS_BEFORE_PROGRESS = 1.0
_NAMES_SHOWN = 8
_COLUMN_ROLES = ("memory", "runtime", "name")


def register_solve(commands: Any) -> None:
    parser = commands.add_parser(
        "solve",
        help="choose what to save, for a problem in a file",
        description="Choose which activations to save, for a problem in a file.",
        epilog=SOLVE_EXAMPLES,
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="JSON, a table, .xlsx, a benchmark or a trace; - for stdin")
    add("--budget", metavar="B", help='a number, "2 GiB" or 30%%; replaces the file\'s own')
    add("--instance", metavar="NAME", help="one of a file's many problems: name, or number from 1")
    for role in _COLUMN_ROLES:
        add(f"--{role}-column", metavar="HEADING", help=f"the table's column for the {role}")
    for role, example in zip(_COLUMN_ROLES, ("MB", "ms"), strict=False):
        add(f"--{role}-unit", metavar="UNIT", help=f"the unit of bare numbers, such as {example}")
    solvers = f"{', '.join(TABLE)}, or FILE.py:FUNCTION (default: core)"
    add("--solver", default="core", metavar="SOLVER", help=solvers)
    add("--time-limit", type=float, metavar="SECONDS", help="then give the best plan so far")
    add("--ram-cap", metavar="SIZE", help="memory that the solver itself may use")
    add("--cells", type=float, metavar="N", help="a coarser grid for dp and hirschberg")
    add("--json", action="store_true", help="print the solution as JSON, and nothing else")
    add("-o", "--output", metavar="PLAN", help="also write the plan to a .json or .csv file")
    parser.set_defaults(run=_solve)


def _solve(options: argparse.Namespace) -> int:
    """Read, solve and report. Notes go to standard error, to keep standard output for the plan."""
    if options.output is not None:
        output, source = Path(options.output).expanduser(), Path(options.file).expanduser()
        check_output(output, (".json", ".csv"), source)
    solver, problem = _named_solver(options.solver), _read(options)
    # What a function prints must not get into the plan's JSON.
    with _progress_bar(options.solver) as progress, redirect_stdout(sys.stderr):
        solution = solve(
            problem,
            solver,
            time_limit=options.time_limit,
            ram_cap=options.ram_cap,
            cells=options.cells,
            progress=progress,
        )
    if options.output is not None:
        write(solution, options.output)
    if options.json:
        print(json.dumps(solution_fields(solution)), flush=True)
    else:
        rows = _summary(solution)
        print("\n".join(f"{key:<15}{printable(text)}" for key, text in rows.items()), flush=True)
    for note in _notes(solution):
        print(f"note: {printable(note)}", file=sys.stderr)
    return 0


def register_check(commands: Any) -> None:
    parser = commands.add_parser(
        "check",
        help="look for a small problem that a solver gets wrong",
        description="Try a solver on many small problems, and shrink the first that it gets wrong.",
        epilog=CHECK_EXAMPLES,
    )
    add = parser.add_argument
    add("solver", metavar="FILE.py:FUNCTION", help="your function, or a solver's name")
    add("--gap", default="0", metavar="SHARE", help="how far short a plan may fall: 0.05 or 5%%")
    kinds = f"kinds of problem to leave out: {', '.join(KINDS)}"
    add("--skip", action="extend", nargs="+", default=[], metavar="KIND", help=kinds)
    add("--seed", type=int, default=0, metavar="N", help="another seed gives other problems")
    add("--time-limit", type=float, default=3, metavar="SECONDS", help="per problem (default: 3)")
    add("--ram-cap", default="1 GB", metavar="SIZE", help="per problem (default: 1 GB)")
    parser.set_defaults(run=_check)


def _check(options: argparse.Namespace) -> int:
    report = check(
        _named_solver(options.solver),
        gap=options.gap,
        skip=options.skip,
        seed=options.seed,
        time_limit=options.time_limit,
        ram_cap=options.ram_cap,
    )
    print("\n".join(map(printable, str(report).splitlines())), flush=True)
    return 0 if report.passed else 1


def _named_solver(text: str) -> Solver:
    """A solver's name as it is, or the function of FILE.py:FUNCTION."""
    if text in TABLE:
        return text
    if ":" not in text:
        raise InvalidProblem(
            f"The solver is an invalid choice: {text!r}. Give FILE.py:FUNCTION, or one of "
            f"{', '.join(TABLE)}."
        )
    with redirect_stdout(sys.stderr):
        return functions.load(text)


def _read(options: argparse.Namespace) -> Problem:
    choices = {"budget": options.budget, "instance": options.instance}
    for option in ("column", "unit"):
        given = {role: getattr(options, f"{role}_{option}", None) for role in _COLUMN_ROLES}
        choices[f"{option}s"] = {role: text for role, text in given.items() if text is not None}
    if options.file == "-":
        if sys.stdin is None:
            raise InvalidProblem("Standard input is closed: name a file.")
        return loads(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), name="standard input", **choices)
    try:
        return read(options.file, **choices)
    except OSError as error:
        raise InvalidProblem(f"Cannot read {options.file!r}: {error.strerror}.") from None


@contextmanager
def _progress_bar(solver: str) -> Iterator[Callable[[float | None], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    unknown, known = "{desc}: {elapsed}", "{l_bar}{bar}| {elapsed}<{remaining}"
    with tqdm(
        desc=solver,
        total=1.0,
        bar_format=unknown,
        delay=_SECONDS_BEFORE_PROGRESS,
        miniters=0,
        leave=False,
    ) as bar:

        def show(share: float | None) -> None:
            bar.bar_format = unknown if share is None else known
            bar.update(0 if share is None else share - bar.n)

        yield show


def _summary(solution: Solution) -> dict[str, str]:
    problem, unit = solution.problem, solution.problem.runtime_unit
    status = "optimal"
    if solution.status is not Status.OPTIMAL:
        bound = format_runtime(solution.bound, unit)
        status = f"feasible, gap {format_share(solution.gap)} (no plan spares more than {bound})"
    rows = {
        "problem": f"{problem.title or 'untitled'} ({len(problem):,} items)",
        "solver": solution.solver,
        "status": status,
        "memory": f"{_exact_size(solution.memory)} of {_exact_size(problem.budget)}",
        "runtime saved": format_runtime(solution.runtime_saved, unit),
        "saved": _items(problem, solution.saved),
        "recomputed": _items(problem, solution.recomputed),
    }
    if solution.reason:
        rows["unproved"] = f"because {solution.reason}"
    return rows | {key: problem.about[key] for key in ("PyTorch's plan",) if key in problem.about}


def _exact_size(size: float) -> str:
    # Small numbers are seldom bytes: they are a benchmark's weights, or shares.
    return f"{size:,}" if size < 10**6 else f"{size:,} ({format_size(size)})"


def _items(problem: Problem, indices: Sequence[int]) -> str:
    if not indices:
        return "none"
    shown = [problem.names[i][:40] if problem.names else f"#{i}" for i in indices[:_NAMES_SHOWN]]
    more = f" and {len(indices) - len(shown):,} more" if len(indices) > len(shown) else ""
    return f"{len(indices):,}: {', '.join(shown)}{more}"


def _notes(solution: Solution) -> list[str]:
    problem = solution.problem
    notes = problem.about.get("notes", "").splitlines() + problem.warning.splitlines()
    if redrawn := [index for index in problem.random if not solution.is_saved[index]]:
        notes.append(
            f"The plan recomputes random operations ({_items(problem, redrawn)}). Drawing them "
            "again gives wrong gradients, so knaplab.pytorch always saves them."
        )
    return notes


def printable(text: str) -> str:
    """Escape a file's control codes, and any characters that the output's encoding lacks."""
    plain = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    encoding = sys.stdout.encoding or "utf-8"
    return plain.encode(encoding, "backslashreplace").decode(encoding)

"""The one reader: it tells a file's format from its content."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from pathlib import Path
from typing import BinaryIO

from knaplab.errors import InvalidProblem
from knaplab.formats.benchmarks import find_benchmarks
from knaplab.formats.draft import Entry, distinct, listing
from knaplab.formats.envelope import parse_json
from knaplab.formats.limits import MAX_FILE_BYTES, check_items, check_size
from knaplab.formats.native import find_problems
from knaplab.formats.tables.table import parse_table
from knaplab.formats.text import decode
from knaplab.formats.trace import find_graphs, is_artifact, parse_artifact
from knaplab.problem import Problem

# A bracket alone is not enough: a table's title may start with "[draft]".
_JSON_START = re.compile(r'\s*+(?:\{|\[\s*+(?:[\[\]{"]|[-\d.]++\s*+,|\Z))')
_JSON_AFTER_A_LINE = re.compile(r"\s*+(?:```|//|/\*|#)[^\r\n]*+\s*+\{")


def read(
    path: str | os.PathLike[str],
    *,
    budget: float | str | None = None,
    instance: str | int | None = None,
) -> Problem:
    """Read a problem from our JSON, a table, a benchmark file or a PyTorch trace.

    Parameters
    ----------
    path
        The file. Its content decides the format, not its extension.
    budget
        A number, "2 GiB" or "30%". It replaces the file's budget, and a table needs it.
    instance
        Which problem of a file that holds several: its name, or its position from 1.

    Returns
    -------
    Problem
        ``about["notes"]`` says what was left out or assumed, if anything was.

    Raises
    ------
    InvalidProblem
        If the file is wrong, ambiguous or over a limit. The message says where, and the mend.
    """
    file = Path(path).expanduser()
    with naming(file.name), file.open("rb") as stream:
        check_size(file.stat().st_size)
        data = read_limited(stream)
    return loads(data, name=file.name, budget=budget, instance=instance)


def read_limited(stream: BinaryIO | BufferedIOBase) -> bytes:
    """Read a stream, but no more of it than shows that it is over the limit."""
    return stream.read(MAX_FILE_BYTES + 1)


def loads(
    data: bytes,
    *,
    name: str = "",
    budget: float | str | None = None,
    default_budget: float | str | None = None,
    instance: str | int | None = None,
) -> Problem:
    """Read a problem from a file's bytes, as `read` does.

    Parameters
    ----------
    name
        The file's name, for messages and as the title of a problem that has none of its own.
    budget
        Replaces the file's budget.
    default_budget
        Serves only where the file has none.
    instance
        One of `instance_names`, or a position from 1.
    """
    with naming(name):
        instances, notes = _find_instances(data, Path(name).name)
        draft = _pick(instances, instance).parse()
        arguments, notes = draft.arguments, notes + draft.notes
        check_items(len(arguments["memory"]))
        budgets = (budget, arguments.get("budget"), default_budget)
        arguments["budget"] = next((each for each in budgets if each is not None), None)
        if arguments["budget"] is None:
            raise InvalidProblem(
                "The file has no budget: give one such as '2 GiB' or '30%', "
                "with budget= or --budget."
            )
        if notes and isinstance(about := arguments.get("about", {}), dict):
            arguments["about"] = about | {"notes": "\n".join(notes)}
        return Problem(**arguments)


def instance_names(data: bytes) -> tuple[str, ...]:
    """Return the names that ``instance=`` takes, or none where the file holds one problem."""
    instances, _ = _find_instances(data, "")
    return distinct(each.name for each in instances) if len(instances) > 1 else ()


def _find_instances(data: bytes, title: str) -> tuple[list[Entry], list[str]]:
    check_size(len(data))
    text, notes = decode(bytes(data))
    if not text or text.isspace():
        raise InvalidProblem("The file is empty: save or copy it again.")
    if _JSON_START.match(text):
        document = parse_json(text)
        if is_artifact(document):
            return [Entry("", lambda: parse_artifact(document, title))], notes
        return find_problems(document), notes
    if _JSON_AFTER_A_LINE.match(text):
        raise InvalidProblem("Line 1: JSON allows no comment or code fence: delete it.")
    found = find_graphs(text) or find_benchmarks(text, title)
    return found or [Entry("", lambda: parse_table(text, title))], notes


def _pick(instances: list[Entry], wanted: str | int | None) -> Entry:
    if wanted is None and len(instances) == 1:
        return instances[0]
    names = distinct(each.name for each in instances)
    if wanted in names:
        return instances[names.index(wanted)]
    if re.fullmatch("[0-9]{1,9}", str(wanted)) and 1 <= int(str(wanted)) <= len(names):
        return instances[int(str(wanted)) - 1]
    if len(names) == 1:
        raise InvalidProblem(
            f"The file holds one problem, and no instance {wanted!r:.60}: leave the instance out."
        )
    missing = "" if wanted is None else f", and none is {wanted!r:.60}"
    raise InvalidProblem(
        f"The file holds {len(names):,} problems{missing}: pick one with instance= or --instance, "
        f"by position from 1 or by name ({listing(names)})."
    )


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Put a file's name before the message of a fault in it."""
    try:
        yield
    except InvalidProblem as error:
        raise InvalidProblem(f"{name}: {error}" if name else str(error)) from None

"""`write`, which adds reports to what the formats can hold, and `read_runs`."""

import os
from collections.abc import Iterable
from pathlib import Path

from knaplab import formats
from knaplab.errors import InvalidProblem
from knaplab.formats.atomic import write_atomically
from knaplab.formats.limits import check_size
from knaplab.formats.reader import naming, read_limited
from knaplab.formats.stored_runs import parse_runs
from knaplab.formats.writer import Writable
from knaplab.results.collection import Results
from knaplab.results.report import report
from knaplab.run import Run


def write(thing: Writable, path: str | os.PathLike[str]) -> None:
    """Write a problem, a solution, or runs. A failure leaves an older file whole.

    Parameters
    ----------
    thing
        A `Problem`, a `Solution`, a `Run`, `Results`, a list of runs or of problems, or a
        checkpoint plan.
    path
        A name that ends in ".json" or ".csv", or for a report on runs in ".html". JSON keeps
        everything. A problem's CSV keeps its items, but not its budget or description.
    """
    file = Path(path).expanduser()
    if file.suffix.lower() not in (".html", ".htm"):
        formats.write(thing, path)
        return
    things = list(thing) if isinstance(thing, Iterable) else [thing]
    runs = [each for each in things if isinstance(each, Run)]
    if not runs or len(runs) < len(things):
        raise InvalidProblem(
            f"Cannot write {file.name!r}: a report needs runs, such as those of knaplab.race."
        )
    write_atomically(file, report(runs))


def read_runs(path: str | os.PathLike[str]) -> Results:
    """Reopen runs that were written as JSON. Nothing in the file is ever run.

    Raises
    ------
    InvalidProblem
        If it holds no runs, is damaged, or has totals that do not follow from its plans.
    """
    file = Path(path).expanduser()
    with naming(file.name), file.open("rb") as stream:
        check_size(file.stat().st_size)
        return Results(parse_runs(read_limited(stream)))

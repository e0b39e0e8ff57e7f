"""Files in and out."""

import os
from pathlib import Path

from knaplab.formats.atomic import write_atomically
from knaplab.formats.envelope import parse_json, seal, unseal
from knaplab.formats.limits import MAX_FILE_BYTES
from knaplab.problem import Problem

__all__ = ["MAX_FILE_BYTES", "read", "write"]

_FIELDS = (
    *("title", "about", "budget", "full_memory", "knapsack_used_up_to", "runtime_unit"),
    *("memory", "runtime", "names", "ops", "modules", "random"),
)


def read(
    path: str | os.PathLike[str], *, budget: float | str | None = None, instance: str | None = None
) -> Problem:
    """Read a problem from a file."""
    _, fields = unseal(parse_json(Path(path).read_text("utf-8")))
    return Problem(**fields | ({} if budget is None else {"budget": budget}))


def write(thing: Problem, path: str | os.PathLike[str]) -> None:
    """Write a problem to a file, atomically."""
    fields = {name: getattr(thing, name) for name in _FIELDS}
    fields.update(
        about=dict(thing.about), memory=thing.memory.tolist(), runtime=thing.runtime.tolist()
    )
    write_atomically(path, seal("problem", fields))

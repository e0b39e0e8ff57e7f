"""Training steps in our JSON, plain or compressed with gzip."""

import gzip
import io
import os
import zlib
from dataclasses import MISSING, fields
from pathlib import Path

from knaplab.errors import InvalidProblem
from knaplab.formats.atomic import write_atomically
from knaplab.formats.envelope import has_envelope, parse_json, seal, unseal
from knaplab.formats.limits import check_size
from knaplab.formats.reader import naming, read_limited
from knaplab.peak.graph.step import Step

_GZIP_START = b"\x1f\x8b"


def write_step(step: Step, path: str | os.PathLike[str]) -> None:
    """Write a step to a name that ends in ".json", or in ".json.gz" to compress it."""
    file = Path(path).expanduser()
    if not file.name.lower().endswith((".json", ".json.gz")):
        raise InvalidProblem(f"Cannot write {file.name!r}: end the name in .json or .json.gz.")
    columns = {column.name: getattr(step, column.name) for column in fields(Step)}
    data = seal("step", columns | {"stock": list(step.stock.items())})
    write_atomically(file, gzip.compress(data, mtime=0) if file.suffix.lower() == ".gz" else data)


def read_step(path: str | os.PathLike[str]) -> Step:
    """Read a step that `write_step` or ``knaplab capture --step`` wrote."""
    file = Path(path).expanduser()
    with naming(file.name), file.open("rb") as stream:
        return parse_step(read_limited(stream))


def parse_step(data: bytes) -> Step:
    """`read_step`, for a file's bytes."""
    check_size(len(data))
    try:
        if data.startswith(_GZIP_START):
            data = read_limited(gzip.GzipFile(fileobj=io.BytesIO(data)))
            check_size(len(data))
        text = data.decode("utf-8-sig")
    except (OSError, EOFError, zlib.error, UnicodeDecodeError):
        raise InvalidProblem("The file is damaged, or is not JSON: copy it again.") from None
    if not has_envelope(document := parse_json(text)):
        raise InvalidProblem("This is not a knaplab file: make a step with knaplab capture --step.")
    kind, columns = unseal(document)
    if kind != "step":
        raise InvalidProblem(
            f'The file is of the kind {kind[:40]!r}: give a "step", from knaplab capture --step.'
        )
    known = {column.name: column for column in fields(Step)}
    if unknown := [name for name in columns if name not in known]:
        raise InvalidProblem(f"A step has no field {unknown[0]!r:.60}: remove it.")
    for name, column in known.items():
        if name not in columns and column.default is column.default_factory is MISSING:
            raise InvalidProblem(f'"{name}" is missing: capture the step again.')
    try:
        columns["stock"] = dict(columns.get("stock", ()))
    except (TypeError, ValueError):
        raise InvalidProblem('"stock" must be a list of [budget, saved tensors] pairs.') from None
    return Step(**columns)

"""A record for every shape: sizes are linear in batch and rank, and quadratic in tokens."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from knaplab.errors import InvalidProblem
from knaplab.peak.arrays import Ints
from knaplab.peak.checkpoints.record import Block, Call, Record, Sizes, Structure

Powers = tuple[int, int, int]


class Shape(NamedTuple):
    batch: int
    tokens: int
    rank: int


class NoFormula(InvalidProblem):
    """A model's operators or sizes change with its shape in some other way."""


@dataclass(frozen=True, eq=False)
class Formula:
    """``coefficients`` has a column for each term. ``rows`` picks one of its rows for each size."""

    structure: Structure
    terms: Sequence[Powers]
    coefficients: NDArray[np.float64]
    rows: Sizes
    notes: tuple[str, ...]

    def at(self, shape: Shape, title: str = "") -> Record:
        # Held far below 2**63, so that sums cannot overflow. No device is that large.
        values = np.rint(self.coefficients @ monomials(self.terms, shape)).clip(0, 2.0**52)
        whole = values.astype(np.int64)
        return Record(
            self.structure, Sizes(*(whole[rows] for rows in self.rows)), title, self.notes
        )

    def to_bytes(self) -> bytes:
        """JSON. Columns are stored as differences, which repeat from layer to layer."""
        structure = {field.name: getattr(self.structure, field.name) for field in fields(Structure)}
        document = {
            **vars(self),
            "structure": structure,
            "coefficients": self.coefficients.tolist(),
        }
        return json.dumps(document, default=_packed, separators=(",", ":")).encode()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Formula":
        """For the bundled files only: nothing here is checked."""
        document = json.loads(data, object_hook=_unpacked)
        structure = document["structure"]
        structure["calls"] = tuple(Call(*call) for call in structure["calls"])
        structure["blocks"] = tuple(
            Block(path, can, tuple(buffers), arguments)
            for path, can, buffers, arguments in structure["blocks"]
        )
        return cls(
            Structure(**{field.name: structure[field.name] for field in fields(Structure)}),
            document["terms"],
            np.array(document["coefficients"]),
            Sizes(*document["rows"]),
            tuple(document["notes"]),
        )


def monomials(terms: Sequence[Powers], shape: Shape) -> NDArray[np.float64]:
    return np.array([float(math.prod(map(pow, shape, powers))) for powers in terms])


def fitted(
    terms: Sequence[Powers], shapes: Sequence[Shape], records: Sequence[Record], deep: Record
) -> Formula:
    """Interpolate records, one for each term, and check the result on one more.

    ``deep`` is the whole model at the last shape. The others may have fewer layers: each of its
    sizes takes the formula of the size that equals it there.
    """
    if len({(record.structure.ops, len(record.sizes.tensor)) for record in records}) > 1:
        raise NoFormula("its operators change with the batch's shape")
    powers = np.array([monomials(terms, shape) for shape in shapes])
    table: list[Any] = []
    rows = []
    for name, wanted in zip(Sizes._fields, deep.sizes, strict=True):
        traced = np.column_stack([getattr(record.sizes, name) for record in records])
        if deep is records[-1]:
            distinct, found = np.unique(traced, axis=0, return_inverse=True)
        else:
            distinct, found = _looked_up(np.unique(traced, axis=0), wanted)
        coefficients = np.rint(64 * np.linalg.solve(powers[:-1], distinct[:, :-1].T).T) / 64
        errors = np.abs(coefficients @ powers[-1] - distinct[:, -1])
        if errors[found].sum() > 0.002 * wanted.sum() + 1:
            raise NoFormula("its sizes are no polynomials of the batch's shape")
        rows.append(found.reshape(-1) + len(table))
        table += coefficients.tolist()
    return Formula(deep.structure, terms, np.array(table), Sizes(*rows), deep.notes)


def _looked_up(distinct: Ints, wanted: Ints) -> tuple[Ints, Ints]:
    places = {value: row for row, value in enumerate(distinct[:, -1].tolist())}
    if len(places) < len(distinct) or not places.keys() >= set(wanted.tolist()):
        raise NoFormula("its first layers do not stand for all of them")
    return distinct, np.array([places[value] for value in wanted.tolist()], np.int64)


def _packed(column: NDArray[Any]) -> dict[str, Any]:
    return {
        "steps": np.diff(column.astype(np.int64), prepend=0).tolist(),
        "type": column.dtype.name,
    }


def _unpacked(fields: dict[str, Any]) -> Any:
    return np.cumsum(fields["steps"]).astype(fields["type"]) if "steps" in fields else fields

"""A choice of checkpoints for one model: as an object, as a file, and as plain code."""

import os
import types
import typing
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.formats.envelope import parse_json, seal, unseal
from knaplab.formats.native import problem_fields
from knaplab.formats.reader import naming, read_limited
from knaplab.formats.text import decode
from knaplab.peak.checkpoints.device import Device
from knaplab.problem import Problem, Status, summary_html, summary_text
from knaplab.units import format_share, format_size

_KIND = "checkpoint plan"
# The code that a plan offers is the code that `apply` runs, so the two cannot differ.
_PLAIN = Path(__file__).parents[2] / "pytorch" / "checkpoints" / "plain.py"


class BlockPlan(NamedTuple):
    """What to do with one block.

    Attributes
    ----------
    saved
        The operations whose results its checkpoint saves, each as "module:operator".
    buffers
        The buffers that it writes to.
    shapes
        The largest shape of each tensor that it was planned to be called with.
    """

    path: str
    checkpoint: bool
    saved: tuple[str, ...]
    buffers: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]


class Identity(NamedTuple):
    """What tells one model from another, whatever the values of its weights."""

    digest: str
    parameters: int
    weight_bytes: int
    gradient_bytes: int


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckpointPlan:
    """Which blocks to checkpoint, and what each of those saves.

    Attributes
    ----------
    peak, limit
        The predicted peak in bytes for the batch that was given, and the limit that it is within.
    recompute
        The FLOPs that run twice, as a share of one forward pass.
    seconds
        An estimate, from fixed prices, of the time that recomputing adds to a step.
    status
        "optimal" if no other choice of checkpoints for these blocks has a lower estimate.
    accumulate, shards, autocast, kernels
        The loop that the peak holds for: whether gradients accumulate, FSDP2's number of devices,
        autocast's dtype if it is on, and "cpu" or "cuda".
    device
        For a plan made with ``memory=``, what else the device holds.
    problem
        The plan's knapsack, without the rule that a block is checkpointed as a whole.
    """

    title: str
    peak: int
    limit: int
    peak_without_checkpoints: int
    recompute: float
    seconds: float
    status: Status
    accumulate: bool
    shards: int
    autocast: str
    kernels: str
    notes: tuple[str, ...]
    model: Identity
    device: Device | None
    blocks: tuple[BlockPlan, ...]
    problem: Problem

    def code(self) -> str:
        """Return Python source that defines ``apply(model)`` and needs only torch.

        Unlike `knaplab.pytorch.apply`, it checks neither the model nor the size of a batch.
        """
        groups: dict[tuple[tuple[str, ...], ...], list[str]] = {}
        for block in self.blocks:
            if block.checkpoint:
                groups.setdefault((block.saved, block.buffers), []).append(block.path)
        rows = "".join(
            f"    (\n{_listed(paths)}{_listed(saved)}{_listed(buffers)}    ),\n"
            for (saved, buffers), paths in groups.items()
        )
        _, _, source = _PLAIN.read_text("utf-8").partition("\n\n")
        heading = (
            f'"""Activation checkpoints for a peak of {format_size(self.peak)}, which recompute '
            f'{format_share(self.recompute)} of the forward FLOPs."""'
        )
        filled = source.replace("] = []", f"] = [\n{rows}]", 1) if rows else source
        return f"{heading}\n\n{filled}"

    def _sealed(self) -> bytes:
        document = {field.name: _plain(getattr(self, field.name)) for field in fields(self)}
        return seal(_KIND, document)

    def _summary(self) -> dict[str, str]:
        checkpointed = [block for block in self.blocks if block.checkpoint]
        selective = sum(bool(block.saved) for block in checkpointed)
        summary = {
            "predicted peak": f"{format_size(self.peak)} of {format_size(self.limit)}",
            "without checkpoints": format_size(self.peak_without_checkpoints),
            "recompute": f"{format_share(self.recompute)} of the forward FLOPs",
            "checkpointed": f"{len(checkpointed)} of {len(self.blocks)} blocks, "
            f"{selective} selectively",
            "status": str(self.status),
        }
        if device := self.device:
            summary["device"] = (
                f"{format_size(device.tensor_bytes(self.peak))} of tensors and a reserve of "
                f"{format_size(device.reserve)}, in {format_size(device.memory)}"
            )
        return summary | ({"notes": " ".join(self.notes)} if self.notes else {})

    def __repr__(self) -> str:
        return summary_text("CheckpointPlan", self._summary())

    def _repr_html_(self) -> str:
        return summary_html("CheckpointPlan", self._summary())


def _listed(names: typing.Sequence[str]) -> str:
    """A list of strings as source, wrapped between the strings."""
    lines = ["        ["]
    for name in map(repr, names):
        if len(lines[-1]) + len(name) > 96:
            lines.append("         ")
        lines[-1] += f"{name}, "
    return "\n".join(line.rstrip() for line in lines).rstrip(",") + "],\n"


def read_plan(path: str | os.PathLike[str]) -> CheckpointPlan:
    """Read a plan that `knaplab.write` or ``knaplab fit`` wrote."""
    file = Path(path).expanduser()
    with naming(file.name), file.open("rb") as stream:
        kind, document = unseal(parse_json(decode(read_limited(stream))[0]))
        if kind != _KIND:
            raise InvalidProblem(f'The file is of the kind {kind[:40]!r}: give a "{_KIND}".')
        plan: CheckpointPlan = _typed(document, CheckpointPlan, "the plan")
        return plan


def _plain(value: Any) -> Any:
    if isinstance(value, Problem):
        return problem_fields(value)
    if hasattr(value, "_asdict"):
        return value._asdict()
    return [*map(_plain, value)] if isinstance(value, tuple) else value


def _typed(value: Any, kind: Any, name: str) -> Any:
    """Check parsed JSON against an annotation, and build what that names."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _typed(value, inner[0], name)
    if origin is tuple and isinstance(value, list):
        return tuple(_typed(each, inner[0], name) for each in value)
    if origin is dict and isinstance(value, dict):
        return {key: _typed(each, inner[1], name) for key, each in value.items()}
    if kind is Problem and isinstance(value, Mapping) and set(value) == set(problem_fields(_EMPTY)):
        return Problem(**value)
    if kind in (CheckpointPlan, BlockPlan, Identity, Device) and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        return kind(
            **{key: _typed(value.get(key), hint, f'"{key}"') for key, hint in hints.items()}
        )
    if kind is Status and value in list(Status):
        return Status(value)
    if type(value) is kind or (kind is float and type(value) is int):
        return value
    raise InvalidProblem(f"{name} is missing or wrong ({value!r:.40}): write the plan again.")


_EMPTY = Problem([], [], 0)

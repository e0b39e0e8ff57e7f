"""Read a plan's file, and refuse one that would fail later or be applied in part."""

import itertools
import math
import os
import types
import typing
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.formats.envelope import parse_json, unseal
from knaplab.formats.native import problem_fields
from knaplab.formats.reader import naming, read_limited
from knaplab.formats.text import decode
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.checkpoints.memory import Loop
from knaplab.peak.checkpoints.plan import KIND, BlockPlan, CheckpointPlan, Identity
from knaplab.peak.checkpoints.signature import StepSignature
from knaplab.peak.checkpoints.splits import Chunks, Tiles
from knaplab.problem import Problem, Status

_RECORDS = (CheckpointPlan, BlockPlan, Identity, Device, StepSignature, Loop, Chunks, Tiles)
_PROBLEM_FIELDS = set(problem_fields(Problem([], [], 0)))


def read_plan(path: str | os.PathLike[str]) -> CheckpointPlan:
    """Read a plan that `knaplab.write` or ``knaplab fit`` wrote."""
    file = Path(path).expanduser()
    with naming(file.name), file.open("rb") as stream:
        kind, document = unseal(parse_json(decode(read_limited(stream))[0]))
        if kind != KIND:
            raise InvalidProblem(f'The file is of the kind {kind[:40]!r}: give a "{KIND}".')
        plan: CheckpointPlan = _typed({"tiles": []} | document, CheckpointPlan, "the plan")
        check_plan(plan)
        return plan


def check_plan(plan: CheckpointPlan) -> None:
    """Refuse what no model could make right."""
    loop = plan.step.loop
    sizes = {"peak": plan.peak, "limit": plan.limit, "shards": plan.shards, "passes": loop.passes}
    if plan.chunks:
        sizes |= {"rows": plan.chunks.rows, "pieces": plan.chunks.pieces}
    for name, size in sizes.items():
        if size < 1:
            raise _refused(f'"{name}" is {size}, but it must be positive')
    if plan.peak > plan.limit:
        raise _refused(f"The peak of {plan.peak:,} bytes is over the limit of {plan.limit:,}")
    if plan.kernels not in ("cpu", "cuda"):
        raise _refused(f'"kernels" is {plan.kernels!r:.40}, not "cpu" or "cuda"')
    paths = Counter(block.path for block in plan.blocks)
    for block in plan.blocks:
        name, parts = f"The block {block.path!r:.80}", block.path.split(".")
        if not all(parts):
            raise _refused(f"{name} has an empty path, or an empty part in it")
        if paths[block.path] > 1:
            raise _refused(f"{name} is listed twice")
        if any(".".join(parts[:length]) in paths for length in range(1, len(parts))):
            raise _refused(f"{name} lies inside another block")
        for saved in block.saved:
            if ":" not in saved or not saved.rpartition(":")[2].isidentifier():
                raise _refused(f'{name} saves {saved!r:.60}, which is not "module:operator"')
    _check_splits(plan)


def _check_splits(plan: CheckpointPlan) -> None:
    untiled = {block.path for block in plan.blocks}
    if chunks := plan.chunks:
        others = [b.path for b in plan.blocks if b.checkpoint or not chunks.holds(b.path)]
        if not chunks.head or _overlap([chunks.head, *others]):
            raise _refused(f"The head {chunks.head!r:.80} must be a module outside the blocks")
    for tiles in plan.tiles:
        name = f"The tiles of {tiles.block!r:.80}"
        if tiles.block not in untiled:
            raise _refused(f"{name} are listed twice, or belong to no block of the plan")
        if tiles.pieces < 1 or not tiles.parts or _overlap(tiles.parts):
            raise _refused(f"{name} need at least one piece, and parts that do not overlap")
        untiled.remove(tiles.block)


def _overlap(paths: Sequence[str]) -> bool:
    """Whether one module is, or lies inside, another."""
    ordered = sorted(f"{path}.".lstrip(".") for path in paths)
    return any(inner.startswith(outer) for outer, inner in itertools.pairwise(ordered))


def _typed(value: Any, kind: Any, name: str) -> Any:
    """Check parsed JSON against an annotation, and build what that names."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _typed(value, inner[0], name)
    if origin is tuple and isinstance(value, list):
        return tuple(_typed(each, inner[0], name) for each in value)
    if origin is dict and isinstance(value, dict):
        return {key: _typed(each, inner[1], name) for key, each in value.items()}
    if kind is Problem and isinstance(value, Mapping) and set(value) == _PROBLEM_FIELDS:
        return Problem(**value)
    if kind in _RECORDS and isinstance(value, dict):
        hints = typing.get_type_hints(kind)
        if unknown := sorted(value.keys() - hints.keys()):
            raise InvalidProblem(
                f"{name} has the unknown field {unknown[0]!r:.40}: remove it, or upgrade knaplab."
            )
        return kind(
            **{key: _typed(value.get(key), hint, f'"{key}"') for key, hint in hints.items()}
        )
    if kind is Status and value in list(Status):
        return Status(value)
    if type(value) is kind or (kind is float and type(value) is int):
        if kind in (int, float) and not 0 <= value < math.inf:
            raise _refused(f"{name} is {value!r:.40}, but it must be finite and not negative")
        return value
    raise _refused(f"{name} is missing or wrong ({value!r:.40})")


def _refused(fault: str) -> InvalidProblem:
    return InvalidProblem(f"{fault}: write the plan again.")

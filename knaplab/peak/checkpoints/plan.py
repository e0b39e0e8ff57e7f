"""A checkpoint plan for one model, and its JSON file.

Reading refuses a plan that would fail later, or that could be applied only in part.
"""

import itertools
import os
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.experiments.run import environment
from knaplab.formats.documents import dump_document, load_document, typed
from knaplab.formats.files import naming, read_bytes
from knaplab.formats.problems import problem_fields, whole_problem
from knaplab.formats.writer import ENCODERS
from knaplab.peak.checkpoints.choices import Chunks, Splits, Tiles
from knaplab.peak.checkpoints.device import Device
from knaplab.peak.checkpoints.export import Names, source_of
from knaplab.peak.checkpoints.signature import CHOICES, LIMIT, USUAL, StepSignature, checksum
from knaplab.peak.checkpoints.simulation import Loop
from knaplab.problem import Problem, Status, Summarised, as_plotly
from knaplab.units import format_seconds, format_share, format_size

if TYPE_CHECKING:
    import plotly.graph_objects

KIND = "checkpoint plan"


class BlockPlan(NamedTuple):
    """What to do with one block.

    Attributes
    ----------
    saved
        The operations whose results its checkpoint saves, each as "module:operator".
    buffers
        The block's own tensors that its forward pass writes to.
    shapes
        The largest shape of each tensor that it was planned to be called with.
    """

    path: str
    checkpoint: bool
    saved: tuple[str, ...]
    buffers: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]


class Identity(NamedTuple):
    """Identifies a model's architecture and size, whatever the values of its weights."""

    digest: str
    parameters: int
    weight_bytes: int
    gradient_bytes: int


@dataclass(frozen=True, repr=False, kw_only=True)
class CheckpointPlan(Summarised):
    """Which blocks to checkpoint, and what each of those saves.

    Attributes
    ----------
    peak, limit
        The predicted peak in bytes for the batch that was given, and the limit that it is within.
    recompute
        The FLOPs that run twice, as a share of one forward pass.
    seconds
        An estimate, from fixed prices, of the time that the plan adds to a step.
    status
        "optimal" if, with these chunks and tiles, no other checkpoints have a lower estimate.
    accumulate, shards, autocast, kernels
        The loop that the peak holds for: whether gradients accumulate, FSDP2's number of devices,
        autocast's dtype if it is on, and "cpu" or "cuda".
    device
        For a plan made with ``memory=``, what else the device holds.
    problem
        The plan's knapsack, without the rule that a block is checkpointed as a whole.
    signature
        The step that it was made for. A version 1 file has none.
    chunks, tiles
        How the loss is split, if it is, and each block with parts that run in tiles.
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
    signature: StepSignature | None = None
    chunks: Chunks | None = None
    tiles: tuple[Tiles, ...] = ()
    _chart: Any = field(default=None, compare=False)  # A `StepChart`. No file holds it.

    @property
    def splits(self) -> Splits:
        return Splits(self.chunks, self.tiles)

    @property
    def step(self) -> StepSignature:
        """Its signature, or else as much of one as its other fields give."""
        settings = USUAL | {"kernels": f"{self.kernels} kernels"}
        known = StepSignature(None, {}, {}, settings, Loop(self.accumulate, self.shards))
        return self.signature or known.under(self.autocast)

    def plot(self) -> "plotly.graph_objects.Figure":
        """The predicted memory through a step: of the whole device, if the plan is for one."""
        if self._chart is None:
            raise InvalidProblem(
                "A plan's file holds its choices, and not the step's timeline: plot the plan that "
                "kt.checkpoint returns."
            )
        if self.device is None:
            return as_plotly(self._chart.within(self.limit))
        return as_plotly(self._chart.on(self.device, self.model.gradient_bytes // self.shards))

    def code(self) -> str:
        """Return Python source that defines ``apply(model)`` and needs only torch.

        It gives the same gradients as `knaplab.pytorch.apply`, but does not check that the model
        and the step are the planned ones.
        """
        groups: dict[tuple[Names, Names], list[str]] = {}
        for block in self.blocks:
            if block.checkpoint:
                groups.setdefault((block.saved, block.buffers), []).append(block.path)
        return source_of(self._origin(), groups, self.splits)

    def _origin(self) -> str:
        """A docstring that says what made the plan, and for which model and batch."""
        shapes = [f"{name} {list(shape)}" for name, shape in (self.step.shapes or {}).items()]
        loop = [f"{self.kernels} kernels", *[f"{self.autocast} autocast"] * bool(self.autocast)]
        loop += [f"FSDP2 over {self.shards} devices"] * (self.shards > 1)
        batch = ", ".join(shapes) or "shapes that were not recorded"
        paragraphs = (
            f"Activation checkpoints for {self.title or 'a model'}, made by knaplab "
            f"{environment()['knaplab']}.",
            f"The model has {self.model.parameters:,} parameters, and the largest batch has "
            f"{batch}. With {' and '.join(loop)}, the predicted peak is {format_size(self.peak)}, "
            f"and {format_share(self.recompute)} of the forward FLOPs are recomputed. Nothing here "
            "checks that your step is that one.",
        )
        # Names are the user's text, and must not end the docstring.
        safe = (re.sub(r'["\\\x00-\x1f]', " ", each) for each in paragraphs)
        return "\n\n".join(textwrap.fill(each, 96) for each in safe) + "\n"

    def _summary(self) -> dict[str, str]:
        checkpointed = [block for block in self.blocks if block.checkpoint]
        selective = sum(bool(block.saved) for block in checkpointed)
        summary = {
            "predicted peak": f"{format_size(self.peak)} of {format_size(self.limit)}",
            "without checkpoints": format_size(self.peak_without_checkpoints),
            "recompute": f"{format_share(self.recompute)} of the forward FLOPs",
            "added time": f"{format_seconds(self.seconds)} a step, estimated"
            + " for a CPU" * (self.kernels == "cpu"),
            "checkpointed": f"{len(checkpointed)} of {len(self.blocks)} blocks, "
            f"{selective} selectively",
            **self.splits.words(),
            "status": str(self.status),
        }
        if (passes := self.step.loop.passes) > 1:
            summary["forward passes"] = f"{passes} before each backward pass"
        if device := self.device:
            summary["device"] = device.words(self.peak, self.kernels)
        return summary | ({"notes": " ".join(self.notes)} if self.notes else {})


def _encode(plans: list[CheckpointPlan], format: str) -> bytes:
    if format != "json":
        raise InvalidProblem("A checkpoint plan has no CSV form: end the name in .json.")
    if len(plans) > 1:
        raise InvalidProblem(f"A file holds one checkpoint plan, not {len(plans)}: write each.")
    return dump_document(
        KIND, {f.name: _plain(getattr(plans[0], f.name)) for f in fields(plans[0]) if f.compare}
    )


ENCODERS[CheckpointPlan] = _encode


def with_choices(step: StepSignature, plan: CheckpointPlan) -> StepSignature:
    """Add a plan's choices and its limit to a signature, so that an edited plan is noticed."""
    choices = [(block.path, block.checkpoint, block.saved) for block in plan.blocks]
    words = f"the plan's choices {checksum((choices, plan.splits))}"
    limit = f"a peak of {plan.peak} bytes within {plan.limit}"
    return step._replace(settings=step.settings | {CHOICES: words, LIMIT: limit})


def _plain(value: Any) -> Any:
    if isinstance(value, Problem):
        return problem_fields(value)
    if hasattr(value, "_asdict"):
        return {name: _plain(each) for name, each in value._asdict().items()}
    return [*map(_plain, value)] if isinstance(value, tuple) else value


def read_plan(path: str | os.PathLike[str]) -> CheckpointPlan:
    """Read a plan that `knaplab.write` or ``knaplab fit`` wrote."""
    with naming(Path(path).name):
        document = load_document(read_bytes(path), KIND)
        document["problem"] = whole_problem(typed(document.get("problem"), dict, "problem"))
        plan: CheckpointPlan = typed(document | {"_chart": None}, CheckpointPlan, KIND)
        check_plan(plan)
        return plan


def check_plan(plan: CheckpointPlan) -> None:
    """Refuse a plan that is invalid whatever model it is applied to."""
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


def _refused(fault: str) -> InvalidProblem:
    return InvalidProblem(f"{fault}: write the plan again.")

"""A compiled training step as plain arrays, its JSON file, and the bundled examples."""

import gzip
import io
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.formats.documents import dump_document, load_document
from knaplab.formats.files import MAX_FILE_BYTES, naming, read_bytes, write_atomically
from knaplab.problem import (
    as_list,
    check_descriptions,
    index_column,
    number_column,
    text_column,
    whole_number,
)
from knaplab.units import Integers, Mask, format_runtime, format_size

OURS, STOCK, CHECKPOINT = "knaplab", "PyTorch's budgets", "Checkpoint of each block"

_EXAMPLES, _SUFFIX = Path(__file__).with_name("steps"), ".json.gz"
_GZIP_START = b"\x1f\x8b"
_LARGEST_TOTAL = 2**60
_TENSOR_SETS = ("outputs", "gradients", "never_recomputed", "never_saved")
_OP_SETS = ("movable", "pointwise", "reductions")
_BY_BUDGET = ("stock", "ours")


class MeasuredPeak(NamedTuple):
    """The peak of a real run under `OURS`, `STOCK` or `CHECKPOINT`, and the FLOPs it recomputed."""

    planner: str
    setting: str
    peak: int
    flops: int


class StepArrays(NamedTuple):
    """A step as the kernels read it. Operation ``i`` owns ``reads[read_start[i]:read_start[i+1]]``
    and writes the tensors from ``write_start[i]`` up to ``write_start[i+1]``."""

    first_backward: int
    read_start: Integers
    reads: Integers
    write_start: Integers
    workspace: Integers
    flops: Integers
    written: Integers
    movable: Mask
    pointwise: Mask
    fuses: Mask
    producer: Integers
    size: Integers
    is_output: Mask
    forced: Mask
    free: Mask


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Step:
    """The operations of a training step, in order, and the tensors that they allocate.

    A tensor here is a storage: a view is folded into the tensor that it aliases. What exists
    before the step (parameters, buffers, inputs) is no tensor of it.

    Attributes
    ----------
    ops, modules, flops, workspace
        Each operation's name, module path, FLOPs, and the bytes that it holds only while it runs.
    reads
        The tensors that each operation reads.
    first_backward
        Operations from this index on need a gradient, so they run only in the backward pass.
    producer, size
        Each tensor's operation, ascending, and its bytes.
    outputs, gradients
        The tensors that the forward and the backward pass return. They live to the step's end.
    never_recomputed
        Tensors that are saved if the backward pass needs them: those of random operations,
        collectives and readers of mutated inputs, and those that a checkpoint policy saves.
    never_saved
        Tensors inside the model's own checkpoints.
    movable
        Operations before ``first_backward`` that no output needs, so either pass may run them.
    pointwise, reductions
        Operations that the backend fuses. Both are empty for a backend that does not fuse.
    parameter_bytes
        The size of the parameters and buffers.
    stock, ours
        The tensors that PyTorch saves under each ``activation_memory_budget``, and those that
        ``kt.compile(budget=)`` does.
    measurements
        Real runs of this step.
    """

    ops: Sequence[str]
    modules: Sequence[str]
    flops: Sequence[int]
    workspace: Sequence[int]
    reads: Sequence[Sequence[int]]
    first_backward: int
    producer: Sequence[int]
    size: Sequence[int]
    outputs: Sequence[int] = ()
    gradients: Sequence[int] = ()
    never_recomputed: Sequence[int] = ()
    never_saved: Sequence[int] = ()
    movable: Sequence[int] = ()
    pointwise: Sequence[int] = ()
    reductions: Sequence[int] = ()
    parameter_bytes: int = 0
    stock: Mapping[float, Sequence[int]] = field(default_factory=dict)
    ours: Mapping[float, Sequence[int]] = field(default_factory=dict)
    measurements: Sequence[MeasuredPeak] = ()
    title: str = ""
    about: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The kernels check no bounds, so nothing reaches them unchecked.
        vars(self).update(_checked_columns(self))
        _check_lengths(self)
        _check_order(self)

    @cached_property
    def forward_flops(self) -> int:
        """The FLOPs of one forward pass."""
        return sum(self.flops[: self.first_backward]) - sum(self.flops[op] for op in self.movable)

    @cached_property
    def gradient_bytes(self) -> int:
        """The size of the gradients, below which no plan can peak."""
        return sum(self.size[tensor] for tensor in self.gradients)

    @cached_property
    def _graph(self) -> StepArrays:
        """The arrays that the kernels read."""
        ops, tensors = len(self.ops), len(self.size)
        producer, size = np.array(self.producer, np.int64), np.array(self.size, np.int64)
        early = producer < self.first_backward
        forced = mask(self.never_recomputed, tensors) & early
        return StepArrays(
            first_backward=self.first_backward,
            read_start=np.cumsum([0, *map(len, self.reads)], dtype=np.int64),
            reads=np.array([tensor for reads in self.reads for tensor in reads], np.int64),
            write_start=np.searchsorted(producer, np.arange(ops + 1)).astype(np.int64),
            workspace=np.array(self.workspace, np.int64),
            flops=np.array(self.flops, np.int64),
            written=np.bincount(producer, size, ops).astype(np.int64),
            movable=mask(self.movable, ops),
            pointwise=mask(self.pointwise, ops),
            fuses=mask((*self.pointwise, *self.reductions), ops),
            producer=producer,
            size=size,
            is_output=mask((*self.outputs, *self.gradients), tensors),
            forced=forced,
            free=early & ~forced & ~mask(self.never_saved, tensors),
        )

    def describe(self, op: int) -> str:
        """Name an operation and its module: "mm in layers.0.mlp"."""
        return f"{self.ops[op]} in {self.modules[op]}" if self.modules[op] else self.ops[op]

    def __repr__(self) -> str:
        return (
            f"<Step {f'{self.title}; ' if self.title else ''}operations: {len(self.ops):,}; "
            f"forward: {format_runtime(self.forward_flops, 'FLOPs')}; "
            f"gradients: {format_size(self.gradient_bytes)}"
            f"{f'; warning: {warning}' if (warning := self.about.get('warning')) else ''}>"
        )


def mask(indices: Iterable[int], length: int) -> Mask:
    """Return a mask that is true at the given indices."""
    marked = np.zeros(length, np.bool_)
    marked[list(indices)] = True
    return marked


def _checked_columns(step: Step) -> dict[str, Any]:
    counts = {n: _counts(getattr(step, n), n) for n in ("flops", "workspace", "producer", "size")}
    for name, column in counts.items():
        if sum(column) > _LARGEST_TOTAL:
            raise InvalidProblem(f"{name} adds up to more than 2**60: use a smaller step.")
    ops, tensors = len(counts["flops"]), len(counts["size"])
    if not ops:
        raise InvalidProblem("flops is empty: a step needs at least one operation.")
    check_descriptions(step.about, title=step.title)
    first_backward = whole_number(step.first_backward, "first_backward", 0, ops)
    return {
        **counts,
        **{n: text_column(as_list(getattr(step, n), n), n) for n in ("ops", "modules")},
        **{n: index_column(getattr(step, n), n, tensors) for n in _TENSOR_SETS},
        **{
            n: index_column(getattr(step, n), n, first_backward if n == "movable" else ops)
            for n in _OP_SETS
        },
        "reads": tuple(
            index_column(reads, f"reads[{op}]", tensors)
            for op, reads in enumerate(as_list(step.reads, "reads"))
        ),
        "first_backward": first_backward,
        "parameter_bytes": whole_number(step.parameter_bytes, "parameter_bytes", 0),
        **{n: _plans(getattr(step, n), n, tensors) for n in _BY_BUDGET},
        "measurements": tuple(map(_measurement, as_list(step.measurements, "measurements"))),
        "about": dict(step.about),
    }


def _plans(plans: Any, name: str, tensors: int) -> dict[float, tuple[int, ...]]:
    if not isinstance(plans, Mapping) or not all(
        isinstance(budget, int | float) and 0 <= budget <= 1 for budget in plans
    ):
        raise InvalidProblem(f"{name} must map budgets from 0 to 1 to the tensors that they save.")
    return {b: index_column(saved, f"{name}[{b}]", tensors) for b, saved in plans.items()}


def _counts(values: Any, name: str) -> tuple[int, ...]:
    column = number_column(values, name, None, signed=False)
    if column.dtype.kind != "i":
        raise InvalidProblem(f"{name} holds fractions: give whole numbers.")
    return tuple(column.tolist())


def _measurement(row: Any) -> MeasuredPeak:
    cells = as_list(row, "a measurement")
    if len(cells) != 4 or not all(isinstance(text, str) for text in cells[:2]):
        raise InvalidProblem(f"measurements holds {row!r:.60}: give planner, setting, peak, flops.")
    peak, flops = (whole_number(number, "a measurement's figure", 0) for number in cells[2:])
    return MeasuredPeak(cells[0], cells[1], peak, flops)


def _check_lengths(step: Step) -> None:
    for name, like in (
        *((column, "ops") for column in ("modules", "flops", "workspace", "reads")),
        ("producer", "size"),
    ):
        found, expected = len(getattr(step, name)), len(getattr(step, like))
        if found != expected:
            raise InvalidProblem(f"{name} has {found} entries but {like} has {expected}.")


def _check_order(step: Step) -> None:
    if list(step.producer) != sorted(step.producer) or max(step.producer, default=0) >= len(
        step.ops
    ):
        raise InvalidProblem("producer must hold indices of operations, in ascending order.")
    for op, reads in enumerate(step.reads):
        if reads and step.producer[reads[-1]] >= op:
            raise InvalidProblem(
                f"reads[{op}] holds tensor {reads[-1]}, which is made later: "
                "list the operations in the order that they run."
            )


def write_step(step: Step, path: str | os.PathLike[str]) -> None:
    """Write a step to a name that ends in ".json", or in ".json.gz" to compress it."""
    file = Path(path)
    if not file.name.lower().endswith((".json", ".json.gz")):
        raise InvalidProblem(f"Cannot write {file.name!r}: end the name in .json or .json.gz.")
    columns = {column.name: getattr(step, column.name) for column in fields(Step)}
    data = dump_document("step", columns | {n: list(columns[n].items()) for n in _BY_BUDGET})
    write_atomically(file, gzip.compress(data, mtime=0) if file.suffix.lower() == ".gz" else data)


def read_step(path: str | os.PathLike[str]) -> Step:
    """Read a step that `write_step` or ``knaplab capture --step`` wrote."""
    with naming(Path(path).name):
        return parse_step(read_bytes(path))


def parse_step(data: bytes) -> Step:
    """`read_step`, for a file's bytes."""
    if data.startswith(_GZIP_START):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise InvalidProblem("The file is damaged or cut short: copy it again.") from None
    columns = load_document(data, "step")
    known = {column.name: column for column in fields(Step)}
    if unknown := [name for name in columns if name not in known]:
        raise InvalidProblem(f"A step has no field {unknown[0]!r:.60}: remove it.")
    for name, column in known.items():
        if name not in columns and column.default is column.default_factory is MISSING:
            raise InvalidProblem(f'"{name}" is missing: capture the step again.')
    for name in _BY_BUDGET:
        try:
            columns[name] = dict(columns.get(name, ()))
        except (TypeError, ValueError):
            wanted = "a list of [budget, saved tensors] pairs"
            raise InvalidProblem(f'"{name}" must be {wanted}.') from None
    return Step(**columns)


def step_names() -> tuple[str, ...]:
    """Return the names that `example_step` takes, in alphabetical order."""
    return tuple(sorted(path.name.removesuffix(_SUFFIX) for path in _EXAMPLES.glob(f"*{_SUFFIX}")))


@cache
def example_step(name: str) -> Step:
    """Return one training step of a real model, such as "llama3-8b": one of `step_names`."""
    if name not in step_names():
        raise InvalidProblem(
            f"There is no example step {name!r:.60}: choose from {', '.join(step_names())}."
        )
    return read_step(_EXAMPLES / f"{name}{_SUFFIX}")

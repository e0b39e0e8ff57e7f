"""`compare`: measure real steps under our plan and the usual choices, or under some solvers."""

import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from knaplab.errors import TORCH_TO_COMPILE, InvalidProblem, PlanWarning, require
from knaplab.experiments.display import markup, verdicts
from knaplab.peak.checkpoints.plan import CheckpointPlan
from knaplab.problem import whole_number
from knaplab.pytorch import huggingface, private, stand_ins
from knaplab.pytorch.guard import applying
from knaplab.pytorch.guard.request import Options, Request
from knaplab.pytorch.measuring import device_of, measure_peak, seconds_of
from knaplab.pytorch.runtime.patch import ModelLock, Patch, skip_caches
from knaplab.pytorch.runtime.recompute import Checkpoint
from knaplab.pytorch.runtime.verifier import VERIFY_EVERY
from knaplab.pytorch.trace.batch import Batch
from knaplab.pytorch.trace.blocks import Blocks
from knaplab.pytorch.trace.tracing import patched
from knaplab.solvers.registry import Solver, SolverInfo, solver_infos
from knaplab.units import format_seconds, format_share, format_size

if TYPE_CHECKING:
    from knaplab.pytorch.compiler.solver_comparison import SolverComparison

T = TypeVar("T")

_USUAL_SOLVERS = ("core", "torch-dp")
_HEAD = ("Plan", "Measured peak", "Predicted peak", "Fits", "Recompute", "Step time (range)")


class MeasuredPlan(NamedTuple):
    """One plan's measured peak and step times. They are None and empty if it ran out of memory."""

    name: str
    plan: CheckpointPlan
    peak: int | None
    times: tuple[float, ...]

    @property
    def seconds(self) -> float | None:
        """The median of the times."""
        return statistics.median(self.times) if self.times else None


@dataclass(frozen=True, repr=False)
class Comparison:
    """No checkpoints, every block, every second block and our plan, in that order."""

    rows: tuple[MeasuredPlan, ...]

    def __iter__(self) -> Iterator[MeasuredPlan]:
        return iter(self.rows)

    def _cells(self) -> list[tuple[str, ...]]:
        cells = [_HEAD, *map(_cells_of, self.rows)]
        splits = ["; ".join(row.plan.splits.words().values()) for row in self.rows]
        if not any(splits):
            return cells
        return [
            (*row, more) for row, more in zip(cells, ["Chunks and tiles", *splits], strict=True)
        ]

    def __repr__(self) -> str:
        head, *rows = self._cells()
        return verdicts.as_text(head, rows)

    def _repr_html_(self) -> str:
        head, *rows = self._cells()
        return markup.table(head, rows)


def _cells_of(row: MeasuredPlan) -> tuple[str, ...]:
    predicted, recompute = format_size(row.plan.peak), format_share(row.plan.recompute)
    if row.peak is None or row.seconds is None:
        return row.name, "out of memory", predicted, "no", recompute, ""
    median, low, high = map(format_seconds, (row.seconds, min(row.times), max(row.times)))
    fits = "yes" if row.peak <= row.plan.limit else "no"
    return (
        row.name,
        format_size(row.peak),
        predicted,
        fits,
        recompute,
        f"{median} ({low} to {high})",
    )


def compare(
    model: nn.Module,
    batch: Any,
    *,
    peak: float | str | None = None,
    memory: float | str | None = None,
    optimizer: torch.optim.Optimizer | str | None = None,
    accumulate: bool = True,
    blocks: Blocks | None = None,
    loss: Callable[..., Tensor] | None = None,
    chunks: bool | None = None,
    passes: int = 1,
    repeats: int = 5,
    budget: float | str | None = None,
    solvers: Solver | Iterable[Solver] | None = None,
    backend: str | Callable[..., Any] | None = None,
) -> "Comparison | SolverComparison":
    """Measure the plan that `checkpoint` would make beside the usual choices, or some solvers.

    This runs real training steps, without checkpoints too. The model, its gradients and any plan on
    it stay as they were. The options are those of `checkpoint`.

    Parameters
    ----------
    repeats
        Timed steps under each plan. The plans take turns, so that noise falls on all alike.
    budget, solvers, backend
        In place of a limit: compile the step as `compile` would, under each solver. The default is
        "core" and "torch-dp". A plan that is over budget is run too, and marked. As for any
        compiled step, the peak is that of one pass, with no accumulation.
    """
    model, given = applying.unwrapped(model), Batch.of(batch, loss, passes)
    repeats = whole_number(repeats, "repeats", 1)
    if budget is not None:
        others = {"peak": peak, "memory": memory, "optimizer": optimizer, "blocks": blocks}
        for name, value in (others | {"chunks": chunks}).items():
            if value is not None:
                raise InvalidProblem(f"{name}= belongs to checkpoints: leave it out, or budget=.")
        infos = solver_infos(_USUAL_SOLVERS if solvers is None else solvers)
        return _under_solvers(model, given, budget, infos, backend, repeats)
    if solvers is not None or backend is not None:
        raise InvalidProblem("solvers= and backend= belong to a budget: give budget= too.")
    request = Request.of(model, Options(peak, memory, optimizer, accumulate, blocks, loss, chunks))
    with applying.suspended(model):
        step = request.trace(model, given)
        ours, planner = request.choose(step), step.planner.whole
    plans = {
        "no checkpoints": planner.plan(planner.no_checkpoints, ours.limit),
        "every block": planner.plan(planner.every_block, ours.limit),
        "every second block": planner.plan(planner.every_second_block, ours.limit),
        "our plan": ours,
    }
    return Comparison(measured(model, given, plans, repeats))


def _under_solvers(
    model: nn.Module,
    batch: Batch,
    budget: float | str,
    solvers: Iterable[SolverInfo],
    backend: Any,
    repeats: int,
) -> "SolverComparison":
    require("kt.compare(budget=)", TORCH_TO_COMPILE)
    with private.needed_for("kt.compare(budget=)"):
        from knaplab.pytorch.compiler.solver_comparison import compare_solvers

    def run() -> "SolverComparison":
        step = model, (batch.args, batch.kwargs), batch.forward
        return compare_solvers(*step, budget, solvers, backend or "inductor", repeats)

    return _undone(model, batch, run)


def measured(
    model: nn.Module, batch: Batch, plans: dict[str, CheckpointPlan], repeats: int
) -> tuple[MeasuredPlan, ...]:
    """Measure some plans, and leave the model as it was."""
    return _undone(model, batch, partial(_rows, model, batch, plans, repeats))


def _undone(model: nn.Module, batch: Batch, run: Callable[[], T]) -> T:
    """Call ``run`` in training mode. Then restore buffers, modes, gradients and random state."""

    def in_training_mode(_: object) -> T:
        if not model.training:
            model.train()
        return run()

    with ExitStack() as stack:
        stack.enter_context(applying.suspended(model))
        stack.enter_context(torch.enable_grad())
        for parameter in model.parameters():
            stack.callback(setattr, parameter, "grad", parameter.grad)
        return stand_ins.copied(model, (batch.args, batch.kwargs), in_training_mode)


def _rows(
    model: nn.Module, batch: Batch, plans: dict[str, CheckpointPlan], repeats: int
) -> tuple[MeasuredPlan, ...]:
    skip_caches(model)
    huggingface.switch_own_checkpointing(huggingface.own_checkpointing(model.modules()), on=False)
    device = device_of(stand_ins.tensors_of(model, (batch.args, batch.kwargs)))
    peaks: dict[str, int] = {}
    times: dict[str, list[float]] = {name: [] for name in plans}

    def step() -> dict[str, Any]:
        outputs, loss = batch.forward(model)
        return {"outputs": outputs, "loss": loss}

    for name, plan in plans.items():
        with under(model, plan), suppress(torch.OutOfMemoryError):
            peaks[name] = measure_peak(step, accumulate=plan.accumulate)
    for name in [*peaks] * repeats:
        model.zero_grad()
        with under(model, plans[name]):
            times[name].append(seconds_of(lambda: step()["loss"].backward(), device))
    return tuple(
        MeasuredPlan(name, plan, peaks.get(name), tuple(times[name]))
        for name, plan in plans.items()
    )


@contextmanager
def under(model: nn.Module, plan: CheckpointPlan) -> Iterator[None]:
    """Run a model under a plan for a while, with its passes compared but its steps unchecked."""
    warn = partial(warnings.warn, category=PlanWarning)
    with ExitStack() as stack:
        for patch in patched(model, plan.splits, warn, lambda *_: None, VERIFY_EVERY):
            stack.callback(patch.remove)
        for block in (block for block in plan.blocks if block.checkpoint):
            around = Checkpoint(block.path, block.saved, block.buffers, ModelLock())
            stack.callback(Patch(model.get_submodule(block.path), around).remove)
        yield

"""Measure real training steps under our plans, PyTorch's budgets and block checkpoints.

``knaplab capture --measure`` and ``knaplab bench peak`` use this.
"""

import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from knaplab.errors import InvalidProblem
from knaplab.peak import Step, simulate
from knaplab.peak.graph.saved_set import PeakPlan, blocks_of
from knaplab.peak.graph.searching import Search
from knaplab.peak.graph.step import CHECKPOINT, OURS, STOCK, MeasuredPeak
from knaplab.pytorch.compiler.step_builder import build_step, flops
from knaplab.pytorch.compiler.within_peak import RESERVE, WithinPeak
from knaplab.pytorch.costs import CPU_ATTENTION, attention_flops
from knaplab.pytorch.measuring import device_of, loss_of, measure_peak, seconds_of
from knaplab.pytorch.private.dynamo import PlannedBackend
from knaplab.pytorch.private.partitioner import Chooser, JointGraph
from knaplab.pytorch.runtime.patch import Patch
from knaplab.units import format_size

_TIMED_STEPS = 3


@dataclass(frozen=True)
class Trial:
    """A measured peak, the FLOPs recomputed, a step's time, and whether it matches eager."""

    peak: int
    flops: int
    seconds: float
    matches_eager: bool


class Trials:
    """Runs one model on one batch in each way. This seeds PyTorch, and updates buffers."""

    def __init__(
        self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], backend: str
    ) -> None:
        if not isinstance(model, nn.Module):
            raise InvalidProblem("Real runs need a torch.nn.Module, whose blocks get checkpoints.")
        self._device = device_of(model.parameters())
        self._model, self._args, self._kwargs, self._backend = model, args, kwargs, backend
        # Inductor's own dropout draws other masks than eager mode does.
        self._options = {"options": {"fallback_random": True}} if backend == "inductor" else {}
        self._expected = self._train(model)

    def eager(self) -> Trial:
        """No compiler and no recompute."""
        return self._run(self._model, lambda: 0)

    def checkpointed(self) -> Trial:
        """Eager mode with `torch.utils.checkpoint` around each block."""
        plain = self._count_flops()
        leaves = [name for name, each in self._model.named_modules() if not any(each.children())]
        with ExitStack() as stack:
            for name in set(blocks_of(leaves)) - {""}:
                stack.callback(Patch(self._model.get_submodule(name), _stock_checkpoint).remove)
            return self._run(self._model, lambda: self._count_flops() - plain)

    def ours(self, limit: int) -> tuple[Trial, PeakPlan]:
        """``compile(peak=limit)``, and the plan that it made."""
        step = WithinPeak(self._model, limit, self._backend, self._options)
        return self._run(step, lambda: step.plans[0].flops), step.plans[0]

    def stock(self, budget: float) -> Trial:
        """What PyTorch saves at a budget, with attention priced fairly and dropout masks kept."""
        chooser = _StockChooser()
        backend = PlannedBackend(self._backend, chooser, budget, dynamic=False, **self._options)
        return self._run(backend.compile(self._model), lambda: chooser.plans[0].flops)

    def _run(self, step: Callable[..., Any], recomputed: Callable[[], int]) -> Trial:
        found = self._train(step)
        seconds = [seconds_of(lambda: self._train(step), self._device) for _ in range(_TIMED_STEPS)]
        # Fused kernels round differently, so errors are held against the largest gradient.
        scale = max(float(gradient.abs().max()) for gradient in self._expected[1:])
        matches = all(
            torch.allclose(mine, theirs, rtol=1e-4, atol=1e-4 * scale)
            for mine, theirs in zip(found, self._expected, strict=True)
        )
        peak = measure_peak(step, *self._args, **self._kwargs)
        return Trial(peak, recomputed(), statistics.median(seconds), matches)

    def _train(self, step: Callable[..., Any]) -> list[Tensor]:
        torch.manual_seed(0)
        self._model.zero_grad()
        loss = loss_of(step(*self._args, **self._kwargs))
        loss.backward()
        return [loss.detach(), *(p.grad for p in self._model.parameters() if p.grad is not None)]

    def _count_flops(self) -> int:
        formulas = {CPU_ATTENTION: lambda *shapes, **_: attention_flops(*shapes[:3])}
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            self._train(self._model)
        return int(counter.get_total_flops())


def with_measurements(step: Step, trials: Trials, progress: Callable[[str], None]) -> Step:
    """Return a step with real runs of it: our plans, a few of PyTorch's, and a checkpoint."""
    searcher, found = Search(step), []

    def note(name: str, setting: str, trial: Trial) -> None:
        progress(f"measured {name}, {setting}: {format_size(trial.peak)}")
        found.append(MeasuredPeak(name, setting, trial.peak, trial.flops))

    lowest, highest = searcher.lowest().peak + RESERVE, searcher.fastest.peak + RESERVE
    for share in (0.02, 0.1, 0.2, 0.35, 0.5):
        limit = int(lowest + share * (highest - lowest))
        note(OURS, f"limit {format_size(limit)}", trials.ours(limit)[0])
    for budget in (0.0, 0.15, 0.3, 0.6, 1.0):
        note(STOCK, f"budget {budget:g}", trials.stock(budget))
    note(CHECKPOINT, "eager mode", trials.checkpointed())
    return replace(step, measurements=found)


class _StockChooser(Chooser):
    def __init__(self) -> None:
        self.plans: list[PeakPlan] = []

    def choose_cut(self, graph: JointGraph, share: float) -> list[torch.fx.Node]:
        built = build_step(graph, False, {"stock": graph.stock_cuts([share], flops)})
        self.plans.append(simulate(built.step, built.step.stock[share]))
        return built.nodes_saved_by(self.plans[-1])


def _stock_checkpoint(_: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False, **kwargs)

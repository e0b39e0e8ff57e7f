"""`torch.compile` under a limit on the peak: plan by simulation, then prove it by a rehearsal."""

import copy
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from knaplab.errors import InvalidProblem
from knaplab.peak import Plan
from knaplab.peak.searching import Search, out_of_memory
from knaplab.pytorch.graphs.recording import Recording, flops, record
from knaplab.pytorch.graphs.workspace import Workspaces
from knaplab.pytorch.measuring import device_of, keeping_random_state, peak_of
from knaplab.pytorch.outputs import loss_of
from knaplab.pytorch.private.dynamo import (
    Backend,
    NotOneGraph,
    PlannedBackend,
    compiling_for_a_peak,
    one_graph,
)
from knaplab.pytorch.private.fakes import real_tensors
from knaplab.pytorch.private.partitioner import Chooser, JointGraph
from knaplab.pytorch.private.tensors import tensors_in
from knaplab.pytorch.step_capture import STOCK_BUDGETS
from knaplab.pytorch.wrapper import Wrapper
from knaplab.units import format_size, parse_size

# For scalars that no graph holds, such as a summed or scaled loss and its gradient: half for
# those of the rehearsal, and half for the caller's.
RESERVE = 4096
# Shares of the limit that the first plan leaves free.
FUSED_MARGIN = 0.10
UNREHEARSED_MARGIN = 0.15
_ATTEMPTS = 3


class WithinPeak(Wrapper):
    """A model under a limit on its peak. The original is ``model``."""

    def __init__(
        self, model: Callable[..., Any], peak: float | str, backend: Backend, **options: Any
    ) -> None:
        super().__init__(model)
        limit = parse_size(peak, "peak")
        if limit <= RESERVE:
            raise InvalidProblem(f"peak is {peak!r}: give a size such as '6 GiB', not a share.")
        if options.get("dynamic") or options.get("fullgraph") is False:
            raise InvalidProblem(
                "A peak holds for one graph and one shape, and each new shape gets a new plan: "
                "leave out dynamic=True and fullgraph=False."
            )
        self._backend = _RehearsingBackend(
            backend, int(limit), **options | {"dynamic": False, "fullgraph": True}
        )
        # A tuple hides it from nn.Module, which would list the parameters twice.
        self._compiled = (self._backend.compile(model),)

    @property
    def plans(self) -> list[Plan]:
        """One for each kind of input so far."""
        return list(self._backend.plans)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, planning first where the inputs are new."""
        try:
            with one_graph():
                return self._compiled[0](*args, **kwargs)
        except NotOneGraph as error:
            raise InvalidProblem(f"This model's peak cannot be held: {error}") from error.__cause__


class _PeakChooser(Chooser):
    """Plans a graph for `target`, or without one for the limit less a margin."""

    def __init__(self, limit: int, *, fused: bool) -> None:
        self.limit, self.fused = limit, fused
        self.target: int | None = None
        self.chosen: list[tuple[Recording, Plan]] = []
        self.can_rehearse = True
        self._workspaces = Workspaces()

    def choose_cut(self, graph: JointGraph, share: float) -> list[fx.Node]:
        if self.chosen:
            raise InvalidProblem(
                "This model's peak cannot be held: PyTorch plans its nested regions one by one. "
                "Remove nested_compile_region, or use budget=."
            )
        self.can_rehearse = not any(map(_has_effects, graph.graph.nodes))
        margin = (FUSED_MARGIN * self.fused) if self.can_rehearse else UNREHEARSED_MARGIN
        target = int((self.limit - RESERVE) * (1 - margin)) if self.target is None else self.target
        stock = graph.stock_cuts(STOCK_BUDGETS, flops)
        recording = record(graph, fused=self.fused, workspace=self._workspaces, stock=stock)
        plan = Search(recording.step).nearest(target)
        # Under fusion the simulation can be high, so a near miss gets its rehearsal.
        slack = 1 + margin if self.can_rehearse else 1 - margin
        if plan.peak > (self.limit - RESERVE) * slack:
            raise out_of_memory(self.limit, plan, math.ceil(plan.peak / (1 - margin)) + RESERVE)
        self.target = target
        self.chosen.append((recording, plan))
        return recording.nodes_saved_by(plan)


class _RehearsingBackend(PlannedBackend):
    """Hands a compiled graph over only once a real pass of it has stayed within the limit."""

    def __init__(self, backend: Backend, limit: int, **options: Any) -> None:
        self._planner = _PeakChooser(limit, fused=backend == "inductor")
        super().__init__(backend, self._planner, **options)
        self.plans: list[Plan] = []

    def __call__(self, module: fx.GraphModule, inputs: list[Any], **_: Any) -> Any:
        planner, limit = self._planner, self._planner.limit
        planner.target = None
        for attempt in range(1, _ATTEMPTS + 2):
            planner.chosen.clear()
            with compiling_for_a_peak():
                compiled = super().__call__(copy.deepcopy(module), inputs)
            if not planner.chosen:
                _check_no_backward(module, inputs)
                return compiled
            ((recording, plan),) = planner.chosen
            if not planner.can_rehearse:
                warnings.warn(
                    f"A step with collectives or side effects cannot be rehearsed, so its peak is "
                    f"simulated, not measured: {format_size(plan.peak)}, which leaves at least "
                    f"{UNREHEARSED_MARGIN:.0%} of the limit free.",
                    stacklevel=2,
                )
                break
            needed = _rehearse(compiled, inputs, recording.mutated) + RESERVE // 2
            if needed <= limit:
                break
            if plan.peak > (planner.target or 0):
                raise out_of_memory(limit, plan, needed)
            # Aim lower by more than the miss, and in the end for the lowest peak there is.
            planner.target = int(0.97 * plan.peak * limit / needed) if attempt < _ATTEMPTS else 0
        self.plans.append(plan)
        return compiled


def _has_effects(node: fx.Node) -> bool:
    """Whether running a node is felt outside this process's tensors."""
    return "c10d" in str(node.target) or "with_effects" in str(node.target)


def _check_no_backward(module: fx.GraphModule, inputs: list[Any]) -> None:
    """A graph may go unplanned only if it has no backward pass."""
    values = (node.meta.get("example_value") for node in module.graph.output_node().all_input_nodes)
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(list(values))):
        raise InvalidProblem(
            "This backend does not let knaplab choose what to save, so the peak cannot be held: "
            "use 'inductor' or 'aot_eager'."
        )


def _rehearse(compiled: Callable[..., Any], inputs: list[Any], mutated: list[fx.Node]) -> int:
    """Measure a compiled graph on stand-ins, so that no gradient, buffer or hook notices."""
    device = device_of(tensors_in(inputs))
    written = {node.meta["val"].shape for node in mutated}

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        leaf = value.detach().clone() if value.shape in written else value.detach()
        leaf.requires_grad_(value.requires_grad)
        return leaf if value.is_leaf else leaf.clone()

    def train(values: list[Any]) -> None:
        outputs = compiled(*values)
        loss_of(outputs).backward()

    with real_tensors(), keeping_random_state(device), torch.enable_grad():
        train([*map(stand_in, inputs)])  # A first run may tune kernels, with memory of its own.
        values = [*map(stand_in, inputs)]
        return peak_of(lambda: train(values), device)

"""``compile(budget=)``: a share for each graph, or bytes divided among a model's graphs."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from knaplab.pytorch import stand_ins
from knaplab.pytorch.compiler.graphs import Knapsack, Traced, random_nodes, trace
from knaplab.pytorch.compiler.solver import Plan, Solver, warn
from knaplab.pytorch.private.dynamo import Backend, PlannedBackend, Wrapper
from knaplab.pytorch.private.eager import tensors_in
from knaplab.pytorch.private.partitioner import JointGraph, size_of
from knaplab.units import format_size


@dataclass(frozen=True)
class Need:
    """The bytes that a graph must save, and those that its fastest plan saves."""

    least: int
    most: int


def need_of(graph: JointGraph) -> Need:
    """Protect a graph's random operations, and return its need."""
    graph.protect(random_nodes(graph))
    essentials = Knapsack(graph, offered=[])
    least = sum(map(size_of, essentials.items)) + essentials.pinned_bytes
    most = graph.bytes_of(graph.fastest_cut)
    return Need(min(least, most), most)


class SharingSolver(Solver):
    """Gives each graph what it must save, plus an equal share of the rest of its need."""

    def __init__(self, like: Solver, budget: int, graphs: list[Traced[Need]]) -> None:
        super().__init__(like.name, cells=like.cells)
        self.plans, self.trial_rules = like.plans, like.trial_rules
        self.budget = budget
        self.total = Need(
            least=sum(graph.calls * graph.result.least for graph in graphs),
            most=sum(graph.calls * graph.result.most for graph in graphs),
        )

    def uuid(self) -> str | None:
        """The cache key, which covers all that a graph's part depends on."""
        key = super().uuid()
        return key and f"{key} {self.budget} {self.total}"

    def _warn_of_region_budget(self, share: float) -> None:
        warn(
            f"The model sets region_activation_memory_budget({share}), but a budget in bytes wins."
        )

    def part_for(self, need: Need) -> int:
        """The bytes for one run of a graph. The parts of a pass add up to at most the budget."""
        budget, least, most = self.budget, self.total.least, self.total.most
        if most == 0:
            return budget
        if budget >= most:
            part = budget * need.most // most
        elif budget <= least:
            part = budget * need.least // max(least, 1)
        else:
            part = need.least + (budget - least) * (need.most - need.least) // (most - least)
        return min(part, budget)

    def choose_cut(self, graph: JointGraph, share: float) -> list[Node]:
        """Take the fastest cut whose real bytes fit. PyTorch's own test can be generous."""
        part = self.part_for(need_of(graph))
        for cut in graph.cheap_cuts():
            if graph.bytes_of(cut) <= part:
                return self.add_plan(graph, cut, part)
        return self.cut_by_knapsack(graph, part)


class Compiled(Wrapper):
    """A model under a budget. The original is ``model``."""

    def __init__(
        self,
        model: Callable[..., Any],
        budget: float | int,
        solver: Solver,
        backend: Backend,
        options: dict[str, Any],
    ) -> None:
        # Both this model and a copy of it start with a solver that has no plans.
        super().__init__(model, budget, solver._without_plans(), backend, options)
        solver = self._solver = solver._without_plans()
        self._budget, self._backend = budget, backend
        self._in_bytes = isinstance(budget, int)
        share = 1.0 if self._in_bytes else budget
        # A dict hides these from nn.Module, which would list the parameters twice.
        self._steps = {None: PlannedBackend(backend, solver, share, **options).compile(model)}
        self._steps_by_inputs: dict[Hashable, tuple[Callable[..., Any], float]] = {}
        self._modules_seen = stand_ins.modules_of(model)
        self._options = {"dynamic": False} | options
        self._has_trained = False

    @property
    def plans(self) -> list[Plan]:
        """One for each graph compiled so far."""
        return self._solver.plans

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model, planning first where the inputs are new."""
        if not torch.is_grad_enabled():
            return self._steps[None](*args, **kwargs)
        known = len(self.plans)
        step = self._step_within_bytes(args, kwargs) if self._in_bytes else self._steps[None]
        output = step(*args, **kwargs)
        if len(self.plans) > known or not self._has_trained:
            self._has_trained = True
            self._explain(self.plans[known:])
        return output

    def _step_within_bytes(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[..., Any]:
        """A budget in bytes holds for one shape, so each kind of input gets its own plan."""
        dynamic = self._options["dynamic"]
        shapes = tuple(tensor.shape for tensor in tensors_in((args, kwargs)))
        kind = self._kind_of(args, kwargs), None if dynamic else shapes
        elements = sum(shape.numel() for shape in shapes)
        if kind not in self._steps_by_inputs:
            self._steps_by_inputs[kind] = self._share_and_compile(args, kwargs), elements
        step, planned_elements = self._steps_by_inputs[kind]
        if elements > planned_elements:
            self._steps_by_inputs[kind] = step, math.inf
            warn(
                f"With dynamic=True the budget of {format_size(self._budget)} was planned for the "
                "first inputs, and these larger ones save more. Pass the largest first."
            )
        return step

    def _kind_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """A key of the settings besides shapes that change activations. It is checked each step."""
        tensors = tensors_in((args, kwargs))
        return (
            tuple((t.dtype, t.device, t.requires_grad) for t in tensors),
            tuple(module.training for module in self._modules_seen),
            tuple(p.requires_grad for p in self.parameters()),
            tuple(torch.is_autocast_enabled(device) for device in ("cpu", "cuda")),
        )

    def _share_and_compile(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Callable[..., Any]:
        # PyTorch compiles graphs one at a time, so trace them all first to divide the budget.
        graphs = trace(self.model, args, kwargs, need_of, self._backend, **self._options)
        solver = SharingSolver(self._solver, int(self._budget), graphs)
        if sum(graph.calls for graph in graphs) > 1:
            parts = ", ".join(
                format_size(solver.part_for(graph.result))
                + (f" for each of {graph.calls} runs" if graph.calls > 1 else "")
                for graph in graphs
            )
            warn(
                f"Graph breaks split this model, so its graphs share the budget of "
                f"{format_size(self._budget)} in proportion to what each would save without one: "
                f"{parts}. Code that runs outside the graphs is not counted."
            )
        return PlannedBackend(self._backend, solver, **self._options).compile(self.model)

    def _explain(self, plans: list[Plan]) -> None:
        """Warn if PyTorch never called the knapsack. Shares of 0 and 1 do not need it."""
        if not self.plans:
            warn(
                "PyTorch never reached the knapsack, and the budget had no effect: it made no "
                "graph with a backward pass. That needs a parameter or an input that requires a "
                "gradient, and a backend that plans memory, such as 'inductor' or 'aot_eager'."
            )
        skipped = [plan for plan in plans if plan.solution is None and plan.saved_bytes]
        if skipped and (self._in_bytes or 0 < self._budget < 1):
            saved = sum(plan.saved_bytes for plan in skipped)
            allowed = sum(plan.budget for plan in skipped)
            where = f" in {len(skipped)} of {len(plans)} graphs" if len(plans) > 1 else ""
            reason = (
                "That fits without recomputing anything costly."
                if saved <= allowed
                else "PyTorch counts inputs that it can drop, such as an embedding table, "
                "as memory gained under a share. To enforce it, give the budget in bytes."
            )
            warn(
                f"PyTorch never reached the knapsack{where}, and saves {format_size(saved)} under "
                f"a budget of {format_size(allowed)}. {reason}"
            )

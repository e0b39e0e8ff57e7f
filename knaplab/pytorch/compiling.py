"""`torch.compile` under a memory budget or a peak limit that belongs to one model."""

import math
import numbers
import warnings
from collections.abc import Callable, Hashable
from fractions import Fraction
from typing import Any

import torch

from knaplab.errors import InvalidProblem
from knaplab.pytorch import stand_ins
from knaplab.pytorch.budget.sharing import SharingSolver, survey
from knaplab.pytorch.budget.solver import Plan, Solver
from knaplab.pytorch.peak.compiled import WithinPeak
from knaplab.pytorch.private.dynamo import Backend, PlannedBackend
from knaplab.pytorch.private.tensors import tensors_in, uncompiled
from knaplab.pytorch.wrapper import Wrapper
from knaplab.units import format_size, parse_size


def compile(
    model: Callable[..., Any],
    budget: float | str | None = None,
    *,
    peak: float | str | None = None,
    solver: str | Solver = "core",
    backend: Backend = "inductor",
    **options: Any,
) -> "Compiled | WithinPeak":
    """Compile a model so that its saved activations fit a budget, or its whole step a peak.

    Random operations are never redrawn, whatever the budget. No other model is affected.

    Parameters
    ----------
    model
        A module or a function.
    budget
        A share from 0 to 1 or "30%", as in PyTorch's ``activation_memory_budget``, for each graph.
        Or a size, such as "2 GiB" or a whole number of bytes above 1, for all graphs together.
    peak
        In place of a budget: the most that a forward and backward pass may allocate, gradients
        included, such as "6 GiB". The first call with each shape plans and measures the step,
        and raises `knaplab.OutOfMemory` if no plan fits. The model must be one graph.
    solver
        A name that `knaplab.solve` knows, or a `Solver` whose options to use.
    backend, **options
        As in `torch.compile`.
    """
    if not callable(model):
        raise TypeError(f"model is {model!r:.60}: give a torch.nn.Module or a function.")
    if (budget is None) == (peak is None):
        raise InvalidProblem(
            f"budget is {budget!r} and peak is {peak!r}: give either budget=, for the saved "
            "activations, or peak=, for the whole step."
        )
    model = uncompiled(model.model if isinstance(model, Wrapper) else model)
    if peak is not None:
        if solver != "core":
            raise InvalidProblem("solver= belongs to budget=: a peak has its own search.")
        return WithinPeak(model, peak, backend, **options)
    assert budget is not None
    own = Solver(solver.name, cells=solver.cells) if isinstance(solver, Solver) else Solver(solver)
    return Compiled(model, _parse_budget(budget), own, backend, options)


def _parse_budget(budget: float | str) -> float | int:
    """Return a share as a float, and bytes as an int."""
    amount = parse_size(budget, "budget", whole=Fraction(1))
    if isinstance(budget, str):
        if budget.strip()[-1].isalpha():
            return math.floor(amount)
        is_bytes = "%" not in budget and "." not in budget
    else:
        is_bytes = isinstance(budget, numbers.Integral) or amount >= 1000
    if amount <= 1:
        return float(amount)
    if not is_bytes:
        raise InvalidProblem(
            f"budget is {budget!r}: give a share from 0 to 1, or a size such as '2 GiB'."
        )
    return math.floor(amount)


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
        super().__init__(model)
        self._budget, self._solver, self._backend = budget, solver, backend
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
        """Bytes hold for one shape only, so each kind of input gets its own plan."""
        dynamic = self._options["dynamic"]
        shapes = tuple(tensor.shape for tensor in tensors_in((args, kwargs)))
        kind = self._kind_of(args, kwargs), None if dynamic else shapes
        elements = sum(shape.numel() for shape in shapes)
        if kind not in self._steps_by_inputs:
            self._steps_by_inputs[kind] = self._share_and_compile(args, kwargs), elements
        step, planned_elements = self._steps_by_inputs[kind]
        if elements > planned_elements:
            self._steps_by_inputs[kind] = step, math.inf
            _tell(
                f"With dynamic=True the budget of {format_size(self._budget)} was planned for the "
                "first inputs, and these larger ones save more. Pass the largest first."
            )
        return step

    def _kind_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
        """What changes the activations besides shapes, and is cheap to check on every step."""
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
        graphs = survey(self.model, args, kwargs, self._backend, **self._options)
        solver = SharingSolver(self._solver, int(self._budget), graphs)
        if sum(graph.calls for graph in graphs) > 1:
            parts = ", ".join(
                format_size(solver.part_for(graph.result))
                + (f" for each of {graph.calls} runs" if graph.calls > 1 else "")
                for graph in graphs
            )
            _tell(
                f"Graph breaks split this model, so its graphs share the budget of "
                f"{format_size(self._budget)} in proportion to what each would save without one: "
                f"{parts}. Code that runs outside the graphs is not counted."
            )
        return PlannedBackend(self._backend, solver, **self._options).compile(self.model)

    def _explain(self, plans: list[Plan]) -> None:
        """Say when the budget did not lead to a knapsack. Shares of 0 and 1 never need one."""
        if not self.plans:
            _tell(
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
                else "PyTorch offsets inputs that it need not keep against a share: "
                "give the budget in bytes to enforce it."
            )
            _tell(
                f"PyTorch never reached the knapsack{where}, and saves {format_size(saved)} under "
                f"a budget of {format_size(allowed)}. {reason}"
            )


def _tell(message: str) -> None:
    warnings.warn(message, stacklevel=2)

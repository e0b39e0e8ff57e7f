"""`torch.compile` under a memory budget or a peak limit that applies to one model."""

import math
import numbers
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.pytorch.compiler.budget import Compiled
from knaplab.pytorch.compiler.solver import Solver
from knaplab.pytorch.compiler.within_peak import WithinPeak
from knaplab.pytorch.private.dynamo import Backend, Wrapper
from knaplab.pytorch.private.eager import uncompiled
from knaplab.units import parse_size


def compile(
    model: Callable[..., Any],
    budget: float | str | None = None,
    *,
    peak: float | str | None = None,
    solver: str | Callable[..., Any] | Solver = "core",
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
        included, such as "6 GiB", or "min" for the lowest that the search finds. The first call
        with each shape plans and measures the step, and raises `knaplab.OutOfMemory` if no plan
        fits. The model must be one graph. For most training loops, `checkpoint` is the better way
        to hold a peak.
    solver
        A name or a function, as for `knaplab.solve`, or a `Solver` whose options to use.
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
        return WithinPeak(model, peak, backend, options)
    assert budget is not None
    solver = solver if isinstance(solver, Solver) else Solver(solver)
    return Compiled(model, _parse_budget(budget), solver, backend, options)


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

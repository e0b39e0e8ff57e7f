"""Our solvers as PyTorch's knapsack solver."""

import hashlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from torch.fx import Graph, Node

from knaplab.errors import PlanWarning
from knaplab.problem import Problem, Solution
from knaplab.pytorch.compiler.graphs import Knapsack, outputs_of, random_nodes
from knaplab.pytorch.private.partitioner import Chooser, JointGraph
from knaplab.pytorch.private.shape_only import real_tensors
from knaplab.solvers.random_first import RandomFirst
from knaplab.solvers.registry import solver_info
from knaplab.solvers.support.control import checked_control
from knaplab.solving import solve
from knaplab.units import as_fraction, format_size


@dataclass(frozen=True)
class Plan:
    """What one compiled graph saves for its backward pass.

    Attributes
    ----------
    budget
        The bytes that this graph was given.
    saved_bytes
        The activations that it really saves, without its inputs and parameters.
    solution
        The knapsack's answer, or None where PyTorch had no need of the knapsack.
    """

    budget: int
    saved_bytes: int
    solution: Solution | None


class Solver(Chooser):
    """A value for ``torch._functorch.config.activation_memory_budget_solver``.

    It solves on exact bytes, and always saves random operations, whose memory counts against the
    budget.

    Parameters
    ----------
    name, cells
        A solver's name or a function, and its grid, as in `knaplab.solve`. Give "dp" and
        "hirschberg" ``cells`` on a large model, where the exact grid is too fine.

    Attributes
    ----------
    plans
        One for each graph so far. A graph that comes from PyTorch's cache adds none.
    """

    def __init__(
        self, name: str | Callable[..., Any] = "core", *, cells: int | None = None
    ) -> None:
        # A wrong option should fail here, not in the middle of a compilation.
        self._info = solver_info(name)
        checked_control(None, None, cells, 1)
        self.name, self.cells = name, cells
        self.plans: list[Plan] = []
        self._graph: JointGraph | None = None
        self._answer: tuple[Knapsack, Solution] | None = None

    @property
    def solutions(self) -> list[Solution]:
        """The answer to each knapsack so far."""
        return [plan.solution for plan in self.plans if plan.solution is not None]

    @property
    def problems(self) -> list[Problem]:
        """Each knapsack so far."""
        return [solution.problem for solution in self.solutions]

    def uuid(self) -> str | None:
        """The cache key: the options, and the code that turns them into a plan.

        A user's function has none, since its dependencies are unknown.
        """
        if not isinstance(self.name, str):
            return None
        return f"knaplab {self.name} {self.cells} {_source_digest()}"

    def __repr__(self) -> str:
        cells = "" if self.cells is None else f", cells={self.cells}"
        return f"Solver({self.name!r}{cells})"

    def _warn_of_region_budget(self, share: float) -> None:
        warn(
            f"The model sets region_activation_memory_budget({share}), which wins over your share "
            "for the graphs inside it. Remove it, or give kt.compile a budget in bytes."
        )

    def choose_cut(self, graph: JointGraph, share: float) -> list[Node]:
        """Let PyTorch plan for a share of its full memory, with random operations protected."""
        random = random_nodes(graph)
        graph.protect(random)
        if share == 0 and (random or graph.pinned):
            return self.cut_by_knapsack(graph, 0)
        if share == 1:
            return self.add_plan(graph, graph.fastest_cut, graph.bytes_of(graph.fastest_cut))
        self._graph = graph
        try:
            cut = outputs_of(graph.stock_cut(share))
            return self.add_plan(graph, cut, _in_bytes(share, graph), self._answer)
        finally:
            self._graph = self._answer = None

    def __call__(
        self,
        memory: list[float],
        joint_graph: Graph,
        max_memory: float,
        node_info: Any,
        all_recomputable_banned_nodes: list[Node],
    ) -> tuple[list[int], list[int]]:
        """Return the indices of the nodes to save, and of those to recompute."""
        graph = self._graph or JointGraph(joint_graph, node_info)
        graph.protect(random_nodes(graph))
        knapsack = Knapsack(graph, all_recomputable_banned_nodes)
        solution = self._solve(knapsack, _in_bytes(max_memory, graph))
        if self._graph:
            self._answer = knapsack, solution
        offered = solution.is_saved[: len(memory)]
        return np.flatnonzero(offered).tolist(), np.flatnonzero(~offered).tolist()

    def cut_by_knapsack(self, graph: JointGraph, budget: int) -> list[Node]:
        """Plan by the knapsack, even where PyTorch would not call it."""
        knapsack = Knapsack(graph, graph.items)
        solution = self._solve(knapsack, budget)
        cut = graph.cut_without({knapsack.items[item] for item in solution.recomputed})
        return self.add_plan(graph, cut, budget, (knapsack, solution))

    def add_plan(
        self,
        graph: JointGraph,
        cut: list[Node],
        budget: int,
        answer: tuple[Knapsack, Solution] | None = None,
    ) -> list[Node]:
        """Add a graph's plan to ``plans``, and return its final cut."""
        solution = None
        if answer:
            knapsack, solution = answer
            if graph.bytes_of(cut) > budget:
                # PyTorch's min-cut trades the chosen items for larger tensors nearer to the
                # backward pass. The items themselves are a cut too, and one that fits.
                chosen = [knapsack.items[item] for item in solution.saved]
                literal = outputs_of(graph.inputs + knapsack.pinned + chosen)
                cut = min(cut, literal, key=graph.bytes_of)
        plan = Plan(budget, graph.bytes_of(cut), solution)
        self.plans.append(plan)
        essentials = set(outputs_of(graph.inputs + graph.pinned))
        if plan.saved_bytes > budget and (answer or set(cut) <= essentials):
            warn(
                f"This graph saves {format_size(plan.saved_bytes)}, over its budget of "
                f"{format_size(budget)}: random operations such as dropout, and operations marked "
                "as must-save, are always saved, since recomputing them would give wrong "
                "gradients. Raise the budget, or use less dropout."
            )
        return cut

    def _solve(self, knapsack: Knapsack, budget: int) -> Solution:
        """Save the random items, and fill what is left of the budget with the best of the rest."""
        problem = knapsack.problem(max(budget - knapsack.pinned_bytes, 0))
        split = RandomFirst(problem)
        with real_tensors():  # A function may compute with torch, as PyTorch's own do.
            return split.solve(
                problem.budget,
                lambda room: solve(split.rest.with_budget(room), self._info, cells=self.cells),
            )


def warn(message: str) -> None:
    warnings.warn(message, PlanWarning, stacklevel=2)


def _in_bytes(share: float, graph: JointGraph) -> int:
    return math.floor(as_fraction(share) * graph.full_memory)


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for pattern in ("*.py", "solvers/**/*.py", "pytorch/**/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()

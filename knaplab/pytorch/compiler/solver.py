"""Our solvers as PyTorch's knapsack solver."""

import hashlib
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.fx import Graph, Node

from knaplab.errors import PlanWarning
from knaplab.problem import Problem, Solution
from knaplab.pytorch.compiler.graphs import Knapsack, outputs_of, random_nodes
from knaplab.pytorch.compiler.tie_breaker import TieBreaker
from knaplab.pytorch.private.partitioner import Chooser, JointGraph
from knaplab.pytorch.private.shape_only import real_tensors
from knaplab.solvers import functions
from knaplab.solvers.random_first import RandomFirst
from knaplab.solvers.registry import Solver as NameOrFunction
from knaplab.solvers.registry import solver_info
from knaplab.solvers.support import integers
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

    @property
    def spent(self) -> float:
        """The bytes of the chosen items, or those that are really saved if they are more."""
        return max(self.saved_bytes, self.solution.memory if self.solution else 0)

    @property
    def excess(self) -> float:
        """The share by which that passes the budget."""
        return max(0, self.spent - self.budget) / max(self.budget, 1)


class TrialRules(NamedTuple):
    """For a comparison, in which a function's plan is run even if it is over budget.

    ``on_cut`` is given each graph and its cut. With ``keeps_stock_cut``, PyTorch's cut is not made
    to fit either.
    """

    on_cut: Callable[[JointGraph, list[Node]], object]
    keeps_stock_cut: bool


class _Solved(NamedTuple):
    knapsack: Knapsack
    solution: Solution
    breaker: TieBreaker | None

    def smaller_cuts(self) -> list[list[Node]]:
        """Cuts that fit the budget: the items themselves, and for `core` the smallest of all."""
        knapsack = self.knapsack
        chosen = [knapsack.items[item] for item in self.solution.saved]
        literal = outputs_of(knapsack.graph.inputs + knapsack.pinned + chosen)
        return [self.breaker.smallest_cut(self.solution), literal] if self.breaker else [literal]


class Solver(Chooser):
    """A value for ``torch._functorch.config.activation_memory_budget_solver``.

    It solves on exact bytes, and always saves random operations, whose memory counts against the
    budget. Among equally good plans, "core" takes the one with the lowest simulated peak.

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

    def __init__(self, name: NameOrFunction = "core", *, cells: int | None = None) -> None:
        # A wrong option should fail here, not in the middle of a compilation.
        self._info = solver_info(name)
        checked_control(None, None, cells, 1)
        self.name, self.cells = name, cells
        self.plans: list[Plan] = []
        self.breaks_ties = self._info.name == "core"
        self.trial_rules: TrialRules | None = None
        self._graph: JointGraph | None = None
        self._answer: _Solved | None = None

    def _without_plans(self) -> "Solver":
        fresh = Solver(self.name, cells=self.cells)
        fresh.trial_rules = self.trial_rules
        return fresh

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
        answer = self._solve(knapsack, _in_bytes(max_memory, graph))
        if self._graph:
            self._answer = answer
        offered = answer.solution.is_saved[: len(memory)]
        return np.flatnonzero(offered).tolist(), np.flatnonzero(~offered).tolist()

    def cut_by_knapsack(self, graph: JointGraph, budget: int) -> list[Node]:
        """Plan by the knapsack, even where PyTorch would not call it."""
        knapsack = Knapsack(graph, graph.items)
        answer = self._solve(knapsack, budget)
        cut = graph.cut_without({knapsack.items[item] for item in answer.solution.recomputed})
        return self.add_plan(graph, cut, budget, answer)

    def add_plan(
        self,
        graph: JointGraph,
        cut: list[Node],
        budget: int,
        answer: _Solved | None = None,
    ) -> list[Node]:
        """Add a graph's plan to ``plans``, and return its final cut."""
        solution = answer.solution if answer else None
        rules = self.trial_rules
        if answer and graph.bytes_of(cut) > budget and not (rules and rules.keeps_stock_cut):
            # PyTorch's min-cut trades the chosen items for larger tensors nearer to the
            # backward pass.
            cut = min(cut, *answer.smaller_cuts(), key=graph.bytes_of)
        plan = Plan(budget, graph.bytes_of(cut), solution)
        self.plans.append(plan)
        essentials = set(outputs_of(graph.inputs + graph.pinned))
        if rules:
            rules.on_cut(graph, cut)
        elif plan.saved_bytes > budget and (answer or set(cut) <= essentials):
            warn(
                f"This graph saves {format_size(plan.saved_bytes)}, over its budget of "
                f"{format_size(budget)}: random operations such as dropout, and operations marked "
                "as must-save, are always saved, since recomputing them would give wrong "
                "gradients. Raise the budget, or use less dropout."
            )
        return cut

    def _solve(self, knapsack: Knapsack, budget: int) -> _Solved:
        """Save the random items, and fill what is left of the budget with the best of the rest."""
        problem = knapsack.problem(max(budget - knapsack.pinned_bytes, 0))
        split = RandomFirst(problem)
        breaker = TieBreaker(knapsack) if self.breaks_ties else None

        if self.trial_rules and self._info.function:
            return _Solved(knapsack, self._unchecked(problem, split), None)

        def solve_rest(room: float) -> Solution:
            nonlocal breaker
            with real_tensors():  # A function may compute with torch, as PyTorch's own do.
                solution = solve(split.rest.with_budget(room), self._info, cells=self.cells)
            try:
                return breaker.with_lowest_peak(solution) if breaker else solution
            except Exception as error:  # This reads PyTorch's private graphs, and is only a gain.
                breaker = None
                warn(f"This graph's plan is optimal, but not chosen by its peak: {error!r:.200}")
                return solution

        solution = split.solve(problem.budget, solve_rest)
        return _Solved(knapsack, solution, breaker)

    def _unchecked(self, problem: Problem, split: RandomFirst) -> Solution:
        """A function's plan. If it is over budget, its problem has the plan's size as a budget."""
        rest, is_saved = split.rest.with_budget(split.room(problem.budget)), split.is_random.copy()
        with real_tensors():
            is_saved[~split.is_random] = functions.plan_of(rest, self._info, self.cells)
        spent = integers.totals(problem, is_saved)[0]
        enough = problem.with_budget(max(problem.budget, spent))
        return integers.unproved(enough, self._info.name, is_saved)


def warn(message: str) -> None:
    warnings.warn(message, PlanWarning, stacklevel=2)


def _in_bytes(share: float, graph: JointGraph) -> int:
    return math.floor(as_fraction(share) * graph.full_memory)


@cache
def _source_digest() -> str:
    package = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for pattern in ("*.py", "solvers/**/*.py", "peak/graph/*.py", "pytorch/**/*.py"):
        for path in sorted(package.glob(pattern)):
            digest.update(path.read_bytes())
    return digest.hexdigest()

"""Other people's solvers, timed from a problem's arrays to a plan.

They run in a child process: OR-Tools and SciPy each bring their own HiGHS, and one prints.
"""

import importlib.util
import math
from typing import NamedTuple

import numpy as np

from knaplab.bench import timed
from knaplab.problem import Problem
from knaplab.solvers.support import integers
from knaplab.solvers.support.child import Child, serve
from knaplab.solvers.support.integers import Integers, Mask

LIMIT_SECONDS = 1.0


class Attempt(NamedTuple):
    """``seconds`` is infinite where the peer did not finish within the limit."""

    seconds: float
    plan: Mask | None


class Peers:
    def __init__(self) -> None:
        self.names = ["milp"] + ["OR-Tools"] * bool(importlib.util.find_spec("ortools"))
        self._children: dict[str, Child] = {}

    def attempt(self, name: str, problem: Problem) -> Attempt:
        if name not in self._children:
            self._children[name] = Child(__name__)
            self._children[name].send((name, np.array([4, 2]), np.array([3, 2]), 5))
            self._children[name].receive(None)
        int64 = integers.to_int64(problem, integers.budget_digits(problem), sizes_up=True)
        self._children[name].send((name, *int64[:3]))
        reply = self._children[name].receive(LIMIT_SECONDS + 1)
        if not isinstance(reply, tuple):
            self._children.pop(name).close()
            return Attempt(math.inf, None)
        return Attempt(reply[0] if reply[0] < LIMIT_SECONDS else math.inf, reply[1])


def _milp(memory: Integers, runtime: Integers, budget: int) -> Mask | None:
    from scipy.optimize import LinearConstraint, milp

    result = milp(
        -runtime,
        integrality=1,
        bounds=(0, 1),
        constraints=LinearConstraint(memory[None], ub=budget),
        options={"mip_rel_gap": 0, "time_limit": LIMIT_SECONDS},
    )
    return None if result.x is None else result.x > 0.5


def _or_tools(memory: Integers, runtime: Integers, budget: int) -> Mask:
    module = importlib.import_module("ortools.algorithms.python.knapsack_solver")
    kind = module.SolverType.KNAPSACK_MULTIDIMENSION_BRANCH_AND_BOUND_SOLVER
    solver = module.KnapsackSolver(kind, "knapsack")
    solver.set_time_limit(LIMIT_SECONDS)
    solver.init(runtime.tolist(), [memory.tolist()], [budget])
    solver.solve()
    return np.array([solver.best_solution_contains(item) for item in range(len(memory))])


if __name__ == "__main__":
    _CALLS = {"milp": _milp, "OR-Tools": _or_tools}
    serve(lambda job, send: timed(lambda: _CALLS[job[0]](*job[1:])))

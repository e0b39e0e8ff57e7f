"""The suites on published benchmark files, beside other people's solvers.

The files are in the folder that KNAPLAB_BENCHMARKS names. Its optima.csv has the columns file,
instance, optimum and combo_ms.
"""

import csv
import importlib.util
import math
import os
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np

from knaplab.bench import Report, counting, timed, times
from knaplab.bench.solver_suites import saved_by_core
from knaplab.experiments.supervisor import Supervisor
from knaplab.formats import read
from knaplab.problem import Problem, Status
from knaplab.solvers.support import highs, integers
from knaplab.solvers.support.child import Child, ChildFailed, ChildLimits
from knaplab.solvers.support.control import Control
from knaplab.solving import solve
from knaplab.units import Integers, Mask, format_seconds, format_share, format_size

Case = tuple[dict[str, str], Problem]

LIMIT_SECONDS = 1.0  # For a peer.
_HARD_SECONDS, _HARD_CAP = 10, 10**9
_HALF_DIGIT = 5e-5  # One optimum is published to four decimals.


def _cases(report: Report, *folders: str) -> list[Case]:
    root = os.environ.get("KNAPLAB_BENCHMARKS")
    if not root:
        report.skip(" and ".join(folders), "set KNAPLAB_BENCHMARKS to the folder of public files")
        return []
    with Path(root, "optima.csv").open(newline="") as listing:
        rows = [row for row in csv.DictReader(listing) if row["file"].startswith(folders)]
    return [(row, read(Path(root, row["file"]), instance=row["instance"] or None)) for row in rows]


def _is_exact(row: dict[str, str], problem: Problem) -> bool:
    solution = solve(problem)
    right = abs(solution.runtime_saved - float(row["optimum"])) < _HALF_DIGIT
    return right and solution.status is Status.OPTIMAL


def public(report: Report) -> None:
    cases = _cases(report, "kplib", "instances_01_KP")
    if not cases:
        return
    peers, rows, ratios = Peers(), [], []
    ahead = dict.fromkeys(peers.names, 0)
    for row, problem in counting(cases, "public"):
        report.check(_is_exact(row, problem), row["file"])
        seconds, best = timed(partial(saved_by_core, problem))[0], solve(problem).runtime_saved
        cells = [row["file"].split("/", 1)[1], format_seconds(seconds), ""]
        if row["combo_ms"]:
            ratios.append(1000 * seconds / float(row["combo_ms"]))
            cells[2] = times(ratios[-1])
        for name in peers.names:
            taken, plan = peers.attempt(name, problem)
            ahead[name] += seconds < taken
            if math.isinf(taken) or plan is None:
                cells.append(f"over {LIMIT_SECONDS:g} s")
                continue
            right = integers.fits(problem, plan) and integers.totals(problem, plan)[1] == best
            cells.append(format_seconds(taken) + ", wrong" * (not right))
        rows.append(cells)
    report.table("kplib and instances_01_KP", ("File", "core", "Against COMBO", *peers.names), rows)
    mean = geometric_mean(ratios)
    report.target("Geometric mean within 2× COMBO's listed time", times(mean), mean <= 2)
    report.target("None over 10×", times(max(ratios)), max(ratios) <= 10)
    for name, wins in ahead.items():
        report.target(f"Ahead of {name} on each", f"{wins} of {len(cases)}", wins == len(cases))
    many = _cases(report, "pisinger_csv")
    exact = sum(_is_exact(*case) for case in many)
    report.check(exact == len(many), "pisinger_csv")
    report.target("pisinger_csv all exact", f"{exact} of {len(many)}", exact == len(many))


def hard(report: Report) -> None:
    rows, missed, proved = [], 0, 0
    with Supervisor() as supervisor:
        for row, problem in counting(_cases(report, "jooken"), "hard"):
            run = supervisor.measure(problem, "core", Control(_HARD_SECONDS, _HARD_CAP))
            plan, optimum = run.solution, int(row["optimum"])
            report.check(bool(plan and plan.runtime_saved <= optimum <= plan.bound), row["file"])
            is_proved = bool(plan and plan.status is Status.OPTIMAL)
            proved += is_proved
            missed += not is_proved and not row["combo_ms"].startswith(">")
            result = "proved" if is_proved else f"gap {format_share(plan.gap) if plan else '?'}"
            measured = format_seconds(run.seconds), format_size(run.peak_bytes)
            rows.append([row["file"].split("/")[1], *measured, result, row["combo_ms"]])
    if rows:
        head = ("Instance", "Time", "Peak RAM", "Result", "COMBO's listed ms")
        report.table("Jooken's instances, in 10 s and 1 GB", head, rows)
        report.target("All that COMBO proves", f"{proved} of {len(rows)} proved", not missed)


class Peers:
    """Other solvers, each in a child process: OR-Tools and SciPy bring clashing copies of HiGHS."""

    def __init__(self) -> None:
        self.names = ["milp"] + ["OR-Tools"] * bool(importlib.util.find_spec("ortools"))
        self._children: dict[str, Child] = {}

    def attempt(self, name: str, problem: Problem) -> tuple[float, Mask | None]:
        """The seconds, which are infinite past the limit, and the plan."""
        if name not in self._children:
            self._children[name] = Child(_time_peer)
            self._children[name].send((name, np.array([4, 2]), np.array([3, 2]), 5))
            self._children[name].wait(ChildLimits())
        int64 = integers.to_int64(problem, integers.budget_digits(problem), sizes_up=True)
        self._children[name].send((name, *int64[:3]))
        try:
            limits = ChildLimits(time.monotonic() + LIMIT_SECONDS + 1)
            seconds, plan = self._children[name].wait(limits)
        except ChildFailed:
            self._children.pop(name).close()
            return math.inf, None
        return seconds if seconds < LIMIT_SECONDS else math.inf, plan


def _time_peer(job: tuple[str, Integers, Integers, int], send: object) -> tuple[float, Mask | None]:
    return timed(partial(_milp if job[0] == "milp" else _or_tools, *job[1:]))


def _milp(memory: Integers, runtime: Integers, budget: int) -> Mask | None:
    choice, _ = highs.call_milp((1.0 * runtime, [1.0 * memory], [budget], LIMIT_SECONDS, None))
    return None if choice is None else choice > 0.5


def _or_tools(memory: Integers, runtime: Integers, budget: int) -> Mask:
    module = importlib.import_module("ortools.algorithms.python.knapsack_solver")
    kind = module.SolverType.KNAPSACK_MULTIDIMENSION_BRANCH_AND_BOUND_SOLVER
    solver = module.KnapsackSolver(kind, "knapsack")
    solver.set_time_limit(LIMIT_SECONDS)
    solver.init(runtime.tolist(), [memory.tolist()], [budget])
    solver.solve()
    return np.array([solver.best_solution_contains(item) for item in range(len(memory))])

"""Published benchmark files, in the folder that KNAPLAB_BENCHMARKS names.

Its optima.csv has the columns file, instance, optimum and combo_ms.
"""

import csv
import math
import os
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from knaplab.bench.models import saved_by_core
from knaplab.bench.peers import LIMIT_SECONDS, Peers
from knaplab.bench.report import Report, counting, timed, times
from knaplab.formats import read
from knaplab.problem import Problem, Status
from knaplab.profiling.supervisor import Supervisor
from knaplab.solvers import solve
from knaplab.solvers.support import integers
from knaplab.solvers.support.control import Control
from knaplab.units import format_seconds, format_share, format_size

_HARD_SECONDS, _HARD_CAP = 10, 10**9
_HALF_DIGIT = 5e-5  # One optimum is published to four decimals.

Case = tuple[dict[str, str], Problem]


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

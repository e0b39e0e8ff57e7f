"""Measured runs as records, with what it takes to repeat them."""

import math
from collections.abc import Sequence
from typing import Any

from knaplab.formats.environment import environment
from knaplab.problem import Problem
from knaplab.run import Run

_RESULTS = ("seconds", "peak_bytes", "memory", "runtime_saved", "message")
_SETTINGS = ("ram_cap", "time_limit", "cells", "threads")


def runs_fields(runs: Sequence[Run]) -> dict[str, Any]:
    """Return runs as JSON holds them."""
    records = [
        {"problem": _problem_record(run.problem), **_run_record(run), "samples": run.samples}
        for run in runs
    ]
    return {"environment": environment(), "runs": records}


def runs_table(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Return runs as columns, with the environment on every row so that tables can be joined."""
    machine, rows = environment(), []
    for run in runs:
        problem = _problem_record(run.problem)
        about = {f"about.{key}": text for key, text in problem.pop("about").items()}
        rows.append(problem | _run_record(run) | machine | about)
    headings = dict.fromkeys(heading for row in rows for heading in row)
    return {heading: [row.get(heading) for row in rows] for heading in headings}


def _problem_record(problem: Problem) -> dict[str, Any]:
    return {
        "title": problem.title,
        "items": len(problem),
        "budget": problem.budget,
        "runtime_unit": problem.runtime_unit,
        "about": dict(problem.about),
    }


def _run_record(run: Run) -> dict[str, Any]:
    settings = {name: getattr(run, name) for name in _SETTINGS}
    return {
        "solver": run.solver,
        "outcome": str(run.outcome),
        "status": run.solution.status.value if run.solution else None,
        "bound": run.solution.bound if run.solution else None,
        **{name: getattr(run, name) for name in _RESULTS},
        # JSON has no infinity, and an infinite limit is no limit.
        **{name: None if value == math.inf else value for name, value in settings.items()},
    }

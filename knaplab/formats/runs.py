"""Measured runs as records, with what it takes to show and to repeat them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from knaplab.formats.environment import environment
from knaplab.formats.limits import MAX_ITEMS
from knaplab.formats.native import problem_fields
from knaplab.formats.outline import Outline
from knaplab.judgement import Judgement, Standing, judge
from knaplab.problem import Problem, Status
from knaplab.run import Run

_RESULTS = ("seconds", "peak_bytes", "memory", "runtime_saved", "message")
_SETTINGS = ("ram_cap", "time_limit", "cells", "threads")


def runs_fields(runs: Sequence[Run]) -> dict[str, Any]:
    """Return runs as JSON holds them. Each problem's items stand once, in "problems"."""
    runs = _with_machines(runs)
    machine, kept = runs[0].origin.machine, _problems_to_keep(runs)
    records = []
    for judgement in judge(runs):
        run, place = judgement.run, kept.get(judgement.run.problem)
        origin = vars(run.origin) | ({"machine": None} if run.origin.machine == machine else {})
        records.append(
            {"problem": _problem_record(run.problem) | {"index": place}}
            | _run_record(judgement)
            | {"reason": run.solution.reason if run.solution else "", "best": run.best}
            | {"origin": origin, "is_saved": _bits(run) if place is not None else None}
            | {"samples": run.samples}
        )
    return {"environment": machine, "runs": records, "problems": [*map(problem_fields, kept)]}


def runs_table(runs: Sequence[Run]) -> dict[str, list[Any]]:
    """Return runs as columns, with the environment on every row so that tables can be joined."""
    rows = []
    for judgement in judge(_with_machines(runs)):
        problem, origin = _problem_record(judgement.run.problem), judgement.run.origin
        about = {f"about.{key}": text for key, text in problem.pop("about").items()}
        when = {"experiment": origin.experiment, "date": origin.date}
        own = problem | _run_record(judgement) | when
        if judgement.standing is Standing.OPTIMAL:  # Another of these runs may be what proves it.
            own |= {"status": str(Status.OPTIMAL), "bound": judgement.run.runtime_saved}
        # A file names its own machine's facts, which must not replace a result.
        rows.append(own | {k: v for k, v in origin.machine.items() if k not in own} | about)
    headings = dict.fromkeys(heading for row in rows for heading in row)
    return {heading: [row.get(heading) for row in rows] for heading in headings}


def _with_machines(runs: Sequence[Run]) -> list[Run]:
    """A run that was built by hand counts as this machine's."""
    return [
        run
        if run.origin.machine
        else replace(run, origin=replace(run.origin, machine=environment()))
        for run in runs
    ]


def _problems_to_keep(runs: Sequence[Run]) -> dict[Problem, int]:
    """The smallest first, for as long as the file stays within what the reader takes."""
    whole = dict.fromkeys(run.problem for run in runs if not isinstance(run.problem, Outline))
    kept: dict[Problem, int] = {}
    items = 0
    for problem in sorted(whole, key=len):
        if (items := items + len(problem)) <= MAX_ITEMS:
            kept[problem] = len(kept)
    return kept


def _bits(run: Run) -> str | None:
    """A plan as a 1 for each item saved and a 0 for each other."""
    return None if run.is_saved is None else (run.is_saved + np.uint8(48)).tobytes().decode()


def _problem_record(problem: Problem) -> dict[str, Any]:
    return {
        "title": problem.title,
        "items": len(problem),
        "budget": problem.budget,
        "runtime_unit": problem.runtime_unit,
        "about": dict(problem.about),
    }


def _run_record(judgement: Judgement) -> dict[str, Any]:
    run, best = judgement
    settings = {name: getattr(run, name) for name in _SETTINGS}
    return {
        "solver": run.solver,
        "outcome": str(run.outcome),
        "status": run.status and str(run.status),
        "bound": run.bound,
        **{name: getattr(run, name) for name in _RESULTS},
        # JSON has no infinity, and an infinite limit is no limit.
        **{name: None if value == math.inf else value for name, value in settings.items()},
        "verdict": str(judgement.standing),
        "within_budget": run.within_budget,
        "best_known": best and best.runtime_saved,
        "gap_to_best": judgement.shortfall,
        "printed": run.printed,
    }

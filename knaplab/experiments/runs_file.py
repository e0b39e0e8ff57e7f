"""Runs as JSON and CSV, and back from JSON.

A file is only data: nothing in it is executed, and its totals are checked against its plans.
"""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, get_type_hints

import numpy as np

from knaplab.errors import InvalidProblem, OutOfMemory
from knaplab.experiments.run import (
    Best,
    Judgement,
    Origin,
    Run,
    Standing,
    environment,
    judge,
)
from knaplab.formats.documents import dump_document, load_document, typed
from knaplab.formats.files import MAX_ITEMS, naming
from knaplab.formats.problems import ProblemOutline, problem_fields, whole_problem
from knaplab.formats.writer import ENCODERS, csv_bytes
from knaplab.problem import Problem, ReadOnlyDict, Solution, Status
from knaplab.solvers.support import integers
from knaplab.solvers.support.control import Control

_RESULTS = ("seconds", "peak_bytes", "memory", "runtime_saved", "message")
_SETTINGS = ("ram_cap", "time_limit", "cells", "threads")
_TYPES = get_type_hints(Run)
_SEARCH_SECONDS, _SEARCH_BYTES = 0.1, 10**9

Record = dict[str, Any]


def _encode(runs: list[Run], format: str) -> bytes:
    if format == "json":
        return dump_document("runs", _runs_fields(runs))
    return csv_bytes(runs_table(runs))


ENCODERS[Run] = _encode


def _runs_fields(runs: Sequence[Run]) -> Record:
    """Return runs as JSON holds them. Each problem's items appear once, in "problems"."""
    runs = _with_machines(runs)
    machine, kept = runs[0].origin.machine, _problems_to_keep(runs)
    records = []
    for judgement in judge(runs):
        run, place = judgement.run, kept.get(judgement.run.problem)
        origin = vars(run.origin) | ({"machine": None} if run.origin.machine == machine else {})
        if not run.origin.not_run:
            del origin["not_run"]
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
    """Number the problems whose items are written: the smallest, up to a limit in all.

    A reader that has the items expects a plan for each total, and a run built by hand may lack one.
    """
    planless = {run.problem for run in runs if run.memory is not None and run.is_saved is None}
    problems = dict.fromkeys(run.problem for run in runs)
    whole = [p for p in problems if not isinstance(p, ProblemOutline) and p not in planless]
    kept: dict[Problem, int] = {}
    items = 0
    for problem in sorted(whole, key=len):
        if (items := items + len(problem)) <= MAX_ITEMS:
            kept[problem] = len(kept)
    return kept


def _bits(run: Run) -> str | None:
    """A plan as a 1 for each item saved and a 0 for each other."""
    return None if run.is_saved is None else (run.is_saved + np.uint8(48)).tobytes().decode()


def _problem_record(problem: Problem) -> Record:
    return {
        "title": problem.title,
        "items": len(problem),
        "budget": problem.budget,
        "runtime_unit": problem.runtime_unit,
        "about": dict(problem.about),
    }


def _run_record(judgement: Judgement) -> Record:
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


def holds_runs(data: bytes) -> bool:
    """Whether a file holds runs, judged from its first bytes without parsing it."""
    return bool(re.search(rb'"kind"\s*:\s*"runs"', data[:200]))


def parse_runs(data: bytes, *, is_limited: bool = True) -> list[Run]:
    """Read runs from a file's bytes. A problem whose items it lacks is a `ProblemOutline`."""
    document = load_document(data, "runs", is_limited=is_limited)
    machine = _texts(document, "environment")
    problems = [whole_problem(each) for each in _field(document, "problems", list[Record])]
    runs = []
    for number, record in enumerate(_field(document, "runs", list[Record]), start=1):
        with naming(f"Run {number}"):
            runs.append(_with_plan(_run(record, problems, machine), record))
    if not runs:
        raise InvalidProblem("The file holds no runs.")
    _check_proofs(runs)
    return runs


def _check_proofs(runs: Sequence[Run]) -> None:
    """Refuse a best saving or a bound that another run, or a brief search of our own, refutes."""
    known: dict[Problem, tuple[float, float]] = {}  # The optimum lies between these.
    for number, run in enumerate(runs, start=1):
        if isinstance(run.problem, ProblemOutline):  # Two that look alike may differ.
            low, high = 0.0, math.inf
        else:
            low, high = known.get(run.problem) or _optimum_range(run.problem)
        saved = (run.runtime_saved or 0) if run.within_budget else 0
        best = run.best or Best(max(saved, 0), False)
        low = max(low, best.runtime_saved)
        high = min(high, math.inf if run.bound is None else run.bound)
        high = min(high, best.runtime_saved if best.is_proved else math.inf)
        # A proof becomes the bound of every plan in its race.
        has_proof = not best.is_proved or run.bound in (None, best.runtime_saved)
        if low > high or saved > best.runtime_saved or not has_proof:
            raise InvalidProblem(
                f'Run {number}: Its "best" or its "bound" cannot be true: the file was changed.'
            )
        known[run.problem] = low, high


def _optimum_range(problem: Problem) -> tuple[float, float]:
    from knaplab.solvers import dispatch  # It loads numba.

    with suppress(InvalidProblem, OutOfMemory):
        found = dispatch.run(problem, "core", Control(_SEARCH_SECONDS, _SEARCH_BYTES))
        return found.runtime_saved, found.bound
    return 0, math.inf


def _run(record: Record, problems: list[Problem], machine: ReadOnlyDict) -> Run:
    """A run without its plan, whose status is checked against its totals."""
    names = ("solver", "outcome", "status", "bound", "samples", "printed", "best")
    run = Run(
        _problem(_field(record, "problem", dict), problems),
        origin=_origin(_field(record, "origin", dict), machine),
        **{name: _field(record, name, _TYPES[name]) for name in names + _RESULTS + _SETTINGS},
    )
    if run.memory is None:
        return replace(run, status=None, bound=None)
    runtime, budget = _field(record, "runtime_saved", float), run.problem.budget
    is_consistent = run.memory >= budget
    if run.status:
        bound = _field(record, "bound", float)
        is_bounded = runtime == bound if run.status is Status.OPTIMAL else runtime <= bound
        is_consistent = is_bounded and run.memory <= budget
    if not is_consistent:
        raise InvalidProblem("Its status does not follow from its totals: the file was changed.")
    return run


def _with_plan(run: Run, record: Record) -> Run:
    """Add a run's plan, if the file has it, and check its totals."""
    problem, bits = run.problem, _field(record, "is_saved", str | None)
    is_outline = isinstance(problem, ProblemOutline)
    if bits is None and (is_outline or run.memory is None):
        return run
    if is_outline or bits is None or len(bits) != len(problem) or bits.strip("01"):
        raise InvalidProblem('"is_saved" must have a 0 or a 1 for each item of its problem.')
    is_saved = np.frombuffer(bits.encode(), np.uint8) == ord("1")
    (memory, runtime), fits = integers.totals(problem, is_saved), integers.fits(problem, is_saved)
    if (memory, runtime, fits) != (run.memory, run.runtime_saved, run.status is not None):
        raise InvalidProblem("Its totals are not those of its plan: the file was changed.")
    if run.status is None or run.bound is None:
        return replace(run, is_saved=is_saved)
    proof = run.status, run.bound, _field(record, "reason", str)
    return replace(run, solution=Solution(problem, run.solver, is_saved, memory, runtime, *proof))


def _problem(record: Record, problems: list[Problem]) -> Problem:
    index: int | None = _field(record, "index", int | None)
    if index is None:
        size = _field(record, "items", int), _field(record, "budget", float)
        texts = _field(record, "title", str), _field(record, "runtime_unit", str)
        if size[0] >= 2**63:
            raise InvalidProblem(f'"items" is {size[0]!r:.60}: no problem has that many.')
        return ProblemOutline(*size, *texts, _texts(record, "about"))
    if index >= len(problems):
        raise InvalidProblem(f'"index" is {index!r:.60}, but "problems" has {len(problems)}.')
    return problems[index]


def _origin(record: Record, machine: ReadOnlyDict) -> Origin:
    own = machine if record.get("machine") is None else _texts(record, "machine")
    experiment, date, definition = (
        _field(record, key, str) for key in ("experiment", "date", "definition")
    )
    not_run = _field(record, "not_run", tuple[str, ...] | None) or ()
    return Origin(own, experiment, date, definition, not_run)


def _texts(record: Record, key: str) -> ReadOnlyDict:
    return ReadOnlyDict(_field(record, key, dict[str, str]))


def _field(record: Record, key: str, kind: Any) -> Any:
    return typed(record.get(key), kind, key, signed=key in ("runtime_saved", "best"))

"""Runs as JSON and CSV, and back from JSON.

A file is only data: nothing in it is executed, and its totals are checked against its plans.
"""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from enum import StrEnum
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.experiments.run import (
    Best,
    Judgement,
    Origin,
    Outcome,
    Run,
    Sample,
    Standing,
    environment,
    judge,
)
from knaplab.formats.documents import dump_document, load_document
from knaplab.formats.files import MAX_ITEMS, naming
from knaplab.formats.problems import Outline, parse_problem, problem_fields
from knaplab.formats.writer import ENCODERS, csv_bytes
from knaplab.problem import Problem, ReadOnlyDict, Solution, Status
from knaplab.solvers.support import integers

_RESULTS = ("seconds", "peak_bytes", "memory", "runtime_saved", "message")
_SETTINGS = ("ram_cap", "time_limit", "cells", "threads")
_WORDS = {str: "text", int: "a number, zero or more", list: "a list", dict: "an object"}
_NUMBER, _LARGEST = (int, float), 1e300

_Member = TypeVar("_Member", bound=StrEnum)


def _encode(runs: list[Run], format: str) -> bytes:
    if format == "json":
        return dump_document("runs", _runs_fields(runs))
    return csv_bytes(runs_table(runs))


ENCODERS[Run] = _encode


def _runs_fields(runs: Sequence[Run]) -> dict[str, Any]:
    """Return runs as JSON holds them. Each problem's items appear once, in "problems"."""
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
    """Number the problems whose items are written: the smallest, up to the reader's limit."""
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


def holds_runs(data: bytes) -> bool:
    """Whether a file holds runs, judged from its first bytes without parsing it."""
    return bool(re.search(rb'"kind"\s*:\s*"runs"', data[:200]))


def parse_runs(data: bytes) -> list[Run]:
    """Read runs from a file's bytes. Where it lacks a problem's items, that is an `Outline`."""
    document = load_document(data, "runs")
    machine = _texts(document, "environment")
    problems = [
        _whole_problem(_checked(each, "problems", dict))
        for each in _field(document, "problems", list)
    ]
    runs = []
    for number, record in enumerate(_field(document, "runs", list), start=1):
        with naming(f"Run {number}"):
            runs.append(_run(_checked(record, "runs", dict), problems, machine))
    if not runs:
        raise InvalidProblem("The file holds no runs.")
    return runs


def _whole_problem(fields: dict[str, Any]) -> Problem:
    _field(fields, "budget", *_NUMBER)
    return Problem(**parse_problem(fields).arguments)


def _run(record: dict[str, Any], problems: list[Problem], machine: ReadOnlyDict) -> Run:
    problem = _problem(_field(record, "problem", dict), problems)
    solver = _field(record, "solver", str)
    memory = _field(record, "memory", *_NUMBER, NoneType)
    runtime = status = bound = is_saved = solution = None
    if memory is not None:
        runtime = _field(record, "runtime_saved", *_NUMBER, signed=True)
        if record.get("status") is not None:
            status, bound = _member(record, "status", Status), _field(record, "bound", *_NUMBER)
        is_proof_wrong = status and (runtime > bound or (status == "optimal" and runtime != bound))
        if is_proof_wrong or (memory > problem.budget if status else memory < problem.budget):
            raise InvalidProblem(
                "Its status does not follow from its totals: the file was changed."
            )
    if (bits := _field(record, "is_saved", str, NoneType)) is not None:
        if isinstance(problem, Outline) or len(bits) != len(problem) or bits.strip("01"):
            raise InvalidProblem('"is_saved" must have a 0 or a 1 for each item of its problem.')
        is_saved = np.frombuffer(bits.encode(), np.uint8) == ord("1")
        fits = integers.fits(problem, is_saved)
        if (*integers.totals(problem, is_saved), fits) != (memory, runtime, status is not None):
            raise InvalidProblem("Its totals are not those of its plan: the file was changed.")
        if status and memory is not None and runtime is not None and bound is not None:
            reason = _field(record, "reason", str)
            solution = Solution(problem, solver, is_saved, memory, runtime, status, bound, reason)
    return Run(
        problem,
        solver,
        _member(record, "outcome", Outcome),
        seconds=_field(record, "seconds", *_NUMBER),
        peak_bytes=_field(record, "peak_bytes", int),
        samples=tuple(map(_sample, _field(record, "samples", list))),
        solution=solution,
        memory=memory,
        runtime_saved=runtime,
        message=_field(record, "message", str),
        ram_cap=_field(record, "ram_cap", int, NoneType),
        time_limit=_field(record, "time_limit", *_NUMBER, NoneType),
        cells=_field(record, "cells", int, NoneType),
        threads=_field(record, "threads", int),
        is_saved=is_saved,
        printed=_field(record, "printed", str),
        status=status,
        bound=bound,
        best=_best(_field(record, "best", list, NoneType)),
        origin=_origin(_field(record, "origin", dict), machine),
    )


def _problem(record: dict[str, Any], problems: list[Problem]) -> Problem:
    index: int | None = _field(record, "index", int, NoneType)
    if index is None:
        size = _field(record, "items", int), _field(record, "budget", *_NUMBER)
        texts = _field(record, "title", str), _field(record, "runtime_unit", str)
        if size[0] >= 2**63:
            raise InvalidProblem(f'"items" is {size[0]!r:.60}: no problem has that many.')
        return Outline(*size, *texts, _texts(record, "about"))
    if index >= len(problems):
        raise InvalidProblem(f'"index" is {index!r:.60}, but "problems" has {len(problems)}.')
    return problems[index]


def _origin(record: dict[str, Any], machine: ReadOnlyDict) -> Origin:
    own = machine if record.get("machine") is None else _texts(record, "machine")
    return Origin(own, *(_field(record, key, str) for key in ("experiment", "date", "definition")))


def _best(pair: list[Any] | None) -> Best | None:
    if pair is None:
        return None
    if len(pair) != 2 or not isinstance(pair[1], bool):
        raise InvalidProblem(f'"best" is {pair!r:.60}: give [runtime saved, true or false].')
    return Best(_checked(pair[0], "best", *_NUMBER, signed=True), pair[1])


def _sample(sample: Any) -> Sample:
    if len(_checked(sample, "samples", list)) != 3:
        raise InvalidProblem(f'"samples" holds {sample!r:.60}: give [seconds, bytes, progress].')
    seconds, size = (_checked(each, "samples", *_NUMBER) for each in sample[:2])
    return Sample(seconds, size, _checked(sample[2], "samples", *_NUMBER, NoneType))


def _member(record: dict[str, Any], key: str, choices: type[_Member]) -> _Member:
    if record.get(key) not in list(choices):
        raise InvalidProblem(f'"{key}" is {record.get(key)!r:.60}: give {" or ".join(choices)}.')
    return choices(record[key])


def _texts(record: dict[str, Any], key: str) -> ReadOnlyDict:
    return ReadOnlyDict((k, _checked(v, key, str)) for k, v in _field(record, key, dict).items())


def _field(record: dict[str, Any], key: str, *kinds: type, signed: bool = False) -> Any:
    return _checked(record.get(key), key, *kinds, signed=signed)


def _checked(value: Any, key: str, *kinds: type, signed: bool = False) -> Any:
    lowest = -_LARGEST if signed else 0
    if type(value) not in kinds or (type(value) in _NUMBER and not lowest <= value <= _LARGEST):
        found = "is missing" if value is None else f"has {value!r:.60}"
        raise InvalidProblem(f'"{key}" {found}: give {_WORDS[kinds[0]]}.')
    return value

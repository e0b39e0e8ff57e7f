"""Runs back from their JSON. It is only data, and its totals are checked against its plans."""

import re
from enum import StrEnum
from types import NoneType
from typing import Any, TypeVar

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.formats.envelope import parse_json, unseal
from knaplab.formats.native import parse_problem
from knaplab.formats.outline import Outline
from knaplab.formats.reader import naming
from knaplab.formats.text import decode
from knaplab.problem import Problem, ReadOnlyDict, Solution, Status
from knaplab.run import Best, Origin, Outcome, Run, Sample
from knaplab.solvers.support import integers

Choice = TypeVar("Choice", bound=StrEnum)

_NUMBER, _LARGEST = (int, float), 1e300
_WORDS = {str: "text", int: "a number, zero or more", list: "a list", dict: "an object"}


def holds_runs(data: bytes) -> bool:
    """Whether a file begins as those of runs do, which is quick to see."""
    return bool(re.search(rb'"kind"\s*:\s*"runs"', data[:200]))


def parse_runs(data: bytes) -> list[Run]:
    """Read the runs of any version. The first kept neither items nor plans."""
    text = decode(data)[0]
    if not text.lstrip().startswith("{"):
        raise InvalidProblem(
            "This is not JSON. Runs reopen from their JSON, not a CSV or a report."
        )
    kind, document = unseal(parse_json(text))
    if kind != "runs":
        raise InvalidProblem(f"The file holds a {kind[:40]!r}, not runs: open it as a problem.")
    machine = _texts(document, "environment")
    problems = [
        _whole_problem(_checked(each, "problems", dict))
        for each in _field(document, "problems", list, NoneType) or []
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
    problem, solver = (
        _problem(_field(record, "problem", dict), problems),
        _field(record, "solver", str),
    )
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
            reason = _field(record, "reason", str, NoneType) or ""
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
        printed=_field(record, "printed", str, NoneType) or "",
        status=status,
        bound=bound,
        best=_best(_field(record, "best", list, NoneType)),
        origin=_origin(_field(record, "origin", dict, NoneType), problem, machine),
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


def _origin(record: dict[str, Any] | None, problem: Problem, machine: ReadOnlyDict) -> Origin:
    if record is None:  # The Scaling tab used to name the experiment in the problem's description.
        label = re.match(r"\d+\. (sweep|map|claims)", problem.about.get("experiment", ""))
        return Origin(machine, label[1].replace("map", "sweep") if label else "")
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


def _member(record: dict[str, Any], key: str, choices: type[Choice]) -> Choice:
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

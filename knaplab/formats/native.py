"""Problems and plans in our own JSON."""

from functools import partial
from typing import Any

from knaplab.errors import InvalidProblem
from knaplab.formats.draft import Draft, Entry, listing
from knaplab.formats.envelope import unseal
from knaplab.problem import Problem, Solution

_PROBLEM_FIELDS = (
    *("title", "about", "budget", "full_memory", "knapsack_used_up_to", "runtime_unit"),
    *("memory", "runtime", "names", "ops", "modules", "random"),
)


def problem_fields(problem: Problem) -> dict[str, Any]:
    """Return everything about a problem, as JSON holds it."""
    return {name: getattr(problem, name) for name in _PROBLEM_FIELDS} | {
        "about": dict(problem.about),
        "memory": problem.memory.tolist(),
        "runtime": problem.runtime.tolist(),
    }


def solution_fields(solution: Solution) -> dict[str, Any]:
    """Return a plan and its totals, as JSON holds them."""
    return {
        "solver": solution.solver,
        "status": solution.status.value,
        "budget": solution.problem.budget,
        "memory": solution.memory,
        "runtime_saved": solution.runtime_saved,
        "bound": solution.bound,
        "gap": solution.gap,
        "saved": solution.saved,
        "recomputed": solution.recomputed,
    } | ({"reason": solution.reason} if solution.reason else {})


def find_problems(document: Any) -> list[Entry]:
    """Return the problems in a parsed file. A plan holds the one that it solves."""
    kind, fields = unseal(document)
    if kind == "problem":
        return [_instance(fields, "")]
    if kind in ("solution", "checkpoint plan"):
        return [_instance(fields.get("problem"), "")]
    if kind == "runs":
        raise InvalidProblem(
            "The file is of the kind 'runs', not a problem: use knaplab.read_runs, or Open runs."
        )
    if kind != "problems":
        raise InvalidProblem(
            f'The file is of the kind {kind[:40]!r}: give a "problem", "problems" or "solution".'
        )
    problems = fields.get("problems")
    if not isinstance(problems, list) or not problems:
        raise InvalidProblem('"problems" is missing or empty: give a list of problems.')
    return [_instance(each, f"problem {number}") for number, each in enumerate(problems, start=1)]


def _instance(fields: Any, fallback: str) -> Entry:
    if not isinstance(fields, dict):
        raise InvalidProblem(
            f'A problem is {fields!r:.60}: give an object with "memory" and "runtime".'
        )
    title = fields.get("title")
    name = title if title and isinstance(title, str) else fallback
    return Entry(name, partial(parse_problem, fields))


def parse_problem(fields: dict[str, Any]) -> Draft:
    if unknown := [key for key in fields if key not in _PROBLEM_FIELDS]:
        raise InvalidProblem(
            f"A problem has no field {listing(unknown)}: use {', '.join(_PROBLEM_FIELDS)}."
        )
    for key in ("memory", "runtime"):
        if not isinstance(fields.get(key), list):
            raise InvalidProblem(f'"{key}" is missing or no list: give a number for each item.')
    return Draft({key: value for key, value in fields.items() if value is not None})

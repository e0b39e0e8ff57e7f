"""Problems and plans in our own JSON.

What each format hands to the reader.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.formats.documents import unseal
from knaplab.formats.tables.rows import Table
from knaplab.problem import Problem, Solution


@dataclass
class Draft:
    """A problem before its budget is settled.

    Attributes
    ----------
    arguments
        Keyword arguments for `Problem`, perhaps without a budget.
    notes
        Sentences on what was left out or assumed.
    """

    arguments: dict[str, Any]
    notes: list[str] = field(default_factory=list)


class Entry(NamedTuple):
    """One of a file's problems, which is parsed only if it is picked."""

    name: str
    parse: Callable[[], Draft]
    table: Table | None = None


def listing(names: Sequence[str], most: int = 6) -> str:
    """Quote the first few of some names, for a message."""
    shown = ", ".join(f"{name[:60]!r}" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """Tell repeated names apart by their position: "block", "block (2)"."""
    taken: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        while name in taken:
            name = f"{name} ({position})"
        taken[name] = None
    return tuple(taken)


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

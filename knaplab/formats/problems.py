"""Problems as files hold them: the drafts that parsers return, and the fields of our JSON."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

from knaplab.errors import InvalidProblem
from knaplab.formats.documents import fields_of, typed
from knaplab.problem import Problem, ReadOnlyDict, Solution
from knaplab.units import format_size

PROBLEM_FIELDS = (
    *("title", "about", "budget", "full_memory", "knapsack_used_up_to", "runtime_unit"),
    *("memory", "runtime", "names", "ops", "modules", "random"),
)
_NO_ITEMS = (
    "This problem comes from a file of runs that does not hold its items: "
    "read or generate the problem itself."
)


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


@dataclass
class Entry:
    """One of a file's problems, which is parsed only if it is picked."""

    name: str
    parse: Callable[[], Draft]


class ProblemOutline(Problem):
    """The problem of a run whose file lacks the items: ``memory`` and ``runtime`` are None."""

    _items: int

    def __init__(
        self, items: int, budget: float, title: str, runtime_unit: str, about: dict[str, str]
    ) -> None:
        vars(self).update(
            dict.fromkeys(each.name for each in dataclasses.fields(Problem)), random=()
        )
        vars(self).update(_items=items, budget=budget, title=title, runtime_unit=runtime_unit)
        vars(self).update(about=ReadOnlyDict(about))

    @property
    def _exact_memory(self) -> NoReturn:
        raise InvalidProblem(_NO_ITEMS)

    _exact_runtime = _exact_memory

    def __len__(self) -> int:
        return self._items

    def _arguments(self) -> dict[str, Any]:
        return super()._arguments() | {"memory": self._items}

    def __reduce__(self) -> tuple[Any, ...]:
        return ProblemOutline, (
            len(self),
            self.budget,
            self.title,
            self.runtime_unit,
            dict(self.about),
        )

    def _summary(self) -> dict[str, str]:
        items = f"{len(self):,}, not in the file"
        return {"title": self.title, "items": items, "budget": format_size(self.budget)}


def listing(names: Sequence[str], most: int = 6) -> str:
    """Quote the first few of some names, for a message."""
    shown = ", ".join(f"{name[:60]!r}" for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def problem_fields(problem: Problem) -> dict[str, Any]:
    """Return everything about a problem, as JSON holds it."""
    if isinstance(problem, ProblemOutline):
        raise InvalidProblem(_NO_ITEMS)
    return {name: getattr(problem, name) for name in PROBLEM_FIELDS} | {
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
    """Return the problems in a parsed file of ours. A plan holds the one that it solves."""
    fields = fields_of(document, "problem", "problems", "solution", "checkpoint plan")
    if document["kind"] != "problems":
        return [_entry(fields if document["kind"] == "problem" else fields.get("problem"), "")]
    problems = fields.get("problems")
    if not isinstance(problems, list) or not problems:
        raise InvalidProblem('"problems" is missing or empty: give a list of problems.')
    return [_entry(each, f"problem {number}") for number, each in enumerate(problems, start=1)]


def _entry(fields: Any, fallback: str) -> Entry:
    if not isinstance(fields, dict):
        raise InvalidProblem(
            f'A problem is {fields!r:.60}: give an object with "memory" and "runtime".'
        )
    title = fields.get("title")
    name = title if title and isinstance(title, str) else fallback
    return Entry(name, partial(parse_problem, fields))


def parse_problem(fields: dict[str, Any]) -> Draft:
    if unknown := [key for key in fields if key not in PROBLEM_FIELDS]:
        raise InvalidProblem(
            f"A problem has no field {listing(unknown)}: use {', '.join(PROBLEM_FIELDS)}."
        )
    for key in ("memory", "runtime"):
        if not isinstance(fields.get(key), list):
            raise InvalidProblem(f'"{key}" is missing or no list: give a number for each item.')
    return Draft({key: value for key, value in fields.items() if value is not None})


def whole_problem(fields: dict[str, Any]) -> Problem:
    """Build a problem that another file holds, and which must have its budget."""
    typed(fields.get("budget"), float, "budget")
    return Problem(**parse_problem(fields).arguments)

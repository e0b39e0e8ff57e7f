"""The ways to call a user's solver, told apart by the function's parameters."""

import inspect
import re
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import product
from typing import Any, NamedTuple

from knaplab.errors import InvalidProblem

FORMS = (
    "a function of (problem), of (weights, values, capacity), or of (memory, runtime, max_memory)"
)


class Role(Enum):
    """What a textbook's parameter takes."""

    WEIGHTS, VALUES, CAPACITY, COUNT = range(4)


# Each role's names, in lower case and without underscores.
_NAMES = {
    Role.WEIGHTS: "(item)?(weights?|wts?|sizes?|volumes?|memory|memories|mem)(list|arr|array)?|ws",
    Role.VALUES: "(item)?(values?|vals?|profits?|prices?|benefits?|runtimes?)(list|arr|array)?"
    "|v|vs|p|ps",
    Role.CAPACITY: "(max|total|knapsack|bag|weight|memory)?(capacity|cap|limit|budget)"
    "|(max|total|knapsack|bag)(weight|wt|w|size|memory)|b|c|m",
    Role.COUNT: "n|count|length|size|(n|num|numof|numberof|total)items|item(s)?count",
}
_PYTORCHS_WORDS = ("memory", "memories", "mem", "size", "sizes", "runtime", "runtimes")


class Form(NamedTuple):
    """How a function is called. With no fields set, it takes a `Problem`.

    Attributes
    ----------
    is_pytorchs
        It takes ``(memory, runtime, max_memory)``, as shares.
    by_position, by_keyword
        The roles of a textbook solver's parameters.
    question
        What to ask if it fails in PyTorch's form, where its names do not show that form.
    """

    is_pytorchs: bool = False
    by_position: tuple[Role, ...] = ()
    by_keyword: tuple[tuple[str, Role], ...] = ()
    question: str = ""

    @property
    def is_textbook(self) -> bool:
        return bool(self.by_position or self.by_keyword)


TAKES_A_PROBLEM, PYTORCHS = Form(), Form(is_pytorchs=True)


def form_of(function: Callable[..., Any], name: str) -> Form:
    """Find a function's form, or raise `InvalidProblem` with a wrapper that would give it one."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # Compiled code may have no signature.
        return TAKES_A_PROBLEM
    if _takes(signature, 1):
        return TAKES_A_PROBLEM
    named = [
        p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    roles = _textbook_roles(named)
    in_pytorchs_order = [roles.get(p.name) for p in named[:3]] == list(Role)[:3]
    has_pytorchs_words = in_pytorchs_order and all(p.name in _PYTORCHS_WORDS for p in named[:2])
    is_pytorchs = _takes(signature, 3) and (has_pytorchs_words or not roles)
    if roles and not is_pytorchs:
        # A decorator may pass on only what comes by position, so keywords are the last resort.
        leading = 0
        while leading < len(named) and named[leading].name in roles:
            if named[leading].kind is inspect.Parameter.KEYWORD_ONLY:
                break
            leading += 1
        rest = tuple((p.name, roles[p.name]) for p in named[leading:] if p.name in roles)
        return Form(False, tuple(roles[p.name] for p in named[:leading]), rest)
    takes = f"takes ({', '.join(signature.parameters)})"
    wrapper = _wrapper(name, [p.name for p in named if p.default is p.empty])
    if not is_pytorchs:
        raise InvalidProblem(
            f"The solver {name} {takes}, and those names do not say what to pass. Give {FORMS}. "
            f"{wrapper}"
        )
    if has_pytorchs_words and named[2].name == "max_memory":
        return PYTORCHS
    question = (
        f"It {takes}, so it was called in PyTorch's form, with floats. Is it a textbook's solver? "
        f"{wrapper}"
    )
    return Form(is_pytorchs=True, question=question)


def _takes(signature: inspect.Signature, arguments: int) -> bool:
    try:
        signature.bind(*range(arguments))
    except TypeError:
        return False
    return True


def _textbook_roles(parameters: Sequence[inspect.Parameter]) -> dict[str, Role]:
    """Each parameter's role, if the names allow just one reading. Optional ones may have none."""
    options: dict[str, list[Role | None]] = {}
    for each in parameters:
        roles = _possible_roles(each.name)
        if each.default is each.empty:
            options[each.name] = [*roles]
        elif roles := [role for role in roles if role is not Role.COUNT]:
            options[each.name] = [*roles, None]
    if {"W", "w"} <= options.keys():
        options["W"] = [Role.CAPACITY]
    readings = []
    for choice in product(*options.values()):
        given = {name: role for name, role in zip(options, choice, strict=True) if role}
        if sorted(role.value for role in given.values()) in ([0, 1, 2], [0, 1, 2, 3]):
            readings.append(given)
    return readings[0] if len(readings) == 1 else {}


def _possible_roles(name: str) -> list[Role]:
    word = name.lower().replace("_", "")
    if word in ("w", "weight"):
        return [Role.WEIGHTS, Role.CAPACITY]
    if word in ("cost", "costs"):
        return [Role.WEIGHTS, Role.VALUES]
    return [role for role, pattern in _NAMES.items() if re.fullmatch(pattern, word)]


def _wrapper(name: str, required: Sequence[str]) -> str:
    """Advice with a line of code that calls a function in a textbook's form."""
    arguments = ["weights", "values", "capacity", "len(weights)"][: max(3, len(required))]
    if len(required) == 2:
        pairs = "list(zip(weights, values))"
        is_reversed = Role.CAPACITY in _possible_roles(required[0])
        arguments = ["capacity", pairs] if is_reversed else [pairs, "capacity"]
    callee = name if name.isidentifier() and name != "lambda" else "solver"
    return (
        "To get whole numbers, name the parameters weights, values and capacity, or use this "
        "wrapper, with the arguments in your function's order:\n"
        f"    def wrapped(weights, values, capacity): return {callee}({', '.join(arguments)})"
    )

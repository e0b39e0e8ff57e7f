"""The ways to call a user's solver, told apart by the function's parameters."""

import inspect
import re
from collections.abc import Callable, Sequence
from enum import Enum
from itertools import chain, product, repeat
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
    Role.VALUES: "(item)?(values?|vals?|profits?|benefits?|runtimes?)(list|arr|array)?|v|vs|p|ps",
    Role.CAPACITY: "(max|total|knapsack|bag|weight|memory)?(capacity|cap|limit|budget)"
    "|(max|total|knapsack|bag)(weight|wt|w|size|memory)|b|m",
    Role.COUNT: "n|count|length|size|(n|num|numof|numberof|total)items|item(s)?count",
}
_AMBIGUOUS = {
    "w|weight": [Role.WEIGHTS, Role.CAPACITY],
    "costs?|prices?": [Role.WEIGHTS, Role.VALUES],
    "c": [Role.CAPACITY, Role.VALUES],
}
_WORDS = dict(zip(Role, ("weights", "values", "capacity", "number of items"), strict=True))
_PYTORCHS_WORDS = ("memory", "memories", "mem", "size", "sizes", "runtime", "runtimes")


class Form(NamedTuple):
    """How a function is called. With no fields set, it takes a `Problem`.

    Attributes
    ----------
    is_pytorchs
        It takes ``(memory, runtime, max_memory)``, as shares.
    roles, by_position
        A textbook solver's parameters with their roles, and how many are passed by position.
    question
        What to ask if it fails in PyTorch's form, where its names do not show that form.
    """

    is_pytorchs: bool = False
    roles: tuple[tuple[str, Role], ...] = ()
    by_position: int = 0
    question: str = ""

    @property
    def is_textbook(self) -> bool:
        return bool(self.roles)

    @property
    def reading(self) -> str:
        """How a textbook solver's names were read."""
        return ", ".join(f"{name} as the {_WORDS[role]}" for name, role in self.roles)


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
        return Form(False, tuple(roles.items()), leading)
    takes = f"takes ({', '.join(signature.parameters)})"
    wrapper = _wrapper(name, named)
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
    readings = []
    for choice in product(*options.values()):
        given = {name: role for name, role in zip(options, choice, strict=True) if role}
        if sorted(role.value for role in given.values()) in ([0, 1, 2], [0, 1, 2, 3]):
            readings.append(given)
    if len(readings) > 1:  # As in (w, v, W), a lone capital is the capacity.
        capitals = [name for name in options if name in ("W", "C")]
        readings = [r for r in readings if [r.get(name) for name in capitals] == [Role.CAPACITY]]
    return readings[0] if len(readings) == 1 else {}


def _possible_roles(name: str) -> list[Role]:
    word = name.lower().replace("_", "")
    known = [role for role, pattern in _NAMES.items() if re.fullmatch(pattern, word)]
    return next((roles for p, roles in _AMBIGUOUS.items() if re.fullmatch(p, word)), known)


def _wrapper(name: str, parameters: Sequence[inspect.Parameter]) -> str:
    """Advice, with a line of code that calls a function in a textbook's form."""
    if parameters and parameters[0].name == "self":
        return f"It is a method, so take it from an instance, as in Solution().{name}."
    code = dict(zip(Role, ("weights", "values", "capacity", "len(weights)"), strict=True))
    arguments = {}
    for each in parameters:
        roles = [Role.CAPACITY] if each.name in ("W", "C") else _possible_roles(each.name)
        if len(roles) == 1 and roles[0] in code and each.name not in ("b", "m"):
            arguments[each.name] = code.pop(roles[0])
    left = [code[role] for role in list(Role)[:3] if role in code]
    unknown = [p.name for p in parameters if p.name not in arguments and p.default is p.empty]
    unknown += [p.name for p in parameters if p.name not in (*arguments, *unknown)][
        : max(0, len(left) - len(unknown))
    ]
    if len(unknown) < len(left) and left[:2] == ["weights", "values"]:
        left[:2] = ["list(zip(weights, values))"]
    arguments |= dict(zip(unknown, chain(left, repeat("...")), strict=False))
    call = ", ".join(f"{p.name}={arguments[p.name]}" for p in parameters if p.name in arguments)
    callee = name if name.isidentifier() and name != "lambda" else "solver"
    doubt = f" Check what it passes as {' and '.join(unknown)}, which is a guess." * bool(unknown)
    return (
        "To get whole numbers, name the parameters weights, values and capacity, or use this "
        f"wrapper.{doubt}\n    def wrapped(weights, values, capacity): return {callee}({call})"
    )

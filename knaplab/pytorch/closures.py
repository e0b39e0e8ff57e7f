"""Find what a user's function brings with it: its closure, its globals and its bound arguments.

Planning calls such functions, and must find the models that they run and undo what they change.
"""

import inspect
from collections.abc import Iterator
from functools import partial
from types import CellType, CodeType, FunctionType
from typing import Any

from knaplab.pytorch.runtime.snapshot import Accessor


def captured_by(function: Any) -> list[Any]:
    """List the values that a function, a method or a partial refers to. Other objects have none."""
    if isinstance(function, partial):
        bound = [*function.args, *function.keywords.values()]
        return [function.func, *captured_by(function.func), *bound]
    if inspect.ismethod(function):
        return [function.__func__, function.__self__]
    if inspect.isbuiltin(function):
        return [function.__self__]
    if isinstance(function, FunctionType):
        return [*(each.read() for each in variables_of(function)), *(function.__defaults__ or ())]
    return []


def variables_of(function: FunctionType) -> Iterator[Accessor]:
    """Yield the global and closure variables that a function uses, to read or to write."""
    table = function.__globals__
    for name in sorted(_names_in(function.__code__) & table.keys()):
        yield Accessor(partial(table.get, name), partial(table.__setitem__, name))
    for cell in function.__closure__ or ():
        if cell != CellType():  # An empty cell is a variable with no value yet.
            content = cell, "cell_contents"
            yield Accessor(partial(getattr, *content), partial(setattr, *content))


def _names_in(code: CodeType) -> set[str]:
    """The names that some code uses, with those of its comprehensions and inner functions."""
    return set(code.co_names).union(*map(_names_in, filter(inspect.iscode, code.co_consts)))

"""A user's function, exported: as a pickle for a worker, or as source text for a report."""

import ast
import builtins
import copy
import dis
import functools
import gc
import inspect
import io
import keyword
import marshal
import math
import pickle
import re
import site
import sys
import sysconfig
import textwrap
import unicodedata
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from knaplab.errors import InvalidProblem
from knaplab.solvers import functions
from knaplab.solvers.forms import Form
from knaplab.solvers.registry import SolverInfo

FILL_IN = "Fill this in"

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)
_RESERVED = ("knaplab", "problem", "__debug__")
_CACHED = type(functools.cache(len))


def is_library(module: str | None) -> bool:
    """Whether a module is installed, and so is not the user's own work in progress."""
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return file is None or any(map(Path(file).is_relative_to, _LIBRARIES))


def variable_for(solver: str) -> str:
    """A Python name for a solver, such as "greedy_yours" for "greedy (yours)"."""
    words = re.findall(r"\w+", unicodedata.normalize("NFKC", solver))  # As Python reads names.
    name = "".join(letter for letter in "_".join(words) if f"_{letter}".isidentifier())
    is_free = name.isidentifier() and not keyword.iskeyword(name)
    return name if is_free and name not in _RESERVED else f"solver_{name}"


def free_name(wanted: str, taken: Container[str]) -> str:
    """``wanted``, with a number after it if need be."""
    names = chain([wanted], (f"{wanted}_{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def definition(function: Any, solver: str) -> str:
    """Source that defines a function again, with its imports and helpers, as `variable_for`.

    It is sent to other people, so of the values that the function uses it has only plain numbers.
    """
    variable, listing = variable_for(solver), _Listing()
    inner = function.func if isinstance(function, partial) else function
    found = _source(inner)
    name = listing.add(found.name if found and found.name else variable, inner)
    own = getattr(inner, "__name__", None) if found else None
    if found and isinstance(own, str) and own != (found.name or "<lambda>"):
        listing.parts["__name__"] = f"{name}.__name__ = {own!r}"  # Its runs are called by this.
    result = name if inner is function else listing.call_of(function, name)
    text = "\n".join(filter(None, listing.parts.values())).strip()
    if result == variable and not listing.needs_scope:
        return text
    return in_own_scope(text, result, variable)


def in_own_scope(text: str, result: str, variable: str) -> str:
    """Source that runs ``text`` inside a function, and sets only ``variable``, to ``result``."""
    head, tail = f"def make_{result}():\n", f"\n\n{result} = make_{result}()"
    if text.startswith(head) and text.endswith(tail):  # It has a scope already.
        body = text.removeprefix(head).removesuffix(tail)
    else:
        body = textwrap.indent(f"{text}\n\nreturn {result}", "    ")
    return f"def make_{variable}():\n{body}\n\n{variable} = make_{variable}()"


class _Source(NamedTuple):
    """A function's text, and its syntax tree. A lambda has no ``name``.

    ``wrappers`` are what its decorators made of it.
    """

    function: Any
    name: str
    text: str
    tree: ast.FunctionDef | ast.Lambda
    wrappers: Sequence[object] = ()


class _Listing:
    """Statements that define some values in one scope, each after those that it needs."""

    def __init__(self) -> None:
        self.parts: dict[str, str] = {}
        self.needs_scope = False  # Some of its names were a closure's, or are assigned to.
        self._values: dict[str, Any] = {}

    def add(self, wanted: str, value: Any, avoid: Iterable[str] = ()) -> str:
        """Define a value, and return its name: another than ``wanted`` if that means another."""
        others = {name for name, held in self._values.items() if held is not value}
        name = free_name(wanted, others | set(avoid) - {wanted})
        if name in self._values:
            return name
        self._values[name] = value  # First, as a function may refer to itself.
        if name in vars(builtins) and vars(builtins)[name] is value:
            text = ""
        elif statement := _import(name, value):
            text = statement
        elif literal := _literal(value):
            text = f"{name} = {literal}"
        elif isinstance(value, partial):
            text = f"{name} = {self.call_of(value, self.add('function', value.func))}"
        elif not (found := _source(value)):
            text = f"{name} = ...  # {FILL_IN}: the {_kind(value)} is left out."
        elif found.name and found.name != name and found.name not in self._values:
            text = f"{name} = {self.add(found.name, value)}"
        else:
            text = self._function(name, found)
        self.parts[name] = text
        return name

    def call_of(self, made: partial[Any], function: str) -> str:
        """The expression for a `functools.partial`."""
        arguments = [function, *(self._expression("argument", value) for value in made.args)]
        arguments += [f"{key}={self._expression(key, v)}" for key, v in made.keywords.items()]
        return f"{self.add('partial', partial)}({', '.join(arguments)})"

    def _expression(self, parameter: str, value: Any) -> str:
        return _literal(value) or self.add(variable_for(f"given {parameter}"), value)

    def _function(self, name: str, found: _Source) -> str:
        function, tree = found.function, found.tree
        known = vars(builtins) | function.__globals__
        for free, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            self.needs_scope = True
            with suppress(ValueError):  # The cell may be empty.
                known[free] = cell.cell_contents
        known |= _forget_decorators_arguments(found, known)
        used = _outer_names(function.__code__) + _prune_annotations(tree, known)
        used += _names_in(*getattr(tree, "decorator_list", ()))
        inside = _names_in(tree)
        new = {
            each: self.add(each, known.get(each, ...), inside) for each in used if each in inside
        }
        for node in ast.walk(tree):
            if isinstance(node, ast.Name):
                node.id = new.get(node.id, node.id)
            elif isinstance(node, ast.Global | ast.Nonlocal):
                node.names = [new.get(each, each) for each in node.names]
                if isinstance(node, ast.Global):
                    node.__class__, self.needs_scope = ast.Nonlocal, True  # type: ignore[assignment]
            elif isinstance(node, ast.arg):  # An inner function's, which hides an outer name.
                node.arg = new.get(node.arg, node.arg)
        self._fill_defaults(tree.args, function)
        if isinstance(tree, ast.Lambda):
            return f"{name} = {ast.unparse(tree)}"
        tree.name = name
        with suppress(SyntaxError):
            # Its own text has the comments, but indenting it must not change a string.
            indented = ast.parse("if 1:\n" + textwrap.indent(found.text, " ")).body[0]
            if _meaning(indented.body[0]) == _meaning(tree):  # type: ignore[attr-defined]
                return f"\n{found.text}"
        return f"\n{ast.unparse(tree)}\n"

    def _fill_defaults(self, arguments: ast.arguments, function: Any) -> None:
        """Replace defaults such as ``k=k`` by their values, as the variable may have changed."""

        def filled(parameter: ast.arg, node: Any, value: Any) -> Any:
            if node is None or not _names_in(node):
                return node
            return ast.parse(self._expression(parameter.arg, value), mode="eval").body

        last = [*arguments.posonlyargs, *arguments.args][-len(arguments.defaults) :]
        arguments.defaults = [*map(filled, last, arguments.defaults, function.__defaults__ or ())]
        named = [(function.__kwdefaults__ or {}).get(each.arg) for each in arguments.kwonlyargs]
        arguments.kw_defaults = [*map(filled, arguments.kwonlyargs, arguments.kw_defaults, named)]


def _import(name: str, value: Any) -> str:
    """The statement that imports a module, or something from an installed one."""
    with suppress(Exception):  # An object may answer for any attribute, in any way.
        own = value.__name__
        alias = "" if own == name else f" as {name}"
        if inspect.ismodule(value):
            return f"import {own}{alias}"
        home = value.__module__ or type(value.__self__).__module__  # Such as random.random.
        if is_library(home) and getattr(sys.modules[home], own) is value:
            return f"from {home} import {own}{alias}"
    return ""


def _kind(value: Any) -> str:
    return "decorator's argument" if isinstance(value, _Argument) else type(value).__name__


def _literal(value: Any) -> str:
    """The text of a plain number, or of something that holds no value, such as an empty cache."""
    if isinstance(value, np.integer | np.floating | np.bool_):
        value = value.item()
    if type(value) is float and not math.isfinite(value):
        return f"float('{value}')"
    is_number = type(value) in (float, bool) or (type(value) is int and abs(value) <= 2**64)
    is_empty = value is None or (type(value) in (list, dict, set, tuple) and not value)
    return repr(value) if is_number or is_empty else ""


def _source(value: Any) -> _Source | None:
    """A function's source, if it has one that would make the same function."""
    with suppress(Exception):
        wrappers: list[object] = []
        function = inspect.unwrap(value, stop=wrappers.append)
        if not inspect.isfunction(function) or inspect.ismethod(value):
            return None
        if function.__code__.co_name == "<lambda>":
            return None if wrappers else _Source(function, "", "", _lambda_tree(function))
        text = inspect.getsource(function)
        tree: Any = ast.parse(f"if 1:\n{text}" if text[0].isspace() else text).body[0]
        tree = tree.body[0] if text[0].isspace() else tree
        if not wrappers:  # This is the bare function, which a wrapper holds.
            tree.decorator_list = []
        # Not for njit(f), say: the text of f alone would be another solver.
        if isinstance(tree, ast.FunctionDef) and len(wrappers) <= len(tree.decorator_list):
            return _Source(function, tree.name, textwrap.dedent(text), tree, wrappers)
    return None


def _lambda_tree(function: Any) -> ast.Lambda:
    """Find a lambda's syntax tree. A line may have several, so match where its body ends."""
    places = (each for each in function.__code__.co_positions() if None not in each)
    end = max((line, column) for _, line, _, column in places)
    nodes = ast.walk(ast.parse("".join(inspect.findsource(function)[0])))
    (tree,) = (
        node
        for node in nodes
        if isinstance(node, ast.Lambda) and (node.body.end_lineno, node.body.end_col_offset) == end
    )
    return tree


def _meaning(tree: ast.AST) -> str:
    """A tree as text to compare, without the indentation of its docstrings."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.dump(tree)


def _forget_decorators_arguments(found: _Source, known: dict[str, Any]) -> dict[str, Any]:
    """Rename the variables in decorators' arguments that may have changed since, as in a loop.

    Return the new names, with no values. One whose value a wrapper still holds stays as it is.
    """
    cells = (cell for each in found.wrappers for cell in getattr(each, "__closure__", None) or ())
    held = {id(each) for each in gc.get_referents(*cells)}
    calls = (
        each for each in getattr(found.tree, "decorator_list", ()) if isinstance(each, ast.Call)
    )
    arguments = (argument for call in calls for argument in (*call.args, *call.keywords))
    forgotten = {}
    for node in (node for each in arguments for node in ast.walk(each)):
        if isinstance(node, ast.Name) and node.id in known:
            value = known[node.id]
            if id(value) not in held and not _import(node.id, value):
                node.id = f"decorators_{node.id}"
                forgotten[node.id] = _Argument()
    return forgotten


class _Argument:
    """Stands for what a decorator was given."""


def _prune_annotations(tree: ast.FunctionDef | ast.Lambda, known: dict[str, Any]) -> list[str]:
    """Remove the annotations that need more than an import. Return the names in the others."""
    places: list[tuple[ast.AST, str]] = [(tree, "returns")]
    places += [(node, "annotation") for node in ast.walk(tree.args)]
    kept = []
    for node, field in places:
        if annotation := getattr(node, field, None):
            names = _names_in(annotation)
            if all(_import(name, known.get(name)) for name in names):
                kept += names
            else:
                setattr(node, field, None)
    return kept


def _names_in(*trees: ast.AST) -> list[str]:
    return [node.id for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Name)]


def _outer_names(code: CodeType, *, is_nested: bool = False) -> list[str]:
    """The names that a function takes from its closure and its module."""
    names = [] if is_nested else list(code.co_freevars)
    names += [step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL")]
    for inner in code.co_consts:
        names += _outer_names(inner, is_nested=True) if isinstance(inner, CodeType) else []
    return names


class PickledFunction(NamedTuple):
    """A pickled function, and where to find the modules that it imports."""

    pickled: bytes
    form: Form
    search_path: list[str]

    def load(self) -> Callable[..., Any]:
        sys.path[:] = self.search_path
        return functions.loaded(pickle.loads(self.pickled))


def pickled_function(info: SolverInfo) -> PickledFunction:
    """Pickle a solver function. The user's module goes by value, as its file may have changed."""
    import cloudpickle

    inner = getattr(info.function, "func", info.function)  # What a functools.partial calls.
    home = getattr(inner, "__module__", None)
    if home in sys.modules and not is_library(home):
        cloudpickle.register_pickle_by_value(sys.modules[home])
        try:
            with suppress(Exception):  # Such as a ctypes library: the worker can still import it.
                return _pickle(info)
        finally:
            cloudpickle.unregister_pickle_by_value(sys.modules[home])
    try:
        return _pickle(info)
    except Exception as error:
        raise InvalidProblem(
            f"{info.name} cannot be sent to a worker process ({error}). Create that object inside "
            "the function, or define the function in a file that can be imported."
        ) from None


def _pickle(info: SolverInfo) -> PickledFunction:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, thing: Any) -> Any:
            if isinstance(thing, CodeType):  # cloudpickle drops the file, which tracebacks need.
                return marshal.loads, (marshal.dumps(thing),)
            # A cached function pickles as its name, which means nothing in the worker.
            if isinstance(thing, _CACHED) and not is_library(thing.__module__):
                return _cached, (thing.__wrapped__, thing.cache_parameters())
            return super().reducer_override(thing)

    stream = io.BytesIO()
    Pickler(stream).dump(info.function)
    return PickledFunction(stream.getvalue(), info.form, list(sys.path))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(parameters["maxsize"], parameters["typed"])(function)

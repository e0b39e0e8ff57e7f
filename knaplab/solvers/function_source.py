"""A user's function, exported: as a pickle for a worker, or as source text for a report."""

import ast
import functools
import inspect
import io
import keyword
import marshal
import pickle
import re
import site
import sys
import sysconfig
import textwrap
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from knaplab.errors import InvalidProblem
from knaplab.solvers import functions
from knaplab.solvers.registry import SolverInfo

_LIBRARIES = (
    sysconfig.get_path("stdlib"),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
)
_LONGEST_CONSTANT = 200
_CACHED = type(functools.cache(len))


def is_library(module: str | None) -> bool:
    """Whether a module is installed, and so is not the user's own work in progress."""
    if module == "__main__" or module not in sys.modules:
        return False
    file = getattr(sys.modules[module], "__file__", None)
    return file is None or any(map(Path(file).is_relative_to, _LIBRARIES))


def variable_for(solver: str) -> str:
    """A Python name for a solver, such as "greedy_yours" for "greedy (yours)"."""
    name = "_".join(re.findall(r"\w+", solver))
    is_free = name.isidentifier() and not keyword.iskeyword(name)
    return name if is_free and name not in ("knaplab", "problem") else f"solver_{name}"


def definition(function: Any, solver: str) -> str:
    """Source that defines a function again, with its imports and helpers, as `variable_for`."""
    name, parts = variable_for(solver), dict[str, str]()
    inner, result = function.func if isinstance(function, partial) else function, ""
    own = getattr(inner, "__name__", "")
    own = own if own.isidentifier() else name
    _add(own, inner, parts)
    if isinstance(function, partial):
        given = {
            **{f"argument_{n}": each for n, each in enumerate(function.args)},
            **function.keywords,
        }
        for key, value in given.items():
            _add(f"given_{key}", value, parts)
        listed = (f"{key}=" * (key in function.keywords) + f"given_{key}" for key in given)
        parts["partial"], result = (
            "from functools import partial",
            f"partial({own}, {', '.join(listed)})",
        )
    text = "\n".join(parts.values()).strip()
    if own == name and not result and not getattr(inspect.unwrap(inner), "__closure__", None):
        return text
    # Its names must not become globals, which those of another solver would replace.
    body = textwrap.indent(f"{text}\n\nreturn {result or own}", "    ")
    return f"def make_{name}():\n{body}\n\n{name} = make_{name}()"


def _add(name: str, value: Any, parts: dict[str, str]) -> None:
    if name in parts:
        return
    parts[name] = ""  # A function may refer to itself.
    own, home = getattr(value, "__name__", ""), getattr(value, "__module__", None)
    alias = "" if own == name else f" as {name}"
    if inspect.ismodule(value):
        text = f"import {own}{alias}"
    elif home and is_library(home) and getattr(sys.modules[home], own, None) is value:
        text = f"from {home} import {own}{alias}"
    elif _is_constant(value):
        text = f"{name} = {value!r}"
    elif found := _source(value):
        source, tree = found
        for used, content in _names_used(inspect.unwrap(value), tree).items():
            if content is not value:
                _add(used, content, parts)
        text = f"\n{source}" + (f"\n{name} = {own}" if alias else "")
        if isinstance(tree, ast.Lambda):
            text = f"{name} = {source}"
    else:
        text = f"{name} = ...  # Fill this in: a {type(value).__name__} that could not be listed."
    del parts[name]  # It must come after what it uses.
    parts[name] = text


def _is_constant(value: object) -> bool:
    with suppress(Exception):
        return len(repr(value)) <= _LONGEST_CONSTANT and bool(
            ast.literal_eval(repr(value)) == value
        )
    return False


def _source(value: Any) -> tuple[str, ast.FunctionDef | ast.Lambda] | None:
    """A function's own text, if there is one and it means the same wherever it stands."""
    with suppress(OSError, TypeError, SyntaxError, ValueError):
        function = inspect.unwrap(value)
        source = textwrap.dedent(inspect.getsource(function))
        if not inspect.isfunction(function):
            return None
        if function.__name__ == "<lambda>":
            tree = _lambda_tree(function)
            _fill_defaults(tree, function)
            return ast.unparse(tree), tree
        (statement,) = ast.parse(source).body
        if isinstance(statement, ast.FunctionDef):
            source = (
                f"{ast.unparse(statement)}\n" if _fill_defaults(statement, function) else source
            )
            # Such as njit(f): the text of f alone would be another solver.
            is_whole = function is value or statement.decorator_list
            return (source, statement) if is_whole else None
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


def _fill_defaults(tree: ast.FunctionDef | ast.Lambda, function: Any) -> bool:
    """Replace defaults such as ``k=k`` by their values, as the variable may have changed."""
    arguments = tree.args
    nodes = [
        n for each in [*arguments.defaults, *arguments.kw_defaults] if each for n in ast.walk(each)
    ]
    if not any(isinstance(node, ast.Name) for node in nodes):
        return False

    def literal(value: object) -> ast.expr:
        if not _is_constant(value):
            raise ValueError("a default is not a constant")
        return ast.parse(repr(value), mode="eval").body

    by_name = function.__kwdefaults__ or {}
    arguments.defaults = list(map(literal, function.__defaults__ or ()))
    arguments.kw_defaults = [
        literal(by_name[a.arg]) if a.arg in by_name else None for a in arguments.kwonlyargs
    ]
    return True


def _names_used(function: Any, tree: ast.AST) -> dict[str, Any]:
    code, known = function.__code__, dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell may be empty.
            known[name] = cell.cell_contents
    nodes = list(ast.walk(tree))
    names = [node for node in nodes if isinstance(node, ast.Name)]
    local = {node.arg for node in nodes if isinstance(node, ast.arg)}
    local |= {node.id for node in names if isinstance(node.ctx, ast.Store)}
    local |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return {node.id: known[node.id] for node in names if node.id in known and node.id not in local}


class PickledFunction(NamedTuple):
    """A pickled function, and where to find the modules that it imports."""

    pickled: bytes
    in_torch_form: bool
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
    return PickledFunction(stream.getvalue(), info.in_torch_form, list(sys.path))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(parameters["maxsize"], parameters["typed"])(function)
